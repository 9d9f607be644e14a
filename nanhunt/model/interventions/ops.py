"""Interventions in what the script computes."""

from dataclasses import dataclass

from nanhunt.model.interventions.base import Breadth, Control, Innocent, Intervention, NoPlacebo
from nanhunt.model.interventions.weights import NudgeWeights
from nanhunt.model.safe_forms import ROUNDING_STEPS, SafeForm, advice_without_form
from nanhunt.model.trace import Origin, op_stem


@dataclass(frozen=True)
class OpSite:
    """One op on one line of the script."""

    op: str
    file: str | None
    line: int | None
    # Which of its results went wrong, whether to "nan" or to "inf", and in which dtype.
    output: int
    value: str
    dtype: str

    @classmethod
    def of(cls, origin: Origin) -> "OpSite":
        place = (origin.op or "", origin.file, origin.line)
        return cls(*place, origin.output or 0, origin.value, origin.dtype)

    @property
    def name(self) -> str:
        return op_stem(self.op).removeprefix("cudnn_")


@dataclass(frozen=True)
class NudgeOp(Control):
    """Move the sound results of an op by one rounding step, and leave the undefined ones."""

    site: OpSite
    changes_forward = True

    @property
    def label(self) -> str:
        return f"nudge the sound results of {self.site.name} instead"


@dataclass(frozen=True)
class ZeroOp(Intervention):
    """Put zeros in place of an op's undefined results, and of their gradients."""

    site: OpSite
    breadth = Breadth.ONE_PART
    changes_forward = True
    line = "origin"

    @property
    def label(self) -> str:
        return f"zero {self.site.name} where it is undefined"

    @property
    def advice(self) -> str:
        return advice_without_form(self.site.name)

    def placebo(self, innocent: Innocent) -> Intervention:
        return NudgeOp(self.site)


@dataclass(frozen=True)
class SafeOp(Intervention):
    """Replace one op, on one line, by its safe form."""

    site: OpSite
    form: SafeForm
    breadth = Breadth.ONE_PART
    changes_forward = True
    line = "origin"

    @property
    def label(self) -> str:
        return f"use the safe form of {self.site.name}"

    @property
    def advice(self) -> str:
        return self.form.advice

    def placebo(self, innocent: Innocent) -> Intervention:
        return NudgeOp(self.site)

    @property
    def fallback(self) -> Intervention:
        # A safe form cannot reach an op that one of torch's own functions calls.
        return ZeroOp(self.site)


@dataclass(frozen=True)
class WiderDtype(Intervention):
    wide: str
    narrow: str
    changes_forward = True
    line = "origin"

    @property
    def breadth(self) -> Breadth:
        # Sixteen bits are a shortcut to float32, which one line of a script takes.
        return Breadth.ONE_PART if self.wide == "float32" else Breadth.WHOLE_MODEL

    @property
    def label(self) -> str:
        return f"compute in {self.wide}"

    @property
    def advice(self) -> str:
        return f"compute this in {self.wide}, not {self.narrow}"

    def placebo(self, innocent: Innocent) -> Intervention:
        # A wider dtype rounds everything differently, and that alone may move a failure away.
        return NudgeWeights(ROUNDING_STEPS[self.narrow])


@dataclass(frozen=True)
class NormaliseAttention(Intervention):
    modules: tuple[str, ...]
    breadth = Breadth.ONE_PART
    changes_forward = True
    label = "normalise the queries and keys"
    advice = "pass the queries and the keys through layer_norm before their product"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("it acts on every attention layer")


@dataclass(frozen=True)
class ZLoss(Intervention):
    """Add a term to cross-entropy that pulls the logits' common offset towards zero."""

    weight: float
    breadth = Breadth.ONE_PART
    changes_forward = True
    label = "add a z-loss"

    @property
    def advice(self) -> str:
        return f"add {self.weight:g} * logits.logsumexp(-1).square().mean() to the loss"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("the logits have only one offset")
