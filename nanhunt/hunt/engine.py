"""The whole hunt: record if need be, replay, then experiment."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from nanhunt.errors import NanhuntError
from nanhunt.hunt import results
from nanhunt.hunt.dead_run import rewind
from nanhunt.hunt.findings import Findings
from nanhunt.hunt.script_lab import ScriptLab
from nanhunt.hunt.search import Search
from nanhunt.record import recording
from nanhunt.replay.attempt import Progress
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.earlier_runs import describe, inherited_trouble
from nanhunt.replay.engine import Replay
from nanhunt.replay.notes import on_own_fault
from nanhunt.replay.request import Request
from nanhunt.replay.safe_checkpoint import offer_checkpoint
from nanhunt.runs.averted import events, stopped_at
from nanhunt.runs.run import Run
from nanhunt.runs.store import remove_if_empty
from nanhunt.sandbox.sandbox import Sandbox
from nanhunt.timeline.endings import may_be_numerical
from nanhunt.timeline.of_run import choose_tracks
from nanhunt.units import named

# Of `--max-time`, what the recording may use; the rest is for the replay and the experiments.
_RECORDING_SHARE = 0.6


def record_for_hunt(
    store: Path,
    command: Sequence[str],
    request: Request,
    sandbox: Sandbox,
    announce: Progress,
    output: IO[bytes] | None = None,
) -> Run:
    """Record write-protected. With checkpoints, as if the run had stopped at the last good one."""
    run = recording.prepare(
        store, command, budget=request.budget, deterministic=request.deterministic, protected=True
    )
    rewound = None
    try:
        if request.checkpoints:
            rewound = rewind(request.checkpoints, command, run.originals)
            announce(rewound.summary + " The script will see none." * (not rewound.healthy))
            recording.set_view(run, rewound.view, rewound.healthy)
        seconds = request.deadline and (request.deadline - time.monotonic()) * _RECORDING_SHARE
        blame = recording.record_protected(
            run, sandbox, seconds=seconds, output=output, fixed_budget=request.budget is not None
        )
        if blame and not _shows_trouble(run):
            raise NanhuntError(f"`{run.manifest.command_line}` did not get to its end. {blame}")
        if rewound and not rewound.healthy and not run.tracks:
            raise rewound.dead_end
        recording.require_batches(run)
    except NanhuntError:
        remove_if_empty(run)
        raise
    return run


def _shows_trouble(run: Run) -> bool:
    if not run.tracks:
        return False
    endings = filter(None, (track.process.ending for track in run.tracks))
    return choose_tracks(run)[1].verdict.is_broken or any(map(may_be_numerical, endings))


def hunt(
    run: Run, request: Request, sandbox: Sandbox, progress: Progress, announce: Progress
) -> tuple[Diagnosis, Findings | None]:
    if not (averted := events(run)) and request.event is None:
        return _hunt(run, request, sandbox, progress, announce)
    batch = averted[0] if request.event is None else request.event
    found, findings = _hunt(stopped_at(run, batch), request, sandbox, progress, announce)
    found.notes.insert(
        0,
        f"The guard stepped in at {named('batch', averted)}, and the run went on. This report "
        f"ends at batch {batch}; `--event BATCH` picks another.",
    )
    return found, findings


def _hunt(
    run: Run, request: Request, sandbox: Sandbox, progress: Progress, announce: Progress
) -> tuple[Diagnosis, Findings | None]:
    resume = inherited_trouble(run) if run.tracks else None
    if resume and choose_tracks(run)[1].onset is not None:
        note = f"{describe(run, resume)} So this report is about that run."
        announce(note)
        found, findings = hunt(resume.run, request, sandbox, progress, announce)
        found.notes.insert(0, note)
        return found, findings
    opened = sandbox.permissions.flags
    is_new = request.checkpoints or request.again or not run.manifest
    kept = None if is_new else results.recall(run, opened)
    if kept and (request.quick or not (kept[1] and kept[1].quick)):
        found, findings = kept
    else:
        replay = Replay(run, request, sandbox, progress, announce)
        found, findings = replay.diagnose(), None
        broken = found.verdict.is_broken or found.stopped_by_guard
        if broken and found.attempt and not found.attempt.fault:
            announce(
                f"the trouble began at batch {found.onset}. Testing causes and fixes; Ctrl-C "
                "reports what is known by then."
            )
            lab = ScriptLab(found, replay.restarts, sandbox, progress, request.deadline)
            with closing(lab):
                began = time.monotonic()
                findings = Search(lab, announce, quick=request.quick).run()
            found.cost.seconds += time.monotonic() - began
            found.trends = findings.trends or found.trends
            if findings.fault and findings.fault.traceback:
                found.notes.append(on_own_fault(run, findings.fault))
        results.keep(found, findings, opened)
    offer_safe_checkpoint(found, findings)
    return found, findings


def offer_safe_checkpoint(found: Diagnosis, findings: Findings | None) -> None:
    if found.onset is not None:
        no_return = findings.point_of_no_return if findings else None
        safe = found.onset if no_return is None else min(found.onset, no_return)
        if safe < found.onset or not (found.checkpoint or found.refusal):
            offer_checkpoint(found, safe)
