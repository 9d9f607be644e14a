import shlex
from typing import Annotated

import typer

from nanhunt.cli.options import Json


def demo(
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Try 41 (healthy) or 44 (fails elsewhere)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a small network until it dies, then audit it and hunt the cause."""
    from nanhunt.demo import run_demo
    from nanhunt.report.terminal import Page, notice

    def show(command: list[str]) -> None:
        if not as_json:
            Page().verbatim("", indent=0)
            Page().verbatim(f"$ {shlex.join(command)}", "bold cyan", indent=0)

    run_demo(seed, show, as_json=as_json)
    notice("that ran in a scratch folder, now removed. For yours: nanhunt hunt -- python train.py")
