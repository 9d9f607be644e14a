"""Socket addresses as system calls give them, and who on this host is bound to one."""

import os
import re
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from nanhunt.sandbox.addresses import Endpoint, IPAddress, plain_address
from nanhunt.sandbox.gate.call import Call

_LONGEST_ADDRESS = 128
_MESSAGE_HEADER, _NAME_OF_MESSAGE = 64, struct.Struct("PI")
_LISTENING = "0A"


class UnixName(NamedTuple):
    """A real path, or `@` and an abstract name."""

    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def is_abstract(self) -> bool:
        return self.text.startswith("@")

    def exists(self) -> bool:
        return self.text in unix_names() if self.is_abstract else os.path.exists(self.text)


class OtherFamily(NamedTuple):
    family: int

    def __str__(self) -> str:
        return f"a socket of address family {self.family}"


Address = Endpoint | UnixName | OtherFamily


def addresses_of(call: Call) -> list[Address]:
    """Those that a call names, apart from the kernel's own."""
    name, arguments = call.syscall.name, call.arguments
    places: list[tuple[int, ...]] = []
    if name in ("connect", "bind"):
        places = [(arguments[1], call.integer(2))]
    elif name == "sendto":
        places = [(arguments[4], call.integer(5))]
    elif name in ("sendmsg", "sendmmsg"):
        for number in range(call.integer(2) if name == "sendmmsg" else 1):
            header = call.read(arguments[1] + number * _MESSAGE_HEADER, _NAME_OF_MESSAGE.size)
            places.append(_NAME_OF_MESSAGE.unpack(header))
    found = (call.read(at, min(size, _LONGEST_ADDRESS)) for at, size in places if at and size > 2)
    return [address for raw in found if (address := _parse(raw, call)) is not None]


def protocol_of(call: Call) -> str:
    """Of the call's socket: `tcp`, `udp`, or another name that the kernel has for it."""
    name = os.getxattr(call.descriptor(0), "system.sockprotoname").rstrip(b"\0").decode()
    return name.lower().removesuffix("v6").removeprefix("mp")


def inode_of(call: Call) -> int:
    return os.stat(call.descriptor(0)).st_ino


def is_local(host: IPAddress) -> bool:
    """Whether the address is one of this host's."""
    if host.is_loopback:
        return True
    if host.version == 6:
        return host.packed.hex() in Path("/proc/net/if_inet6").read_text().split()
    routes = Path("/proc/net/fib_trie").read_text()
    return str(host) in re.findall(r"-- (\S+)\n(?:\s+/.*\n)*?\s+/32 host LOCAL", routes)


def receivers(endpoint: Endpoint, protocol: str) -> set[int]:
    """The inodes of the sockets that would get what is sent to a local endpoint."""
    bound = [(host, inode) for host, port, inode in _bound(protocol) if port == endpoint.port]
    exact = {inode for host, inode in bound if host == endpoint.host}
    return exact or {inode for host, inode in bound if host.is_unspecified}


def unix_names() -> set[str]:
    with suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
        rows = (line.rstrip("\n").split(maxsplit=7) for line in table)
        return {row[7] for row in rows if len(row) > 7}
    return set()


def _parse(raw: bytes, call: Call) -> Address | None:
    family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
    if family in (socket.AF_UNSPEC, socket.AF_NETLINK):
        return None
    if family == socket.AF_INET:
        return Endpoint.of(str(IPv4Address(raw[4:8])), port)
    if family == socket.AF_INET6:
        return Endpoint.of(str(IPv6Address(raw[8:24])), port)
    if family != socket.AF_UNIX:
        return OtherFamily(family)
    if raw[2] == 0:
        return UnixName(os.fsdecode(raw[2:].replace(b"\0", b"@")))
    return UnixName(call.resolve(os.fsdecode(raw[2:].partition(b"\0")[0]), follow=True))


def _bound(protocol: str) -> Iterator[tuple[IPAddress, int, int]]:
    for name in (protocol, f"{protocol}6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            for row in map(str.split, table.readlines()[1:]):
                if protocol == "udp" or row[3] == _LISTENING:
                    host, port = row[1].split(":")
                    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                    packed = struct.pack(f"{len(words)}I", *words)
                    yield plain_address(str(ip_address(packed))), int(port, 16), int(row[9])
