"""Broken and hostile files: a finding or a clear refusal, never a crash or a hang."""

import io
import json
import pickle
import random
import zipfile

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from nanhunt import NanhuntError, audit_checkpoints
from nanhunt.audit import run_audit
from nanhunt.checkpoints import inert_pickle
from nanhunt.tensors.sources import memory_source
from tests.audit.helpers import at_url, found, save, save_series, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def write(form, folder):
    """A sound file of this form, and the path to audit it by."""
    model, optimizer = trained(steps=1)
    state = {"model": model, "opt": optimizer.state_dict(), "array": np.ones((2, 2)).T, "step": 3}
    state |= {"sparse": torch.eye(2).to_sparse(), "turned": torch.ones(2, 3).t()}
    arrays = {name: tensor.numpy() for name, tensor in weights().items()}
    path = folder / f"a.{form}"
    match form:
        case "pt":
            # Without CRCs, so that a mutated pickle gets as far as the parser.
            torch.serialization.set_crc32_options(False)
            torch.save(state, path)
            torch.serialization.set_crc32_options(True)
        case "pth":
            torch.save(state, path, _use_new_zipfile_serialization=False)
        case "safetensors":
            save_file(weights(), path)
        case "npy":
            np.save(path, arrays["a.weight"])
        case "npz":
            np.savez_compressed(path, **arrays)
        case "h5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        case "metadata":
            dcp.save(weights(step=3), checkpoint_id=folder)
            return folder / ".metadata"
    return path


FORMS = ["pt", "pth", "safetensors", "npy", "npz", "h5", "metadata"]


def passes(path):
    try:
        return audit_checkpoints(path).ok
    except NanhuntError:
        return False


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_anywhere_never_passes(tmp_path, form):
    path = write(form, tmp_path)
    whole = path.read_bytes()
    assert found(tmp_path, verify=True) == []
    for length in [*range(12), *range(12, len(whole), len(whole) // 40), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert not passes(tmp_path), length


@pytest.mark.parametrize("form", [form for form in FORMS if form != "h5"])  # h5py parses that
def test_mutated_files_give_a_result_or_a_refusal(tmp_path, form):
    path, chance = write(form, tmp_path), random.Random(0)
    whole, outcomes = path.read_bytes(), set()
    for attempt in range(400):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 1, 2, 6])):
            data[chance.randrange(len(data))] = chance.choice(
                [*b"\0\xff", *chance.sample(whole, 3)]
            )
        path.write_bytes(data)
        outcomes.add(passed := passes(tmp_path))
        assert attempt % 5 or passes(at_url(tmp_path)) == passed
    assert outcomes == {True, False}


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
plain = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
    max_leaves=15,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(plain, st.integers(0, 5))
def test_plain_data_unpickles_as_it_does_in_python(value, protocol):
    data = pickle.dumps(value, protocol)
    assert inert_pickle.load(memory_source(data)) == (value, len(data))


@pytest.mark.parametrize("content", [lambda d: d[:900], lambda d: b"", lambda d: bytes(len(d))])
def test_one_damaged_checkpoint_leaves_the_rest_audited(tmp_path, content):
    path = save_series(tmp_path, map(weights, range(3))) / "step_1.pt"
    path.write_bytes(content(path.read_bytes()))
    result = audit_checkpoints(tmp_path)
    assert [one.status for one in result.checkpoints] == ["ok", "error", "ok"]
    assert [finding.rule for finding in result.findings] == ["damage"]
    assert not audit_checkpoints(path, ignore=["damage"]).ok


def test_a_flipped_bit_shows_under_verify(tmp_path):
    path = save(tmp_path / "a.pt", weights())
    data = bytearray(path.read_bytes())
    data[data.index(weights()["b.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert found(path) == []
    assert found(path, verify=True) == [("damage", "error", None)]


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def zip_claiming(size):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", b"x")
        archive.filelist[0].file_size = size
    return buffer.getvalue()


def npy(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


HOSTILE = {
    "does not fit its shape": safetensors({"w": entry([2**40, 2**20], 0, 4)}, bytes(4)),
    "gap or an overlap": safetensors({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, bytes(4)),
    "bytes after its data": safetensors({"a": entry([1], 0, 4)}, bytes(8)),
    "names a tensor twice": safetensors(b'{"a":{},"a":{}}'),
    "nested too deeply": safetensors(b'{"a":' + b"[" * 100_000),
    "its header needs": (2**62).to_bytes(8, "little") + b'{"a"',
    "32 dimensions": safetensors({"a": entry([1] * 99, 0, 4)}, bytes(4)),
    "bytes of values for a file": saved({"w": torch.zeros(1).expand(2**25, 2**25)}),
    "bytes of values": zip_claiming(2**40),
    "an array needs": npy(b"{'descr':'<f4','fortran_order':False,'shape':(99999999999,)}"),
    "levels of nesting": b"\x80\2)" + b"\x85" * 300_000 + b".",
    "unfinished items": b"\x80\2" + b"(" * 1_100_000,
    "claims more bytes": b"\x80\4\x8e" + (2**60).to_bytes(8, "little"),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "is not a safetensors, torch": b"<html>Not found</html>",
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_hostile_files_are_refused_with_their_cause(tmp_path, cause):
    save(tmp_path / "sound.pt", weights())
    (tmp_path / "hostile.pt").write_bytes(HOSTILE[cause])
    (finding,) = audit_checkpoints(tmp_path).findings
    assert (finding.checkpoint.name, finding.severity) == ("hostile.pt", "error")
    assert cause in finding.message


def test_pickles_that_would_exhaust_the_standard_unpickler(tmp_path):
    doubling = [torch.ones(1)]
    for _ in range(60):
        doubling = [doubling, doubling]
    assert audit_checkpoints(save(tmp_path / "a.pt", doubling)).checkpoints[0].tensors == 1
    far_memo = b"\x80\2Nr\xff\xff\xff\x7f."
    deep_key = b"\x80\2})" + b"\x85" * 300_000 + b"Ns."
    for data in (far_memo, deep_key):
        (tmp_path / "a.pt").write_bytes(data)
        with pytest.raises(NanhuntError, match="no tensors"):
            audit_checkpoints(tmp_path)


def test_a_checkpoint_rotated_away_during_the_audit_is_not_the_first_bad(tmp_path):
    save_series(tmp_path, map(weights, range(3)))
    result = run_audit([tmp_path], show=lambda _: (tmp_path / "step_1.pt").unlink(missing_ok=True))
    assert (result.ok, result.first_bad, len(result.checkpoints)) == (True, None, 2)
    assert [finding.message for finding in result.findings] == ["it was removed during the audit"]
