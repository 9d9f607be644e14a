"""Be asked about the job's system calls by seccomp notification, which works from Linux 5.5 on.

It serves where ptrace is forbidden, or where nanhunt itself is being traced.
"""

import fcntl
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nanhunt.sandbox import processes
from nanhunt.sandbox.gate import seccomp
from nanhunt.sandbox.gate.call import Call, Decide
from nanhunt.sandbox.gate.syscalls import by_number

_RECEIVE, _SEND, _PROCEED = 0xC0502100, 0xC0182101, 1
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_SYSCALLS = by_number()


class Listener(processes.Child):
    """Runs `work` in a child, and answers for it and its descendants on a thread."""

    def __init__(self, work: Callable[[], int], decide: Decide) -> None:
        def start_filtered() -> tuple[int, int]:
            return seccomp.stop_for_listener(), processes.fork(work)

        # A filter belongs to one thread and what that starts, so this process stays outside it.
        with ThreadPoolExecutor(1) as thread:
            self._listener, self.pid = thread.submit(start_filtered).result()
        threading.Thread(target=self._serve, args=[decide], daemon=True).start()

    def _serve(self, decide: Decide) -> None:
        # Once the listener is closed, each stopped call fails.
        with open(self._listener, "rb", buffering=0) as listener:
            while True:
                # The caller can be killed or interrupted at any time.
                with suppress(FileNotFoundError, InterruptedError):
                    self._answer(listener.fileno(), decide)

    @staticmethod
    def _answer(listener: int, decide: Decide) -> None:
        fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
        name, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
        if (answer := decide(Call(_SYSCALLS[number], thread, arguments))) is None:
            response = _RESPONSE.pack(name, 0, 0, _PROCEED)
        else:
            response = _RESPONSE.pack(name, 0, -answer.error, 0)
        fcntl.ioctl(listener, _SEND, bytearray(response))
