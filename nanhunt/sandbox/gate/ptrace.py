"""Be asked about the job's system calls as its ptrace tracer, which works from Linux 3.5 on.

This is the first choice, since a signal cannot interrupt a call that waits for a tracer.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from nanhunt.sandbox import linux, processes
from nanhunt.sandbox.gate import seccomp
from nanhunt.sandbox.gate.call import Call, Decide
from nanhunt.sandbox.gate.syscalls import MACHINE, by_number

_CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _LISTEN = 7, 0x4204, 0x4205, 0x4206, 0x4208
# Follow fork, vfork, clone and exec, stop at the filter, and kill the job if the tracer dies.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_EVENT_SECCOMP, _EVENT_STOP = 7, 128
_GENERAL_REGISTERS, _ARM_SYSCALL_NUMBER = 1, 0x404


class _Registers(NamedTuple):
    """How many a machine has, and which hold the parts of a system call."""

    total: int
    number: int
    result: int
    arguments: tuple[int, ...]


_REGISTERS = {
    "x86_64": _Registers(27, number=15, result=10, arguments=(14, 13, 12, 7, 9, 8)),
    "aarch64": _Registers(34, number=8, result=0, arguments=(0, 1, 2, 3, 4, 5)),
}
_SYSCALLS = by_number()


class Tracer:
    """Runs `work` in a child, and answers for it and its descendants while `wait` lasts."""

    def __init__(self, work: Callable[[], int], decide: Decide) -> None:
        self._decide = decide
        attached, tell_attached = os.pipe()

        def work_once_traced() -> int:
            os.close(tell_attached)
            if not os.read(attached, 1):
                raise OSError("its system calls cannot be traced")
            seccomp.stop_for_tracer()
            return work()

        self.pid = processes.fork(work_once_traced)
        os.close(attached)
        with open(tell_attached, "wb") as pipe:
            linux.ptrace(_SEIZE, self.pid, 0, _OPTIONS)
            pipe.write(b"!")

    def wait(self) -> int:
        """The child's exit status, negative for a signal."""
        while True:
            thread, status = processes.wait_for_any()
            if os.WIFSTOPPED(status):
                # A thread can be killed while it is stopped.
                with suppress(ProcessLookupError):
                    self._resume(thread, status >> 16, os.WSTOPSIG(status))
            elif thread == self.pid:
                return os.waitstatus_to_exitcode(status)

    def _resume(self, thread: int, event: int, number: int) -> None:
        if event == _EVENT_SECCOMP:
            self._answer(thread)
        if event == _EVENT_STOP and number != signal.SIGTRAP:
            # It was stopped by job control, and stays so until SIGCONT.
            linux.ptrace(_LISTEN, thread, 0, 0)
        else:
            # Without an event, a signal is on its way to the thread.
            linux.ptrace(_CONTINUE, thread, 0, 0 if event else number)

    def _answer(self, thread: int) -> None:
        layout = _REGISTERS[MACHINE]
        registers = (ctypes.c_uint64 * layout.total)()
        _transfer(_GET_REGISTERS, thread, _GENERAL_REGISTERS, registers)
        arguments = [registers[position] for position in layout.arguments]
        answer = self._decide(Call(_SYSCALLS[registers[layout.number]], thread, arguments))
        if answer is None:
            return
        # The kernel skips a call whose number is -1, and returns what the register holds.
        registers[layout.result] = -answer.error
        if MACHINE == "aarch64":
            _transfer(_SET_REGISTERS, thread, _ARM_SYSCALL_NUMBER, ctypes.c_int(-1))
        else:
            registers[layout.number] = -1
        _transfer(_SET_REGISTERS, thread, _GENERAL_REGISTERS, registers)


def _transfer(
    request: int, thread: int, which: int, buffer: ctypes.Array[ctypes.c_uint64] | ctypes.c_int
) -> None:
    vector = ctypes.create_string_buffer(
        struct.pack("PN", ctypes.addressof(buffer), ctypes.sizeof(buffer))
    )
    linux.ptrace(request, thread, which, ctypes.addressof(vector))
