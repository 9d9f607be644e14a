from typing import Annotated

import typer

from nanhunt import units
from nanhunt.cli.options import Json


def clean(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: all of them.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove recordings. Checkpoints and other files of yours are never touched."""
    from nanhunt.report.strict_json import print_json
    from nanhunt.report.terminal import Page, notice
    from nanhunt.runs.store import chosen_runs, is_recording, remove_run, store_folder

    removed, freed = [], 0
    for run in chosen_runs(store_folder(), names or []):
        if is_recording(run):
            notice(f"run {run.name} is still being recorded, so it stays.")
            continue
        freed += run.size
        remove_run(run)
        removed.append(run.name)
    if as_json:
        print_json({"removed": removed, "bytes": freed})
    else:
        Page().say(f"Removed {units.count(len(removed), 'run')} ({units.size(freed)}).")
