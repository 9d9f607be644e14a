"""Checkpoints at URLs."""

import json
import pickle
from collections import Counter

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save as safetensors_bytes

from nanhunt import NanhuntError, audit_checkpoints
from nanhunt.checkpoints.locations import Url
from nanhunt.tensors.ranged import RangedFile
from nanhunt.tensors.sources import read_into
from tests.audit.helpers import NAN, save, save_series, weights
from tests.audit.s3_server import S3Server
from tests.support import answer, nanhunt


@pytest.fixture
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


def audit(s3, folder, *words):
    return s3.run(folder, "nanhunt", "audit", *words)


def test_a_bucket_gives_the_report_of_a_folder(s3, zoo, tmp_path):
    s3.upload(zoo / "run", "run")
    s3.put("run/series/", b"")  # as consoles mark a folder
    flags = ["--json", "--verify", "--table"]
    local = nanhunt(zoo, "audit", "run", *flags, tmp_path / "local.csv")
    remote = audit(s3, tmp_path, "s3://runs/run/", *flags, "remote.csv")
    assert (remote.returncode, remote.stderr) == (1, "")
    assert answer(remote)["first_bad"] == "s3://runs/run/series/step_4.pt"
    assert remote.stdout.replace("s3://runs/", "") == local.stdout
    table = (tmp_path / "remote.csv").read_text().replace("s3://runs/", "")
    assert table == (tmp_path / "local.csv").read_text()


def test_bytes_are_fetched_once_in_few_concurrent_requests(s3, zoo, tmp_path):
    data = (zoo / "run/large.pt").read_bytes()
    s3.put("large.pt", data)
    s3.delay = 0.1
    process = audit(s3, tmp_path, "s3://runs/large.pt")
    assert "embed.weight holds 1 Inf" in process.stdout
    assert "hunt --checkpoints s3" not in process.stdout
    sizes = [size for _, size in s3.ranges]
    assert len(sizes) < 30 and max(sizes) <= 8 * 2**20 and s3.most_at_once > 1
    assert sum(sizes) < 1.1 * len(data)


def test_a_listing_of_more_than_a_thousand_keys(s3, tmp_path):
    for number in range(1100):
        s3.put(f"run/sample_{number}.png", b"x")
    s3.put("run/a_0.safetensors", safetensors_bytes(weights()))
    s3.put("run/z_0.safetensors", safetensors_bytes({"w": torch.tensor([NAN])}))
    report = answer(audit(s3, tmp_path, "s3://runs", "--json"))
    assert [one["status"] for one in report["checkpoints"]] == ["ok", "error"]


def test_dropped_connections_and_a_busy_server_are_retried(s3, zoo, tmp_path):
    s3.upload(zoo / "run/checkpoint-7", "checkpoint-7")
    attempts = Counter()

    def fault(key, first):
        attempts[key, first] += 1
        return {1: "drop", 2: "busy"}.get(attempts[key, first]) if "00001" in key else None

    s3.fault = fault
    remote = audit(s3, tmp_path, "s3://runs/checkpoint-7", "--json")
    local = nanhunt(zoo / "run", "audit", "checkpoint-7", "--json")
    assert remote.stdout.replace("s3://runs/", "") == local.stdout
    assert max(attempts.values()) >= 3


@pytest.mark.parametrize(
    ("fault", "attempts", "cause"), [("drop", 6, "after 6 attempts"), ("deny", 1, "credentials")]
)
def test_a_store_that_fails_blames_no_checkpoint(s3, zoo, tmp_path, fault, attempts, cause):
    s3.upload(zoo / "run/series", "series")
    tried = []
    s3.fault = lambda key, first: (tried.append(key) or fault) if "step_2" in key else None
    process = audit(s3, tmp_path, "s3://runs/series")
    assert (process.returncode, process.stdout, len(tried)) == (2, "", attempts)
    assert process.stderr.startswith("nanhunt: s3://runs/series/step_2.pt cannot be read")
    assert cause in process.stderr and len(process.stderr.splitlines()) == 1


def test_a_growing_series_costs_only_its_new_checkpoints(s3, tmp_path):
    s3.upload(save_series(tmp_path / "run", map(weights, range(3))), "run")
    assert audit(s3, tmp_path, "s3://runs/run", "--cache", "kept").returncode == 0
    s3.upload(save_series(tmp_path / "run", map(weights, [0, 9, 2, 3])), "run")
    s3.ranges.clear()
    process = audit(s3, tmp_path, "s3://runs/run", "--cache", "kept", "--json")
    assert {key for key, _ in s3.ranges} == {"run/step_1.pt", "run/step_3.pt"}
    hashes = [one.hash for one in audit_checkpoints(tmp_path / "run").checkpoints]
    assert [one["hash"] for one in answer(process)["checkpoints"]] == hashes


def test_diff_and_manifests_reach_across_stores(s3, tmp_path):
    save_series(tmp_path / "run", map(weights, range(2)))
    s3.put("copy/step_0.pt", (tmp_path / "run/step_0.pt").read_bytes())
    diff = s3.run(tmp_path, "nanhunt", "diff", "run/step_0.pt", "s3://runs/copy/step_0.pt")
    assert diff.stdout.startswith("Identical")
    nanhunt(tmp_path, "audit", "run", "--write-manifest", "pins.json")
    process = audit(s3, tmp_path, "s3://runs/copy", "--manifest", "pins.json", "--json")
    assert [f["checkpoint"] for f in answer(process)["findings"]] == ["s3://runs/copy/step_1.pt"]


def test_a_missing_bucket(s3, tmp_path):
    process = audit(s3, tmp_path, "s3://other/run", "--json")
    assert process.returncode == 2
    assert json.loads(process.stdout)["error"].startswith("s3://other/run does not exist")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("nosuch://runs", "no kind of store"),
        ("memory://", "names no bucket"),
        ("memory://me:secret@runs/a.pt", "holds a password"),
        ("memory://runs/a.pt?signature=secret", "or a query"),
    ],
)
def test_bad_urls(url, cause):
    with pytest.raises(NanhuntError, match=cause) as error:
        audit_checkpoints(url)
    assert "secret" not in str(error.value)


def test_a_missing_extra_is_named(s3, tmp_path):
    code = "import sys; sys.modules['s3fs'] = None; from nanhunt.cli import main; main()"
    process = s3.run(tmp_path, "python", "-c", code, "audit", "s3://runs")
    assert process.stderr == "nanhunt: To read s3://, run: pip install s3fs\n"


def test_a_second_audit_in_one_process_sees_what_was_added():
    import fsspec

    for step in range(2):
        fsspec.filesystem("memory").pipe(f"/again/step_{step}.st", safetensors_bytes(weights(step)))
        assert str(audit_checkpoints("memory://again").last_healthy).endswith(f"step_{step}.st")


def test_a_url_stays_one_as_a_path():
    url = Url("s3:", "runs/a") / "b.pt"
    assert [str(one) for one in (url, url.parent, pickle.loads(pickle.dumps(url)))] == [
        "s3://runs/a/b.pt",
        "s3://runs/a",
        "s3://runs/a/b.pt",
    ]
    assert str(url.relative_to(url.parent.parent)) == "a/b.pt"


DATA = torch.randint(256, (600_000,), dtype=torch.uint8).numpy().tobytes()
OFFSETS = st.integers(0, len(DATA))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.none() | OFFSETS, OFFSETS), max_size=12), OFFSETS, OFFSETS)
def test_any_reads_of_a_ranged_file_give_its_bytes(reads, held_start, held_stop):
    def fetch(start, stop):
        assert 0 <= start < stop <= len(DATA)
        return DATA[start:stop]

    file, position = RangedFile(fetch, len(DATA)), 0
    with file.holding(held_start, held_stop), file.open() as stream:
        for offset, length in reads:
            position = position if offset is None else offset
            expected = DATA[position : position + length // 3]
            read_into(stream, position, memoryview(buffer := bytearray(len(expected))))
            assert buffer == expected
            position += len(expected)


def test_a_store_gets_the_host_of_its_url(tmp_path):
    class Hosted(MemoryFileSystem):
        protocol, store, pseudo_dirs = "hosted", {}, [""]

        def __init__(self, host, **options):
            super().__init__(**options)
            assert host == "files.test:21"

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": url.split("/")[2]}

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("hosted://files.test:21").strip("/")

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Hosted("files.test:21").pipe("/run/a.pt", save(tmp_path / "a.pt", weights()).read_bytes())
    assert audit_checkpoints("hosted://files.test:21/run").checkpoints[0].tensors == 4
