import socket
import socketserver
import tempfile
import threading
from contextlib import ExitStack

import pytest

from tests.sandbox.systems import Account, can_be_had


@pytest.fixture
def account(request, tmp_path):
    if hasattr(request, "param") and not can_be_had():
        pytest.skip("this machine cannot stand in for other systems")
    return Account(tmp_path, getattr(request, "param", "own"))


class Store(socketserver.BaseRequestHandler):
    """A stand-in for a database: it keeps what it is sent."""

    def handle(self):
        if isinstance(self.request, socket.socket):
            self.server.rows.append(self.request.recv(100))
            self.request.sendall(b"ok")
        else:
            self.server.rows.append(self.request[0])


@pytest.fixture
def serve():
    """Start a server on loopback or on a Unix socket. Its `address` is as nanhunt names it."""
    with ExitStack() as stack:

        def start(kind=socketserver.TCPServer, handler=Store, name=None):
            is_unix = kind.address_family == socket.AF_UNIX
            if is_unix and name is None:
                name = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")) + "/socket"
            server = stack.enter_context(kind(name if is_unix else ("127.0.0.1", 0), handler))
            server.rows = []
            port = None if is_unix else server.server_address[1]
            server.address = name.replace("\0", "@") if is_unix else f"127.0.0.1:{port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start
