"""Let a script that sends mail carry on, without a mail server."""

import functools
from typing import Any

from nanhunt.boot.import_hooks import after_import
from nanhunt.sandbox.plan import Rules
from nanhunt.sandbox.python.connections import is_open
from nanhunt.sandbox.python.requests import note_held

# The reply that each method of `smtplib.SMTP` gives when all goes well.
_REPLIES = {"ehlo": 250, "helo": 250, "noop": 250, "starttls": 220, "login": 235, "docmd": 221}


def install(rules: Rules) -> None:
    after_import("smtplib", functools.partial(_hold_mail, rules))


def _hold_mail(rules: Rules, smtplib: Any) -> None:
    def when_held(name: str, stand_in: Any) -> None:
        original = getattr(smtplib.SMTP, name)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return stand_in(self) if self._held_host else original(self, *args, **kwargs)

        setattr(smtplib.SMTP, name, call)

    def sendmail(self: Any) -> dict[str, Any]:
        note_held(rules, self._held_host)
        return {}

    def connect(self: Any, host: str = "localhost", port: int = 0, *args: Any, **more: Any) -> Any:
        if is_open(rules, host, port or self.default_port):
            return real_connect(self, host, port, *args, **more)
        self._held_host, self.ehlo_resp = host, b"ok"
        return 220, b"ok"

    real_connect = smtplib.SMTP.connect
    smtplib.SMTP._held_host, smtplib.SMTP.connect = None, connect
    when_held("sendmail", sendmail)
    for name, code in _REPLIES.items():
        when_held(name, lambda _, code=code: (code, b"ok"))
