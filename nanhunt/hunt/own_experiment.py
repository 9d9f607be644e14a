"""An experiment of the user's own: `replay --set lr=0.01 --skip-batch 40`."""

import math
from typing import Any

from nanhunt.errors import NanhuntError
from nanhunt.hunt.experiments import Change, Outcome
from nanhunt.hunt.script_lab import ScriptLab
from nanhunt.model.messages import Settings
from nanhunt.replay.attempt import Progress
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.driver import OutOfTime
from nanhunt.replay.request import Request
from nanhunt.replay.restart_points import RestartPoints
from nanhunt.sandbox.sandbox import Sandbox

_NUMERIC = ("lr", "lr_scale", "clip", "momentum", "eps", "weight_decay")
_DTYPES = ("float32", "float64")


def parse_change(assignments: list[str], skip: list[int]) -> Change:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, _, text = (part.strip().lower() for part in assignment.partition("="))
        if key == "dtype" and text in _DTYPES:
            settings[key] = text
        elif key in _NUMERIC and (value := _number(text)) is not None and (value or key != "clip"):
            settings[key] = value
        else:
            raise NanhuntError(
                f"--set {assignment} is not understood. Give one of {', '.join(_NUMERIC)} a "
                f"positive number, as in lr=0.01, or dtype one of {', '.join(_DTYPES)}."
            )
    labels = [f"{key}={value}" for key, value in settings.items()]
    return Change(
        ", ".join(labels + [f"skip batch {n}" for n in skip]),
        Settings(**settings),
        skip=tuple(skip),
    )


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def try_change(lab: ScriptLab, change: Change, since: int | None) -> Outcome:
    try:
        if lab.found.onset is not None and lab.reproduce().survived is not False:
            return Outcome(
                change, 0, remark="could not be tried: the unchanged run did not fail again"
            )
        return lab.run(change, since=since)
    finally:
        lab.close()


def try_own(
    found: Diagnosis,
    restarts: RestartPoints,
    request: Request,
    change: Change,
    sandbox: Sandbox,
    progress: Progress,
) -> Outcome:
    """Settings apply from `--from-batch`, or else from a restart point ahead of the onset."""
    marks = [*change.skip, found.onset if change.skip else None, request.from_batch]
    first = min((batch for batch in marks if batch is not None), default=None)
    lab = ScriptLab(found, restarts, sandbox, progress, request.deadline, first)
    try:
        return try_change(lab, change, request.from_batch)
    except (OutOfTime, KeyboardInterrupt):
        return Outcome(change, 0, remark="stopped before it had finished")
