"""Of several optimizers, the one whose own loss or gradient norm left its range the most."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nanhunt.model.row import Row

_HISTORY = 32
# One that sits a turn out shows the trouble a little later.
_BATCHES_AFTER = 2
_LEAST_RISE = 3


@dataclass(frozen=True)
class Leap:
    optimizer: str
    quantity: str
    usual: float | None
    value: float
    batch: int


def greatest_leap(rows: Sequence[Row], onset: int) -> Leap | None:
    """None with one optimizer, or where the leap is in a loss that they share."""
    history, leaps = rows[max(onset - _HISTORY, 0) : onset], []
    for row in rows[onset : onset + _BATCHES_AFTER + 1]:
        for name, share in row.optimizers.items():
            for quantity, value in vars(share).items():
                if value is not None:
                    usual = _usual(history, name, quantity)
                    leaps.append(Leap(name, quantity, usual, value, row.batch))
    # Once one is non-finite, the others follow whatever they did.
    leap = max(leaps, key=_rise, default=None)
    if leap is None or _rise(leap) < _LEAST_RISE:
        return None
    losses = [repr(share.loss) for share in rows[leap.batch].optimizers.values()]
    return None if len(losses) > 1 and len(set(losses)) == 1 else leap


def _usual(rows: Sequence[Row], name: str, quantity: str) -> float | None:
    values = (getattr(row.optimizers.get(name), quantity, None) for row in rows)
    sizes = [abs(value) for value in values if value is not None and math.isfinite(value)]
    return statistics.median(sizes) if sizes else None


def _rise(leap: Leap) -> float:
    if not math.isfinite(leap.value):
        return math.inf
    return abs(leap.value) / leap.usual if leap.usual else 0.0
