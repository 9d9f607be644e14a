"""Values grow inside one pass, from layer to layer or from one time step to the next."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from nanhunt.hunt import remedies
from nanhunt.hunt.hypothesis import Clues, Hypothesis
from nanhunt.model.interventions.base import Intervention
from nanhunt.model.interventions.weights import BoundGain
from nanhunt.model.terms import CauseKind
from nanhunt.model.trace import Trace
from nanhunt.units import largest_three, number

_LARGE_GAIN = 1e4
_FEWEST_STAGES = 4


def suspect(clues: Clues) -> Iterator[Hypothesis]:
    case = clues.case
    trace = clues.beginning.trace or (clues.samples.trace if case.built_up else case.trace)
    # Values also grow from one of an optimizer's inner steps to the next, but not within a pass.
    if clues.fails_by_own_updates or (found := _amplifiers(trace)) is None:
        return
    norms, gain, stages = found
    stage = "time step" if len(norms) == 1 else "layer"
    text = (
        f"Values grow inside one pass, {number(gain)} times a {stage} over {stages:,} {stage}s. "
        f"Spectral norms: {largest_three(norms)}."
    )
    yield Hypothesis(
        CauseKind.AMPLIFICATION,
        text,
        _taming(trace, norms, gain, at_onset=not case.built_up),
        began=0 if clues.beginning.trace else case.onset,
        measured=True,
        rivals=clues.dropping + remedies.clipping(case)[:1] + remedies.wider_dtype(case.origin),
        samples=clues.triggers,
    )


def _amplifiers(trace: Trace) -> tuple[dict[str, float], float, int] | None:
    """The spectral norms behind growth inside one pass, the gain per stage, and the stages."""
    growth = [(name, size) for name, size in trace.growth if size > 0]
    if not growth:
        return None
    name, uses = Counter(name for name, _ in growth).most_common(1)[0]
    if uses >= _FEWEST_STAGES:
        # Through time: follow the recurrent weight whose output grows most.
        ends = dict(growth)
        repeated = [each for each, n in Counter(n for n, _ in growth).items() if n > uses / 2]
        name = max(repeated, key=lambda each: ends[each])
        growth = [(each, size) for each, size in growth if each == name]
    sizes = [size for _, size in growth]
    # The layers after the peak only pass it on.
    sizes = sizes[: sizes.index(max(sizes)) + 1]
    gains = [after / before for before, after in pairwise(sizes)]
    total = sizes[-1] / sizes[0]
    if len(sizes) < _FEWEST_STAGES or total < _LARGE_GAIN or max(gains) > total**0.5:
        return None
    norms = {name: trace.spectral_norms[name] for name, _ in growth if name in trace.spectral_norms}
    return norms, total ** (1 / len(gains)), len(gains)


def _taming(
    trace: Trace, norms: dict[str, float], gain: float, *, at_onset: bool
) -> list[Intervention]:
    if len(norms) > 1:
        # The layers after the overflow amplify too.
        alike = (n for n, norm in trace.spectral_norms.items() if norm > min(norms.values()) / 2)
        factors, aim = tuple((name, 1 / gain) for name in alike), f"down {number(gain)} times"
    else:
        factors = tuple((name, 0.9 / norm) for name, norm in norms.items() if norm > 1)
        aim = "to a spectral norm of 0.9"
    return [BoundGain(factors, aim, at_onset=at_onset)] if factors else []
