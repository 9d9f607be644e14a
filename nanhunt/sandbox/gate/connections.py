"""A connection or a datagram reaches the job's own sockets, and what was opened for it."""

import errno
from collections import Counter
from enum import Enum, auto

from nanhunt.paths import is_under_any
from nanhunt.sandbox.addresses import Endpoint, Openings
from nanhunt.sandbox.gate import sockets
from nanhunt.sandbox.gate.call import Answer, Call, Skip
from nanhunt.sandbox.gate.sockets import Address, UnixName
from nanhunt.sandbox.gate.syscalls import Effect
from nanhunt.sandbox.refusals import Attempt, Refusal, Report


class Owner(Enum):
    # The job itself, or something that is open to it.
    INSIDE = auto()
    OUTSIDE = auto()
    NOBODY = auto()


class Connections:
    def __init__(self, openings: Openings, report: Report) -> None:
        self._openings, self._report = openings, report
        self._own_inodes: set[int] = set()
        self._own_names: set[UnixName] = set()
        # `getaddrinfo` connects a UDP socket to each result to learn its route, and sends nothing.
        # Such a try is known by its port, which is 0 or one that is then used for TCP.
        self._udp_tries: Counter[Endpoint] = Counter()
        self._tcp_ports = {0}

    def note_bound(self, call: Call, addresses: list[Address]) -> None:
        self._own_inodes.add(sockets.inode_of(call))
        for address in addresses:
            # The call will fail if the name is taken.
            if isinstance(address, UnixName) and not address.exists():
                self._own_names.add(address)
            elif isinstance(address, Endpoint):
                self._tcp_ports.add(address.port)

    def decide(self, call: Call, addresses: list[Address]) -> Answer:
        for address in addresses:
            owner = self.owner(call, address)
            if owner == Owner.OUTSIDE:
                return self._refuse(call, address)
            if owner == Owner.NOBODY:
                return _answer_of_nobody(call, address)
        return None

    def owner(self, call: Call, address: Address) -> Owner:
        if isinstance(address, UnixName):
            if address in self._own_names or is_under_any(address.text, self._openings.paths):
                return Owner.INSIDE
            return Owner.OUTSIDE if address.exists() else Owner.NOBODY
        if not isinstance(address, Endpoint):
            return Owner.OUTSIDE
        protocol = sockets.protocol_of(call)
        if protocol == "tcp":
            self._tcp_ports.add(address.port)
        else:
            # It gets a port without `bind`, and one of the job's own may answer to that.
            self._own_inodes.add(sockets.inode_of(call))
        if self._openings.include(address):
            return Owner.INSIDE
        if protocol not in ("tcp", "udp") or not sockets.is_local(address.host):
            return Owner.OUTSIDE
        if not (receivers := sockets.receivers(address, protocol)):
            return Owner.NOBODY
        return Owner.INSIDE if receivers <= self._own_inodes else Owner.OUTSIDE

    def note_read(self, addresses: list[Address]) -> None:
        self._tcp_ports.update(each.port for each in addresses if isinstance(each, Endpoint))

    def report_udp_tries(self) -> None:
        for endpoint in self._udp_tries.elements():
            if endpoint.port not in self._tcp_ports:
                self._report(Refusal(Attempt.CONNECTION, str(endpoint)))

    def _refuse(self, call: Call, address: Address) -> Answer:
        is_udp = isinstance(address, Endpoint) and sockets.protocol_of(call) == "udp"
        if isinstance(address, Endpoint) and is_udp and call.syscall.effect == Effect.CONNECT:
            self._udp_tries[address] += 1
            return Skip(errno.ECONNREFUSED)
        self._report(Refusal(Attempt.CONNECTION, str(address)))
        return _answer_of_nobody(call, address)


def _answer_of_nobody(call: Call, address: Address) -> Answer:
    """What the call would get if nothing listened there."""
    if isinstance(address, UnixName) and not (address.is_abstract or address.exists()):
        return Skip(errno.ENOENT)
    is_udp = isinstance(address, Endpoint) and sockets.protocol_of(call) == "udp"
    if is_udp and call.syscall.name == "sendto":
        # A datagram is just lost, so its sender has no handler for an error.
        return Skip(0)
    return Skip(errno.ECONNREFUSED)
