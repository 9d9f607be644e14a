"""A file changes only where the change is diverted, or was allowed."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from nanhunt.paths import is_under, is_under_any
from nanhunt.sandbox import processes
from nanhunt.sandbox.gate.call import Answer, Call, Skip
from nanhunt.sandbox.gate.syscalls import Effect
from nanhunt.sandbox.plan import SHARED_MEMORY
from nanhunt.sandbox.refusals import Attempt, Refusal, Report

_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
_NEEDS_A_FILE = (Effect.REMOVE, Effect.MODIFY, Effect.RENAME, Effect.LINK)


class Writes:
    def __init__(self, writable: list[str], report: Report) -> None:
        self._writable, self._report = writable, report
        # Loaders pass their batches there, so the job may change what it has made itself.
        self._own_shared_memory: set[str] = set()

    def decide(self, call: Call) -> Answer:
        effect, paths = call.syscall.effect, _paths(call)
        if effect == Effect.MOUNT:
            self._report(Refusal(Attempt.MOUNT, paths[0]))
            return Skip(errno.EPERM)
        refused = [path for path in paths if not self._may_change(path, effect)]
        if not refused:
            return None
        # `mkdir -p` and `rm -f` rely on these answers, and would change nothing.
        exists = os.path.lexists(paths[0])
        if effect == Effect.CREATE and exists:
            return Skip(errno.EEXIST)
        if effect in _NEEDS_A_FILE and not exists:
            return Skip(errno.ENOENT)
        if effect == Effect.OPEN and exists and _only_reads(call):
            return None
        return self._refuse(refused[0])

    def decide_new_socket(self, path: str) -> Answer:
        return None if self._may_change(path, Effect.CREATE) else self._refuse(path)

    def remove_shared_memory(self) -> None:
        """Remove what the job has left there."""
        for path in self._own_shared_memory:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)

    def _refuse(self, path: str) -> Answer:
        self._report(Refusal(Attempt.WRITE, path))
        return Skip(errno.EROFS)

    def _may_change(self, path: str, effect: Effect) -> bool:
        if is_under_any(path, self._writable) or path.startswith("/memfd:"):
            return True
        if is_under(path, SHARED_MEMORY):
            return self._claims_shared_memory(path, effect)
        if is_under(path, "/proc"):
            return _is_of_the_job(path)
        # Such as a terminal or a GPU, and never a disk.
        return effect == Effect.OPEN and is_under(path, "/dev") and Path(path).is_char_device()

    def _claims_shared_memory(self, path: str, effect: Effect) -> bool:
        # The kernel marks the name of an open file that has been removed.
        entry = "/".join(path.removesuffix(" (deleted)").split("/")[:4])
        if effect not in (Effect.REMOVE, Effect.MODIFY) and not os.path.lexists(entry):
            self._own_shared_memory.add(entry)
        is_own = entry in self._own_shared_memory
        if effect == Effect.REMOVE:
            self._own_shared_memory.discard(path)
        return is_own or path.endswith(" (deleted)")


def _paths(call: Call) -> list[str]:
    syscall = call.syscall
    first, *others = syscall.paths
    flags = 0 if syscall.flags is None else call.arguments[syscall.flags]
    if syscall.effect == Effect.MODIFY and flags & _AT_SYMLINK_NOFOLLOW:
        first = first._replace(follows_link=False)
    if syscall.effect == Effect.LINK and flags & _AT_SYMLINK_FOLLOW:
        first = first._replace(follows_link=True)
    return [call.path(argument) for argument in (first, *others)]


def _only_reads(call: Call) -> bool:
    """Whether it opens a file as `flock` does, to make it only if it is missing."""
    position = call.syscall.flags
    writing = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
    return position is not None and not call.arguments[position] & writing


def _is_of_the_job(path: str) -> bool:
    name = path.removeprefix("/proc/").partition("/")[0]
    process = processes.find(int(name)) if name.isdecimal() else None
    return process is not None and processes.is_descendant(process)
