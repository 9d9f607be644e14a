"""The loss has no lower bound, so training does as it is told and runs off."""

from collections.abc import Iterator

from nanhunt.hunt.hypothesis import Clues, Hypothesis
from nanhunt.model.terms import CauseKind

# Times the first losses.
_RUN_OFF = 1e4
_EXPLANATION = (
    "The loss runs off towards minus infinity, so it has no lower bound and any change of "
    "rate only puts that off. Check its sign, that NLLLoss gets log-probabilities, and "
    "that binary targets lie between 0 and 1."
)


def suspect(clues: Clues) -> Iterator[Hypothesis]:
    case = clues.case
    losses = [row.loss for row in case.rows[: case.failing] if row.loss is not None]
    usual = max(map(abs, losses[: min(case.onset, 3) or 1]), default=0)
    runs_off = len(losses) > 2 and max(losses[1:][-6:]) < 0 and losses[-1] < -_RUN_OFF * usual
    if case.built_up and runs_off:
        # Only the user knows which loss was meant, so there is nothing to try.
        yield Hypothesis(CauseKind.UNKNOWN, _EXPLANATION, [], began=case.onset, measured=True)
