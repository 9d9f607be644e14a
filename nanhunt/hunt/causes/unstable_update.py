"""The updates go wrong: by the rate, its schedule, the momentum, the decay or accumulation."""

import math
from collections.abc import Iterator

from nanhunt.hunt import remedies
from nanhunt.hunt.case import Case
from nanhunt.hunt.hypothesis import Clues, Hypothesis
from nanhunt.hunt.mistakes import share_of_batches
from nanhunt.model.interventions.base import Intervention
from nanhunt.model.interventions.updates import (
    DivideLoss,
    ReplaceInvalidRate,
    ScaleRate,
    SetHyperparameter,
)
from nanhunt.model.series import curve_of
from nanhunt.model.terms import CauseKind
from nanhunt.timeline.thresholds import CLEAR_RISE, HISTORY, WARM_UP
from nanhunt.units import number

_KIND = CauseKind.UNSTABLE_UPDATE
# Sound updates change the weights by a hundredth of their size or less.
_HUGE_UPDATE, _SOUND_UPDATE = 0.3, 0.03
# That of torch's AdamW.
_USUAL_DECAY = 0.01


def suspect(clues: Clues) -> Iterator[Hypothesis]:
    """A lower rate saves almost any run, so it is tried only on updates that measure too large."""
    case = clues.case
    kinds = (_invalid_rate, _summed_losses, _overshooting_decay, _huge_first_update, _growth)
    yield from filter(None, (kind(case) for kind in kinds))
    if clues.fails_by_own_updates:
        text = "The optimizer takes many steps in one batch, and they are too large for this model."
        yield Hypothesis(_KIND, text, remedies.rates_by_decades(), case.onset, measured=True)


def _invalid_rate(case: Case) -> Hypothesis | None:
    """The schedule takes the rate below zero, or to NaN."""
    rates = [row.lr or 0.0 for row in case.rows[: case.onset + 1]]
    if rates[-1] >= 0:
        return None
    first = max((batch + 1 for batch, rate in enumerate(rates) if rate >= 0), default=0)
    text = f"The schedule takes the rate to {number(rates[first])} at batch {first}"
    text += ", so each update climbs the loss." if rates[first] < 0 else "."
    positive = [rate for rate in rates if rate > 0]
    tests: list[Intervention] = [ReplaceInvalidRate(positive[-1])] if positive else []
    return Hypothesis(_KIND, text, tests, began=first, measured=True)


def _summed_losses(case: Case) -> Hypothesis | None:
    """The micro-batches' mean losses go to backward undivided, which multiplies the gradient."""
    rows = case.rows[: case.failure]
    # Adam takes no notice of the gradient's scale.
    is_adaptive = case.hyperparameter("eps") is not None
    if is_adaptive or not case.built_up or share_of_batches(rows, "summed_accumulation") <= 0.5:
        return None
    passes = max(row.passes for row in rows)
    text = f"Each update adds up the mean losses of {passes} micro-batches, without dividing."
    return Hypothesis(_KIND, text, [DivideLoss(passes, since=0)], began=0)


def _overshooting_decay(case: Case) -> Hypothesis | None:
    """The rate times the weight decay is so large that each update overshoots zero."""
    decay, rate = (case.hyperparameter(name) or 0 for name in ("weight_decay", "lr"))
    if not case.built_up or decay * rate <= 1:
        return None
    text = (
        f"A weight decay of {number(decay)} at a rate of {number(rate)} multiplies the weights by "
        f"{number(1 - decay * rate)} in each update."
    )
    usual = SetHyperparameter("weight_decay", _USUAL_DECAY, since=0)
    return Hypothesis(_KIND, text, [usual], began=0, measured=True)


def _huge_first_update(case: Case) -> Hypothesis | None:
    """A rate that is far too high shows in the very first updates."""
    first = (row for row in case.rows[: min(case.failure + 1, 2 * WARM_UP)] if row.update_ratio)
    row = next(first, None)
    if row is None or case.onset > HISTORY:
        return None
    ratio = row.update_ratio or 0
    if not _HUGE_UPDATE < ratio < math.inf:
        return None
    text = (
        f"The rate is far too high: the update of batch {row.batch} is {number(ratio)} times the "
        "size of the weights."
    )
    peak = max(each.lr or 0 for each in case.rows[: case.horizon]) / (row.lr or math.inf)
    decades = math.ceil(math.log10(ratio * max(peak, 1) / _SOUND_UPDATE))
    tries = (decades, decades + 1, decades - 1)
    tests: list[Intervention] = [ScaleRate(10.0**-n) for n in tries if n > 0]
    return Hypothesis(_KIND, text, tests, began=min(row.batch, case.onset), measured=True)


def _growth(case: Case) -> Hypothesis | None:
    """The rate, the updates or the gradients grow on the way to the failure."""
    signs = _signs(case)
    if not signs:
        return None
    text = f"The updates are too large for this model. {' '.join(signs)}"
    rivals = remedies.wider_dtype(case.origin)
    return Hypothesis(_KIND, text, remedies.calming(case), began=case.onset, rivals=rivals)


def _signs(case: Case) -> list[str]:
    end = case.failure if case.failing is not None else min(case.onset + HISTORY, len(case.rows))
    calm, signs = case.rows[max(case.onset - HISTORY, 0)], []
    trouble = case.rows[max(case.onset - 1, 0) : end]
    highest = max((row.lr or 0 for row in trouble), default=0)
    if case.built_up and calm.lr and highest > 1.1 * calm.lr:
        signs.append(f"The rate has risen from {number(calm.lr)} to {number(highest)}.")
    for name, title in (
        ("update_ratio", "The update against the weights"),
        ("grad_norm", "The gradient"),
    ):
        sizes = curve_of(trouble, name).finite()
        peak = int(sizes.values.argmax()) if len(sizes) else 0
        thrown = name == "update_ratio" and len(sizes) and sizes.values[peak] > _HUGE_UPDATE
        if thrown or (peak >= 2 and sizes.values[peak] > CLEAR_RISE * sizes.values[0]):
            signs.append(
                f"{title} goes from {number(sizes.values[0])} at batch {sizes.steps[0]} to "
                f"{number(sizes.values[peak])} at batch {sizes.steps[peak]}."
            )
    return signs
