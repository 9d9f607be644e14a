"""Start the job's first process, find the others, and end them all."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

CANNOT_START = 127
# `__WALL`: threads too, which a tracer must collect before their process can end.
_ANY_KIND = 0x40000000 if sys.platform == "linux" else 0


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int


class Child:
    """Runs `work` in a child process."""

    def __init__(self, work: Callable[[], int]) -> None:
        self.pid = fork(work)

    def wait(self) -> int:
        """Its exit status, negative for a signal. Orphans that end meanwhile are collected."""
        while True:
            pid, status = wait_for_any()
            if pid == self.pid:
                return os.waitstatus_to_exitcode(status)


def fork(work: Callable[[], int]) -> int:
    """The pid of a child that exits with what `work` returns."""
    if pid := os.fork():
        return pid
    try:
        os._exit(work())
    except OSError as error:
        os.write(2, f"nanhunt: cannot run the command: {error}\n".encode(errors="replace"))
    finally:
        os._exit(CANNOT_START)


def wait_for_any() -> tuple[int, int]:
    return os.waitpid(-1, _ANY_KIND)


def find(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(")")
    except OSError:
        return None
    _, parent, group = rest.split()[:3]
    return Process(pid, name, int(parent), int(group))


def find_all() -> list[Process]:
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    return [process for name in names if name.isdecimal() and (process := find(int(name)))]


def is_descendant(process: Process) -> bool:
    """Of this process, which adopts the job's orphans."""
    ancestor: Process | None = process
    while ancestor and ancestor.parent != os.getpid():
        ancestor = find(ancestor.parent)
    return ancestor is not None


def kill_group(leader: int) -> None:
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(leader, signal.SIGKILL)


def kill_descendants() -> None:
    """Processes that left the group, as torchrun's do, become children when their parents die."""
    with suppress(ChildProcessError):
        while True:
            for process in find_all():
                if process.parent == os.getpid():
                    os.kill(process.pid, signal.SIGKILL)
            wait_for_any()
