"""Bracket the trouble in the log, replay it by the best route, and settle the verdict."""

import re
import shlex
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from nanhunt.errors import NanhuntError
from nanhunt.replay import jobs, remarks
from nanhunt.replay.attempts import Attempt, Progress, Window
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.director import Director, OutOfTime
from nanhunt.replay.layers import gradients_at
from nanhunt.replay.recording import require_batches
from nanhunt.replay.restarts import Restart, Restarts
from nanhunt.replay.resuming import latest_checkpoint
from nanhunt.replay.suspects import choose_tracks
from nanhunt.runs.run import Run
from nanhunt.runs.track import Track
from nanhunt.timeline.harm import onset_before
from nanhunt.units import duration

_LONGEST_SEED_ROUTE = 600
_BATCHES_PAST_DIVERGENCE = 12
_HEALTHY_BATCHES = 8
_NUMERIC_WORDS = re.compile(
    r"(?i)(?<![a-z])(nans?|infs?)(?![a-z])|finit|diverg|FloatingPoint|Assertion"
)
_INTERRUPTIONS = [128 + s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)]


@dataclass(frozen=True)
class Request:
    from_batch: int | None = None
    to_batch: int | None = None
    device: str | None = None
    checkpoints: Path | None = None
    deadline: float | None = None
    keep_operands: bool = False
    rank: int | None = None


class Replay:
    def __init__(
        self, run: Run, request: Request, session: Path, progress: Progress, announce: Progress
    ) -> None:
        require_batches(run)
        self._run, self._request, self._progress, self._announce = run, request, progress, announce
        if run.manifest["command"] is None:
            raise NanhuntError(
                f"run {run.name} was made by nanhunt.watch(), so it has no command to replay. "
                "`nanhunt timeline` reads its log; for a replay, put the training in a script and "
                "run `nanhunt hunt -- python train.py`."
            )
        self._job, harm = choose_tracks(run)
        self._tracks = jobs.ranks_to_play(run, self._job, request.rank)
        self._found = Diagnosis(run, self._tracks, harm.verdict, harm.onset, harm.failing)
        self._found.suspect_rank = self._job[0].process["rank"]
        self._check_request()
        self.restarts = Restarts(self._tracks, session, request.checkpoints)
        self._director = Director(
            run, self._tracks, session, device=request.device, deadline=request.deadline
        )
        self._crashed = run.manifest["exit_status"] not in (0, None, *_INTERRUPTIONS)
        self._crashed &= not self._found.stopped_by_guard

    def diagnose(self) -> Diagnosis:
        found, track = self._found, self._tracks[0]
        found.notes += remarks.on_recording(track, self._run.manifest)
        window = self._window()
        try:
            if reason := jobs.obstacle(self._tracks) or self._replay(window):
                found.attempt = None
                found.notes.append(f"This diagnosis comes from the recorded log alone: {reason}")
            else:
                self._settle(window)
        except (OutOfTime, KeyboardInterrupt):
            found.verdict = "inconclusive"
            found.notes.append("The replay was stopped before it had finished.")
            if found.attempt and not found.attempt.rows:
                found.attempt = None
        finally:
            self._director.close()
        if found.onset is not None:
            found.layers = gradients_at(found.track, found.onset, self._shards())
            found.checkpoint = self._checkpoint_before(found.onset)
        elif found.verdict == "healthy":
            found.notes += remarks.on_healthy_run(track)
        return found

    def check_batches(self, flag: str, batches: Iterable[int | None]) -> None:
        last = len(self._tracks[0].rows) - 1
        for batch in batches:
            if batch is not None and not 0 <= batch <= last:
                raise NanhuntError(
                    f"{flag} {batch} is out of range: run {self._run.name} has batches 0 to {last}."
                )

    def _shards(self) -> list[Track]:
        return self._job if self._job[0].process["sharded"] else []

    def _check_request(self) -> None:
        request = self._request
        self.check_batches("--from-batch", [request.from_batch])
        self.check_batches("--to-batch", [request.to_batch])
        if request.to_batch is not None and (request.from_batch or 0) > request.to_batch:
            raise NanhuntError("--from-batch lies after --to-batch. Swap them, or leave one out.")
        kind, _, index = (request.device or "cpu").partition(":")
        if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
            raise NanhuntError(f"--device {request.device} is unknown. Use cpu, cuda or cuda:N.")

    def _window(self) -> Window:
        found, request, rows = self._found, self._request, self._tracks[0].rows
        onset, failing, last = found.onset, found.failing, len(rows) - 1
        # A script that gave up may have seen a NaN that never reached the log.
        if failing is None and (self._crashed or rows[-1].get("partial")):
            failing, onset = last, onset if onset is not None else onset_before(rows, last)
        if failing is not None:
            last = failing
        elif onset is not None:
            last = min(last, onset + _BATCHES_PAST_DIVERGENCE)
        else:
            # A run that was killed may have logged a few batches more than it stored.
            last = min(last, max(self._tracks[0].kept, default=last))
        if request.to_batch is not None and (request.to_batch < last or failing is None):
            last, failing = request.to_batch, None
        first = request.from_batch
        if first is None:
            first = max(min(last - _HEALTHY_BATCHES if onset is None else onset - 1, last), 0)
            # The state is sampled, so it may have been spoiled before the log shows it.
            while (
                failing is not None
                and first
                and rows[failing].get("spoiled")
                and "spoiled" not in rows[first]
            ):
                first -= 1
            if first and not self.restarts.before(first, through=last):
                # The onset may lie too far back to jump to; the log has it all the same.
                later = self.restarts.before(max(last - 1, 0), through=last)
                first = max(later.batch, first) if later else first
        elif found.onset is not None and first > found.onset:
            found.notes.append(
                f"The trouble began earlier than --from-batch {first}: at batch {found.onset}."
            )
        if failing is None and request.to_batch is None:
            last = max(last, first)
        return Window(min(first, last), last, onset, failing)

    def _replay(self, window: Window) -> str | None:
        """Leave the better route's attempt in the diagnosis. For a job, say why there is none."""
        found, request, alone = self._found, self._request, self._director.alone
        seed_only = request.from_batch == 0
        # One batch earlier where that is possible, as the healthy one to compare a trace with.
        latest = min(window.first, max((window.failing or window.first + 1) - 1, 0))
        restart = None
        if not seed_only:
            restart = self.restarts.before(latest, through=window.last)
            restart = restart or self.restarts.before(window.first, through=window.last)
        if alone and request.from_batch is None and window.failing is not None:
            restart = self.restarts.at_brink(window.failing) or restart
            window = replace(window, first=max(window.first, restart.batch if restart else 0))
        if request.checkpoints and not seed_only and not (restart and restart.checkpoint):
            found.notes.append(
                f"No checkpoint in {request.checkpoints} holds this run's weights and optimizer "
                f"state at or before batch {window.first}, so none of them was used."
            )
        routes = (
            [restart, None] if restart and restart.batch else [None, restart][: 1 + bool(restart)]
        )
        attempts: list[Attempt] = []
        for route in [restart] if alone else routes:
            if route is None and not self._seed_is_affordable(window, only=not restart):
                continue
            attempts.append(self._play(route, window, stop_early=bool(attempts)))
            if attempts[-1].matches:
                break
        found.attempt = best = max(attempts, key=_merit)
        if not best.rows and len(self._job) > 1 and found.onset is not None:
            hint = "" if alone or self._shards() else " `replay --rank R` needs only one process."
            return f"the job could not be replayed here.{hint} In the attempt, {best.problem}"
        if not best.rows:
            raise NanhuntError(f"the run could not be replayed: {best.problem}")
        for attempt in [] if alone else attempts:
            if not attempt.matches and (attempt is best or best.matches):
                now, by_seed = self._director.process, best.matches and not best.restart
                found.notes.append(
                    remarks.on_mismatch(attempt, found.track, now, seed_matches=by_seed)
                )
        if window.failing is not None and best.failing not in (None, window.failing):
            again = replace(window, last=best.failing or 0, failing=best.failing)
            retraced = self._play(best.restart, replace(again, first=min(again.first, again.last)))
            best.traces, found.attempt = retraced.traces, best
        elif best.failing is None and self._gave_up_between_epochs(window):
            self._play(None, replace(window, until_exit=True))
        return None

    def _gave_up_between_epochs(self, window: Window) -> bool:
        """Only the script's own loader ends the epoch there, so this needs the seed route."""
        track = self._tracks[0]
        ending = track.process.get("ending") or {}
        numeric = not ending or _NUMERIC_WORDS.search(f"{ending['error']} {ending['message']}")
        at_the_end = self._crashed and window.failing == len(track.rows) - 1
        possible = at_the_end and numeric and not self._director.alone
        return bool(possible) and self._seed_is_affordable(window, only=False)

    def _play(
        self, restart: Restart | None, window: Window, *, stop_early: bool = False
    ) -> Attempt:
        self._found.attempt = attempt = Attempt(restart, window)
        attempt.play(
            self._director,
            self._tracks,
            self._progress,
            stop_at_mismatch=stop_early,
            keep_operands=self._request.keep_operands,
        )
        wanted, used = self._request.device, self._director.process.get("device")
        if wanted and used and not used.startswith(wanted.partition(":")[0]):
            raise NanhuntError(
                f"--device {wanted} was asked for, but the script ran on {used}. It must choose "
                "CUDA when that is available, and a GPU must be visible."
            )
        return attempt

    def _seed_is_affordable(self, window: Window, *, only: bool) -> bool:
        seconds = self._tracks[0].rows[window.last]["time"]
        cost = f"Replaying from the seed up to batch {window.last} takes about {duration(seconds)}"
        if seconds <= _LONGEST_SEED_ROUTE or self._request.from_batch == 0:
            self._announce(f"{cost}, plus the script's start.")
            return True
        advice = f"{cost}; `nanhunt replay {self._run.name} --from-batch 0` does it."
        if only:
            raise NanhuntError(f"no restart point is kept for batch {window.first}. {advice}")
        self._found.notes.append(advice)
        return False

    def _settle(self, window: Window) -> None:
        found, attempt = self._found, self._found.attempt
        assert attempt is not None
        self._adopt_trace(attempt)
        if self._director.alone:
            found.notes.append(jobs.on_rank_alone(found, self._job[0]))
        if found.stopped_by_guard:
            return
        if found.origin and attempt.failing is not None:
            found.verdict, found.failing = "non_finite", attempt.failing
            found.onset = min(window.onset or 0, attempt.failing)
        elif found.verdict == "healthy" and self._crashed and window.failing is not None:
            raise NanhuntError(self._no_numeric_fault())
        stopped_early = window.last < (found.failing or found.onset or len(found.track.rows) - 1)
        if stopped_early and self._request.to_batch is not None:
            seen = found.onset is not None and found.onset <= window.last
            found.verdict, found.onset = "inconclusive", found.onset if seen else None
            found.failing = None
            found.notes.append(f"The replay stopped at batch {window.last}, as --to-batch asked.")
        elif found.verdict == "healthy" and self._is_unfinished():
            found.verdict = "inconclusive"
        elif found.onset is not None and attempt.mismatch and attempt.failing is None:
            rows = attempt.rows
            clean = onset_before([*rows, rows[-1]], len(rows)) == rows[-1]["batch"]
            if attempt.mismatch.batch >= found.onset and clean and not self._director.alone:
                found.verdict = "not_reproduced"

    def _is_unfinished(self) -> bool:
        """Whether nanhunt, not the script, is why the log ends where it does."""
        manifest = self._run.manifest
        cut_off = manifest["protected"] and manifest["exit_status"] == 128 + signal.SIGINT
        return bool(cut_off or self._tracks[0].process.get("stopped"))

    def _adopt_trace(self, attempt: Attempt) -> None:
        """Of a job's ranks, the one in which the value was born, not one that it was sent to."""
        traced = [(t, track) for t, track in zip(attempt.traces, self._tracks, strict=False)]
        born = [pair for pair in traced if pair[0]["origin"]]
        if born:
            phases = ["initial", "input", "forward", "backward", "optimizer", "between"]
            trace, track = min(
                born,
                key=lambda pair: (
                    pair[0]["origin"]["kind"] == "untraced",
                    phases.index(pair[0]["origin"]["phase"]),
                ),
            )
            self._found.trace = trace | {"rank": track.process["rank"]}
            # Otherwise the trouble began earlier, perhaps on another rank.
            if self._found.onset == self._found.failing:
                self._found.tracks = [track, *(each for each in self._tracks if each is not track)]

    def _no_numeric_fault(self) -> str:
        track, manifest = self._tracks[0], self._run.manifest
        ending = track.process.get("ending") or {}
        error = f" ({ending['error']}: {ending['message']})" if ending else ""
        return (
            f"`{shlex.join(manifest['command'])}` failed with status {manifest['exit_status']}"
            f"{error} at batch {len(track.rows) - 1}, with no numeric fault: its loss, gradients "
            "and weights were sound. Its own output says why it failed."
        )

    def _checkpoint_before(self, onset: int) -> Path | None:
        attempt = self._found.attempt
        restart = attempt and attempt.restart
        # A checkpoint that was moved is still known by its content.
        matched = restart.checkpoint if restart and restart.batch <= onset else None
        return latest_checkpoint(self._found, onset) or matched


def _merit(attempt: Attempt) -> tuple[bool, bool, int]:
    reached = attempt.mismatch.batch if attempt.mismatch else len(attempt.rows) - 1
    # Of two that differ at the same batch, the seed's says more: it has no state to miss.
    return (attempt.matches, attempt.failing is not None, 2 * reached + (not attempt.restart))
