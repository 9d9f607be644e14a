"""Gathers the clues that single batches can give, before any long experiment."""

from collections.abc import Sequence

from nanhunt.hunt import batches
from nanhunt.hunt.bad_samples import find_bad_samples
from nanhunt.hunt.first_batches import examine_beginning
from nanhunt.hunt.hypothesis import Clues
from nanhunt.hunt.lab import Lab
from nanhunt.model.drift import Gauges, Quantity
from nanhunt.model.interventions.base import Innocent
from nanhunt.model.interventions.updates import ScaleRate
from nanhunt.model.terms import BirthKind

# How many batches before the onset an innocent one lies.
_INNOCENT_DISTANCE = 4


def gather(lab: Lab) -> Clues:
    samples = find_bad_samples(lab)
    is_sudden_bad_data = samples.data_is_wrong and not lab.case.built_up
    gauges = [] if is_sudden_bad_data else lab.gauge()
    return Clues(lab.case, samples, examine_beginning(lab), gauges, _fails_by_own_updates(lab))


def _fails_by_own_updates(lab: Lab) -> bool:
    """Some optimizers take many steps in one batch, so nothing builds up from batch to batch."""
    case = lab.case
    overflowed = case.origin is not None and case.origin.kind == BirthKind.OVERFLOW
    if not (overflowed and case.rows[case.failure].passes > 1):
        return False
    if case.built_up or not lab.can_try_batches or case.onset not in case.kept:
        return False
    row = lab.try_batch(case.frame(case.onset), change=ScaleRate(0.0))
    return row is not None and not row.is_broken


def innocent_places(clues: Clues, first_batch: int | None) -> Innocent:
    """Where placebos can act, in experiments that begin at `first_batch`."""
    case, guilty = clues.case, clues.samples.positions
    size = batches.size(case.frame(case.onset)) if guilty else 0
    others = [(case.onset, position) for position in range(size) if position not in guilty]
    batch = case.onset - _INNOCENT_DISTANCE
    is_played = batch > 0 and batch >= (first_batch or 0) and batch in case.kept
    steady = _parameters(case.gauges[-1:]) - {trend.name for trend in clues.trends}
    return Innocent(
        tuple(others[: len(guilty)]), batch if is_played else None, min(steady, default=None)
    )


def _parameters(readings: Sequence[Gauges]) -> set[str]:
    gauges = (gauge for reading in readings for gauge in reading.values)
    return {g.name for g in gauges if g.quantity in (Quantity.VALUE, Quantity.WEIGHT_SIZE)}
