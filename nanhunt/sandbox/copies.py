"""Large files that a launch copied and did not change, which the next launch need not copy again.

Opening a file for update copies all of it, and `np.memmap` opens its file so by default.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from nanhunt.paths import is_under_any
from nanhunt.sandbox import mount_table
from nanhunt.sandbox.plan import Plan

_LARGE = 2**20


class Copies:
    def __init__(self, plan: Plan) -> None:
        self._differing = [*plan.hidden, *plan.restored]
        # On tmpfs, a write through a memory map does not show in the file's time.
        self._can_tell = mount_table.kind_at(plan.scratch) != "tmpfs"
        self._store = f"{plan.scratch}/copies"
        # Through these, paths lead to the real files even when an overlay lies over them.
        self._real_folders: dict[str, int] = {}

    def put_back(self, folder: str, take_over: Callable[[str], str]) -> None:
        """Move the copies of a folder's files to where `take_over` says that their folder is."""
        with suppress(OSError):
            self._real_folders[folder] = os.open(folder, os.O_RDONLY)
        for copy in files_under(self._store + folder.rstrip("/")):
            path = copy.removeprefix(self._store)
            with suppress(OSError):
                if self._is_unchanged(folder, path, copy):
                    os.rename(copy, f"{take_over(os.path.dirname(path))}/{os.path.basename(path)}")

    def keep(self, folder: str, upper: str) -> None:
        """Take them out of the upper folder that held the changes to `folder`."""
        for copy in files_under(upper):
            path = folder.rstrip("/") + copy.removeprefix(upper)
            with suppress(OSError):
                if self._is_unchanged(folder, path, copy):
                    os.makedirs(os.path.dirname(self._store + path), exist_ok=True)
                    os.rename(copy, self._store + path)

    def _is_unchanged(self, folder: str, path: str, copy: str) -> bool:
        now = os.lstat(copy)
        if not self._can_tell or not stat.S_ISREG(now.st_mode) or now.st_size < _LARGE:
            return False
        if folder not in self._real_folders or is_under_any(path, self._differing):
            return False
        real = os.lstat(os.path.relpath(path, folder), dir_fd=self._real_folders[folder])
        return _stamp(now) == _stamp(real)


def files_under(folder: str) -> Iterator[str]:
    for top, _, names in os.walk(folder):
        for name in names:
            yield f"{top}/{name}"


def _stamp(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_size, facts.st_mtime_ns, facts.st_mode
