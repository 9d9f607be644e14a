"""The cause is the narrowest intervention that saves the run while its placebo does not."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nanhunt.hunt.experiments import Outcome
from nanhunt.hunt.hypothesis import Hypothesis
from nanhunt.model.interventions.base import Breadth, Innocent, Intervention, NoPlacebo
from nanhunt.model.interventions.data import skipping_innocent_batch
from nanhunt.model.interventions.weights import NudgeWeights

Run = Callable[[Intervention], Outcome]
# The share by which the weights are nudged where nothing else can stand in for a placebo.
_NUDGE = 1e-3


@dataclass
class Proof:
    """A hypothesis whose intervention has saved the run, and what that was compared with."""

    hypothesis: Hypothesis
    fix: Outcome
    placebo: Outcome
    # Why the placebo is only a stand-in, and why the proof does not hold, as sentences.
    remarks: list[str] = field(default_factory=list)
    holds: bool = True

    def doubt(self, reason: str) -> None:
        self.holds = False
        self.remarks.append(reason)


def prove(
    hypotheses: list[Hypothesis], innocent: Innocent, run_fix: Run, run_placebo: Run
) -> Proof | None:
    """Test the hypotheses in their order, and return the first proof that holds.

    If none holds, return the first in which the run was saved at all.
    """
    doubtful: Proof | None = None
    unanswered: list[Outcome] = []
    for hypothesis in hypotheses:
        outcomes = _run_until_saved(hypothesis.tests, run_fix)
        if outcomes and outcomes[-1].survived:
            proof = _compare(hypothesis, outcomes[-1], innocent, run_placebo)
            if unanswered and proof.fix.change.breadth >= Breadth.ONE_OPTIMIZER:
                proof.doubt(
                    "So broad a change saves almost any run, and a narrower one could not be "
                    f"tried: {unanswered[0].change.label}."
                )
            if proof.holds:
                return proof
            doubtful = doubtful or proof
        elif all(outcome.survived is None for outcome in outcomes):
            if hypothesis.measured and hypothesis.began is not None:
                # A measured fault stands unrefuted, so a broader change could only hide it.
                break
            unanswered += [outcome for outcome in outcomes if outcome.error]
    return doubtful


def _run_until_saved(tests: list[Intervention], run: Run) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for test in tests:
        outcomes.append(run(test))
        if outcomes[-1].survived is None and test.fallback:
            outcomes.append(run(test.fallback))
        if outcomes[-1].survived:
            break
    return outcomes


def _compare(hypothesis: Hypothesis, fix: Outcome, innocent: Innocent, run: Run) -> Proof:
    placebo = fix.change.placebo(innocent)
    if isinstance(placebo, NoPlacebo):
        lack = f"No placebo makes sense, since {placebo.reason}."
    elif (outcome := run(placebo)).survived is None:
        lack = "The placebo could not be tried."
    else:
        return _weigh(Proof(hypothesis, fix, outcome))
    stand_in = skipping_innocent_batch(innocent)
    if isinstance(stand_in, NoPlacebo):
        stand_in = NudgeWeights(_NUDGE)
    remark = f"{lack} The fix was compared with a change that cures nothing: {stand_in.label}."
    return _weigh(Proof(hypothesis, fix, run(stand_in), [remark]))


def _weigh(proof: Proof) -> Proof:
    label = proof.placebo.change.label
    if proof.placebo.survived:
        proof.doubt(f"The run also survives if you {label}, so its survival proves nothing.")
    elif proof.placebo.survived is None:
        proof.doubt("That comparison could not be made, so nothing is proven.")
    return proof
