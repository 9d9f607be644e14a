"""Get the connections of a reading request through the gate, and ask it about other addresses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nanhunt.sandbox.knocking import Knock, knock
from nanhunt.sandbox.plan import Rules

_reading = ContextVar("reading", default=False)


@contextmanager
def reading() -> Iterator[None]:
    """Connections that this thread or task makes meanwhile get through the gate."""
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


def hook_sockets(socket: Any) -> None:
    for name in ("connect", "connect_ex"):
        setattr(socket.socket, name, _knocking_first(getattr(socket.socket, name), socket))


def is_open(rules: Rules, host: str, port: int) -> bool:
    """Whether the script may send anything there: it was allowed, or is the job's own server."""
    import socket

    # Behind a proxy, a name may not resolve here.
    if f"{host.lower()}:{port}" in rules.addresses:
        return True
    for family, address in _look_up(host, port):
        with socket.socket(family) as probe, _saying(Knock.ASK):
            if socket.SocketType.connect_ex(probe, address) == 0:
                return True
    return False


@functools.lru_cache(256)
def _look_up(host: str, port: int) -> list[tuple[int, Any]]:
    import socket

    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [(family, address) for family, *_, address in found]


@contextmanager
def _saying(reason: Knock) -> Iterator[None]:
    knock(reason)
    try:
        yield
    finally:
        knock(Knock.HELLO)


def _knocking_first(connect: Callable[[Any, Any], Any], socket: Any) -> Callable[[Any, Any], Any]:
    @functools.wraps(connect)
    def call(self: Any, address: Any) -> Any:
        if _reading.get():
            with _saying(Knock.READ):
                return connect(self, address)
        try:
            return connect(self, address)
        except ConnectionRefusedError:
            if self.type != socket.SOCK_DGRAM or self.family == socket.AF_UNIX:
                raise
        # Connecting a UDP socket sends nothing, and is how a script learns its own address.
        with _saying(Knock.READ):
            connect(self, address)
        return self.shutdown(socket.SHUT_WR)

    return call
