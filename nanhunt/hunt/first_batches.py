"""A run that blows up from its first updates has no healthy past: look at how it starts."""

from dataclasses import dataclass, field

import numpy as np

from nanhunt.hunt.batches import sample_values
from nanhunt.hunt.lab import Lab
from nanhunt.model.frame import Frame
from nanhunt.model.interventions.weights import ShrinkInitialWeights
from nanhunt.model.trace import Trace
from nanhunt.runs.samples import field_name
from nanhunt.units import named, number

# The usual initialisations give a spectral norm of 1 to 3.
_OVERSIZED = 8
_MUCH_LOWER_LOSS = 10
_UNSCALED_DATA = 100


@dataclass
class Beginning:
    # Of the first batch, on the initial weights.
    trace: Trace | None = None
    # The spectral norms of the weights whose size makes the first loss huge.
    oversized: dict[str, float] = field(default_factory=dict)
    # A sentence for each field with values far beyond 1, and the largest of all other values.
    unscaled: list[str] = field(default_factory=list)
    usual_size: float = 1.0

    @property
    def observations(self) -> list[str]:
        advice = "Data on that scale needs a tiny rate, unless it is standardised."
        return [f"{sentence} {advice}" for sentence in self.unscaled]


def examine_beginning(lab: Lab) -> Beginning:
    found, case = Beginning(), lab.case
    if not (case.blew_up_at_once and 0 in case.kept):
        return found
    frame = case.frame(0)
    found.unscaled, found.usual_size = _unscaled_data(frame)
    row = lab.try_batch(frame, early=True, traced=True) if lab.first_batch == 0 else None
    if not (row and row.trace):
        return found
    found.trace = row.trace
    used = {name for name, _ in row.trace.growth}
    norms = row.trace.spectral_norms
    large = {name: norm for name, norm in norms.items() if name in used and norm > _OVERSIZED}
    if len(large) > len(used) / 2:
        row = lab.try_batch(frame, early=True, change=shrinking(large))
        recorded = abs(case.rows[0].loss or 0)
        if row and row.loss is not None and _MUCH_LOWER_LOSS * abs(row.loss) < recorded:
            found.oversized = large
    return found


def shrinking(norms: dict[str, float]) -> ShrinkInitialWeights:
    factors = tuple((name, 1 / norm) for name, norm in norms.items())
    return ShrinkInitialWeights(factors, "to a spectral norm of 1")


def _unscaled_data(frame: Frame) -> tuple[list[str], float]:
    notes, usual = {}, 1.0
    for path, _, rows, floating in sample_values(frame):
        if not floating:
            continue
        sizes = np.abs(np.where(np.isfinite(rows), rows, 0)).max(axis=0)
        usual = float(sizes[sizes <= _UNSCALED_DATA].max(initial=usual))
        if large := np.flatnonzero(sizes > _UNSCALED_DATA).tolist():
            where = f", at {named('element', large)}" if len(large) <= len(sizes) / 4 else ""
            notes[path] = f"{field_name(path)} reaches {number(sizes.max())}{where}."
    return list(notes.values()), usual
