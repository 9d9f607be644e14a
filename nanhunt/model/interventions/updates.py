"""Interventions in the gradients and in the optimizer."""

from dataclasses import dataclass, field

from nanhunt.model.interventions.base import Breadth, Innocent, Intervention, NoPlacebo
from nanhunt.units import number


@dataclass(frozen=True)
class UpdateChange(Intervention):
    """A change to every update, which therefore has no innocent place."""

    changes_forward = False
    line = "optimizer"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("it acts on every update")


@dataclass(frozen=True)
class LowerRate(UpdateChange):
    # The name of the one optimizer that it applies to.
    only: str | None = field(default=None, kw_only=True)

    @property
    def breadth(self) -> Breadth:
        return Breadth.ONE_OPTIMIZER if self.only else Breadth.WHOLE_MODEL

    def _for_whom(self, text: str) -> str:
        return f"{text}, for {self.only} alone" if self.only else text


@dataclass(frozen=True)
class ScaleRate(LowerRate):
    factor: float

    @property
    def label(self) -> str:
        return self._for_whom(f"lower the rate to {self.factor:g} times")

    @property
    def advice(self) -> str:
        return self._for_whom(f"multiply lr by {self.factor:g}")


@dataclass(frozen=True)
class CapRate(LowerRate):
    limit: float

    @property
    def label(self) -> str:
        return self._for_whom(f"cap the rate at {number(self.limit)}")

    @property
    def advice(self) -> str:
        return self._for_whom(f"let the schedule peak at {number(self.limit)}")


@dataclass(frozen=True)
class ReplaceInvalidRate(UpdateChange):
    """Use this rate wherever the schedule's is negative or NaN."""

    rate: float
    breadth = Breadth.FAULTY_VALUES
    advice = "end the schedule where training ends, or keep its rate from going below zero"

    @property
    def label(self) -> str:
        return f"hold the rate at {number(self.rate)}"


@dataclass(frozen=True)
class SetHyperparameter(UpdateChange):
    name: str
    value: float

    @property
    def breadth(self) -> Breadth:
        if self.name == "lr":
            return Breadth.WHOLE_MODEL
        # Any other is one term of the update.
        return Breadth.DIRECTION_OF_UPDATES if self.name == "momentum" else Breadth.ONE_PART

    @property
    def label(self) -> str:
        return f"set {self.name} to {self.value:g}"

    @property
    def advice(self) -> str:
        return f"set {self.name}={self.value:g}"


@dataclass(frozen=True)
class ClipGradients(UpdateChange):
    limit: float
    breadth = Breadth.DIRECTION_OF_UPDATES
    line = "step"

    @property
    def label(self) -> str:
        return f"clip the gradient norm at {self.limit:g}"

    @property
    def advice(self) -> str:
        return f"call clip_grad_norm_(model.parameters(), {self.limit:g}) before the step"


@dataclass(frozen=True)
class ClearGradients(UpdateChange):
    breadth = Breadth.ONE_PART
    line = "backward"
    label = "clear the gradients each batch"
    advice = "call optimizer.zero_grad() before backward"


@dataclass(frozen=True)
class DivideLoss(UpdateChange):
    passes: int
    breadth = Breadth.ONE_PART
    line = "backward"

    @property
    def label(self) -> str:
        return f"divide each loss by {self.passes}"

    @property
    def advice(self) -> str:
        return f"call (loss / {self.passes}).backward()"


@dataclass(frozen=True)
class ResetOptimizer(UpdateChange):
    breadth = Breadth.ONE_PART
    label = "reset the optimizer's state"
    advice = "start from a fresh optimizer state, and find what wrote to it"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("no part of the state is known to be sound")
