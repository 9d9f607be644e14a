"""Replay a recorded run by the best route that there is."""

import logging
import time
from dataclasses import replace

from nanhunt.errors import NanhuntError
from nanhunt.model.row import is_finite
from nanhunt.model.terms import Phase, Verdict
from nanhunt.model.trace import PathStep, Trace
from nanhunt.record.recording import require_batches
from nanhunt.replay import notes, ranks
from nanhunt.replay.attempt import Attempt, Progress, Window
from nanhunt.replay.conclusion import conclude, may_have_seen_nan
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.driver import Driver, OutOfTime
from nanhunt.replay.layers import gradients_at
from nanhunt.replay.noise import Noise, Trials
from nanhunt.replay.request import Request
from nanhunt.replay.restart_points import RestartPoint, RestartPoints
from nanhunt.replay.safe_checkpoint import offer_checkpoint
from nanhunt.replay.window import choose_window
from nanhunt.runs.run import Run
from nanhunt.runs.track import Track
from nanhunt.sandbox.sandbox import Sandbox
from nanhunt.timeline.judge import onset_before
from nanhunt.timeline.of_run import choose_tracks
from nanhunt.timeline.recorded import log_of_rows
from nanhunt.timeline.trends import find_trends
from nanhunt.units import duration

logger = logging.getLogger(__name__)
_LONGEST_SEED_ROUTE, _QUICK_SEED_ROUTE = 600, 30
# Under noise: how many batches before its recorded one a failure is traced, and how many after.
_FOLLOWED, _LATE_FAILURE = 24, 100
_MOST_TRIES = 4


class Replay:
    def __init__(
        self, run: Run, request: Request, sandbox: Sandbox, progress: Progress, announce: Progress
    ) -> None:
        require_batches(run)
        self._run, self._request, self._progress, self._announce = run, request, progress, announce
        if run.manifest.command is None:
            raise NanhuntError(
                f"run {run.name} was made by nanhunt.watch(), so it has no command to replay. "
                "`nanhunt timeline` reads its log; for a replay, put the training in a script and "
                "run `nanhunt hunt -- python train.py`."
            )
        self._job, judged = choose_tracks(run)
        self._tracks = ranks.ranks_to_play(run, self._job, request.rank)
        self._found = Diagnosis(
            run, self._tracks, judged.verdict, judged.onset_batch, judged.failing
        )
        self._found.suspect_rank = self._job[0].process.rank
        self._found.judged = judged
        self._found.notes += (c.describe(f"batch {c.step}") for c in judged.task_changes[-3:])
        request.check(self._tracks[0])
        self.restarts = RestartPoints(self._tracks, sandbox.folder, request.checkpoints)
        self._driver = Driver(
            run,
            self._tracks,
            sandbox,
            self._found.cost,
            device=request.device,
            deadline=request.deadline,
            in_step=self._found.failed_between_updates,
        )

    def diagnose(self) -> Diagnosis:
        found, track, began = self._found, self._tracks[0], time.monotonic()
        found.notes += notes.on_recording(track, self._run.manifest)
        found.notes += notes.on_start(self._run) + notes.on_damage(track)
        window = choose_window(found, self._request, self.restarts)
        try:
            if reason := ranks.obstacle(self._tracks) or self._replay(window):
                found.attempt = None
                found.notes.append(f"This diagnosis comes from the recorded log alone: {reason}")
            else:
                conclude(found, window, self._request.to_batch)
                self._find_entry()
                if found.alone:
                    found.notes.append(ranks.on_rank_alone(found, self._job[0]))
        except (OutOfTime, KeyboardInterrupt):
            found.verdict = Verdict.INCONCLUSIVE
            found.notes.append("The replay was stopped before it had finished.")
            if found.attempt and not found.attempt.rows:
                found.attempt = None
        finally:
            self._driver.close()
            found.cost.seconds += time.monotonic() - began
        if found.onset is not None:
            found.layers = gradients_at(found.track, found.onset, self._shards())
            found.trends = find_trends(found.track.gauges, found.calm_until)
            offer_checkpoint(found, found.onset)
        elif found.verdict == Verdict.HEALTHY:
            found.notes += notes.on_healthy_run(track)
        return found

    def _find_entry(self) -> None:
        """Only now, since tracing may change the low bits of what follows."""
        found, origin, attempt = self._found, self._found.origin, self._found.attempt
        if origin and found.onset == found.failing:
            found.entry = PathStep(
                origin.phase, origin.module, origin.op or "", origin.file, origin.line
            )
        elif found.onset is not None and attempt and attempt.matches:
            restart = self.restarts.near(max(found.onset - 1, 0), found.onset, through=found.onset)
            window = Window(found.onset, found.onset, found.onset, found.onset, compares=True)
            by_seed = [None] * (found.track.rows[found.onset].time < _QUICK_SEED_ROUTE)
            for route in [restart, *by_seed] if restart else by_seed:
                (traced := Attempt(route, window)).play(self._driver, self._tracks, self._progress)
                if traced.matches or found.is_noisy:
                    entries = zip(self._tracks, traced.traces, strict=False)
                    found.entry = next(
                        (t.entry for track, t in entries if track is found.track), None
                    )
                    return

    def _shards(self) -> list[Track]:
        return self._job if self._job[0].process.sharded else []

    def _replay(self, window: Window) -> str | None:
        """Leave the better route's attempt in the diagnosis. For a job, say why there is none."""
        found, request, alone = self._found, self._request, self._found.alone
        seed_only = request.from_batch == 0
        # One batch earlier where that is possible, as the healthy one to compare a trace with.
        latest = min(
            window.first, window.first if window.failing is None else max(window.failing - 1, 0)
        )
        restart = None
        if not seed_only:
            fixed = request.from_batch is not None or window.onset is None
            limit = (
                window.first if fixed else min(max(window.first, window.onset or 0), window.last)
            )
            restart = self.restarts.near(latest, limit, through=window.last)
            window = replace(window, first=max(window.first, restart.batch if restart else 0))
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
            stop_early = bool(attempts) and not attempts[-1].trials
            attempt = self._play(route, window, stop_early=stop_early)
            attempts.append(attempt if alone else self._allowing_for_noise(attempt))
            if attempts[-1].trials and attempts[-1].trials.failed:
                attempts = attempts[-1:]
            if _is_conclusive(attempts[-1], found):
                break
        found.attempt = best = max(attempts, key=lambda each: _merit(each, found))
        if best.trials:
            found.notes.append(notes.on_noise(best))
        for fault in dict.fromkeys(each.fault for each in attempts if each.fault):
            found.notes.append(notes.on_own_fault(self._run, fault))
        if not best.rows and best.fault:
            if found.verdict == Verdict.HEALTHY:
                found.verdict = Verdict.INCONCLUSIVE
            return "the replay stopped before its first batch."
        if not best.rows and len(self._job) > 1 and found.onset is not None:
            hint = "" if alone or self._shards() else " `replay --rank R` needs only one process."
            return f"the job could not be replayed here.{hint} In the attempt, {best.failure}"
        if not best.rows:
            raise NanhuntError(f"the run could not be replayed: {best.failure}")
        for attempt in [] if alone else attempts:
            if not (attempt.matches or attempt.fault or attempt.trials) and (
                attempt is best or best.matches
            ):
                now, by_seed = self._driver.process, best.matches and not best.restart
                note = notes.on_mismatch(attempt, found.track, now, seed_matches=by_seed)
                found.notes.append(note)
        if best.fault or best.trials:
            return None
        periodic = best.failing is not None and found.track.rows[best.failing].state_was_checked
        if _may_be_shifted(best, found) and (
            periodic or (found.failed_between_updates and best.failing)
        ):
            found.notes.append(
                f"The replay failed at batch {best.failing}, since a jump shifts the script's own "
                "periodic work. The batch that is reported is the recorded one."
            )
            best.traces = self._retraced(best)
            best.shift_to(window.failing or 0)
        elif window.failing is not None and best.failing not in (None, window.failing):
            best.traces = self._retraced(best)
        elif best.failing is None and window.failing == len(found.track.rows) - 1:
            # It may have given up after its epoch, which only its own loader ends there.
            suspect = (may_have_seen_nan(found) or found.failed_between_updates) and not alone
            if suspect and self._seed_is_affordable(window, only=False):
                self._play(None, replace(window, until_exit=True))
        return None

    def _allowing_for_noise(self, first: Attempt) -> Attempt:
        """If it drifted and a second replay differs from it too, the best of a few tries."""
        window = first.window
        if not first.drifted or first.fault or (first.matches and window.onset is None):
            return first
        if window.failing is not None and self._request.to_batch is None:
            early = min(window.failing, first.failing or window.failing) - _FOLLOWED
            start = max(early, (window.onset or 0) - _FOLLOWED // 2)
            window = replace(window, last=window.failing + _LATE_FAILURE, follow_from=start)
        tries = [first, self._play(first.restart, window)]
        if not (noise := Noise(first.rows, tries[1].rows)):
            return first
        while (
            window.follow_from is not None
            and len(tries) < _MOST_TRIES
            and not any(map(_has_origin, tries))
        ):
            tries.append(self._play(first.restart, window))
        trials = Trials()
        for each in tries:
            failed = _has_failed(each)
            each.trials = trials
            each.allow_for(noise, failed=failed)
            trials.add(failed=failed)
        best = max(tries, key=lambda each: (_has_origin(each), each.matches))
        if window.failing is not None and _has_origin(best):
            best.shift_to(window.failing)
        return best

    def _retraced(self, attempt: Attempt) -> list[Trace]:
        """At the batch in which the replay itself failed."""
        failing = attempt.failing or 0
        window = replace(attempt.window, last=failing, failing=failing)
        traces = self._play(
            attempt.restart, replace(window, first=min(window.first, failing))
        ).traces
        self._found.attempt = attempt
        return traces

    def _play(
        self, restart: RestartPoint | None, window: Window, *, stop_early: bool = False
    ) -> Attempt:
        self._driver.close()
        self._found.attempt = attempt = Attempt(restart, window)
        attempt.play(
            self._driver,
            self._tracks,
            self._progress,
            stop_at_mismatch=stop_early,
        )
        logger.info("the replay %s", attempt.mismatch or attempt.problem or "matches the log")
        wanted, used = self._request.device, self._driver.process and self._driver.process.device
        if wanted and used and not used.startswith(wanted.partition(":")[0]):
            raise NanhuntError(
                f"--device {wanted} was asked for, but the script ran on {used}. It must choose "
                "CUDA when that is available, and a GPU must be visible."
            )
        return attempt

    def _seed_is_affordable(self, window: Window, *, only: bool) -> bool:
        seconds = self._tracks[0].rows[window.last].time
        cost = f"Replaying from the seed up to batch {window.last} takes about {duration(seconds)}"
        if seconds <= _LONGEST_SEED_ROUTE or self._request.from_batch == 0:
            self._announce(f"{cost}, plus the script's start.")
            return True
        advice = f"{cost}; `nanhunt replay {self._run.name} --from-batch 0` does it."
        if only:
            raise NanhuntError(f"no restart point is kept for batch {window.first}. {advice}")
        self._found.notes.append(advice)
        return False


def _has_origin(attempt: Attempt) -> bool:
    """A trace that began after the replay's failure finds only what that has left behind."""
    origins = [trace.origin for trace in attempt.traces if trace.origin]
    return any(
        origin.batch == 0 or origin.phase != Phase.INITIAL for origin in origins
    ) and not any(
        row.is_broken and not row.is_routine_skip and row.batch < origins[0].batch
        for row in attempt.rows
    )


def _has_failed(attempt: Attempt) -> bool:
    if attempt.failing is not None or not attempt.rows:
        return attempt.failing is not None
    # The start of a slow divergence is too short to judge, but it is the log's own.
    if attempt.matches and attempt.window.onset is not None and attempt.window.failing is None:
        return True
    return (
        onset_before(log_of_rows(attempt.rows), attempt.rows[-1].batch + 1)
        <= attempt.rows[-1].batch
    )


def _is_conclusive(attempt: Attempt, found: Diagnosis) -> bool:
    """Whether the other route has nothing to add."""
    if attempt.trials:
        return attempt.matches or attempt.trials.failed > 0 or attempt.window.onset is None
    return attempt.matches and not _may_be_shifted(attempt, found)


def _may_be_shifted(attempt: Attempt, found: Diagnosis) -> bool:
    """After a jump, the script's own counters run an EMA or a validation at other batches."""
    if attempt.restart is None or found.failing is None or attempt.window.failing is None:
        return False
    row = found.track.rows[found.failing]
    outside_training = is_finite(row.loss) and is_finite(row.grad_norm) and not row.partial
    by_update = row.spoiled is not None and row.spoiled.kind == "optimizer"
    return outside_training and not by_update and attempt.failing != attempt.window.failing


def _merit(attempt: Attempt, found: Diagnosis) -> tuple[bool, bool, bool, int]:
    reached = attempt.mismatch.batch if attempt.mismatch else len(attempt.rows) - 1
    in_place = not _may_be_shifted(attempt, found)
    # Of two that differ at the same batch, the seed's says more: it has no state to miss.
    return (
        attempt.matches,
        in_place,
        attempt.failing is not None,
        2 * reached + (not attempt.restart),
    )
