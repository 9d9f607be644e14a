import sys
import time
from typing import Annotated

import typer

from nanhunt.cli.options import Checkpoints, Json, MaxTime, deadline


def hunt(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RUN | -- COMMAND...]")] = None,
    checkpoints: Checkpoints = None,
    max_time: MaxTime = None,
    as_json: Json = False,
) -> None:
    """x"""
    from nanhunt.replay import recording
    from nanhunt.replay.protection import View
    from nanhunt.replay.engine import Replay, Request
    from nanhunt.replay.launch import scratch_folder
    from nanhunt.report.replay_json import replay_document
    from nanhunt.report.strict_json import print_json
    from nanhunt.report.terminal import notice, progress
    from nanhunt.runs.store import find_run, store_folder
    with scratch_folder() as session:
        run = recording.prepare(store_folder(), words, view=View())
        recording.record_protected(run, session)
        with progress() as show:
            found = Replay(run, Request(), session, show, notice).diagnose()
    print_json(replay_document(found))
    raise typer.Exit(found.exit_status)
