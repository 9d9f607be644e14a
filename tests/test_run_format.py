"""What a released version stored opens whole."""

import math
import platform
import shutil
from pathlib import Path

import pytest
import torch

import nanhunt as api
from nanhunt.model.recording import FORMAT
from nanhunt.probe.loop.input_uses import InputUse
from nanhunt.probe.player.substitutes import Substitutes
from nanhunt.runs.run import Run
from tests.support import FIXTURES, answer, nanhunt

FOLDER = FIXTURES / "run-folder"
SAMPLES = sorted(str(each.parent.relative_to(FOLDER)) for each in FOLDER.glob("*/*/manifest.json"))
FAILED = [name for name in SAMPLES if not name.endswith("rewound")]


def moved(sample, folder):
    """The run, as if its project had been moved there."""
    manifest = Run(FOLDER / sample).manifest
    shutil.copy(FOLDER / manifest.command[-1], folder)
    return shutil.copytree(FOLDER / sample, folder / ".nanhunt" / Path(manifest.folder).name)


def this_processor():
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def test_every_format_has_samples():
    assert {Run(FOLDER / name).format for name in SAMPLES} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("sample", FAILED)
def test_its_log_and_its_batches(sample):
    log = api.load_run(FOLDER / sample).table()
    assert log.batch.tolist() == list(range(8))
    assert log.loss.map(math.isfinite).tolist() == [True] * 4 + [False] * 4
    (track,) = Run(FOLDER / sample).tracks
    for frame in map(track.batch, range(8)):
        states = frame.start or frame.fetches[0].after
        assert len(states["torch"]) > 5000
        assert bool(frame.given and frame.given[0]) == sample.endswith("no-loader")
    assert (track.process.sampled_above is None) == sample.startswith("format-1")


@pytest.mark.parametrize("sample", SAMPLES)
def test_it_replays(sample, tmp_path):
    options = ["--from-batch", "0", "--to-batch", "15"] if sample not in FAILED else []
    found = answer(nanhunt(tmp_path, "replay", moved(sample, tmp_path), *options, "--json"))
    recorded_on = Run(FOLDER / sample).tracks[0].process.hardware
    # Another processor's kernels may round otherwise.
    assert found["replay"]["fidelity"] == "exact" or (
        found["replay"]["fidelity"] == "close" and recorded_on != this_processor()
    )
    if sample in FAILED:
        assert (found["seed"], found["origin"]["batch"]) == (1, 4)
    else:
        assert (found["verdict"], found["replay"]["to_batch"]) == ("healthy", 15)


@pytest.mark.long
def test_experiments_load_the_oldest_snapshots_and_feed_the_oldest_batches(tmp_path):
    run = moved("format-1-9561167/loader", tmp_path)
    found = answer(nanhunt(tmp_path, "hunt", run, "--quick", "--json"))
    assert any("from batch 0 to batch 104" in text for text in found["cause"]["observations"])
    assert found["cause"]["evidence"] == "tested"


def test_the_oldest_frames_feed_their_tensors_in_the_order_of_use():
    frame = Run(FOLDER / "format-1-9561167/no-loader").tracks[0].batch(1)
    substitutes, use = (
        Substitutes(lambda t: t, fit=False),
        InputUse("k", "data", torch.ones(3, 1), True),
    )
    found = [substitutes.find(use, frame, 0) for _ in range(3)]
    assert found == [*(("data", tree) for _, tree in frame.calls[0]["pairs"]), None]
