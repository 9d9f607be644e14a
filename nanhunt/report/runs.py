"""The list of recordings."""

import shlex

from nanhunt import units
from nanhunt.errors import NanhuntError
from nanhunt.replay.suspects import choose_tracks
from nanhunt.report.terminal import Page
from nanhunt.runs.frames import Document
from nanhunt.runs.run import Run


def run_summary(run: Run) -> Document:
    """A run that cannot be read is listed all the same, with the reason."""
    keys = ("command", "seed", "batches", "verdict", "exit_status", "error")
    summary: Document = {"run": run.name, **dict.fromkeys(keys), "bytes": run.size}
    try:
        summary |= {key: run.manifest[key] for key in ("command", "exit_status")} | {"batches": 0}
        if run.tracks:
            tracks, harm = choose_tracks(run)
            summary |= {"seed": run.seed, "batches": len(tracks[0].rows), "verdict": harm.verdict}
    except NanhuntError as error:
        summary["error"] = str(error)
    return summary


def print_runs(summaries: list[Document]) -> None:
    rows = [
        [
            summary["run"],
            "-" if summary["seed"] is None else str(summary["seed"]),
            f"{summary['batches'] or 0:,}",
            summary["verdict"] or "-",
            units.size(summary["bytes"]),
            summary["error"] or shlex.join(summary["command"] or []) or "(nanhunt.watch)",
        ]
        for summary in summaries
    ]
    Page().table([">run", "seed", ">batches", ">log says", ">size", "command"], rows)
