"""The fast path, for a loop of quick batches whose turns are all alike.

It learns the events of one turn. From then on, each hook only checks that its event is the
expected one, and takes the figures that cannot wait. The machine and the listener hear of those
turns in a burst, which costs a fraction of hearing them between the script's ops. Any surprise
brings that burst at once, and the general path goes on from the very event.

Each method named after an event returns whether it has dealt with it. If it has not, the hook
takes the general path, which is also the one that reports a fault in measuring.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from nanhunt.model.frame import Hyperparameters, RngStates
from nanhunt.model.recording import LARGE_BATCH
from nanhunt.probe import call_sites
from nanhunt.probe.loop.batch import Batch, Figure, Gradients, figure_of
from nanhunt.probe.loop.forward import Call
from nanhunt.probe.loop.listener import Stretch
from nanhunt.probe.loop.loop import Loop
from nanhunt.probe.loop.measuring import group_settings
from nanhunt.probe.machine.events import Callee, LoopPhase, Purpose
from nanhunt.probe.machine.fetches import Fetch, Loader
from nanhunt.probe.machine.sites import Site
from nanhunt.probe.values import packing
from nanhunt.probe.values.readings import Largest, largest_in

# The turns that it takes on, from one fetch to the next. A capital letter ends what the small one
# began: z clears gradients, c calls a module, b is backward, l clips, s steps and f fetches.
_PLAIN_TURN = re.compile("z*(cCz*)+bBl?sSz*fF")
_MOST_EVENTS = 128
# A plan that serves fewer turns was not worth learning, so the next try comes twice as late.
_WORTH_WHILE = 4


class _Event(NamedTuple):
    letter: str
    # What must be the same in each turn, such as the module that is called.
    key: Any
    site: Site
    callee: Callee | None


@dataclass(slots=True)
class _Figures:
    """What was taken in one turn, as far as it has come."""

    outputs: list[Largest] = field(default_factory=list)
    loss: Figure | None = None
    gradients: Gradients | None = None
    clip: tuple[str, float] | None = None
    settings: list[Hyperparameters] | None = None
    ended: float | None = None
    # That of the turn after it.
    fetch: Fetch | None = None

    def add_to(self, batch: Batch) -> None:
        batch.outputs, batch.clip = self.outputs, self.clip
        if self.loss is not None:
            batch.losses = [self.loss]
        if self.gradients is not None:
            batch.backwards, batch.gradients = 1, {0: self.gradients}
        if self.settings is not None:
            batch.stepped, batch.settings, batch.updated = {0}, {0: self.settings}, True


class Steady:
    def __init__(self, loop: Loop, may_act: Callable[[], bool]) -> None:
        self._loop, self._machine, self._may_act = loop, loop.machine, may_act
        # Whether it is dealing with the events.
        self.on = False
        self._plan: list[_Event] = []
        # How many turns the plan has served, and whether its fetch drew random numbers.
        self._served, self._draws = 0, False
        # The events of the turn that is being learned.
        self._seen: list[_Event] | None = None
        self._revision, self._first_try, self._wait = -1, 0, 1
        # Of the present stretch: the whole turns, and the open one with its place in the plan.
        self._turns: list[_Figures] = []
        self._turn, self._position = _Figures(), 0
        self._loader = Loader("")
        self._stretch, self._deadline = Stretch(0, 0.0, 0.0), 0.0

    def offer(self, loader: Loader, fetch: Fetch) -> None:
        """The general path has seen a fetch. Take over from here, or else learn this turn."""
        loop, seen, self._seen = self._loop, self._seen, None
        if (batch := loop.batch) is None or batch.number < self._first_try:
            return
        if seen is not None:
            self._adopt(seen, fetch)
        stretch = loop.listener.quiet_stretch(batch)
        if stretch is None or not self._is_plain(loader, fetch):
            return
        if self._plan and self._revision == loop.registry.revision:
            self.on, self._position, self._turn, self._loader = True, 0, _Figures(), loader
            self._stretch, self._deadline = stretch, time.monotonic() + stretch.seconds
        else:
            self._seen, self._revision = [], loop.registry.revision

    def catch_up(self) -> None:
        """Tell the machine what it has missed, and leave what follows to the general path."""
        loop, turns, self._turns, self.on = self._loop, self._turns, [], False
        for turn in turns:
            assert loop.batch is not None and turn.fetch is not None
            turn.add_to(loop.batch)
            loop.time = turn.ended
            self._machine.on_repeat(self._loader, turn.fetch)
        self._served += len(turns)
        assert loop.batch is not None
        self._turn.add_to(loop.batch)
        loop.time, self._turn = self._turn.ended, _Figures()
        for event in self._plan[: self._position]:
            self._tell(event)
        loop.site = loop.time = None
        loop.passes_queued = 0
        # A stretch ends at a fetch. Anywhere else, the turn was not as planned.
        if self._plan[self._position].letter not in "fF":
            self._give_up()

    def before_fetch(self, iterator: int) -> Loader | None:
        if self.on:
            self._turn.ended = now = time.monotonic()
            is_over = len(self._turns) == self._stretch.batches or now > self._deadline
            if is_over or iterator != self._loader.iterator:
                return None
        if not self._expects("f"):
            return None
        self._position += 1
        return self._loader

    def states_before_fetch(self) -> RngStates:
        return self._loop.randomness.capture() if self._draws else {}

    def after_fetch(self, fetch: Fetch, value: Any) -> bool:
        if fetch.end or not self._expects("F"):
            return False
        try:
            fetch.data = packing.pack(value)
            fetch.note_states(self._loop.randomness.capture())
        except Exception:
            return False
        self._turn.fetch = fetch
        self._turns.append(self._turn)
        self._turn, self._position = _Figures(), 0
        return True

    def zeroed(self) -> bool:
        return self._expects("z") and self._step_on()

    def before_call(self, module: nn.Module, arguments: Any) -> Call | None:
        if not self._expects("c", (id(module), module.training, torch.is_grad_enabled()), module):
            return None
        callee = self._plan[self._position].callee
        self._position += 1
        return Call(arguments, Purpose.TRAINING, callee is not None and callee.has_weights, None)

    def after_call(self, call: Call, output: Any) -> bool:
        if not self._expects("C"):
            return False
        try:
            if call.has_weights:
                self._turn.outputs.append(largest_in(output))
        except Exception:
            return False
        return self._step_on()

    def before_backward(self, loss: torch.Tensor) -> bool:
        if not self._expects("b"):
            return False
        try:
            if self._loop.instruments.left_gradient() is not None:
                return False
            self._turn.loss = figure_of(loss)
        except Exception:
            return False
        return self._step_on()

    def after_backward(self) -> bool:
        if not self._expects("B"):
            return False
        loop = self._loop
        try:
            gradients = loop.instruments.gradients_of(0, loop.registry.optimizers[0], None)
        except Exception:
            return False
        if loop.on_cpu and not gradients.sizes[0] < self._stretch.highest_norm:
            return False
        self._turn.gradients = gradients
        loop.passes_queued += 1
        return self._step_on()

    def clipping(self, kind: str, limit: Any) -> bool:
        if not (isinstance(limit, (int, float)) and self._expects("l")):
            return False
        self._turn.clip = (kind, float(limit))
        return self._step_on()

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> bool:
        return self._expects("x" if has_closure else "s", id(optimizer)) and self._step_on()

    def after_step(self, optimizer: Optimizer, updated: bool) -> bool:
        if not (updated and self._expects("S")):
            return False
        try:
            self._turn.settings = group_settings(optimizer)
        except Exception:
            return False
        return self._step_on()

    def _expects(self, letter: str, key: Any = None, module: nn.Module | None = None) -> bool:
        if self.on:
            event = self._plan[self._position]
            return event.letter == letter and event.key == key and self._may_act()
        if self._seen is not None and self._may_act():
            callee = None if module is None else self._loop.parts.callee(module)
            self._seen.append(_Event(letter, key, call_sites.here(), callee))
            if len(self._seen) > _MOST_EVENTS:
                self._give_up()
        return False

    def _step_on(self) -> bool:
        self._position += 1
        return True

    def _is_plain(self, loader: Loader, fetch: Fetch) -> bool:
        loop = self._loop
        if loop.inputs.watches_calls or loop.manual_updates.is_waiting or loop.local_gradients:
            return False
        if len(loop.registry.optimizers) != 1 or loop.registry.manual_optimizer or loop.engine:
            return False
        is_fresh = self._machine.phase is LoopPhase.READY and fetch.size <= LARGE_BATCH // 4
        is_alone = self._machine.training_loaders == [loader] and loader.waiting[-1:] == [fetch]
        return is_fresh and is_alone and loader.held == [fetch] and not loader.lookahead

    def _adopt(self, seen: list[_Event], fetch: Fetch) -> None:
        calls = [(event.callee, event.key) for event in seen if event.callee]
        trains = all(self._machine.is_training(callee, key[1], key[2]) for callee, key in calls)
        is_plain = _PLAIN_TURN.fullmatch("".join(event.letter for event in seen))
        if is_plain and trains and calls[0][0].has_weights:
            self._plan, self._served, self._draws = seen, 0, bool(fetch.before)
        else:
            self._give_up()

    def _give_up(self) -> None:
        self._wait = 1 if self._served >= _WORTH_WHILE else 2 * self._wait
        self._first_try = self._machine.turns_begun + self._wait
        self._plan, self._seen, self._served = [], None, 0

    def _tell(self, event: _Event) -> None:
        loop, machine = self._loop, self._machine
        loop.site = event.site
        if event.callee is not None:
            machine.on_call(event.callee, event.key[1], event.key[2])
        elif event.letter == "b":
            machine.on_gradients()
            machine.on_backward(None)
        elif event.letter == "B":
            machine.on_backward_end()
        elif event.letter == "s":
            machine.on_step(0, False)
        elif event.letter == "S":
            machine.on_stepped(loop.parts.step(0, loop.registry.optimizers[0], machine.turns_begun))
            machine.on_step_end()
        elif event.letter == "f":
            machine.on_fetch(self._loader)
