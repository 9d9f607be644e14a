"""A batch under each intervention, against a plain one: python -m benchmarks.experiments [T5]

Without the name or folder of a T5, it trains a small encoder.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

from nanhunt.cli.options import open_session
from nanhunt.hunt.case import Case
from nanhunt.hunt.planning import Planner
from nanhunt.model.interventions import data, ops, updates, weights
from nanhunt.model.interventions.base import Intervention, Unchanged
from nanhunt.model.messages import SavedState
from nanhunt.model.safe_forms import safe_form
from nanhunt.model.terms import Verdict
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.driver import Driver
from nanhunt.replay.restart_points import RestartPoint
from nanhunt.runs.store import find_run, store_folder

SCRIPT = Path(__file__).with_name("transformer.py").resolve()
BATCHES, TURNS = 10, 3 if len(sys.argv) == 1 else 1


def command(dtype: str) -> list[str]:
    return [sys.executable, str(SCRIPT), dtype, *sys.argv[1:]]


def plain_seconds() -> float:
    return float(subprocess.run(command("float32"), capture_output=True, check=True).stdout)


def seconds_under(changes: list[Intervention], dtype: str) -> list[float]:
    """The median batch of each change, in a run that was recorded in that dtype."""
    record = [sys.executable, "-m", "nanhunt", "record", "--", *command(dtype)]
    subprocess.run(record, capture_output=True, check=True)
    run = find_run(store_folder(), None)
    found = Diagnosis(run, run.tracks, Verdict.HEALTHY, None, None)
    planner, start = Planner(Case.of(found), run.tracks), RestartPoint(SavedState("snapshot", 0))
    seconds: dict[Intervention, list[float]] = {change: [] for change in changes}
    with (
        open_session(None, False, None) as session,
        Driver(run, run.tracks, session, found.cost, endless=True) as driver,
    ):
        for change in changes * TURNS:
            rows = islice(driver.play(planner.segment(start, change)), BATCHES)
            ends = [time.perf_counter() for _ in rows]
            seconds[change] += [after - before for before, after in pairwise(ends)]
    return [statistics.median(each) for each in seconds.values()]


def in_float32() -> list[Intervention]:
    lines = SCRIPT.read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "loss.log()" in text)
    site = ops.OpSite("aten.log.default", str(SCRIPT), line, 0, "nan", "float32")
    form = safe_form("log", "float32")
    assert form is not None
    attention = tuple(f"encoder.layers.{n}.self_attn" for n in range(4))
    return [
        *(Unchanged(), updates.ScaleRate(0.1), updates.ClipGradients(1.0), data.CleanData()),
        *(ops.SafeOp(site, form), ops.ZeroOp(site), ops.NudgeOp(site), ops.ZLoss(1e-3)),
        *(ops.NormaliseAttention(attention), weights.FreezeParameter("head.weight", since=0)),
    ]


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        groups = {"float32": in_float32(), "bfloat16": [ops.WiderDtype("float32", "bfloat16")]}
        for dtype, changes in groups.items():
            before, seconds, after = plain_seconds(), seconds_under(changes, dtype), plain_seconds()
            plain = (before + after) / 2
            print(f"a plain batch in float32: {before:.3f} s before, {after:.3f} s after")
            for change, each in zip(changes, seconds, strict=True):
                print(f"{each / plain:5.2f}x  {change.label}", flush=True)


if __name__ == "__main__":
    main()
