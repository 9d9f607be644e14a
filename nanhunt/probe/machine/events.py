"""The facts that the machine is told, and what it tells in return."""

from enum import Enum
from typing import NamedTuple, Protocol

from nanhunt.probe.machine.fetches import Fetch


class LoopPhase(Enum):
    # Before the first batch, and from a new optimizer to its first batch.
    SET_UP = "set-up"
    # A batch has begun, but no training pass yet.
    READY = "ready"
    FORWARD = "forward"
    BACKWARD = "backward"
    # The gradients are there, and the update has not begun.
    GRADIENTS = "gradients"
    # The gradients were thrown away with no update.
    CLEARED = "cleared"
    UPDATE = "update"
    # After an update. Another optimizer may follow, or sit this turn out.
    AT_REST = "at rest"
    EVALUATION = "evaluation"
    ENDED = "ended"


class Purpose(Enum):
    """Of a module's call."""

    TRAINING = "training"
    # Between updates and with no gradient. It may also make a target or a rollout.
    EVALUATION = "evaluation"
    OTHER = "other"


class Callee(NamedTuple):
    """A module that is called from outside any module."""

    module: int
    has_weights: bool
    # The part that its trainable weights belong to, if it has any.
    part: int | None
    # The numbers of the optimizers that hold any of its weights.
    trainers: tuple[int, ...]


class Step(NamedTuple):
    """An optimizer's update, or an attempt at one."""

    optimizer: int
    # Whatever shares a weight has the same part.
    part: int
    # Whether the script has put those weights back to an untrained state.
    afresh: bool = False
    # An earlier part whose trained weights it has taken over, as after loading a checkpoint.
    follows: int | None = None


class Turn(NamedTuple):
    """A turn of the training loop that has ended."""

    fetches: list[Fetch]
    # Which of the process's models it trained, counted from 0.
    model: int
    # Whether it ended before the script had made or given up the update.
    partial: bool
    last: bool


class Observer(Protocol):
    def opened(self, number: int, *, first: bool) -> None: ...

    def found_source(self, *, loaderless: bool, at_start: bool) -> None:
        """Whether a loader feeds the batch. `at_start`: its first forward pass begins now."""

    def closed(self, turn: Turn) -> None: ...

    def discarded(self) -> None:
        """What was taken for batch 0 has only tried the model out."""
