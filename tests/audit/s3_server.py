"""moto's S3 on loopback, with a log of requests and faults on demand."""

import logging
import os
import socket
import threading
import time
from pathlib import Path

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

from tests.support import run

# Runs first in each process under test, so that not even a fault can reach another host.
ONLY_LOOPBACK = """
import os, sys
def refuse(event, args):
    host = {"socket.connect": lambda: args[1][0], "socket.getaddrinfo": lambda: args[0]}.get(event)
    if host and host() not in ("127.0.0.1", "localhost", "::1", None):
        print("tried to reach", host(), file=sys.stderr)
        os._exit(99)
sys.addaudithook(refuse)
"""


class S3Server:
    def __init__(self, scratch: Path):
        self.ranges = []  # of each GET of an object: key, and bytes sent
        self.fault = lambda key, first: None  # "drop", "deny", "busy" or None
        self.delay = 0.0
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()
        self._moto = create_backend_app("s3")
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket("runs", "us-east-1")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        (scratch / "sitecustomize.py").write_text(ONLY_LOOPBACK)
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "FSSPEC_CONFIG_DIR": str(scratch),
            "NO_PROXY": "*",
            "PYTHONPATH": str(scratch),
        }

    def run(self, folder, *words):
        """A command that has this server's address, dummy credentials and none of the user's."""
        foreign = (name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")))
        unset = [word for name in foreign if name not in self.variables for word in ("-u", name)]
        return run(folder, "env", *unset, *words, **self.variables)

    def put(self, key, data):
        self._backend.put_object("runs", key, data)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        self._backend.reset()

    def _answer(self, request, start_response):
        if "HTTP_RANGE" not in request:
            return self._moto(request, start_response)
        key = request["PATH_INFO"].removeprefix("/runs/")
        fault = self.fault(key, int(request["HTTP_RANGE"].removeprefix("bytes=").split("-")[0]))
        if fault in ("deny", "busy"):
            status, code = ("403 No", "AccessDenied") if fault == "deny" else ("503 No", "SlowDown")
            start_response(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        self._count(1)
        time.sleep(self.delay)
        with self._lock:
            body = b"".join(self._moto(request, start_response))
        self._count(-1)
        self.ranges.append((key, len(body)))
        return self._dropped(request, body) if fault == "drop" else [body]

    def _count(self, change):
        with self._lock:
            self._at_once += change
            self.most_at_once = max(self.most_at_once, self._at_once)

    @staticmethod
    def _dropped(request, body):
        yield body[: len(body) // 2]
        request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
