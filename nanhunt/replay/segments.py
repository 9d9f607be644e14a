"""Builds the segments that replays and experiments play."""

from collections.abc import Sequence
from itertools import cycle, islice

from nanhunt.model.messages import Segment
from nanhunt.model.row import Row
from nanhunt.replay.restart_points import RestartPoint

# A loader fetches ahead, so a segment has data for so many batches after its last.
SPARE_BATCHES = 2


def new_segment(
    rows: Sequence[Row],
    restart: RestartPoint | None,
    order: Sequence[int] = (),
    settings: Sequence[int] = (),
    *,
    guard_may_stop: bool,
) -> Segment:
    """A segment in which the player also does what the recording's guard did.

    `order` and `settings` name the recorded batches that give the data and the hyperparameters.
    Without a restart point the script runs on its own, so they are not used.
    """
    segment = Segment()
    if restart:
        segment = Segment(restart.batch, restart.state, list(order), list(settings))
    played = [rows[batch] for batch in order] if restart else rows
    for number, row in enumerate(played, segment.first):
        if row.guard and row.dropped and (guard_may_stop or row.guard != "stop"):
            segment.guarded[number] = (row.guard, row.dropped)
        if row.guard == "rewind" and number == row.batch:
            segment.rewinds.append(number + 1)
        if row.rate_factor:
            segment.guard_factors[number] = row.rate_factor
    return segment


def continued(batches: Sequence[int], filler: Sequence[int], first: int, last: int) -> list[int]:
    """The batches, and then the filler in turn, so that a segment can play from first to last."""
    missing = last + 1 + SPARE_BATCHES - first - len(batches)
    return [*batches, *islice(cycle(filler), max(missing, 0))]
