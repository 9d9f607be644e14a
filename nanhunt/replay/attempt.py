"""One replay by one route, checked against the log as it goes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, takewhile

from nanhunt.model.messages import Segment, Stop
from nanhunt.model.recording import Ending
from nanhunt.model.row import ReplayedRow, Row
from nanhunt.model.terms import Fidelity, Route
from nanhunt.model.trace import Fault, Trace
from nanhunt.replay.comparison import HASHES, Difference, difference, is_identical
from nanhunt.replay.driver import Driver, PlayerFault
from nanhunt.replay.noise import Noise, Trials
from nanhunt.replay.restart_points import RestartPoint
from nanhunt.runs.track import Track
from nanhunt.timeline.breakage import final_breakage
from nanhunt.timeline.recorded import log_of_rows

logger = logging.getLogger(__name__)
Progress = Callable[[str], None]
# These depend on the other ranks of a job.
_SHARED = ("grad_norm", "grad_max", "param_norm", "spoiled")


@dataclass(frozen=True)
class Window:
    first: int
    last: int
    onset: int | None
    # The batch to trace.
    failing: int | None
    # Trace what the script does after the last batch as well.
    until_exit: bool = False
    # Trace from this batch on, and stop wherever the replay itself fails.
    follow_from: int | None = None
    compares: bool = False
    stop: Stop | None = None


@dataclass
class Attempt:
    restart: RestartPoint | None
    window: Window
    rows: list[ReplayedRow] = field(default_factory=list)
    # For each track, what tracing the failing batch found.
    traces: list[Trace] = field(default_factory=list)
    identical: bool = True
    mismatch: Difference | None = None
    # Why it did not reach the end of its window.
    problem: str | None = None
    output: str = ""
    # A bug in the player or in the tracer.
    fault: Fault | None = None
    # It failed at another batch than the recording, by noise or since a jump moved periodic work.
    shifted: bool = False
    # Whether its first difference from the log was a small one.
    drifted: bool = False
    # From this batch on its figures are its own, by noise.
    strayed: int | None = None
    # Only where the run is not repeatable bit for bit.
    trials: Trials | None = None

    @property
    def failure(self) -> str:
        return f"{self.problem}" + f" Its last output:\n{self.output}" * bool(self.output)

    @property
    def route(self) -> Route:
        return Route.JUMP if self.restart else Route.SEED

    @property
    def matches(self) -> bool:
        return bool(self.rows) and self.mismatch is None and self.problem is None

    @property
    def fidelity(self) -> Fidelity:
        if not self.matches:
            return Fidelity.DIFFERS
        return Fidelity.EXACT if self.identical else Fidelity.CLOSE

    @property
    def failing(self) -> int | None:
        """Where the replay itself broke for good."""
        if self.rows and self.rows[-1].is_broken and not self.shifted:
            breakage = final_breakage(log_of_rows(self.rows))
            return breakage.step if breakage else self.rows[-1].batch
        return self.window.failing if any(t.origin for t in self.traces) else None

    def play(
        self,
        driver: Driver,
        tracks: list[Track],
        progress: Progress,
        *,
        stop_at_mismatch: bool = False,
    ) -> None:
        """The first track leads. Rows stay here even if time runs out."""
        segment, last = self._segment(tracks[0]), self.window.last
        logger.info("replaying batches %d to %d by the %s route", segment.first, last, self.route)
        progress(f"starting the script, to replay batches {segment.first} to {last}")
        try:
            for rows in (batches := driver.play(segment)):
                number = rows[0].batch
                progress(f"replaying batch {number} of {segment.first} to {last}")
                self.rows.append(replace(rows[0], trace=None))
                self._keep([row.trace for row in rows])
                ignored: tuple[str, ...] = _SHARED if driver.alone else ()
                # The last was measured at the script's exit, perhaps with other weights loaded.
                ignored += ("param_norm",) * (number == len(tracks[0].rows) - 1)
                # In its first batch the recorder had yet to learn what the script's data is.
                ignored += HASHES * (number == 0 and self.restart is not None)
                if number < len(tracks[0].rows):
                    self._check(
                        tracks[0].rows[number], rows[0], ignored, traced=number in segment.trace
                    )
                if self._is_cut_off(rows[0], tracks[0]):
                    self._died(driver, number, traced=number in segment.trace)
                    return
                if number >= last and segment.until_exit and next(batches, None) is None:
                    self._keep([driver.ending.trace] if driver.ending else [])
                if (
                    number >= last
                    or (self.mismatch and stop_at_mismatch)
                    or (segment.follows and self.traces)
                ):
                    return
            reached = f"after batch {self.rows[-1].batch}" if self.rows else "before any batch"
            self.problem = f"the script {_how_it_ended(driver.ending)} {reached}.{driver.blame()}"
            self.output = driver.output_tail()
        except PlayerFault as error:
            self.problem = str(error)
            self.fault = error.fault if error.fault.traceback else None

    def shift_to(self, failing: int) -> None:
        """Report its failure at the recorded batch."""
        own, self.shifted = self.failing or failing, True
        for origin in filter(None, (trace.origin for trace in self.traces)):
            origin.batch += failing - own

    def allow_for(self, noise: Noise, *, failed: bool) -> None:
        """From the onset on noise decides the figures, so only failing again counts there."""
        onset = self.window.onset
        late = self.mismatch and onset is not None and self.mismatch.batch >= onset
        same_end = self.failing is not None or (
            self.window.failing is None and (failed or onset is None)
        )
        if self.mismatch and same_end and (late or noise.explains(self.mismatch)):
            self.strayed, self.mismatch = self.mismatch.batch, None
        self.identical = False

    def _is_cut_off(self, row: Row, track: Track) -> bool:
        differs_first = self.mismatch is not None and self.mismatch.batch == row.batch
        return differs_first and row.partial and not track.rows[row.batch].partial

    def _died(self, driver: Driver, number: int, *, traced: bool) -> None:
        """In a batch that the recording got through, so its figures show nothing."""
        driver.let_end()
        tracing = ", while nanhunt was tracing its ops" * traced
        self.problem = f"the script {_how_it_ended(driver.ending)} in batch {number}{tracing}."
        self.problem += driver.blame()
        self.mismatch, self.output = None, driver.output_tail()

    def _keep(self, traces: list[Trace | None]) -> None:
        self.traces = list(filter(None, traces)) or self.traces
        self.fault = next((trace.fault for trace in self.traces if trace.fault), None)

    def _segment(self, track: Track) -> Segment:
        window, restart = self.window, self.restart
        first = restart.batch if restart else 0
        segment = Segment(first, detail_from=window.first - 2)
        segment.until_exit, segment.compares = window.until_exit, window.compares
        segment.stop = window.stop
        if window.failing is not None:
            segment.trace = list(range(max(window.failing - 1, first), window.failing + 1))
        if window.follow_from is not None:
            segment.trace = list(range(max(window.follow_from, first), window.last + 1))
            segment.follows = True
        if restart and (window.follow_from is not None or window.stop):
            # Past the log's end, on the batches that led up to it.
            kept = list(takewhile(track.kept.__contains__, range(first, len(track.rows))))
            more = window.last + 3 - first - len(kept)
            segment.restart = restart.state
            segment.order = kept + list(islice(cycle(kept[:-1] or kept), max(more, 0)))
            segment.settings = kept + kept[-1:] * more
        elif restart:
            # A little more, for a loader that fetches ahead.
            ahead = [n for n in (window.last + 1, window.last + 2) if track.keeps(window.last, n)]
            segment.restart = restart.state
            segment.order = segment.settings = [*range(first, window.last + 1), *ahead]
        repeat_guard(segment, track.rows, stop_too=True)
        return segment

    def _check(
        self, recorded: Row, replayed: Row, ignored: tuple[str, ...], *, traced: bool
    ) -> None:
        if recorded.damaged:
            return
        onset = self.window.onset
        after_onset = onset is not None and replayed.batch >= onset
        found = difference(recorded, replayed, ignored, after_onset=after_onset)
        self.mismatch = self.mismatch or found
        # Tracing can change low bits, so an untraced batch is the better witness.
        witnessed = traced and len(self.rows) > 2
        if self.identical and not (witnessed or is_identical(recorded, replayed, ignored)):
            self.identical, self.drifted = False, found is None


def repeat_guard(segment: Segment, rows: list[Row], *, stop_too: bool) -> None:
    """Have the player do what the recording's guard did."""
    sources = segment.order if segment.restart else range(len(rows))
    for number, row in enumerate((rows[source] for source in sources), segment.first):
        if row.guard and row.dropped and (stop_too or row.guard != "stop"):
            segment.guarded[number] = (row.guard, row.dropped)
        if row.guard == "rewind" and number == row.batch:
            segment.rewinds.append(number + 1)
        if row.rate_factor:
            segment.guard_factors[number] = row.rate_factor


def _how_it_ended(ending: Ending | None) -> str:
    return f"raised {ending.error}" if ending and ending.error else "ended"
