"""A stand-in for torch and the hooks, so that real loops can drive the machine with neither."""

import itertools

from nanhunt.model.frame import EpochPlace
from nanhunt.probe import call_sites
from nanhunt.probe.machine.events import Callee, Step
from nanhunt.probe.machine.fetches import Epoch, Fetch
from nanhunt.probe.machine.machine import LoopMachine


class Script:
    """Each optimizer trains the module of the same number. `batches` has what each one held."""

    def __init__(self, optimizers=1):
        self.machine = LoopMachine(self, self.locate)
        self.machine.on_optimizers(optimizers, False)
        self.batches, self.turns, self._held = [], [], []
        self._iterators = itertools.count()

    def locate(self):
        own = {id(each.__code__) for each in vars(Script).values() if hasattr(each, "__code__")}
        return tuple(place for place in call_sites.here() if place.function not in own)

    def loader(self, items, use="train"):
        number = next(self._iterators)
        loader = self.machine.on_epoch(Epoch(number, f"{use} {use}", items, 0))
        try:
            for item in [*items, None]:
                loader = self.machine.loader_of(number)
                self.machine.on_fetch(loader)
                fetch = Fetch.new(EpochPlace(0, 0, 0), item)
                fetch.end = item is None
                self.machine.on_fetched(loader, fetch)
                if item is not None:
                    yield item
        finally:
            self.machine.on_epoch_end(number)

    def call(self, module=0, *, training=True, gradients=True):
        return self.machine.on_call(Callee(module, True, module, (module,)), training, gradients)

    def backward(self, loss):
        self.machine.on_gradients()
        if self.machine.on_backward(None):
            self._held = []
        self._held.append(loss)
        self.machine.on_backward_end()

    def zero_grad(self):
        self.machine.on_zero_grad()

    def step(self, optimizer=0, *, afresh=False):
        self.machine.on_step(optimizer, False)
        self.machine.on_stepped(Step(optimizer, optimizer, afresh))
        self.machine.on_step_end()
        self.machine.on_turn_may_end()

    def exit(self, *, died=False):
        self.machine.on_exit(died)
        return self.batches

    def closed(self, turn):
        self.batches.append(self._held)
        self.turns.append(turn)
        self._held = []

    def discarded(self):
        self._held = []

    def opened(self, number, *, first):
        assert number == len(self.batches)

    def found_source(self, *, loaderless, at_start):
        pass
