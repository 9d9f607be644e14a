"""Send the HTTP requests that only read, and answer locally those that would change something."""

import functools
import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from nanhunt.boot.import_hooks import after_import
from nanhunt.sandbox.plan import Rules, requests_file
from nanhunt.sandbox.python.connections import hook_sockets, is_open, reading

_write, _open, _close = os.write, os.open, os.close


def install(rules: Rules) -> None:
    after_import("socket", hook_sockets)
    # urllib, requests and botocore all end in http.client.
    hooks = {"http.client": _hold_http_client, "urllib3.connectionpool": _hold_urllib3}
    hooks |= {"httpx": _hold_httpx, "httpx2": _hold_httpx, "aiohttp": _hold_aiohttp}
    for name, hook in hooks.items():
        after_import(name, functools.partial(hook, rules))


def note_held(rules: Rules, host: str) -> None:
    file = _open(requests_file(rules.folder), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    _write(file, f"{host}\n".encode(errors="replace"))
    _close(file)


def _is_held(rules: Rules, request: Any) -> bool:
    return request.changes_something and not is_open(rules, request.host, request.port)


def _require_no_upgrade(rules: Rules, request: Any, header_names: Iterable[Any]) -> None:
    """A WebSocket begins as a GET, and then carries anything."""
    is_upgrade = "upgrade" in (str(name).lower() for name in header_names)
    if is_upgrade and not is_open(rules, request.host, request.port):
        address = f"{request.host}:{request.port}"
        note_held(rules, address)
        raise ConnectionRefusedError(
            f"nanhunt refused a WebSocket. If the script needs it, give --allow-connect {address}"
        )


def _hold_http_client(rules: Rules, client: Any) -> None:
    import socket

    from nanhunt.sandbox.python.answers import Request, answer_to

    class DeadEnd(socket.socket):
        """It swallows the request. It is a real socket, since clients wait on it with `select`."""

        def __init__(self, request: Request) -> None:
            own, self._peer = socket.socketpair()
            super().__init__(fileno=own.detach())
            self._request = request

        def sendall(self, data: Any, flags: int = 0, /) -> None:
            if self._peer.fileno() >= 0:
                head = bytes(data).partition(b"\r\n\r\n")[0].decode("latin-1")
                with self._peer:
                    self._peer.sendall(answer_to(self._request, head).as_sent())

    begin = client.HTTPConnection.putrequest

    @functools.wraps(begin)
    def putrequest(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        begin(self, method, url, *args, **kwargs)
        request = Request.of(method, url, *_destination(self))
        is_held = _is_held(rules, request)
        if self.sock is not None and (is_held or isinstance(self.sock, DeadEnd)):
            self.sock.close()
            self.sock = None
        if is_held:
            note_held(rules, request.host)
            self.sock = DeadEnd(request)

    def let_connect(kind: type) -> None:
        """Whatever is then sent on that connection passes through `putrequest`."""
        if "connect" in vars(kind):
            kind.connect = reading()(vars(kind)["connect"])  # type: ignore[attr-defined]

    client.HTTPConnection.putrequest = putrequest
    client.HTTPConnection.__init_subclass__ = classmethod(let_connect)
    for kind in (client.HTTPConnection, *client.HTTPConnection.__subclasses__()):
        let_connect(kind)


def _destination(connection: Any) -> tuple[str, int]:
    if connection._tunnel_host:
        return connection._tunnel_host, connection._tunnel_port
    return connection.host, connection.port or connection.default_port


def _hold_urllib3(rules: Rules, pools: Any) -> None:
    """For HTTPS it connects before it tells http.client the method. A held request need not."""
    from nanhunt.sandbox.python.answers import Request

    pool, is_held = pools.HTTPSConnectionPool, ContextVar("is_held", default=False)
    send = pool.urlopen

    def urlopen(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        token = is_held.set(_is_held(rules, Request.of(method, url, self.host, self.port or 443)))
        try:
            return send(self, method, url, *args, **kwargs)
        finally:
            is_held.reset(token)

    def unless_held(connect: Any) -> Any:
        return lambda self, conn: None if is_held.get() else connect(self, conn)

    pool.urlopen = urlopen
    pool._validate_conn = unless_held(pool._validate_conn)
    pool._prepare_proxy = unless_held(pool._prepare_proxy)


def _hold_httpx(rules: Rules, httpx: Any) -> None:
    from nanhunt.sandbox.python.answers import Request, answer_to

    def local_answer(sent: Any) -> Any:
        request = Request.of(sent.method, str(sent.url))
        _require_no_upgrade(rules, request, sent.headers)
        if not _is_held(rules, request):
            return None
        note_held(rules, request.host)
        answer = answer_to(request, " ".join(sent.headers))
        return httpx.Response(200, headers=answer.headers, stream=httpx.ByteStream(answer.body))

    send, send_async = (
        httpx.HTTPTransport.handle_request,
        httpx.AsyncHTTPTransport.handle_async_request,
    )

    def handle_request(self: Any, request: Any) -> Any:
        with reading():
            return local_answer(request) or send(self, request)

    async def handle_async_request(self: Any, request: Any) -> Any:
        with reading():
            return local_answer(request) or await send_async(self, request)

    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request


def _hold_aiohttp(rules: Rules, aiohttp: Any) -> None:
    import asyncio

    from nanhunt.sandbox.python.answers import Request, answer_to

    send = aiohttp.ClientSession._request

    async def request_or_answer(self: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        request = Request.of(method, str(self._build_url(str_or_url)))
        headers = options.get("headers") or ()
        _require_no_upgrade(rules, request, headers)
        if not _is_held(rules, request):
            with reading():
                return await send(self, method, str_or_url, **options)
        note_held(rules, request.host)
        answer = answer_to(request, " ".join(map(str, headers)))

        # Only aiohttp can make one of its responses, so it fetches this one from loopback.
        async def reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer.as_sent())
            writer.close()

        server = await asyncio.start_server(reply, "127.0.0.1", 0)
        try:
            # The script's session may send this to a proxy.
            with reading():
                port = server.sockets[0].getsockname()[1]
                return await send(self, "GET", f"http://127.0.0.1:{port}")
        finally:
            server.close()

    aiohttp.ClientSession._request = request_or_answer
