"""An audit divided among real gloo ranks on loopback."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanhunt.tensors.jobs import share_of
from tests.audit.helpers import save, save_series, weights
from tests.support import answer, environment, nanhunt, run

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Each rank runs the real command, and then says how many bytes of checkpoints it read.
COUNTING = """
import atexit, os, nanhunt.tensors.lazy as lazy
from nanhunt.cli import main
real, total = lazy.read_into, []
lazy.read_into = lambda stream, at, buffer: (total.append(buffer.nbytes), real(stream, at, buffer))
atexit.register(lambda: open(f"read-{os.environ['RANK']}", "w").write(str(sum(total))))
main()
"""
# Status 0 is the harder case: torchrun sees nothing amiss in it.
DYING = """
import os, nanhunt.tensors.lazy as lazy
from nanhunt.cli import main
if os.environ["RANK"] == "1":
    lazy.read_into = lambda *_: os._exit(0)
main()
"""


def rendezvous():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]


def torchrun(folder, ranks, *words):
    return run(folder, "torchrun", *rendezvous(), "--nproc-per-node", ranks, *words, **LOOPBACK)


def on_two_nodes(folders, *words):
    command = ["torchrun", *rendezvous(), "--nnodes", "2", "--node-rank"]
    with ExitStack() as stack:
        nodes = [
            subprocess.Popen(
                [*command, str(node), "-m", "nanhunt", "audit", *words],
                cwd=folder,
                env=environment(**LOOPBACK),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for node, folder in enumerate(folders)
        ]
        for node in nodes:
            stack.callback(node.terminate)
        return [(*node.communicate(timeout=200), node.returncode) for node in nodes]


def test_three_ranks_give_the_report_of_one_process(zoo, tmp_path):
    words = ["audit", zoo / "run", "--json", "--verify", "--table"]
    alone = nanhunt(tmp_path, *words, "alone.csv")
    together = torchrun(tmp_path, 3, "-m", "nanhunt", *words, "together.csv")
    assert {"nan", "inf", "damage"} == {finding["rule"] for finding in answer(alone)["findings"]}
    assert "fails its CRC check" in alone.stdout
    assert (together.returncode, together.stdout) == (1, alone.stdout)
    assert (tmp_path / "together.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()


def test_the_bytes_are_divided_even_those_of_one_tensor(tmp_path):
    save(tmp_path / "run/big.pt", {"weight": torch.ones(2**23)})
    save_series(tmp_path / "run", map(weights, range(4)))
    (tmp_path / "counting.py").write_text(COUNTING)
    process = torchrun(tmp_path, 2, "counting.py", "audit", "run", "--cache", "kept")
    assert (process.returncode, process.stdout.count("Passed.")) == (0, 1)
    first, second = (int((tmp_path / f"read-{rank}").read_text()) for rank in range(2))
    assert first == second == 2**24 + 2 * 4 * sum(w.numel() for w in weights().values())
    assert "5 of the checkpoints" in nanhunt(tmp_path, "audit", "run", "--cache", "kept").stderr


@pytest.mark.slow
def test_two_nodes_bisect_together_and_both_fail(story):
    (report, _, first), (silence, _, second) = on_two_nodes([story, story], "ckpts", "--bisect")
    assert report == nanhunt(story, "audit", "ckpts", "--bisect").stdout
    assert (first, silence, second) == (1, "", 1)


@pytest.mark.slow
def test_nodes_that_see_other_files_are_refused(tmp_path):
    save_series(tmp_path / "a/run", map(weights, range(2)))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(tmp_path / "b/run/step_1.pt", weights(extra=torch.ones(99)))
    (report, _, first), (_, _, second) = on_two_nodes(
        [tmp_path / "a", tmp_path / "b"], "run", "--json"
    )
    assert "On rank 1: run/step_1.pt is not the file" in json.loads(report)["error"]
    assert first and second


def test_a_rank_that_dies_fails_the_gate(tmp_path):
    save_series(tmp_path / "run", map(weights, range(8)))
    (tmp_path / "dying.py").write_text(DYING)
    process = torchrun(tmp_path, 2, "dying.py", "audit", "run", "--junit", "j.xml")
    assert process.returncode and not process.stdout and not (tmp_path / "j.xml").exists()
    assert "nanhunt: A rank died" in process.stderr


def test_a_training_script_can_call_audit_from_one_rank(tmp_path):
    save(tmp_path / "a.pt", weights())
    script = "import os; os.environ['RANK'] == '1' and os.system('nanhunt audit a.pt')"
    (tmp_path / "train.py").write_text(script)
    assert torchrun(tmp_path, 2, "train.py").stdout.startswith("Passed.")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 2**23), max_size=50), st.integers(1, 9))
def test_shares_cover_every_job_once_and_are_even(sizes, ranks):
    shares = [share_of(sizes, rank, ranks) for rank in range(ranks)]
    assert sorted(job for share in shares for job in share) == list(range(len(sizes)))
    loads = [sum(sizes[job] for job in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@pytest.mark.parametrize("ranks", ["4", "junk"])
def test_a_schedulers_variables_alone_start_no_group(tmp_path, ranks):
    save(tmp_path / "a.pt", weights())
    variables = {"RANK": "1", "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    assert nanhunt(tmp_path, "audit", "a.pt", **variables).stdout.startswith("Passed.")
