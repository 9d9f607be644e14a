"""What a launcher asks of the probe. It travels in one environment variable."""

import json
import os
from typing import NamedTuple

VARIABLE = "NANHUNT_PROBE"
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
DEFAULT_BUDGET = 4 * 2**30
GUARD_ACTIONS = ("warn", "stop", "skip", "lower-lr")


class Orders(NamedTuple):
    run: str
    # A folder in which each process of this launch claims its name.
    claims: str
    # The socket of the process that directs a replay. Without one, the probe records.
    director: str | None = None
    # The file that describes the write protection.
    protection: str | None = None
    seed: int | None = None
    deterministic: bool = False
    budget: int = DEFAULT_BUDGET
    stop_when_dead: bool = False
    guard: str | None = None
    guard_factor: float | None = None
    # For experiments: loaders claim a great length, so that the script's loop does not run out.
    endless: bool = False
    # The track of a rank that is to run without the rest of its job.
    alone: str | None = None

    def environment(self) -> dict[str, str]:
        paths = filter(None, [BOOT_FOLDER, os.environ.get("PYTHONPATH")])
        return {VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": os.pathsep.join(paths)}


def received() -> Orders | None:
    text = os.environ.get(VARIABLE)
    return Orders(**json.loads(text)) if text else None
