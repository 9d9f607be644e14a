"""Answer each system call that waits at the gate."""

import errno
import struct

from nanhunt.sandbox.addresses import Openings
from nanhunt.sandbox.gate import sockets
from nanhunt.sandbox.gate.call import Answer, Call, Skip
from nanhunt.sandbox.gate.connections import Connections, Owner
from nanhunt.sandbox.gate.signals import Signals
from nanhunt.sandbox.gate.syscalls import Effect
from nanhunt.sandbox.gate.writes import Writes
from nanhunt.sandbox.knocking import Knock
from nanhunt.sandbox.refusals import Report

_KNOCKS = {knock.value: knock for knock in Knock}


class Keeper:
    def __init__(self, writable: list[str], openings: Openings | None, report: Report) -> None:
        """Without `openings`, the whole network is open."""
        self._connections = Connections(openings, report) if openings else None
        self._signals, self._writes = Signals(report), Writes(writable, report)
        # What each thread has last said of its connections.
        self._knocks: dict[int, Knock] = {}

    def decide(self, call: Call) -> Answer:
        try:
            return self._decide(call)
        except (OSError, ValueError, OverflowError, struct.error):
            # Its arguments are wrong or cannot be read, and what is not checked does not pass.
            return Skip(errno.EACCES)

    def finish(self) -> None:
        """Call it once the job has ended."""
        self._writes.remove_shared_memory()
        if self._connections:
            self._connections.report_udp_tries()

    def _decide(self, call: Call) -> Answer:
        effect = call.syscall.effect
        if call.syscall.name == "kill" and (knock := _KNOCKS.get(call.integer(0))):
            self._knocks[call.thread] = knock
            return Skip(0)
        if effect == Effect.SIGNAL:
            return self._signals.decide(call)
        if effect == Effect.BIND:
            return self._bind(call)
        if effect in (Effect.CONNECT, Effect.SEND):
            return self._connect(call)
        return self._writes.decide(call)

    def _bind(self, call: Call) -> Answer:
        addresses = sockets.addresses_of(call)
        for address in addresses:
            is_file = isinstance(address, sockets.UnixName) and not address.is_abstract
            if is_file and (refusal := self._writes.decide_new_socket(str(address))):
                return refusal
        if self._connections:
            self._connections.note_bound(call, addresses)
        return None

    def _connect(self, call: Call) -> Answer:
        if self._connections is None:
            return None
        addresses = sockets.addresses_of(call)
        knock = self._knocks.get(call.thread)
        if knock == Knock.READ:
            self._connections.note_read(addresses)
            return None
        if knock == Knock.ASK:
            is_open = self._connections.owner(call, addresses[0]) == Owner.INSIDE
            return Skip(0 if is_open else errno.ECONNREFUSED)
        return self._connections.decide(call, addresses)
