"""The whole hunt: record if need be, replay, then experiment."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from nanhunt.audit import run_audit
from nanhunt.errors import NanhuntError
from nanhunt.hunt import results
from nanhunt.hunt.lab import Lab
from nanhunt.hunt.search import Findings, Search
from nanhunt.replay import recording
from nanhunt.replay.attempts import Progress
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.engine import Replay
from nanhunt.replay.protection import View
from nanhunt.replay.request import Request
from nanhunt.replay.resuming import latest_checkpoint
from nanhunt.runs.run import Run
from nanhunt.runs.store import remove_run

# Of `--max-time`, what the recording may use; the rest is for the replay and the experiments.
_RECORDING_SHARE = 0.6


def record_for_hunt(
    store: Path,
    command: Sequence[str],
    request: Request,
    session: Path,
    announce: Progress,
    output: IO[bytes] | None = None,
) -> Run:
    """Record write-protected. With checkpoints, as if the run had stopped at the last good one."""
    view, resumed = View(), None
    if request.checkpoints:
        view, resumed = _rewound_view(request.checkpoints, announce)
    run = recording.prepare(store, command, view=view)
    run.write_manifest(run.manifest | {"resumed_from": resumed})
    seconds = request.deadline and (request.deadline - time.monotonic()) * _RECORDING_SHARE
    recording.record_protected(run, session, seconds=seconds, output=output)
    try:
        recording.require_batches(run)
    except NanhuntError:
        remove_run(run)
        raise
    return run


def _rewound_view(folder: Path, announce: Progress) -> tuple[View, str | None]:
    audit = run_audit([folder])
    good = next((each for each in audit.checkpoints if each.path == audit.last_healthy), None)
    bad = next((each for each in audit.checkpoints if each.path == audit.first_bad), None)
    later = audit.checkpoints[audit.checkpoints.index(bad) :] if bad else []
    hidden = [
        each.path for each in later if bad and (each.series == bad.series or each.status == "error")
    ]
    if good is None:
        announce(f"no checkpoint in {folder} is healthy, so the script will see none of them.")
    else:
        announce(
            f"{good.path} is the last healthy checkpoint; the {len(hidden)} after it are hidden."
        )
    place = os.path.realpath(folder if folder.is_dir() else folder.parent)
    absolute = [os.path.join(os.path.realpath(path.parent), path.name) for path in hidden]
    return View(absolute, {}, [place]), str(good.path.absolute()) if good else None


def hunt(
    run: Run, request: Request, session: Path, progress: Progress, announce: Progress
) -> tuple[Diagnosis, Findings | None]:
    plain = request.checkpoints is None and not request.keep_operands
    if plain and run.manifest and (kept := results.recall(run)):
        found, findings = kept
    else:
        replay = Replay(run, request, session, progress, announce)
        found, findings = replay.diagnose(), None
        broken = found.verdict in ("non_finite", "diverged") or found.stopped_by_guard
        if broken and found.attempt:
            announce(
                f"the trouble began at batch {found.onset}. Testing causes and fixes; Ctrl-C "
                "reports what is known by then."
            )
            findings = Search(
                Lab(found, replay.restarts, session, progress, request.deadline)
            ).run()
        results.keep(found, findings)
    if found.onset is not None:
        no_return = findings.point_of_no_return if findings else None
        safe = found.onset if no_return is None else min(found.onset, no_return)
        if safe < found.onset or found.checkpoint is None:
            found.checkpoint = latest_checkpoint(found, safe)
    return found, findings
