"""GGUF and ONNX, as their makers' packages write them."""

import gguf
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from nanhunt import NanhuntError, audit_checkpoints, diff_checkpoints
from tests.audit.helpers import MATRIX, NAN, at_url, found, language_model, release, rows
from tests.support import nanhunt

pytestmark = pytest.mark.filterwarnings("ignore")


def arrays(**options):
    return {name: tensor.numpy() for name, tensor in language_model(**options).items()}


def write_gguf(path, state, kind="Q8_0", spoil=None, **options):
    kind = gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list([f"token {n}" for n in range(500)])
    writer.add_token_scores([0.5] * 500)
    for name, values in state.items():
        data = gguf.quantize(values, kind) if values.ndim > 1 else values
        if name == spoil:
            data.reshape(-1).view(np.float16)[0] = NAN
        writer.add_tensor(name, data, raw_dtype=kind if values.ndim > 1 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_onnx(path, state, nodes=(), **options):
    tensors = [numpy_helper.from_array(values, name) for name, values in state.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], tensors)), path, **options)
    return path


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_gguf_gives_the_values_that_its_package_does(tmp_path, kind):
    state = {"large.weight": np.random.default_rng(0).normal(size=(3000, 1024)).astype("f4")}
    path = write_gguf(tmp_path / "a.gguf", state, kind)
    (stored,) = gguf.GGUFReader(path).tensors
    values, row = gguf.dequantize(stored.data, stored.tensor_type), rows(path)["large.weight"]
    assert (row["shape"], row["abs_max"]) == ("[3000, 1024]", np.abs(values).max())
    assert row["l2"] == pytest.approx(np.linalg.norm(values.astype("f8")), rel=1e-5)
    assert rows(at_url(tmp_path))["large.weight"]["hash"] == row["hash"]


def test_a_nan_scale_spoils_its_block(tmp_path):
    (finding,) = audit_checkpoints(write_gguf(tmp_path / "a.gguf", arrays(), spoil=MATRIX)).findings
    assert finding.message == f"{MATRIX} holds 32 NaN in 2,048 values, the first at [0, 0]"


def test_a_split_gguf_is_one_checkpoint(tmp_path):
    write_gguf(tmp_path / "a.gguf", arrays(), split_max_tensors=5)
    assert [one.tensors for one in audit_checkpoints(tmp_path).checkpoints] == [12]
    (tmp_path / "a-00002-of-00003.gguf").unlink()
    assert (
        found(tmp_path) == found(tmp_path / "a-00001-of-00003.gguf") == [("damage", "error", None)]
    )


EXTERNAL = {"save_as_external_data": True, "location": "a.onnx_data", "size_threshold": 0}


@pytest.mark.parametrize("options", [{}, EXTERNAL], ids=["inside", "external"])
def test_onnx_holds_what_was_put_in(tmp_path, options):
    state = language_model(width=512) | {"ids": torch.arange(5), "h": torch.ones(3).half()}
    (folder := tmp_path / "onnx").mkdir()
    path = write_onnx(folder / "a.onnx", {n: t.numpy() for n, t in state.items()}, **options)
    assert diff_checkpoints(release(tmp_path / "base", state), path).identical
    assert found(folder) == found(at_url(folder)) == []


def test_external_data_is_never_cached_and_must_be_there(tmp_path):
    path = write_onnx(tmp_path / "a.onnx", arrays(), **EXTERNAL)
    data, cache = tmp_path / "a.onnx_data", tmp_path / ".cache"
    assert found(path, cache=cache) == []
    data.write_bytes(b"\xff" * 4 + data.read_bytes()[4:])
    assert found(path, cache=cache) == [("nan", "error", "model.embed_tokens.weight")]
    data.write_bytes(data.read_bytes()[:-1])
    assert found(path) == [("damage", "error", None)]
    path.write_bytes(path.read_bytes().replace(b"a.onnx_data", b"../nnx_data"))
    assert "outside its own folder" in audit_checkpoints(path).findings[0].message


def constant(name, value):
    tensor = helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [value])
    return helper.make_node("Constant", [], [name], value=tensor)


def test_the_constants_of_a_graph_and_of_its_branches(tmp_path):
    lowest = {"fill": np.array(-3e38, "f4")}
    nodes = [constant("c", -np.inf), helper.make_node("Where", ["m", "fill", "x"], ["y"])]
    assert found(write_onnx(tmp_path / "a.onnx", arrays() | lowest, nodes)) == []
    branch = helper.make_graph([constant("inner", NAN)], "branch", [], [])
    nodes = [helper.make_node("If", ["m"], ["z"], then_branch=branch)]
    nodes.append(helper.make_node("Exp", ["logit_scale"], ["y"]))
    path = write_onnx(tmp_path / "a.onnx", {"logit_scale": np.array(-np.inf, "f4")}, nodes)
    assert found(path) == [("nan", "error", "inner"), ("inf", "error", "logit_scale")]


WRITERS = {"a.gguf": write_gguf, "a.onnx": write_onnx}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_never_passes(tmp_path, name):
    whole = (path := WRITERS[name](tmp_path / name, arrays())).read_bytes()
    for length in [*range(40), *range(40, len(whole), len(whole) // 60), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert not passes(path), length


def passes(path):
    try:
        return audit_checkpoints(path).ok
    except NanhuntError:
        return False


@pytest.mark.parametrize("name", WRITERS)
def test_mutated_files_give_a_result_or_a_refusal(tmp_path, name):
    small = {"a.weight": np.ones((2, 32), "f4"), "b.bias": np.ones(2, "f4")}
    whole = (path := WRITERS[name](tmp_path / name, small)).read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(-350, 100) % len(data)] = rng.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        outcomes.add(passes(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", WRITERS)
def test_a_manifest_pins_it(tmp_path, name):
    WRITERS[name](tmp_path / name, arrays())
    assert nanhunt(tmp_path, "audit", name, "--write-manifest", "pins.json").returncode == 0
    assert found(tmp_path / name, manifest=tmp_path / "pins.json") == []
    WRITERS[name](tmp_path / name, arrays() | {MATRIX: arrays(tuned=1)[MATRIX]})
    assert found(tmp_path / name, manifest=tmp_path / "pins.json") == [
        ("manifest", "error", MATRIX)
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_an_export_with_names_of_its_own_against_its_base(tmp_path, name):
    def rules(state):
        own = {f"blk.{n}.w": values.T.copy() for n, values in enumerate(state.values())}
        result = audit_checkpoints(WRITERS[name](tmp_path / name, own), baseline=base)
        return [finding.rule for finding in result.findings]

    base, state = release(tmp_path / "base", language_model()), arrays()
    assert rules(state) == []
    state[MATRIX][:16] = 0
    assert rules(state) == ["collapsed"]
    del state[MATRIX]
    assert rules(state) == ["missing-tensor"]
