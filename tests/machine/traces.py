"""The events that each case and stack gave the machine, with the batches that it made of them.

To store some again: python -m tests.machine.traces NAME...
"""

import atexit
import gzip
import json
import os
import shutil
import sys
import tempfile
from collections import deque
from pathlib import Path

from nanhunt.model.frame import EpochPlace
from nanhunt.probe.machine.events import Callee, Step
from nanhunt.probe.machine.fetches import Epoch, Fetch, Loader
from nanhunt.probe.machine.machine import LoopMachine
from nanhunt.probe.machine.sites import Place
from tests.support import FIXTURES

FOLDER = FIXTURES / "traces"
EVENTS = [name for name in vars(LoopMachine) if name.startswith("on_")]
START = """
from importlib import import_module
from nanhunt.boot.import_hooks import after_import
after_import("nanhunt.probe.attach", lambda _: import_module("tests.machine.traces").Writer())
"""


def boundary(turn):
    fetches = [[fetch.loader, fetch.order] for fetch in turn.fetches]
    return ["closed", fetches, turn.model, turn.partial]


class Writer:
    """Inside a recorded script. Each line is a site, an event or a boundary."""

    def __init__(self):
        from nanhunt.probe import call_sites
        from nanhunt.probe.loop.loop import Loop
        from nanhunt.probe.recorder.recorder import Recorder

        self.lines, self.numbers, self.held, self.depth = [], {}, [], 0
        is_machinery, self.here = call_sites.is_machinery, call_sites.here
        call_sites.is_machinery = lambda file: file == __file__ or is_machinery(file)
        Recorder.quiet_stretch = lambda *_: None
        for name in EVENTS:
            setattr(LoopMachine, name, self.noting(name, getattr(LoopMachine, name)))
        closed, discarded = Loop.closed, Loop.discarded
        Loop.closed = lambda loop, turn: (self.lines.append(boundary(turn)), closed(loop, turn))
        Loop.discarded = lambda loop: (self.lines.append(["discarded"]), discarded(loop))
        atexit.register(self.save)

    def noting(self, name, original):
        def event(machine, *arguments):
            line = [name, self.depth, self.site(), *map(self.plain, arguments)]
            self.lines.append(line)
            self.depth += 1
            try:
                result = original(machine, *arguments)
            finally:
                self.depth -= 1
            if isinstance(result, Loader):
                self.plain(result)
            return result

        return event

    def number(self, kind, key):
        """Small ones stand for addresses, which would not compress."""
        known = self.numbers.setdefault(kind, {})
        return known.setdefault(key, len(known))

    def site(self):
        site, count = self.here(), len(self.numbers.get("site", ()))
        if (number := self.number("site", site)) == count:
            places = [[self.number("function", p.function), p.line, p.loops] for p in site]
            self.lines.append(["site", places])
        return number

    def plain(self, value):
        if isinstance(value, Loader):
            return self.number("loader", value)
        if isinstance(value, Epoch):
            self.held.append(value.dataset)
            return value._replace(dataset=self.number("dataset", id(value.dataset)))
        if isinstance(value, Fetch):
            return [value.end, value.size, self.plain(value.storages)]
        if isinstance(value, frozenset):
            return sorted(self.number("storage", key) for key in value)
        if isinstance(value, Callee):
            return value._replace(module=self.number("module", value.module))
        return value

    def save(self):
        if any(line[0] == "closed" for line in self.lines) and os.environ.get("RANK", "0") == "0":
            text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in self.lines)
            Path(os.environ["TRACE_FILE"]).write_bytes(gzip.compress(text.encode(), mtime=0))


class Reader:
    """Tells a new machine the stored events. It checks each boundary, and the event it came at."""

    def __init__(self, name):
        text = gzip.decompress((FOLDER / f"{name}.jsonl.gz").read_bytes())
        self.lines = deque(map(json.loads, text.splitlines()))
        self.sites, self.loaders, self.datasets, self.turns = [], [], {}, []
        self.machine, self.site, self.depth = LoopMachine(self, lambda: self.site), None, 0

    def play(self):
        while self.lines:
            line = self.lines.popleft()
            assert line[0] not in ("closed", "discarded"), f"batch {len(self.turns)} did not end"
            self.tell(*line)
        return self.turns

    def tell(self, name, *rest):
        if name == "site":
            self.sites.append(tuple(Place(f, line, tuple(loops)) for f, line, loops in rest[0]))
            return
        outer, self.site = self.site, self.sites[rest[1]]
        result = getattr(self.machine, name)(*self.arguments(name, *rest[2:]))
        if isinstance(result, Loader) and result not in self.loaders:
            self.loaders.append(result)
        self.site = outer

    def arguments(self, name, *given):
        first, *rest = given or [None]
        if name == "on_epoch":
            epoch = Epoch(*first)
            return [epoch._replace(dataset=self.datasets.setdefault(epoch.dataset, object()))]
        if name == "on_fetch":
            return [self.loaders[first]]
        if name == "on_fetched":
            fetch = Fetch.new(EpochPlace(0, 0, 0))
            fetch.end, fetch.size, fetch.storages = *rest[0][:2], frozenset(rest[0][2])
            return [self.loaders[first], fetch]
        if name == "on_call":
            return [Callee(*first), *rest]
        makers = {"on_arguments": frozenset, "on_stepped": lambda step: Step(*step)}
        return [makers[name](first)] if name in makers else given

    def tell_nested(self):
        """The events that the real observer set off, as by letting go of an optimizer."""
        while self.lines and self.lines[0][0] not in ("closed", "discarded"):
            if self.lines[0][0] != "site" and not self.lines[0][1]:
                return
            self.tell(*self.lines.popleft())

    def expect(self, found):
        self.tell_nested()
        assert self.lines and self.lines.popleft() == found, f"at batch {len(self.turns)}: {found}"
        self.tell_nested()

    def closed(self, turn):
        self.expect(boundary(turn))
        self.turns.append(turn)

    def discarded(self):
        self.expect(["discarded"])

    def opened(self, number, *, first):
        assert number == len(self.turns)

    def found_source(self, *, loaderless, at_start):
        pass


def store(name):
    from tests.scoring import command_of
    from tests.support import copy_case, nanhunt

    with tempfile.TemporaryDirectory() as temporary:
        folder = copy_case(name, Path(temporary))
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(START)
        path = os.pathsep.join([str(folder / "site"), str(FIXTURES.parent)])
        variables = {"TMPDIR": temporary, "PYTHONPATH": path, "TRACE_FILE": str(folder / "trace")}
        nanhunt(folder, "record", "--", *command_of(name), **variables)
        shutil.copyfile(folder / "trace", FOLDER / f"{name}.jsonl.gz")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        store(each)
