"""A scanned checkpoint: all that the rules need, with no further access to its files."""

from dataclasses import dataclass, field
from pathlib import Path

from nanhunt.audit.roles import Role
from nanhunt.checkpoints.contents import LossScale, Problem
from nanhunt.tensors.dtypes import DType
from nanhunt.tensors.lazy import Shape
from nanhunt.tensors.statistics import Figures


@dataclass(slots=True)
class TensorRecord:
    name: str
    dtype: DType
    shape: Shape
    elements: int
    hash: str
    figures: Figures
    role: Role
    parameter: str | None = None  # whose optimizer state this is
    is_mask: bool = False
    starved: int = 0  # zeros of a second moment under a first moment that is not small


@dataclass
class Scanned:
    path: Path
    step: int | None
    epoch: int | None
    tensors: list[TensorRecord] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    loss_scales: list[LossScale] = field(default_factory=list)
    updates: int | None = None  # as the optimizer counts them
    numbered: bool = True  # named by the pattern of a series, unlike `last.pt`
    position: int | None = None  # in its series, when bisection leaves gaps

    @property
    def complete(self) -> bool:
        return all(problem.kind == "unread" for problem in self.problems)
