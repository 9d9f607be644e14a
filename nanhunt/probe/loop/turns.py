"""When one turn of the training loop is over, for a script whose loader does not show it."""

from torch import nn

from nanhunt.probe import call_sites
from nanhunt.probe.call_sites import Site
from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.state.registry import Registry


class Turns:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # The backward passes that have led to an update. Others serve something else.
        self._training_passes: set[Site] = set()
        self._last_call: Site | None = None

    def closed(self, batch: Batch) -> None:
        self._last_call = batch.call_site
        if batch.stepped and batch.backward_site is not None:
            self._training_passes.add(batch.backward_site)

    def is_over(self, batch: Batch, module: nn.Module | None = None) -> bool:
        """Asked as the script begins a forward or a backward pass."""
        if (
            batch.stepped
            and len(self._registry.optimizers) == 1
            and self._registry.manual_optimizer is None
        ):
            return True
        skipped = batch.cleared and batch.backward_site in self._training_passes
        return bool(batch.stepped or skipped) and self.has_gone_round(batch, module)

    def has_gone_round(self, batch: Batch, module: nn.Module | None = None) -> bool:
        if batch.backward_site is None:
            return len(batch.stepped) >= len(self._registry.optimizers)
        if (site := call_sites.here()) == batch.call_site:
            # The members of an ensemble pass through the same lines in one turn.
            return module is None or not self._awaits_update(batch, module)
        return not call_sites.is_later_in_turn(batch.backward_site, site)

    def began_as_usual(self, batch: Batch) -> bool:
        """A forward pass elsewhere, after the last update, is an evaluation."""
        return batch.number == 0 or batch.call_site == self._last_call

    def _awaits_update(self, batch: Batch, module: nn.Module) -> bool:
        if id(module) == batch.first_module:
            return False
        trainers = self._registry.trainers_of(list(module.parameters()))
        return bool(trainers) and batch.stepped.isdisjoint(trainers)
