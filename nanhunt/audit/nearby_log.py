"""A log beside the checkpoints says where between two of them the trouble began."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from nanhunt.audit.main_series import folder_of, is_numeric, main_series
from nanhunt.audit.result import AuditResult
from nanhunt.audit.settings import NUMERIC_RULES
from nanhunt.errors import NanhuntError

if TYPE_CHECKING:
    from nanhunt.timeline.result import Onset, Timeline

_MOST_LOGS = 8
_LARGEST_LOG = 2**26


@dataclass(frozen=True)
class Narrowing:
    timeline: "Timeline"
    onset: "Onset"
    # The last checkpoint without an error from before the onset.
    last_before: Path | None
    # Whether the one that passes for the last healthy checkpoint may hold the trouble.
    came_too_late: bool


def narrow_by_log(result: AuditResult) -> Narrowing | None:
    # The gate's light install has no pandas, and so reads no log.
    if not is_numeric(result) or not find_spec("pandas"):
        return None
    series = main_series(result)
    errors = (each for each in result.findings if each.severity == "error")
    broken = {each.checkpoint for each in errors if each.rule in NUMERIC_RULES}
    at = next(at for at, one in enumerate(series) if one.path in broken)
    sound, step = [one.step for one in series[:at] if one.step is not None], series[at].step
    timeline = None if step is None else _log_beside(folder_of(series), sound, step)
    if timeline is None or (onset := timeline.onset) is None:
        return None
    steps = {o.path: o.step for o in series if o.step is not None and o.status != "error"}
    earlier = [path for path, step in steps.items() if step < onset.earliest]
    too_late = result.last_healthy in steps.keys() - earlier
    return Narrowing(timeline, onset, earlier[-1] if earlier else None, too_late)


def _log_beside(folder: Path, sound_steps: Sequence[int], broken_step: int) -> "Timeline | None":
    """The most precise log that tells the checkpoints' story: any other may be another run's.

    `sound_steps` are those of the checkpoints with no error, before the first that has one.
    """
    # Only now, so that an audit which passes starts quickly.
    from nanhunt.logs.discovery import logs_in
    from nanhunt.logs.reading import read_log
    from nanhunt.timeline.judge import judge

    above = folder.parent if folder.name not in ("", "..") else folder / ".."
    own = logs_in(folder, depth=3)
    # Lightning and most scripts keep the checkpoints in a folder next to the log.
    near = [] if any(path.name == "trainer_state.json" for path in own) else logs_in(above, depth=0)
    near += [path for name in ("logs", "log") for path in logs_in(above / name, 1)]
    for group in (own, near):
        timelines = []
        for path in group[:_MOST_LOGS]:
            with suppress(NanhuntError, OSError):
                if path.stat().st_size <= _LARGEST_LOG:
                    timelines.append(judge(read_log(path)))
        fitting = [each for each in timelines if _fits(each, sound_steps, broken_step)]
        spans = [(t.onset.earliest, t.onset.batch) for t in fitting if t.onset]
        if spans:
            # Logs that contradict each other are of different runs, and either may be this one.
            agreed = max(first for first, _ in spans) <= min(last for _, last in spans) + 1
            widths = [last - first for first, last in spans]
            return fitting[widths.index(min(widths))] if agreed else None
    return None


def _fits(found: "Timeline", sound_steps: Sequence[int], broken_step: int) -> bool:
    if found.onset is None or found.log.unit != "step":
        return False
    # Scripts differ by one on whether a step is counted before its update or after.
    if found.onset.earliest > broken_step + 1:
        return False
    last_sound = max(sound_steps, default=-1)
    if found.failing is not None and found.failing_role == "loss":
        return found.failing >= last_sound
    return bool(found.log.steps[-1] >= last_sound)
