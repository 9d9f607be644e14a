"""A signal reaches the job's own processes only."""

import errno
import os
import re
from pathlib import Path

from nanhunt.sandbox import processes
from nanhunt.sandbox.gate.call import Answer, Call, Skip
from nanhunt.sandbox.refusals import Attempt, Refusal, Report


class Signals:
    """A process outside seems to take the signal and to end, so that the script carries on."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._spared: set[int] = set()

    def decide(self, call: Call) -> Answer:
        is_for_thread = call.syscall.name in ("tgkill", "rt_tgsigqueueinfo")
        target, number = _target(call), call.integer(2 if is_for_thread else 1)
        # In a namespace of its own, a process can name no other than the job's.
        if os.readlink(f"/proc/{call.thread}/ns/pid") != os.readlink("/proc/self/ns/pid"):
            return None
        if number == 0:
            return Skip(errno.ESRCH) if target in self._spared else None
        receivers = _receivers(target)
        outside = [each for each in receivers if not processes.is_descendant(each)]
        if not outside:
            return None if receivers or target == 0 else Skip(errno.ESRCH)
        self._spared.add(target)
        self._report(Refusal(Attempt.SIGNAL, _describe(target, outside[0])))
        return Skip(0)


def _target(call: Call) -> int:
    """A process, or what `kill` takes for a group (below -1), for all (-1) or for its own (0)."""
    if call.syscall.name != "pidfd_send_signal":
        return call.integer(0)
    if opened := re.fullmatch(r"/proc/(\d+)", os.readlink(call.descriptor(0))):
        return int(opened[1])
    facts = Path(f"/proc/{call.thread}/fdinfo/{call.integer(0)}").read_text()
    if found := re.search(r"^Pid:\s+(\d+)", facts, re.MULTILINE):
        return int(found[1])
    raise ProcessLookupError(errno.ESRCH, "the process has ended")


def _receivers(target: int) -> list[processes.Process]:
    """None for the caller's own group: that lies in the job's session, so no other can join it."""
    if target > 0:
        return list(filter(None, [processes.find(target)]))
    if target == 0:
        return []
    return [each for each in processes.find_all() if target in (-1, -each.group)]


def _describe(target: int, first: processes.Process) -> str:
    if target == -1:
        return "all processes"
    return f"process {'group ' if target < 0 else ''}{abs(target)} ({first.name})"
