"""Turns that differ in a fixed pattern, as when an actor is updated on every other one."""

from collections.abc import Sequence
from itertools import pairwise

from nanhunt.model.row import Row

_LONGEST_PERIOD = 16


def turn_pattern(rows: Sequence[Row], batch: int) -> tuple[int, int]:
    """The period, and which of the script's first turns is of the same kind as `batch`."""
    head = _kinds(rows[: 3 * _LONGEST_PERIOD])
    periods = range(1, min(_LONGEST_PERIOD, len(head) // 2) + 1)
    # The very first turn is often unlike the rest.
    period = next((p for p in periods if head[1:-p] == head[1 + p :]), 1)
    wanted = _kinds(rows[batch : batch + period])
    # In a run of whole periods the count says it too, so that comes first.
    phases = [batch % period, *range(period)]
    fitting = (p for p in phases if head[period + p : period + p + len(wanted)] == wanted)
    return period, next(fitting, phases[0])


def evaluation_period(rows: Sequence[Row]) -> int:
    """Every how many batches the script evaluates, if that is regular; else 1."""
    batches = [row.batch for row in rows[:-1] if row.evaluation_max is not None]
    gaps = {later - earlier for earlier, later in pairwise(batches)}
    return gaps.pop() if len(gaps) == 1 else 1


def _kinds(rows: Sequence[Row]) -> list[tuple[int, list[str]]]:
    whole = (row for row in rows if not row.partial)
    return [(row.passes, sorted(row.optimizers)) for row in whole]
