"""Get checkpoints' records: from the cache, from this process, or from all of torchrun's ranks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nanhunt.audit.division import scan_together
from nanhunt.audit.records import Scanned
from nanhunt.audit.scanning import scan_checkpoint
from nanhunt.audit.torchrun_ranks import Ranks
from nanhunt.checkpoints import Checkpoint
from nanhunt.tensors.scan import Advance
from nanhunt.units import size

if TYPE_CHECKING:
    from nanhunt.audit.cache import Cache

_REPORT_EVERY_BYTES = 2**28


def _open_cache(folder: Path, verify: bool) -> "Cache":
    # Only now, so that an audit without one starts quickly.
    from nanhunt.audit.cache import Cache

    return Cache(folder, verify)


class Reader:
    def __init__(
        self,
        total: int,
        verify: bool,
        show: Callable[[str], None],
        cache: Path | None,
        group: Ranks | None,
    ) -> None:
        self._total, self._verify, self._show = total, verify, show
        self._cache, self._group = _open_cache(cache, verify) if cache else None, group
        self._begun = self.recalled = 0

    def read(self, checkpoints: Sequence[Checkpoint]) -> list[Scanned]:
        known: dict[Path, Scanned] = {}
        if cache := self._cache:
            known = {one.path: old for one in checkpoints if (old := cache.recall(one))}
            self.recalled += len(known)
        new = [one for one in checkpoints if one.path not in known]

        def keep(scanned: Scanned) -> None:
            known[scanned.path] = scanned
            if cache:
                cache.keep(scanned)

        if self._group:
            scan_together(self._group, new, self._verify, self._begin, keep)
        else:
            for checkpoint in new:
                keep(scan_checkpoint(checkpoint, self._verify, self._begin(checkpoint)))
        return [known[one.path] for one in checkpoints]

    def _begin(self, checkpoint: Checkpoint) -> Advance:
        self._begun += 1
        position = self._begun + self.recalled
        label = f"Reading {checkpoint.path} ({position:,} of {max(self._total, position):,})"
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            if done % _REPORT_EVERY_BYTES < amount:
                self._show(f"{label}: {size(done)}")

        self._show(label)
        return advance
