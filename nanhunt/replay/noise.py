"""How far two replays of the same batches drift apart, as they do with nondeterministic kernels."""

import math
from collections.abc import Sequence

from nanhunt.model.row import Row
from nanhunt.replay.comparison import HASHES, TOLERANCES, Difference, is_identical
from nanhunt.timeline.thresholds import WARM_UP

# Two replays show the size of the noise only roughly.
_MARGIN = 5


class Noise:
    def __init__(self, first: Sequence[Row], second: Sequence[Row]) -> None:
        self._pairs = list(zip(first, second, strict=False))

    def __bool__(self) -> bool:
        return not all(is_identical(*pair) for pair in self._pairs)

    def explains(self, found: Difference) -> bool:
        """Whether the replays differ from each other about as much as one does from the log."""
        pairs = [pair for pair in self._pairs if pair[0].batch <= found.batch + WARM_UP]
        if found.quantity in HASHES:
            return any(getattr(a, found.quantity) != getattr(b, found.quantity) for a, b in pairs)
        if found.quantity not in TOLERANCES:
            return False
        apart = (_distance(a.figure(found.quantity), b.figure(found.quantity)) for a, b in pairs)
        return _distance(found.recorded, found.replayed) <= _MARGIN * max(apart, default=0)


def _distance(first: float | None, second: float | None) -> float:
    if first is None or second is None or not (math.isfinite(first) and math.isfinite(second)):
        return float(repr(first) != repr(second))
    return abs(first - second) / (max(abs(first), abs(second)) or 1)
