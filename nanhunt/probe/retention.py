"""Which snapshots and recent batches stay on disk: a rolling window, and what trouble pinned."""

from dataclasses import dataclass, field
from pathlib import Path

ROLLING_SNAPSHOTS = 4
RECENT_BATCHES = 512
# Experiments go on for a while past the failure, on recorded batches where there are any.
AFTERMATH = 128


@dataclass(eq=False)
class Stored:
    path: Path
    first: int
    last: int
    size: int = 0


@dataclass
class Retention:
    budget: int
    snapshots: list[Stored] = field(default_factory=list)
    chunks: list[Stored] = field(default_factory=list)
    fingerprints: list[Stored] = field(default_factory=list)
    # By reason: the first and last batch whose files must stay.
    pins: dict[str, tuple[int, int]] = field(default_factory=dict)

    def pin(self, reason: str, batch: int) -> None:
        self.pins[reason] = (self._window_start(batch), batch + AFTERMATH)

    def make_room(self, batch: int, size: int = 0) -> bool:
        """Drop what has rolled out of the window, then the oldest files until `size` fits."""
        start = self._window_start(batch)
        for files in (self.snapshots, self.chunks, self.fingerprints):
            for stored in [each for each in files if each.last < start]:
                # The state at batch 0 cannot be had again if the run overwrote its source.
                if not self._pinned(stored) and (stored.first or files is not self.snapshots):
                    self._drop(files, stored)
        while self._used() + size > self.budget:
            spare = [(each, self.snapshots) for each in self.snapshots[:-1]]
            spare += [(each, self.chunks) for each in self.chunks[:-1]]
            spare = [pair for pair in spare if not self._pinned(pair[0])]
            if not spare:
                return False
            stored, files = min(spare, key=lambda pair: pair[0].last)
            self._drop(files, stored)
        return True

    def _window_start(self, batch: int) -> int:
        rolling = self.snapshots[-ROLLING_SNAPSHOTS:]
        restarts = rolling or self.fingerprints[-ROLLING_SNAPSHOTS:]
        # A few batches more, for a loader that fetches ahead.
        return max(min([batch - RECENT_BATCHES, *(each.first for each in restarts)]) - 2, 0)

    def _pinned(self, stored: Stored) -> bool:
        return any(stored.last >= a and stored.first <= b for a, b in self.pins.values())

    def _used(self) -> int:
        return sum(each.size for each in self.snapshots + self.chunks + self.fingerprints)

    @staticmethod
    def _drop(files: list[Stored], stored: Stored) -> None:
        files.remove(stored)
        stored.path.unlink(missing_ok=True)
