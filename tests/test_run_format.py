"""What a released version stored opens whole."""

import json
import math
import shutil

import nanhunt as api
from tests.support import FIXTURES, answer, nanhunt

SAMPLES = FIXTURES / "run-folder"


def test_the_log_of_format_1():
    log = api.load_run(SAMPLES / "format-1").table()
    assert log.batch.tolist() == list(range(8))
    assert log.loss.map(math.isfinite).tolist() == [True] * 4 + [False] * 4


def test_format_1_replays(tmp_path):
    run = shutil.copytree(SAMPLES / "format-1", tmp_path / "run")
    shutil.copy(SAMPLES / "train.py", tmp_path)
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps(manifest | {"directory": str(tmp_path)}))
    found = answer(nanhunt(tmp_path, "hunt", "run", "--json"))
    assert (found["seed"], found["origin"]["batch"], found["origin"]["line"]) == (1, 4, 14)
    assert found["replay"]["fidelity"] in ("exact", "close")
    # The experiments load its snapshot and feed its batches.
    assert any("from batch 0 to batch 104" in text for text in found["cause"]["observations"])
