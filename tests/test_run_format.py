"""What a released version stored opens whole."""

import json
import math
import shutil

import pytest

import nanhunt as api
from nanhunt.model.recording import FORMAT
from tests.support import FIXTURES, answer, nanhunt

SAMPLES = FIXTURES / "run-folder"
each_format = pytest.mark.parametrize(
    "sample", [SAMPLES / f"format-{n}" for n in range(1, FORMAT + 1)]
)


@each_format
def test_its_log(sample):
    log = api.load_run(sample).table()
    assert log.batch.tolist() == list(range(8))
    assert log.loss.map(math.isfinite).tolist() == [True] * 4 + [False] * 4


@each_format
def test_it_replays(sample, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    shutil.copy(SAMPLES / "train.py", tmp_path)
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps(manifest | {"directory": str(tmp_path)}))
    found = answer(nanhunt(tmp_path, "hunt", "run", "--quick", "--json"))
    assert (found["seed"], found["origin"]["batch"], found["origin"]["line"]) == (1, 4, 14)
    assert found["replay"]["fidelity"] in ("exact", "close")
    # The experiments load its snapshot and feed its batches.
    assert any("from batch 0 to batch 104" in text for text in found["cause"]["observations"])
