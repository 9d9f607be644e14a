"""Gradients are never cleared, so each update applies the sum of all so far."""

from collections.abc import Iterator

from nanhunt.hunt import remedies
from nanhunt.hunt.hypothesis import Clues, Hypothesis
from nanhunt.hunt.mistakes import share_of_batches
from nanhunt.model.interventions.updates import ClearGradients
from nanhunt.model.terms import CauseKind


def suspect(clues: Clues) -> Iterator[Hypothesis]:
    case = clues.case
    if case.built_up and share_of_batches(case.rows[1 : case.failure], "stale_gradients") > 0.5:
        yield Hypothesis(
            CauseKind.STALE_GRADIENTS,
            "The gradients are never cleared, so each update applies the sum of all so far.",
            [ClearGradients()],
            # The mistake is in the script from the start.
            began=0,
            measured=True,
            rivals=remedies.calming(case)[:1],
        )
