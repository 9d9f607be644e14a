"""Which files the script saved its state in, and before which batch.

A save is often written under another name and renamed, or closed after `torch.save` has returned.
"""

import os
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanhunt.model.codec import to_json
from nanhunt.model.recording import Save
from nanhunt.paths import is_under
from nanhunt.runs.jsonfiles import append_line

# Many libraries save to memory, and write the file by themselves.
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".keras", ".h5", ".zip")


class SaveNotes:
    def __init__(self) -> None:
        self._saves: dict[str, Save] = {}
        # Those that may still be written to, each with the time of change that was last noted.
        self._unsettled: dict[str, int | None] = {}
        # A script may save from another thread.
        self._lock = threading.RLock()

    def saved(self, path: str, batch: int, step: int | None = None) -> None:
        with self._lock:
            self._saves[path], self._unsettled[path] = Save(path, batch, 0, step), None

    def written(self, path: str, renamed_from: str | None, batch: int) -> None:
        with self._lock:
            moved = [old for old in self._saves if renamed_from and is_under(old, renamed_from)]
            for old in moved:
                self._unsettled.pop(old, None)
                save = self._saves.pop(old)
                self.saved(path + old.removeprefix(renamed_from or ""), save.batch, save.step)
            if not moved and path.endswith(_SUFFIXES):
                self.saved(path, batch)

    def flush(self, file: Path) -> None:
        with self._lock:
            for path, noted in list(self._unsettled.items()):
                del self._unsettled[path]
                with suppress(OSError):
                    if (modified := os.stat(path).st_mtime_ns) != noted:
                        append_line(file, to_json(replace(self._saves[path], modified=modified)))
                        self._unsettled[path] = modified
