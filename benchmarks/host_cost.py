"""What recording costs the host, which is what a GPU waits for.

python -m benchmarks.host_cost [WORKLOAD...]

It exits 1 if nanhunt costs more than 1.15 times the bare recorder on any workload.
"""

import os
import statistics
import sys
import tempfile

from benchmarks.host_workloads import WORKLOADS
from benchmarks.recording import HERE, PYTHON, RECORD, timed

LIMIT, TURNS = 1.15, 5


def cost(workload: str, recorder: str) -> float:
    command = RECORD if recorder == "nanhunt" else PYTHON
    with tempfile.TemporaryDirectory() as folder:
        return float(timed(folder, *command, HERE / "host_workloads.py", workload, recorder)[1])


def is_within_limit(workload: str) -> bool:
    costs: dict[str, list[float]] = {"none": [], "bare": [], "nanhunt": []}
    for _ in range(TURNS):
        for recorder, each in costs.items():
            each.append(cost(workload, recorder))
    plain, bare, ours = map(statistics.median, costs.values())
    print(
        f"{workload:22}bare {bare / plain:.2f}x, nanhunt {ours / plain:.2f}x, "
        f"{ours / bare:.2f} times the bare recorder",
        flush=True,
    )
    return ours <= LIMIT * bare


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    verdicts = [is_within_limit(workload) for workload in sys.argv[1:] or WORKLOADS]
    sys.exit(not all(verdicts))
