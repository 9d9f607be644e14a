"""Runs experiments: rewinds one launched script, and launches again only when it must."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from nanhunt.hunt import batches
from nanhunt.hunt.case import Case
from nanhunt.hunt.experiments import UNCHANGED, Change, Outcome
from nanhunt.hunt.survival import Survival
from nanhunt.model.drift import Gauges
from nanhunt.model.frame import Frame
from nanhunt.model.messages import OpSite, SavedState, Segment, Settings
from nanhunt.model.recording import Ending
from nanhunt.model.row import ReplayedRow, Row, is_finite
from nanhunt.model.terms import Phase, Verdict
from nanhunt.model.trace import Origin
from nanhunt.replay.attempt import Progress, repeat_guard
from nanhunt.replay.comparison import HASHES, TOLERANCES, difference, is_close
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.driver import Driver, PlayerFault
from nanhunt.replay.noise import Trials
from nanhunt.replay.restart_points import RestartPoint, RestartPoints
from nanhunt.runs.track import Track
from nanhunt.sandbox.sandbox import Sandbox
from nanhunt.timeline.endings import is_same_death, may_be_numerical
from nanhunt.timeline.judge import onset_before
from nanhunt.timeline.recorded import log_of_rows

logger = logging.getLogger(__name__)
_RUN_UP = 16
_SURE = 24
# Experiments that cannot change the cause may each take so many seconds, and so many in all.
_SPARE_SECONDS_EACH, _SPARE_SECONDS = 30, 90
_TRIALS = 3
_MOST_GAUGED_STATES = 5
# How many batches further back an experiment may begin, to catch a drift early.
_LONGEST_HEAD_START = 500
_PATIENCE_SECONDS = 600
_WORTH_SECONDS = 10


class ScriptLab:
    def __init__(
        self,
        found: Diagnosis,
        restarts: RestartPoints,
        sandbox: Sandbox,
        progress: Progress,
        deadline: float | None = None,
        first: int | None = None,
    ) -> None:
        self.found, self.track = found, found.track
        self._sandbox, self._progress, self._deadline = sandbox, progress, deadline
        self.case = case = Case.of(found)
        self.onset, self.failure, self.horizon = case.onset, case.failure, case.horizon
        self._restarts = restarts
        wanted, latest = (
            (max(self.onset - _RUN_UP, 0), self.onset) if first is None else (first, first)
        )
        # None: every experiment is a launch of its own, on the script's own data.
        self.start: RestartPoint | None = restarts.near(wanted, latest, through=self.failure)
        self._at_onset: RestartPoint | None = None
        self._is_free_to_move = first is None
        self._driver = self._new_driver()
        self._earlier_launches = 0
        self._recycled = False
        self._strayed = False
        self._sparing_since: float | None = None
        # Those of the unchanged run, by batch.
        self._first_rows: dict[int, Row] = {}

    @property
    def first_batch(self) -> int | None:
        return self.start.batch if self.start else None

    @property
    def launches(self) -> int:
        return self._earlier_launches + self._driver.launches

    @property
    def can_spare_one(self) -> bool:
        self._sparing_since = self._sparing_since or time.monotonic()
        brief = time.monotonic() - self._sparing_since < _SPARE_SECONDS
        quick = brief and self.seconds_each < _SPARE_SECONDS_EACH
        return self.start is not None and (quick or self._deadline is not None)

    @property
    def seconds_each(self) -> float:
        pace = self.case.rows[self.failure].time / (self.failure + 1)
        starting = (
            0 if self.start else self._driver.seconds_starting / max(self._driver.launches, 1)
        )
        trials = _TRIALS if self.found.is_noisy else 1
        return trials * (starting + pace * (self.horizon - (self.first_batch or 0)))

    @property
    def is_too_slow(self) -> bool:
        seconds = self.track.rows[self.failure].time
        return self.start is None and self._deadline is None and seconds > _PATIENCE_SECONDS

    def close(self) -> None:
        self._driver.close()

    def reproduce(self) -> Outcome:
        """If rewinding does not give the recorded run, use the seed."""
        control = self.run(UNCHANGED, must_fail=True)
        if (control.survived is not False or self._strayed) and self.start is not None:
            self.close()
            self._earlier_launches, self.start, self._at_onset = self.launches, None, None
            self._driver, self._strayed = self._new_driver(), False
            control = self.run(UNCHANGED, must_fail=True)
        return control

    def run(self, change: Change, *, since: int | None = None, must_fail: bool = False) -> Outcome:
        if self.is_too_slow:
            return Outcome(change, 0, remark="needs a long rerun from the seed: give --max-time")
        outcomes = [self._run_once(change, since)]
        if self.found.is_noisy and outcomes[0].survived is not None:
            while len(outcomes) < _TRIALS and (must_fail or outcomes[-1].survived):
                outcomes.append(self._run_once(change, since))
            failures = [each for each in outcomes if each.survived is False]
            failed = len(failures) > (len(outcomes) // 2 if must_fail else 0)
            chosen = failures[0] if failed else next(o for o in outcomes if o.survived is not False)
            return replace(chosen, trials=Trials(len(outcomes), len(failures)))
        return outcomes[0]

    def trace(self, change: Change, batch: int) -> Origin | None:
        segment = self._segment(self._start_for(change), change, None)
        segment.trace = [n for n in (batch - 1, batch) if n >= segment.first]
        row = next((row for row in self._play(segment) if row.batch == batch), None)
        return row.trace.origin if row and row.trace else None

    def gauge(self) -> list[Gauges]:
        earlier = [n for n in self.case.healthy if n < self.onset] or sorted(self.case.kept)
        if self.start is None or not earlier:
            return []
        shared = set.intersection(*(set(track.snapshots) for track in self.found.tracks))
        numbers = sorted(n for n in shared if n <= self.case.calm_until)
        chosen = np.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_GAUGED_STATES - 1))
        starts = [RestartPoint(SavedState("snapshot", numbers[round(n)])) for n in chosen]
        readings = []
        for start in {
            each.batch: each for each in filter(None, [*starts, self._at_onset])
        }.values():
            segment = self._one_batch(start, self.case.frame(earlier[-1]))
            segment.gauged = True
            if rows := next(self._driver.play(segment), None):
                readings.append(Gauges(start.batch, rows[0].gauges))
        return readings

    def _run_once(self, change: Change, since: int | None, *, fresh: bool = False) -> Outcome:
        start = self._start_for(change)
        segment = self._segment(start, change, since)
        outcome, rows = Outcome(change, segment.changes_from), []
        early = change.since is not None and since is None
        healthy_until = min(self.onset, segment.changes_from) if early else self.onset
        survival = Survival(self.case.rows, healthy_until, adversarial=self.case.is_adversarial)
        try:
            for row in self._play(segment):
                rows.append(row)
                self._progress(f"experiment: {change.label}, batch {row.batch} of {self.horizon}")
                if len(rows) == 1 and not fresh and self._has_leaked(segment, change, row):
                    self._driver.close()
                    return self._run_once(change, since, fresh=True)
                if row.batch == self.onset and row.cut_short:
                    outcome.remark = "could not be tried: the script's own batch was too short"
                    break
                if change == UNCHANGED and self._strays(row):
                    self._strayed = True
                    outcome.remark = f"could not be tried: it leaves the recording at {row.batch}"
                    break
                if change == UNCHANGED and start:
                    self._leave_restart_point(row.batch + 1, start)
                if death := survival.death(rows) or self._diverged_again(change, rows, survival):
                    outcome.survived, outcome.remark = False, death
                if death or row.batch >= self.horizon:
                    break
        except PlayerFault as error:
            if error.fault.traceback:
                raise
            outcome.remark = f"could not be tried: {error}"
        if rows and rows[-1].unapplied:
            outcome.survived, outcome.remark = None, "could not be tried: the op did not run"
        outcome.losses = [*[None] * segment.first, *(row.loss for row in rows)]
        if rows:
            outcome.batches = max(rows[-1].batch - self.onset, 0)
        if not outcome.remark:
            self._judge_ending(outcome, rows, survival)
        if outcome.survived is False and rows:
            outcome.struck_at = self._struck_later(rows)
        logger.info("%s, from %d: %s", change.label, outcome.first, outcome.remark or "survived")
        return outcome

    def _start_for(self, change: Change) -> RestartPoint | None:
        if change.since is not None and self.start and change.since < self.start.batch:
            earliest = max(change.since, self.start.batch - _LONGEST_HEAD_START)
            wanted = range(earliest, self.start.batch, _RUN_UP)
            starts = (self._restarts.before(batch, through=self.failure) for batch in wanted)
            return next(filter(None, starts), self.start)
        data_only = not change.settings and change != UNCHANGED and not change.skip
        return (data_only and self._at_onset) or self.start

    def _has_leaked(self, segment: Segment, change: Change, row: ReplayedRow) -> bool:
        """What an earlier experiment left in the script's variables shows in the first loss."""
        edited = any(segment.first in each for each in segment.edited.values()) or change.skip
        changed = change.settings.changes_forward and segment.changes_from <= segment.first
        known = self._first_rows.get(row.batch)
        if not (segment.restart and known) or edited or row.cut_short:
            return False
        if changed:
            return is_finite(known.loss) and not is_finite(row.loss)
        return not is_close(known.loss, row.loss, TOLERANCES["loss"])

    def _struck_later(self, rows: Sequence[Row]) -> int | None:
        """The batch of a sudden failure, well after the recorded one."""
        broken = next((row.batch for row in rows if row.is_broken or row.partial), None)
        if broken is None or broken <= self.failure + 1:
            return None
        return broken if onset_before(log_of_rows(rows), broken) == broken else None

    def try_batch(
        self,
        frame: Frame,
        *,
        early: bool = False,
        traced: bool = False,
        settings: Settings | None = None,
    ) -> ReplayedRow | None:
        start = self.start if early or not self._at_onset else self._at_onset
        assert start is not None
        segment = self._one_batch(start, frame)
        segment.trace, segment.changes = [start.batch] * traced, settings or Settings()
        origin = self.case.born_in(Phase.FORWARD)
        if self.found.crashed and origin and origin.output is not None and not traced:
            # The script would die of each NaN, and cost a launch each time.
            segment.changes = replace(segment.changes, zeroed_op=OpSite.of(origin))
        rows = next(self._driver.play(segment), None)
        if rows and rows[0].cut_short:
            rows = next(self._driver.play(segment), None)
        return None if not rows or rows[0].partial else rows[0]

    def _one_batch(self, start: RestartPoint, frame: Frame) -> Segment:
        order = [self.onset] * 3
        edited = {self.track.name: {start.batch: frame}}
        return Segment(start.batch, start.state, order, order, edited, changes_from=start.batch)

    def method(self) -> list[str]:
        alone = [f"The experiments ran on rank {self.track.process.rank} alone."] * self.found.alone
        if self.start is None:
            return [*alone, "Only the seed route works here, so fewer experiments were run."]
        recycled = ", on recycled healthy batches past the log's end" * self._recycled
        span = f"from batch {self.start.batch} to batch {self.horizon}"
        return [*alone, f"Experiments ran {span}{recycled}."]

    @property
    def can_try_batches(self) -> bool:
        return bool(self._at_onset or (self.start and self.start.batch == self.onset))

    def _leave_restart_point(self, batch: int, start: RestartPoint) -> None:
        """At the onset, and at the run-up to it if a large model's snapshot is far behind."""
        if batch == self.onset:
            self._at_onset = self._stash(batch)
        elif batch == self.onset - _RUN_UP and self._is_free_to_move:
            saving = self.track.rows[batch].time - self.track.rows[start.batch].time
            self.start = (saving > _WORTH_SECONDS and self._stash(batch)) or start

    def _stash(self, batch: int) -> RestartPoint | None:
        stash = self._driver.stash(self._sandbox.folder / f"{self.found.run.name}-{batch}", batch)
        return RestartPoint(stash) if stash else None

    def _strays(self, row: ReplayedRow) -> bool:
        """An experiment proves nothing unless its control is the recorded run."""
        self._first_rows[row.batch] = row
        noisy = self.found.is_noisy or self.found.alone or not self.case.reproduced
        if (
            noisy
            or row.batch > self.failure
            or row.cut_short
            or (recorded := self.track.rows[row.batch]).damaged
        ):
            return False
        # A rewound script does its periodic work at other batches.
        ignored = (*HASHES, "spoiled", "param_norm")
        return bool(difference(recorded, row, ignored, after_onset=row.batch >= self.onset))

    def _diverged_again(
        self, change: Change, rows: Sequence[Row], survival: Survival
    ) -> str | None:
        """The log already shows that the unchanged run never recovers."""
        known = change == UNCHANGED and self.found.verdict == Verdict.DIVERGED
        if known and rows[-1].batch == self.onset + _SURE and not survival.still_learns(rows):
            return f"diverged at {self.onset}"
        return None

    def _died_as_recorded(self) -> bool:
        then, now = self.track.process.ending, self._driver.ending
        return bool(then and now and is_same_death(then, now))

    def _judge_ending(self, outcome: Outcome, rows: Sequence[Row], survival: Survival) -> None:
        last = rows[-1].batch if rows else -1
        if rows and (rows[-1].partial or rows[-1].is_broken) and last < self.horizon:
            self._driver.let_end()
            ending = self._driver.ending or Ending()
            # Without an exception, only a script that gave up in the recording can have done so.
            gave_up = (
                self._driver.ending is not None and not (self.track.process.ending or ending).error
            )
            numeric = may_be_numerical(ending) if ending.error else gave_up
            if rows[-1].is_broken or (last >= self.onset and (numeric or self._died_as_recorded())):
                outcome.survived, outcome.remark = False, f"the script stopped at {last}"
            else:
                how = f"raised {ending.error}" if ending.error else "stopped"
                outcome.remark = f"could not be tried: the script {how} at {last}"
                if blame := self._driver.blame():
                    outcome.remark += f".{blame}"
        elif last >= self.failure and self._died_as_recorded():
            outcome.survived, outcome.remark = False, f"the script stopped at {last}"
        elif last <= self.failure:
            outcome.remark = "could not be tried: the script ended too early"
        else:
            outcome.loss = survival.final_loss(rows)
            other_loss = bool(outcome.change.settings.target_range)
            outcome.survived = survival.still_learns(rows, other_loss=other_loss)
            outcome.remark = "" if outcome.survived else "finite, but no longer learning"

    def _play(self, segment: Segment) -> Iterator[ReplayedRow]:
        """When the script's loop runs out, carry the state over to a new launch."""
        while True:
            row = None
            for row, *_ in self._driver.play(segment):
                yield row
                if self._driver.exhausted:
                    break
            if row is None or row.partial or not (segment.restart and self._driver.exhausted):
                return
            if (
                stash := self._driver.stash(self._sandbox.folder / "carried", row.batch + 1)
            ) is None:
                return
            done = row.batch + 1 - segment.first
            order, settings = segment.order[done:], segment.settings[done:]
            segment = replace(
                segment, first=row.batch + 1, restart=stash, order=order, settings=settings
            )

    def _segment(self, start: RestartPoint | None, change: Change, since: int | None) -> Segment:
        first = start.batch if start else 0
        segment = Segment(first, start.state if start else None, changes=change.settings)
        asked = (since, self.onset if change.late else change.since, first)
        segment.changes_from = max(next(batch for batch in asked if batch is not None), first)
        recorded = [n for n in range(first, self.horizon + 3) if n in self.case.kept]
        if start:
            usable = [n for n in self.case.healthy if n not in change.skip] or recorded
            order = [n for n in recorded if n not in change.skip]
            self._recycled |= len(order) < self.horizon - first
            segment.order = order + [
                usable[n % len(usable)] for n in range(self.horizon + 3 - first - len(order))
            ]
            # Past the log's end a schedule may have decayed to nothing, which would cure anything.
            held = self.failure if self.found.failing is not None else recorded[-1]
            segment.settings = recorded + [held] * (len(segment.order) - len(recorded))
            segment.rate_factors = self._rest_of_warm_up(first + len(recorded), held)
        numbered = list(enumerate(segment.order, first)) if start else [(n, n) for n in recorded]
        for track in self.found.tracks:
            edits = ((at, self._edit(track, n, change, live=not start)) for at, n in numbered)
            segment.edited[track.name] = {at: frame for at, frame in edits if frame}
        repeat_guard(segment, self.track.rows, stop_too=False)
        return segment

    def _rest_of_warm_up(self, first: int, held: int) -> dict[int, float]:
        """The log has the rates of batches that are no longer kept."""
        rates = [row.lr or 0.0 for row in self.case.rows[held:]]
        highest = list(accumulate(rates, max))
        return {
            batch: highest[min(batch - held, len(highest) - 1)] / rates[0]
            for batch in (range(first, self.horizon + 1) if rates[0] > 0 else [])
        }

    def _edit(self, track: Track, number: int, change: Change, *, live: bool) -> Frame | None:
        if not (change.samples or change.positions or change.skip or change.bypassed):
            return None
        read = self.case.frame if track is self.track else track.batch
        frame = read(number)
        everything = set(range(batches.size(frame)))
        out = {at for at, source in enumerate(batches.sources(frame)) if source in change.samples}
        out |= set(change.positions) if number == self.onset and track is self.track else set()
        out |= {at for batch, at in change.recurrences if batch == number and track is self.track}
        replaced = number in change.bypassed or (live and number in change.skip)
        if (out and (change.whole_batch or out >= everything)) or replaced:
            other = next((n for n in self.case.healthy if n not in change.skip), None)
            return None if other is None else batches.with_data_of(frame, read(other))
        return batches.keeping(frame, everything - out) if out else None

    def _new_driver(self) -> Driver:
        found, endless = self.found, self.start is not None
        return Driver(
            found.run,
            found.tracks,
            self._sandbox,
            found.cost,
            deadline=self._deadline,
            endless=endless,
            in_step=found.failed_between_updates,
        )
