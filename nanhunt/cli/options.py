"""Arguments that several verbs share."""

import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nanhunt.units import parse_duration

if TYPE_CHECKING:
    from nanhunt.sandbox.sandbox import Sandbox

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a report that opens offline.")
]
Checkpoints = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Restart from the script's own checkpoints.")
]
AllowWrite = Annotated[
    list[Path] | None, typer.Option(metavar="PATH", help="Let the script really write here.")
]
AllowNetwork = Annotated[
    bool, typer.Option("--allow-network", help="Let the script reach any server, for real.")
]
AllowConnect = Annotated[
    list[str] | None,
    typer.Option(metavar="ADDRESS", help="Let the script reach this HOST:PORT or socket."),
]
Budget = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Disk for snapshots and batches. Default: by the free space."
    ),
]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Record with torch's deterministic kernels.")
]
MaxTime = Annotated[
    str | None, typer.Option(metavar="T", help="Report what is known after this long: 90s, 10m.")
]


def sandbox_for(
    allow_write: list[Path] | None, allow_network: bool, allow_connect: list[str] | None
) -> AbstractContextManager["Sandbox"]:
    from nanhunt.report.terminal import notice
    from nanhunt.runs.store import store_folder
    from nanhunt.sandbox.permissions import Permissions
    from nanhunt.sandbox.sandbox import open_sandbox

    permissions = Permissions.of(allow_write, allow_network, allow_connect)
    return open_sandbox(permissions, notice, spare=store_folder())


def deadline(max_time: str | None) -> float | None:
    return None if max_time is None else time.monotonic() + parse_duration(max_time)
