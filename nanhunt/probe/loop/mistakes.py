"""What one batch shows of mistakes in the training loop. Each rests on a measurement."""

import math
from typing import NamedTuple

from nanhunt.probe.values.readings import Reading

# Two measurements of one gradient agree within this, whatever its dtype.
_SAME = 0.02


class Recheck(NamedTuple):
    """One parameter's gradient after the last backward pass, and when the script then used it."""

    after_backward: Reading
    position: int
    in_use: Reading

    @property
    def is_unchanged(self) -> bool:
        before, now = self.after_backward.columns()[0][self.position], self.in_use.columns()[0][0]
        return before > 0 and math.isclose(before, now, rel_tol=_SAME)


class Mistakes:
    # Whether the script has taken the loss scale out of the gradients.
    unscaled = False
    # Those that the order of the script's calls has shown.
    seen: tuple[str, ...] = ()
    # A gradient that was there before the first backward pass.
    carried: Reading | None = None
    # How many backward passes began at a mean that nothing had divided.
    means = 0
    # Taken only where several passes all did.
    recheck: Recheck | None = None

    def names(self) -> list[str]:
        """Once the figures have reached the host."""
        found = set(self.seen)
        if self.carried is not None and self.carried.columns()[0][0] != 0:
            found.add("stale_gradients")
        if self.recheck is not None and self.recheck.is_unchanged:
            found.add("summed_accumulation")
        return sorted(found)
