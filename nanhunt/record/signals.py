"""Pass on to the command each signal that reached nanhunt alone.

A terminal or a scheduler signals the whole job, so the command has that signal already. `kill PID`
signals nanhunt alone. Nothing in a signal tells the two apart, so a third process stands by as a
witness: what it gets too, the command has got.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import NamedTuple

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_PASSED_ON = [int(signal.Signals[name]) for name in _NAMES]
# Seconds: what a scheduler may take to go round a job, and what a busy process may take to wake.
_ROUND, _LATE = 0.1, 2.0
# For each line that it reads, it prints the signals that it has got since the last.
_WITNESS = f"""
import json, signal, sys, time
seen = []
for number in {_PASSED_ON}:
    signal.signal(number, lambda number, _: seen.append([number, time.time()]))
signal.pthread_sigmask(signal.SIG_UNBLOCK, {_PASSED_ON})
for _ in sys.stdin:
    print(json.dumps([seen.pop(0) for _ in range(len(seen))]), flush=True)
"""


class Arrival(NamedTuple):
    number: int
    time: float


class Sightings:
    """What the witness got. Each sighting accounts for one signal to nanhunt."""

    def __init__(self) -> None:
        self.unmatched: list[Arrival] = []
        self._latest_match: dict[int, float] = {}

    def account_for(self, own: Arrival) -> bool:
        for seen in self.unmatched:
            if seen.number == own.number and seen.time > own.time - _LATE:
                self.unmatched.remove(seen)
                self._latest_match[own.number] = own.time
                return True
        # `timeout` signals its child and then its group, which a plain run gets as one signal.
        return own.time - self._latest_match.get(own.number, 0) < _ROUND / 2


@contextmanager
def witness_for(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """It has the command's words as arguments, so that `pkill -f` finds both or neither."""
    # It inherits the mask, and so cannot die of a signal before it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        words = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
        witness = subprocess.Popen(words, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with witness:
        yield witness


def wait_passing_signals(process: subprocess.Popen[bytes], witness: subprocess.Popen[bytes]) -> int:
    """The command's exit status, negative for a signal."""
    arrivals: SimpleQueue[Arrival | None] = SimpleQueue()

    def pass_on() -> None:
        sightings = Sightings()
        while own := arrivals.get():
            time.sleep(max(own.time + _ROUND - time.time(), 0))
            sightings.unmatched += _ask(witness)
            with suppress(ProcessLookupError):
                in_our_group = os.getpgid(process.pid) == os.getpgrp()
                if not (sightings.account_for(own) and in_our_group):
                    process.send_signal(own.number)

    def note(number: int, _: object) -> None:
        arrivals.put(Arrival(number, time.time()))

    handlers = {number: signal.signal(number, note) for number in _PASSED_ON}
    (thread := threading.Thread(target=pass_on, daemon=True)).start()
    try:
        return process.wait()
    finally:
        arrivals.put(None)
        thread.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _ask(witness: subprocess.Popen[bytes]) -> list[Arrival]:
    """Nothing if it was killed: a signal that comes twice is better than one that never comes."""
    assert witness.stdin and witness.stdout
    with suppress(OSError, ValueError):
        witness.stdin.write(b"\n")
        return [Arrival(*each) for each in json.loads(witness.stdout.readline())]
    return []
