"""The kinds of system that the sandbox is tried on, and a user of one."""

import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.support import contents, run

# What each lacks, for an ordinary user. "own" is this machine, as whoever runs the tests.
LACKS = {
    "own": None,
    "user": [],
    "no-landlock": ["landlock"],
    "container": ["namespaces"],
    "old-container": ["namespaces", "landlock"],
    "no-ptrace": ["namespaces", "landlock", "ptrace"],
    "old-kernel": ["mount-api", "landlock", "notification"],
    "no-gate": ["ptrace", "notification"],
    "nothing": ["namespaces", "landlock", "ptrace", "notification"],
}
WITH_MOUNTS = ["own", "user", "no-landlock"]
WITHOUT_MOUNTS = ["container", "old-container", "no-ptrace", "old-kernel"]
# One of each way to be asked, with and without mounts.
WITH_A_GATE = ["own", "user", "container", "no-ptrace", "old-kernel"]


def on(systems):
    return pytest.mark.parametrize("account", systems, indirect=True)


def prefix_for(system):
    if LACKS[system] is None:
        return []
    return [sys.executable, Path(__file__).with_name("as_user.py"), *LACKS[system], "--"]


@cache
def can_be_had():
    """Whether this machine has all that the systems are made by taking away.

    It asks other programs than nanhunt, so that a fault of its survey cannot skip these tests.
    """
    words = [*prefix_for("user"), "unshare", "--map-root-user", "--mount", "true"]
    return sys.platform == "linux" and run(".", *words).returncode == 0


PROTECTED = """
import json, os, sys
from nanhunt.cli.options import open_session
from nanhunt.report.diagnosis.held_back import document
launches, addresses, *command = sys.argv[1:]
with open_session(None, False, addresses.split()) as session:
    sandbox = session.sandbox
    for _ in range(int(launches)):
        status = sandbox.start(command, os.getcwd(), os.environ, 1).process.wait(100)
        sandbox.stop()
print(json.dumps([status, document(sandbox.held_back)]))
"""


@dataclass
class Outcome:
    status: int
    lines: list[str]
    held_back: dict

    def refused(self, kind):
        return {r["target"]: r["count"] for r in self.held_back["refused"] if r["kind"] == kind}


@dataclass
class Account:
    """Someone with a project, a home and a temporary folder, on one kind of system."""

    root: Path
    system: str

    def __post_init__(self):
        self.project, self.home, self.tmp = (self.root / n for n in ("project", "home", "tmp"))
        for folder in (self.project, self.home, self.tmp):
            folder.mkdir()
        self.env = {"HOME": str(self.home), "TMPDIR": str(self.tmp), "XDG_CACHE_HOME": ""}
        self.env["HF_HOME"] = ""
        self.prefix = prefix_for(self.system)

    def files(self):
        return contents(self.root)

    def nanhunt(self, *words, **env):
        return run(self.project, *self.prefix, "nanhunt", *words, **self.env | env)

    def protected(self, *command, options=(), **env):
        """What a command that trains nothing prints when `hunt` runs it."""
        said = self.nanhunt("hunt", *options, "--", *command, **env).stderr
        return said.partition("nanhunt: `")[0]

    def sandboxed(self, *command, launches=1, connect=(), **env):
        """The same without the recorder, with what was held back."""
        words = ["python", "-c", PROTECTED, launches, " ".join(connect), *command]
        process = run(self.project, *self.prefix, *words, **self.env | env)
        assert process.returncode == 0, process.stderr
        *lines, last = process.stdout.splitlines()
        status, held_back = json.loads(last)
        return Outcome(status, lines, held_back)
