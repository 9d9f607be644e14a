"""Plans an experiment: which batches it trains on, and what is changed in them."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from nanhunt.hunt import batches
from nanhunt.hunt.case import Case
from nanhunt.model.frame import Frame
from nanhunt.model.interventions.base import Intervention
from nanhunt.model.interventions.data import BatchEdit, Drop, SkipBatches
from nanhunt.model.messages import Segment
from nanhunt.replay.restart_points import RestartPoint
from nanhunt.replay.segments import SPARE_BATCHES, continued, new_segment
from nanhunt.runs.track import Track


class Planner:
    def __init__(self, case: Case, tracks: Sequence[Track]) -> None:
        self._case, self._tracks = case, tracks
        # Whether an experiment has needed more batches than the log has.
        self.has_recycled = False

    def segment(
        self,
        start: RestartPoint | None,
        change: Intervention,
        since: int | None = None,
        bypassed: Collection[int] = (),
    ) -> Segment:
        """From the start to the horizon, with the change from batch `since` on."""
        case, first = self._case, start.batch if start else 0
        skipped = skipped_batches(change)
        recorded = [n for n in range(first, case.horizon + 1 + SPARE_BATCHES) if n in case.kept]
        if start:
            segment = self._jumping(start, recorded, skipped)
            played = list(enumerate(segment.order, first))
        else:
            segment = new_segment(self._tracks[0].rows, None, guard_may_stop=False)
            played = [(number, number) for number in recorded]
            # The script's own loader cannot be made to leave a batch out.
            bypassed = {*bypassed, *skipped}
        segment.interventions = [part for part in change.parts if not isinstance(part, BatchEdit)]
        if since is None:
            since = case.onset if change.at_onset else change.since
        segment.changes_from = max(since or 0, first)
        if bypassed or any(isinstance(part, Drop) for part in change.parts):
            for track in self._tracks:
                edits = ((at, self._edited(track, n, change, n in bypassed)) for at, n in played)
                segment.edited[track.name] = {at: frame for at, frame in edits if frame}
        return segment

    def one_batch(self, start: RestartPoint, frame: Frame) -> Segment:
        order = [self._case.onset] * (1 + SPARE_BATCHES)
        edited = {self._tracks[0].name: {start.batch: frame}}
        return Segment(start.batch, start.state, order, order, edited, changes_from=start.batch)

    def _jumping(self, start: RestartPoint, recorded: list[int], skipped: set[int]) -> Segment:
        case, first = self._case, start.batch
        order = [n for n in recorded if n not in skipped]
        self.has_recycled |= len(order) < case.horizon - first
        healthy = [n for n in case.healthy if n not in skipped] or recorded
        # Past the log's end a schedule may have decayed to nothing, which would cure anything.
        held = recorded[-1] if case.failing is None else case.failure
        segment = new_segment(
            self._tracks[0].rows,
            start,
            continued(order, healthy, first, case.horizon),
            continued(recorded, [held], first, case.horizon),
            guard_may_stop=False,
        )
        segment.rate_factors = self._rest_of_warm_up(first + len(recorded), held)
        return segment

    def _rest_of_warm_up(self, first: int, held: int) -> dict[int, float]:
        """The log has the rates of batches that are no longer kept."""
        rates = [row.lr or 0.0 for row in self._case.rows[held:]]
        if not rates[0] > 0:
            return {}
        highest = list(accumulate(rates, max))
        return {
            batch: highest[min(batch - held, len(highest) - 1)] / rates[0]
            for batch in range(first, self._case.horizon + 1)
        }

    def _edited(
        self, track: Track, number: int, change: Intervention, bypass: bool
    ) -> Frame | None:
        """The recorded batch as the change leaves it. None if that is as it was."""
        leads = track is self._tracks[0]
        read = self._case.frame if leads else track.batch
        frame = read(number)
        everything, dropped = set(range(batches.size(frame))), set[int]()
        for drop in (part for part in change.parts if isinstance(part, Drop)):
            # Positions are those in the leading rank's batches.
            positions = drop.positions_in(number if leads else None, batches.sources(frame))
            dropped |= everything if positions and drop.whole_batch else positions
        if bypass or (dropped and dropped >= everything):
            other = next((n for n in self._case.healthy if n not in skipped_batches(change)), None)
            return None if other is None else batches.with_data_of(frame, read(other))
        return batches.keeping(frame, everything - dropped) if dropped else None


def skipped_batches(change: Intervention) -> set[int]:
    return {n for part in change.parts if isinstance(part, SkipBatches) for n in part.batches}
