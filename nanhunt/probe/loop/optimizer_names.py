"""What to call each of several optimizers."""

from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from nanhunt.probe.state import variables
from nanhunt.probe.state.registry import Registry


class OptimizerNames:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._names: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()

    def of(self, optimizer: Optimizer) -> str:
        """The script's own name for it, unless that variable holds others too."""
        if optimizer not in self._names:
            name = variables.name_of([optimizer])
            if optimizer is self._registry.manual_optimizer:
                name = "the update by hand"
            elif name is None or name in self._names.values():
                name = f"{type(optimizer).__name__} #{self._registry.number_of(optimizer) + 1}"
            self._names[optimizer] = name
        return self._names[optimizer]
