"""The optimizers' steps that are under way.

torch calls no hook after a step that raises. But such a step's frame has left the stack.
"""

from types import FrameType

from torch.optim import Optimizer

from nanhunt.probe.user_code import stack


class OpenSteps(list[tuple[Optimizer, FrameType]]):
    """Outermost first: an optimizer may wrap another, or call its base class."""

    in_closure = False

    @property
    def is_updating(self) -> bool:
        return bool(self) and not self.in_closure

    def begin(self, optimizer: Optimizer, frame: FrameType) -> None:
        self.append((optimizer, frame))

    def end(self) -> bool:
        """The innermost one that still runs has returned. Whether none is left."""
        if len(self) > 1:
            self.take_failed()
        del self[-1:]
        return not self

    def take_failed(self) -> Optimizer | None:
        """Drop those that have raised. Return the outermost, if it is among them."""
        while self:
            optimizer, frame = self[-1]
            if any(running is frame for running in stack()):
                return None
            self.pop()
            if not self:
                return optimizer
        return None
