"""The part of the sandbox that runs inside each Python process of the command.

The kernel does the refusing. This part lets reads through, and keeps the script running.
"""

import os
import sys
from typing import NoReturn

_OUTSIDE = (
    "this process is outside the sandbox that was made for it, as under srun or another launcher "
    "with a daemon, so it does not run the script. Start nanhunt inside the job instead, as in "
    "`srun nanhunt hunt -- python train.py`."
)


def start() -> None:
    try:
        _start()
    except Exception as error:
        # Going on unprotected could cost the user a checkpoint.
        _refuse(f"cannot protect your files: {error!r}")


def _start() -> None:
    from nanhunt.sandbox.knocking import Knock, knock
    from nanhunt.sandbox.plan import Rules, mount_namespace
    from nanhunt.sandbox.python import files, mail, native_writers, requests, services, sources

    try:
        rules = Rules.received()
    except FileNotFoundError:
        # It is on another node, or in a container.
        _refuse(_OUTSIDE)
    if rules is None:
        return
    if rules.has_gate and not knock(Knock.HELLO):
        _refuse(_OUTSIDE)
    if rules.mount_namespace and rules.mount_namespace != mount_namespace():
        _refuse(_OUTSIDE)
    native_writers.install(files.install(rules))
    if rules.sources:
        sources.install(rules.sources)
    if not rules.network:
        requests.install(rules)
        mail.install(rules)
        services.install(rules)


def _refuse(reason: str) -> NoReturn:
    print(f"nanhunt: {reason}", file=sys.stderr, flush=True)
    os._exit(2)
