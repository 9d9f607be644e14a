"""Note the files that a recorded run makes or replaces, so that a replay can undo that.

An audit hook sees each change just before it happens, and cannot alter it.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanhunt.model.codec import to_json
from nanhunt.paths import is_under_any
from nanhunt.probe.options import ProbeOptions
from nanhunt.runs.file_notes import FileNote, pattern_of, series_of
from nanhunt.runs.jsonfiles import append_line
from nanhunt.runs.privacy import restrict_to_source
from nanhunt.runs.room import SHARE, has_room
from nanhunt.runs.run import Run

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset(["open", "os.mkdir", "os.rename", "os.remove", "os.symlink", "shutil.rmtree"])
_MOST_NOTES = 20_000
_MOST_READS_SEEN, _MOST_READS_NOTED = 4096, 32
_INSTALLED = [*filter(None, map(sysconfig.get_path, ("stdlib", "purelib"))), "/etc"]
_CODE = (".py", ".pyc", ".so")

# Told of a path that is about to be written, and of its old name if that is by renaming.
Observer = Callable[[str, str | None], None]


class _Notes:
    def __init__(self, run: Run, options: ProbeOptions) -> None:
        self.run = run
        # A protected run changes no original, so there is nothing to preserve.
        self.allowance = 0 if options.protected else options.budget // 2
        self.fixed = options.fixed_budget
        self.noted: set[str] = set()
        self.made: set[str] = set()
        self.read: dict[str, None] = {}
        self.series: set[str] = set()
        self.starting = True
        self.observers: list[Observer] = []
        self.busy = threading.local()
        self.ignored = (f"{run.folder.parent}{os.sep}", "/dev/", "/proc/", "/sys/", options.claims)

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if getattr(self.busy, "now", False):
            return
        self.busy.now = True
        try:
            with suppress(OSError, TypeError, ValueError):
                self._handle(event, args)
        finally:
            self.busy.now = False

    def _handle(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            # `tempfile` opens its file in the name of the folder.
            if args[2] & _WRITING and not os.path.isdir(args[0]):
                self._change(args[0], "replaced" if args[2] & os.O_TRUNC else "extended")
                self._tell(args[0], None)
            elif self.starting and not (name := os.fsdecode(args[0])).endswith(_CODE):
                self.read[os.path.abspath(name)] = None
        elif event == "os.mkdir":
            self._change(args[0], "extended")
        elif event == "os.symlink":
            self._change(args[1], "extended")
        elif event == "os.rename":
            self._change(args[0], "removed")
            self._change(args[1], "replaced")
            self._tell(args[1], os.path.abspath(os.fsdecode(args[0])))
        elif args[1] in (None, -1):
            self._change(args[0], "removed")

    def _tell(self, name: Any, renamed_from: str | None) -> None:
        if not (path := os.path.abspath(os.fsdecode(name))).startswith(self.ignored):
            for observer in self.observers:
                observer(path, renamed_from)

    def _change(self, name: Any, change: str) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if path in self.noted or path.startswith(self.ignored) or "__pycache__" in path:
            return
        if len(self.noted) >= _MOST_NOTES or self._inside_new_folder(path):
            return
        if not os.path.lexists(path):
            if change == "removed":
                return
            self.made.add(path)
            note = FileNote(path, "created", siblings=self._begin_series(path))
        elif change == "extended":
            return
        elif any(read == path or read.startswith(path + os.sep) for read in self.read):
            original = self._preserve(path)
            note = FileNote(path, "removed" if change == "removed" else "replaced", original)
        elif change == "removed":
            return
        else:
            note = FileNote(path, "replaced")
        self.noted.add(path)
        self._write(note)

    def note_reads(self) -> None:
        """The largest files that the run started from: a checkpoint is among them."""
        facts = {}
        for path in list(self.read)[-_MOST_READS_SEEN:]:
            with suppress(OSError):
                if not (is_under_any(path, _INSTALLED) or path.startswith(self.ignored)):
                    facts[path] = os.stat(path)
        for path in sorted(facts, key=lambda each: -facts[each].st_size)[:_MOST_READS_NOTED]:
            self._write(FileNote(path, "read", modified=facts[path].st_mtime_ns))

    def _write(self, note: FileNote) -> None:
        append_line(self.run.files_file, to_json(note))

    def _begin_series(self, path: str) -> list[str] | None:
        """A later job may rotate away the one that this job resumed from, so keep that now."""
        if self.starting or (pattern := pattern_of(path)) is None or pattern in self.series:
            return None
        self.series.add(pattern)
        for name in (older := series_of(path)):
            self._change(os.path.join(os.path.dirname(path), name), "removed")
        return older

    def _inside_new_folder(self, path: str) -> bool:
        while (parent := os.path.dirname(path)) != path:
            if parent in self.made:
                return True
            path = parent
        return False

    def _preserve(self, path: str) -> str:
        """Copy what the run started from before it is lost. Empty if the budget forbids."""
        inside = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
        size = sum(map(os.path.getsize, inside or [path]))
        if size > self.allowance or not (self.fixed or has_room(self.run.folder, SHARE * size)):
            return ""
        self.allowance -= size
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        self.run.originals.mkdir(exist_ok=True)
        copy = shutil.copytree if os.path.isdir(path) else shutil.copy2
        copy(path, self.run.originals / name)
        restrict_to_source(self.run.originals / name, Path(path))
        return name


_notes: _Notes | None = None


def install(run: Run, options: ProbeOptions) -> None:
    global _notes
    notes = _notes = _Notes(run, options)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            notes.on_event(event, args)

    # Even `id()` raises an event. Python takes three times as long to call a method for it.
    sys.addaudithook(hook)


def native_access(path: str, *, writing: bool) -> None:
    """For files that are opened by native code, which raises no audit event."""
    if _notes:
        _notes.on_event("open", (path, None, os.O_WRONLY | os.O_TRUNC if writing else 0))


def training_began(observer: Observer) -> None:
    if _notes:
        _notes.observers.append(observer)
        _notes.starting = False
        _notes.note_reads()
