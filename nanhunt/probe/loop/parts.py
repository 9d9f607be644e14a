"""What the machine needs to know of each module and optimizer, worked out once."""

import itertools
import weakref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nanhunt.probe.machine.events import Callee, Step
from nanhunt.probe.state.registry import Registry, parameters_of
from nanhunt.probe.values.tensors import weight_sample

_SAMPLE, _SAMPLED_TENSORS = 2**10, 8
# The weights are sampled after so many turns, and then whenever those have grown by this factor.
_FEWEST_TURNS, _GROWTH = 3, 1.25


class Parts:
    """Modules and optimizers that share a parameter belong to one part."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._of_parameter = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        # These two hold until the script makes another module or optimizer.
        self._revision = -1
        self._callees: dict[int, Callee] = {}
        self._trainers: dict[int, list[int]] = {}
        self._journeys: weakref.WeakKeyDictionary[Optimizer, _Journey] = weakref.WeakKeyDictionary()
        # By part: that of its latest optimizer.
        self._latest: dict[int, _Journey] = {}

    def callee(self, module: nn.Module) -> Callee:
        if self._revision != self._registry.revision:
            self._renew()
        if (callee := self._callees.get(id(module))) is None:
            has_weights = self._registry.has_parameters(module)
            parameters = list(module.parameters()) if has_weights else []
            part = self._part_of([each for each in parameters if each.requires_grad])
            trainers = {n for each in parameters for n in self._trainers.get(id(each), ())}
            callee = Callee(id(module), has_weights, part, tuple(sorted(trainers)))
            # Until there is an optimizer, the script may still be freezing and thawing layers.
            if self._trainers:
                self._callees[id(module)] = callee
        return callee

    def step(self, number: int, optimizer: Optimizer, turn: int) -> Step:
        """Of an update that has just been made."""
        journey = self.begin(optimizer)
        if turn >= journey.due:
            journey.note(optimizer, turn)
        if turn == journey.first_turn:
            return Step(number, journey.part, journey.afresh, journey.follows)
        return Step(number, journey.part)

    def begin(self, optimizer: Optimizer) -> "_Journey":
        """Before an update. Only an optimizer's first one takes any work."""
        if (journey := self._journeys.get(optimizer)) is None:
            part = self._part_of(parameters_of(optimizer))
            journey = _Journey(next(self._numbers) if part is None else part, optimizer)
            if earlier := self._latest.pop(journey.part, None):
                journey.afresh = journey.goes_on_from(earlier) is False
            elif earlier := next(reversed(self._latest.values()), None):
                journey.follows = earlier.part if journey.goes_on_from(earlier) else None
            self._journeys[optimizer] = self._latest[journey.part] = journey
        return journey

    def _renew(self) -> None:
        self._revision, self._callees, self._trainers = self._registry.revision, {}, {}
        for number, optimizer in enumerate(self._registry.optimizers):
            for parameter in parameters_of(optimizer):
                self._trainers.setdefault(id(parameter), []).append(number)

    def _part_of(self, parameters: list[torch.Tensor]) -> int | None:
        if not parameters:
            return None
        known = (self._of_parameter[each] for each in parameters if each in self._of_parameter)
        if (part := next(known, None)) is None:
            part = next(self._numbers)
        for parameter in parameters:
            self._of_parameter[parameter] = part
        return int(part)


class _Journey:
    """Where one optimizer has taken its weights, by a small sample of them."""

    def __init__(self, part: int, optimizer: Optimizer) -> None:
        self.part, self.afresh = part, False
        self.follows: int | None = None
        # The turn of its first update, and the one at which the next sample is due.
        self.first_turn: int | None = None
        self.due = 0.0
        self._start = _sample_of(optimizer)
        self._later: torch.Tensor | None = None

    def note(self, optimizer: Optimizer, turn: int) -> None:
        if self.first_turn is None:
            self.first_turn, self.due = turn, turn + _FEWEST_TURNS
        else:
            self.due = self.first_turn + (turn - self.first_turn) * _GROWTH
            self._later = _sample_of(optimizer)

    def goes_on_from(self, earlier: "_Journey") -> bool | None:
        """Whether it begins where the other left off. None if that cannot be told.

        New or reset weights lie at least as far from the trained ones as the first ones did.
        """
        first, trained, now = earlier._start, earlier._later, self._start
        if first is None or trained is None or now is None or not now.isfinite().all():
            return None
        if not (first.shape == trained.shape == now.shape and trained.device == now.device):
            return None
        travelled, jump = (trained - first).norm().item(), (trained - now).norm().item()
        # Where the trained ones were lost, that is false.
        return bool(jump < travelled or jump == 0)


def _sample_of(optimizer: Optimizer) -> torch.Tensor | None:
    parameters = parameters_of(optimizer)
    return weight_sample(parameters[:: len(parameters) // _SAMPLED_TENSORS | 1], _SAMPLE)
