"""Keep a default budget from using up the room that the script's own saves need."""

import time
from collections.abc import Callable
from pathlib import Path

from nanhunt.runs import room

_SHARE_OF_TIME = 0.002
# After a growth by this factor, the room is tried for again.
_GROWTH = 1.25


class Headroom:
    def __init__(self, folder: Path, processes: int, save_size: Callable[[], int]) -> None:
        self._folder, self._processes, self._save_size = folder, processes, save_size
        self._tried_for, self._due = 0.0, 0.0

    def affordable(self, held: int, wanted: int) -> int:
        """How many bytes this process may hold, up to `wanted`, where it holds `held` now."""
        if wanted <= self._tried_for and time.monotonic() < self._due:
            return wanted
        began, size = time.monotonic(), wanted
        while size and not self._leaves_room(held, int(size * _GROWTH)):
            size = size // 2 if size > 2**16 else 0
        self._tried_for = size * _GROWTH
        self._due = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return size

    def look_again(self) -> None:
        self._due = 0.0

    def _leaves_room(self, held: int, size: int) -> bool:
        # A script writes its new checkpoint before it removes the old one.
        left = max((room.SHARE - 1) * size * self._processes, 2 * self._save_size())
        return room.has_room(self._folder, max(left + (size - held) * self._processes, 0))
