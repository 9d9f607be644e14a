"""What a guard does to an update. A replay of a guarded run does the same."""

from typing import Any

import torch
from torch.optim import Optimizer

from nanhunt.probe import torch_api
from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.state.manual_optimizer import ManualOptimizer
from nanhunt.probe.state.reading import is_statistic
from nanhunt.probe.state.registry import Registry, parameters_of

_LOWEST_RATE_FACTOR = 1 / 16


class GuardActions:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.rate_factor = 1.0
        self._statistics: list[torch.Tensor] = []
        self._before: list[torch.Tensor] = []
        self._withheld: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._rates: list[tuple[dict[str, Any], Any]] = []

    def remember_statistics(self) -> None:
        """A bad batch spoils BatchNorm's statistics in its forward pass, before any update."""
        now = [held.tensor for held in self._registry.module_tensors() if is_statistic(held)]
        if list(map(id, now)) != list(map(id, self._statistics)):
            self._statistics, self._before = now, [torch.empty_like(tensor) for tensor in now]
        torch_api.copy_all(self._before, now)

    def drop(self, batch: Batch, number: int, optimizer: Optimizer) -> None:
        """Optimizers leave a parameter without a gradient alone: no decay, no momentum."""
        if batch.guard == "lower-lr" and not batch.dropped:
            self.rate_factor = max(self.rate_factor / 2, _LOWEST_RATE_FACTOR)
        batch.dropped.add(number)
        torch_api.copy_all(self._statistics, self._before)
        if isinstance(optimizer, ManualOptimizer):
            # The script's own code would fail on a missing gradient.
            self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
            optimizer.param_groups[0]["lr"] = 0.0
            return
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                self._withheld.append((parameter, parameter.grad))
                parameter.grad = None

    def lower_rate(self, optimizer: Optimizer) -> None:
        if self.rate_factor != 1 and not self._rates:
            self._rates = [(group, group["lr"]) for group in optimizer.param_groups if group["lr"]]
            for group, rate in self._rates:
                group["lr"] = rate * self.rate_factor

    def release(self) -> None:
        """The script's scheduler finds its own rates again, and its logging finds gradients."""
        for group, rate in self._rates:
            group["lr"] = rate
        for parameter, gradient in self._withheld:
            parameter.grad = gradient.zero_()
        self._rates, self._withheld = [], []
