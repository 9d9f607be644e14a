"""What a reader finds in a checkpoint before any tensor's values are read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from nanhunt.checkpoints import limits
from nanhunt.tensors.lazy import RawTensor

# Most telling first.
STEP_KEYS = (
    *("global_step", "global_steps", "iteration", "iter_num", "num_updates", "train_step"),
    *("step", "steps", "iter", "iterations", "total_steps", "current_step"),
)
COUNTER_KEYS = frozenset((*STEP_KEYS, "epoch"))


class Problem(NamedTuple):
    """`damage`: the file is broken. `unreadable`: it was refused. `unread`: a part was left.

    `empty`: it holds no values where weights should be.
    """

    kind: Literal["damage", "unreadable", "unread", "empty"]
    message: str
    tensor: str | None = None


class LossScale(NamedTuple):
    name: str
    value: float
    floor: float = 0.0  # where the scaler stops lowering it


class ParameterGroup(NamedTuple):
    states: list[str]  # the names under which each parameter's state is stored
    names: list[str] | None
    eps: float | None


class Hyperparameter(NamedTuple):
    name: str
    value: float


class WeightSet(NamedTuple):
    """The file, or the shards, that a loader would take for a whole model."""

    label: str
    prefix: str  # that its tensors' names were given


class FlatGroups(NamedTuple):
    """DeepSpeed's parameters, by group, in the order of its flat master weights."""

    sizes: list[dict[str, int]]


class Checksum(NamedTuple):
    size: int
    fault: Callable[[], str | None]  # reads the bytes, and says what is wrong with them
    subject: str = ""


@dataclass
class Contents:
    tensors: list[RawTensor] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    loss_scales: list[LossScale] = field(default_factory=list)
    parameter_groups: list[ParameterGroup] = field(default_factory=list)
    hyperparameters: list[Hyperparameter] = field(default_factory=list)
    flat_groups: FlatGroups | None = None
    data_parallel_ranks: int = 0
    ordered: set[str] = field(default_factory=set)  # tensors listed in the model's own order
    constants: set[str] = field(default_factory=set)  # tensors of a graph that are no parameters
    without_values: set[str] = field(default_factory=set)  # those of the meta device
    weight_sets: dict[int, WeightSet] = field(default_factory=dict)  # by position in `tensors`
    external_files: list[Path] = field(default_factory=list)  # that a file itself refers to
    archives: list[Iterable[Checksum]] = field(default_factory=list)  # of the file being read
    checksums: list[Checksum] = field(default_factory=list)  # only if asked to verify

    def add(self, tensor: RawTensor) -> None:
        limits.check(len(self.tensors) + 1, limits.TENSORS, "tensors")
        limits.check(len(tensor.name), limits.NAME_CHARACTERS, "characters in a name")
        self.tensors.append(tensor)

    def leave(self, name: str, reason: str) -> None:
        self.problems.append(Problem("unread", f"was not read: {reason}", name))

    def count(self, key: object, value: object) -> None:
        """Note `value` if `key` is a step or epoch counter."""
        if key not in COUNTER_KEYS:
            return
        if isinstance(value, str) and value.isdecimal() and len(value) < 19:
            value = int(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**63:
            self.counters.setdefault(str(key), int(value))

    @property
    def step(self) -> int | None:
        return next((self.counters[key] for key in STEP_KEYS if key in self.counters), None)


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
