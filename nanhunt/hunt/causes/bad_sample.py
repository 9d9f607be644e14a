"""A few samples hold NaN or Inf, or lie far outside the range of the others."""

from collections.abc import Iterator
from dataclasses import replace

from nanhunt.hunt import remedies
from nanhunt.hunt.hypothesis import Clues, Hypothesis
from nanhunt.model.interventions.data import CleanData
from nanhunt.model.terms import CauseKind, Phase


def suspect(clues: Clues) -> Iterator[Hypothesis]:
    case, samples = clues.case, clues.samples
    if not samples.data_is_wrong:
        return
    if case.built_up:
        rivals = remedies.calming(case) + remedies.wider_dtype(case.origin)
    else:
        rivals = remedies.clipping(case)[:1]
    last = Hypothesis(
        CauseKind.BAD_SAMPLE,
        samples.describe(),
        clues.dropping,
        began=case.onset,
        measured=True,
        rivals=rivals + remedies.safe_form(case.origin),
        samples=samples,
    )
    if samples.can_be_dropped and (everywhere := samples.with_recurrences(case)) != samples:
        yield last
        tests = [everywhere.dropping(case)]
        last = replace(last, explanation=everywhere.describe(), tests=tests, samples=everywhere)
    if case.born_in(Phase.INPUT):
        last.tests.append(CleanData())
    yield last
