"""The process that protects itself, starts the command, keeps the gate, and ends the whole job.

Its stdin is a socket to the sandbox, which closes even if that is killed. It reads a plan there,
and sends a line of JSON for each event: `failed` or `ready`, then each `refused`, then `writes`.
It starts the command once `ready` has been answered with a line.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial

from nanhunt.sandbox import linux, processes
from nanhunt.sandbox.addresses import Openings
from nanhunt.sandbox.gate.keeper import Keeper
from nanhunt.sandbox.plan import Plan
from nanhunt.sandbox.protection import Protection
from nanhunt.sandbox.survey import GATES


def main() -> int:
    plan = Plan.parse(sys.stdin.readline())
    linux.adopt_orphans()
    try:
        protection = Protection(plan)
    except OSError as error:
        _send("failed", str(error))
        return processes.CANNOT_START
    _send("ready", protection.limits())
    if not os.read(0, 1):
        return processes.CANNOT_START
    openings = None if plan.network else Openings(plan.addresses, plan.environment)
    keeper = Keeper(protection.changeable, openings, partial(_send, "refused"))
    work = partial(_become_command, plan, protection.environment)
    job = GATES[plan.means.gate](work, keeper.decide) if plan.means.gate else processes.Child(work)

    def end_with_sandbox() -> None:
        with suppress(OSError):
            os.read(0, 1)
        processes.kill_group(job.pid)

    threading.Thread(target=end_with_sandbox, daemon=True).start()
    # A scheduler signals every process of a job, and this one must stay to end the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    status = job.wait()
    processes.kill_group(job.pid)
    processes.kill_descendants()
    keeper.finish()
    _send("writes", protection.finish())
    return status if status >= 0 else 128 - status


def _become_command(plan: Plan, environment: dict[str, str]) -> int:
    os.setsid()
    os.chdir(plan.directory)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Python ignores these, which the command would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(plan.command[0], plan.command, environment)


def _send(event: str, content: object) -> None:
    with suppress(OSError):
        os.write(0, json.dumps([event, content]).encode() + b"\n")


if __name__ == "__main__":
    sys.exit(main())
