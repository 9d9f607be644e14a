"""Follows the script's training loop from its calls, and cuts it into batches.

A batch ends at the first sign of the next one, so an EMA update, a scheduler step or a
validation pass that follows the update still belongs to it.
"""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from nanhunt.model.frame import RngStates
from nanhunt.model.recording import Ending
from nanhunt.model.trace import Line
from nanhunt.probe import call_sites, frameworks, ranks, torch_api, user_code
from nanhunt.probe.call_sites import Site
from nanhunt.probe.loop import measuring
from nanhunt.probe.loop.batch import Batch, StateReading, group_settings
from nanhunt.probe.loop.fetches import Fetch, Fetches, Loader
from nanhunt.probe.loop.inputs import Inputs
from nanhunt.probe.loop.lineage import Descent
from nanhunt.probe.loop.listener import Arguments, Listener
from nanhunt.probe.loop.local_gradients import LocalGradients
from nanhunt.probe.loop.manual_updates import ManualUpdates
from nanhunt.probe.loop.op_mode import Op
from nanhunt.probe.loop.optimizer_names import OptimizerNames
from nanhunt.probe.loop.turns import Turns
from nanhunt.probe.process import gc_tuning
from nanhunt.probe.state import variables
from nanhunt.probe.state.existing_objects import ExistingObjects
from nanhunt.probe.state.registry import Registry
from nanhunt.probe.state.rng import Randomness
from nanhunt.probe.values import packing
from nanhunt.probe.values.containers import tensors_in
from nanhunt.probe.values.norms import Fence, is_plain, largest_of, to_host

_AVERAGING_NODES = ("Loss", "Mean", "CrossEntropy")
_MOST_FRUITLESS_PASSES = 8
_MOST_OUTPUTS = 256
_SITES_HOLD = 32
# A model that is called more often than this makes targets or rollouts, and is not being validated.
_BETWEEN_VALIDATIONS = 4


class Call(NamedTuple):
    """A call of a module from outside any module."""

    arguments: Arguments
    trains: bool
    weighty: bool
    descent: Descent | None = None


class Loop:
    def __init__(self) -> None:
        self.listener = Listener()
        self.registry = Registry()
        self.randomness = Randomness()
        self.fetches = Fetches(self.registry)
        self.given = Inputs(lambda use: self.listener.given(use))
        self.names = OptimizerNames(self.registry)
        self.batch: Batch | None = None
        self.next_number = 0
        # The script's grad mode; the probe's own work runs without gradients.
        self.grad_enabled = True
        # From the end of a backward pass to the next forward one.
        self.gradients_ready = False
        self.stepping = 0
        self.in_closure = self.in_backward = False
        self.devices: set[torch.device] = set()
        self.on_cpu = True
        self.non_finite_at_start: dict[str, str] = {}
        self.ever_updated = False
        self.ending: Ending | None = None
        # How many forward and backward passes came before batch 0, if it began with no optimizer.
        self.first_pass: int | None = None
        # Where the script makes its optimizer, calls backward and steps, for advice on edits.
        self.lines: dict[str, Line] = {}
        # The library that runs the backward pass, if it is one whose state no replay can reach.
        self.engine: str | None = None
        # Whether a library keeps the gradients from the optimizer until it steps.
        self.hides_gradients = False
        self.existing: ExistingObjects | None = None
        self._turns = Turns(self.registry)
        self._silent = ManualUpdates(self.registry)
        self._passes = self._fruitless_passes = 0
        self._local: LocalGradients | None = None
        self._early_metrics: dict[str, torch.Tensor | float] = {}
        self._began = 0.0
        self._trains_in_eval_mode = False
        self._lead_in: RngStates | None = None
        self._evaluated: int | None = None
        self._scaled: tuple[torch.Tensor, torch.Tensor] | None = None
        self._zeroed = self._by_closure = False
        self._last_evaluation = 0
        self._usual_sites: tuple[Site | None, Site | None] = (None, None)
        self._first_fetches: list[Fetch] = []
        # The losses that went to `torch.autograd.grad` since the last update.
        self._differentiated: deque[torch.Tensor] = deque(maxlen=64)

    @property
    def watches_ops(self) -> bool:
        """Whether data or an update may lie in what the script does outside its modules."""
        wanted = self.given.loaderless or self._silent.by_hand
        return wanted and (self.in_closure or not self.stepping)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.look_for_update()
        self.registry.add_optimizer(optimizer)
        self._silent.optimizer_made(optimizer)
        self._note_line("optimizer")
        if self.batch is not None and self._is_unproven and not self.batch.backwards:
            self._start_over()
        if self.batch is None:
            self._lead_in = self.randomness.capture()

    def before_fetch(self, iterator: Any) -> Loader:
        self.stepping, self.gradients_ready = 0, False
        loader = self.fetches.loader_of(iterator)
        self.look_for_update(turn_is_over=loader.number is not None)
        batch = self.batch
        if self._evaluated is not None and not loader.lookahead:
            self.fetches.discard_evaluated(loader, since=self._evaluated)
        self._evaluated = None
        if loader.number is not None and batch is not None:
            abandoned = batch.called and not batch.backwards and bool(loader.held)
            # A loop may also run several fetches through the model before one backward pass.
            if abandoned and self.ever_updated and loader.per_batch == 1 and not batch.loaderless:
                batch.cleared = True
            if batch.stepped or batch.cleared:
                self._advance()
        return loader

    def after_fetch(self, loader: Loader, fetch: Fetch, value: Any) -> Any:
        value = self.listener.fetched(loader, fetch, value)
        if fetch.segment is None:
            fetch.after = after = self.randomness.capture()
            if fetch.before:
                fetch.before = {k: v for k, v in fetch.before.items() if v != after.get(k)}
                # An epoch's first fetch draws the order.
                loader.draws |= bool(fetch.before and fetch.place.position)
        if fetch.data is None and not fetch.end:
            fetch.data = packing.pack(value)
        self.fetches.add(loader, fetch, value)
        return value

    def before_call(self, module: nn.Module, arguments: Arguments) -> Call:
        if self.existing and self.grad_enabled:
            self.existing.called(module)
        weighty = self.registry.has_parameters(module)
        trains = self._is_training(module, weighty)
        if weighty and trains:
            self._before_pass(module)
        elif weighty:
            self.look_for_update()
        if (batch := self.batch) is None:
            return Call(arguments, False, weighty)
        if trains := trains and (weighty or batch.called):
            self._training_call(batch, module, weighty, arguments)
        elif weighty and not (batch.called or batch.backwards):
            self._evaluated = batch.fetched_until
        if not self.given.watches_calls:
            return Call(arguments, trains, weighty)
        arguments, descent = self.given.for_call(module, arguments, trains=trains, weighty=weighty)
        return Call(arguments, trains, weighty, descent)

    def after_call(self, call: Call, output: Any) -> None:
        if (batch := self.batch) is None:
            return
        if call.descent:
            self.given.call_returned(output, call.descent)
        if not call.trains:
            if batch.stepped or batch.cleared:
                self._mark(batch)
            if call.weighty and (batch.is_at_rest or not batch.called) and self.ever_updated:
                self._evaluation_returned(batch, output)
        elif call.weighty and len(batch.outputs) < _MOST_OUTPUTS:
            batch.outputs.append(largest_of(list(tensors_in(output))[:8]))

    def before_op(self, name: str, arguments: Arguments) -> tuple[Op, Arguments, Descent | None]:
        op = Op(name, *arguments)
        if self.grad_enabled and op.uses_parameter and (batch := self.batch):
            self.look_for_update()
            (self.batch or batch).computed = True
        elif (
            op.written
            and self._silent.is_waiting
            and self.registry.manual_optimizer
            and self.next_number <= 2
        ):
            self.registry.manual_optimizer.wrote(op.written)
        return op, *self.given.for_op(op, grad_enabled=self.grad_enabled)

    def scaled(self, scaler: Any, loss: Any) -> None:
        self.registry.add_scaler(scaler)
        if scaler.is_enabled() and isinstance(loss, torch.Tensor):
            self.scaled_by(loss, torch_api.loss_scale(scaler))

    def scaled_by(self, loss: torch.Tensor, scale: torch.Tensor) -> None:
        self._scaled = (loss, to_host(scale))

    def before_backward(self, loss: torch.Tensor) -> None:
        if self.existing and not self.registry.optimizers:
            self.existing.adopt(torch_api.leaves_of(loss))
        self._differentiated.clear()
        batch = self._batch_for_gradients(loss)
        if batch.cleared and not batch.stepped:
            # The earlier pass served something else, such as an adversarial example.
            batch.cleared, batch.backwards, batch.losses, batch.summed = False, 0, [], []
        if self._silent.by_hand:
            # One stand-in makes all the updates by hand that a turn may have.
            batch.stepped.discard(self.registry.number_of(self.registry.manual_optimizer))
        if not batch.backwards:
            measuring.before_first_backward(batch, self.registry)
        if self._scaled is not None:
            (loss, batch.scale), self._scaled = self._scaled, None
        # A line search evaluates the loss many times; the first is the batch's.
        repeated = self.in_closure and batch.backwards and self._zeroed
        # All but a pipeline's last stage start backward from activations.
        if not repeated and not (self.engine and loss.numel() > 1):
            batch.add_loss(loss)
            name = loss.grad_fn.name() if loss.grad_fn else ""
            batch.summed.append(any(word in name for word in _AVERAGING_NODES))
        self._zeroed = False
        self.listener.before_backward(batch, loss)

    def after_backward(self, returned: dict[int, torch.Tensor] | None = None) -> None:
        if (batch := self.batch) is None:
            return
        batch.backwards += 1
        self.gradients_ready = True
        self.listener.after_backward()
        if self._local is not None:
            batch.local_norm = self._local.take()
        measuring.after_backward(batch, self.registry, returned or {})
        if (
            (hand := self.registry.manual_optimizer)
            and self._silent.by_hand
            and self._silent.is_due(batch)
        ):
            # Nothing will show that the script begins its update, or when it has ended.
            if batch.announced:
                self.listener.before_update(batch, self.registry.number_of(hand), hand)
            hand.begin()
            self._mark(batch)
        self._silent.after_backward()

    def differentiating(self, loss: torch.Tensor, inputs: tuple[Any, ...]) -> bool:
        """Whether it counts as a backward pass, since no optimizer will ask for the gradients."""
        if torch_api.is_transforming():
            self._differentiated.append(torch_api.untransformed(loss))
            self._count_fruitless_pass()
            return False
        of_parameters = any(isinstance(each, nn.Parameter) for each in inputs)
        if not self.registry.torch_optimizers:
            return is_plain(loss) and (of_parameters or not self.registry.roots)
        if is_plain(loss) and of_parameters:
            self._differentiated.append(loss.detach())
            if self.batch is not None and not self.batch.backwards:
                self.listener.before_backward(self.batch, loss)
        return False

    def zeroed(self) -> None:
        self._zeroed = True
        self.look_for_update()
        batch = self.batch
        if batch is None or not batch.backwards or batch.stepped or self.stepping:
            return
        batch.cleared = True
        self._mark(batch)
        fetched_since = (f.order for each in self.fetches.training for f in each.held)
        if max(fetched_since, default=0) > batch.fetched_until:
            self.look_for_update(turn_is_over=True)
            self._advance()

    def clipping(self, kind: str, limit: float) -> None:
        self._take_gradients_set_by_hand()
        if (batch := self.batch) is None:
            return
        if not batch.backwards or len(batch.stepped) == len(self.registry.optimizers):
            batch.mistakes.add("clip_before_backward")
        elif batch.scale is not None and not batch.unscaled:
            batch.mistakes.add("clip_before_unscale")
        else:
            batch.clip = (kind, float(limit))

    def unscaling(self) -> None:
        self._take_gradients_set_by_hand()
        if self.batch is not None:
            self.batch.unscaled = True

    def before_step(self, optimizer: Optimizer, *, closure: bool) -> None:
        self.registry.add_optimizer(optimizer)
        self._by_closure = closure
        if not closure:
            self._take_gradients_set_by_hand()
            number = self.registry.number_of(optimizer)
            if self.batch is not None and self.in_backward and number >= 0:
                # Its gradients will be gone by the end of the pass.
                measuring.gradients_of(self.batch, self.registry, number, {})
            return
        if (batch := self.batch) is not None:
            again = self.registry.number_of(optimizer) in batch.stepped
            if (
                again
                or self._is_false_start(batch)
                or (batch.stepped and self._turns.is_over(batch))
            ):
                self._advance()
        if self.batch is None:
            self._open()
        self.listener.before_closure(self.registry.number_of(optimizer), optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        self._take_gradients_set_by_hand()
        if self.batch is not None and self.batch.announced:
            self.listener.before_update(self.batch, self.registry.number_of(optimizer), optimizer)

    def after_scaler_step(self, wrapped: Any) -> None:
        """It may have skipped the optimizer's."""
        number = self.registry.number_of(wrapped)
        if self.batch is not None and number >= 0 and number not in self.batch.stepped:
            self.before_update(optimizer := self.registry.optimizers[number])
            self.after_step(optimizer, updated=False)

    def norm_reported(self, norm: torch.Tensor | float | None) -> None:
        if self.batch is not None and norm is not None:
            self.batch.reported_norm = to_host(torch.as_tensor(norm))

    def after_step(self, wrapped: Optimizer, *, updated: bool) -> None:
        batch, number = self.batch, self.registry.number_of(wrapped)
        if batch is None or number < 0:
            return
        optimizer = self.registry.optimizers[number]
        self._silent.announced(batch)
        self._note_line("step")
        self._stepped(batch, optimizer, updated=updated)
        self._mark(batch)
        self._advance_if_bare(batch)

    def look_for_update(self, *, turn_is_over: bool = False) -> None:
        """An optimizer may yet step, so a change beside one counts only at the end of a turn."""
        batch = self.batch
        if (
            batch is None
            or not self._silent.is_waiting
            or not (turn_is_over or self._silent.by_hand)
        ):
            return
        for optimizer in (updaters := self._silent.updaters(batch)):
            if optimizer is (hand := self.registry.manual_optimizer):
                hand.finish()
                self.lines.setdefault("step", self.lines["backward"])
            self._stepped(batch, optimizer, updated=True)
        if updaters:
            self._advance_if_bare(batch)

    def add_metrics(self, figures: dict[str, torch.Tensor | float]) -> None:
        (self.batch.metrics if self.batch else self._early_metrics).update(figures)

    def finish(self, ending: Ending) -> None:
        self.ending = ending
        self.look_for_update(turn_is_over=True)
        if (batch := self.batch) is not None and self._is_a_batch(batch, bool(ending.error)):
            if not batch.backwards:
                self.fetches.adopt(first_batch=batch.number == 0)
                batch.fetched_until = self.fetches.count
            if not self.gradients_ready:
                self.given.pass_ended(batch)
            self._close(batch, last=True)
        if self._local is not None:
            self._local.close()
        self.listener.exited(ending)
        self.batch = None
        self.given.loaderless = self._silent.by_hand = False
        self.registry.unpin()

    def lost_gradients(self, batch: Batch) -> bool:
        """Known at once only on the CPU; elsewhere asking would make the host wait."""
        return self.on_cpu and not math.isfinite(batch.gradient_norm)

    @property
    def _is_unproven(self) -> bool:
        """Whether batch 0 began with no optimizer, and no update has shown that it trains."""
        return self.first_pass is not None and not self.ever_updated

    def _is_training(self, module: nn.Module, weighty: bool) -> bool:
        if not (self.grad_enabled or (module.training and torch_api.is_in_function_forward())):
            return False
        if not self.registry.optimizers and self.batch is None:
            return any(parameter.requires_grad for parameter in module.parameters())
        return module.training or not weighty or self._trains_in_eval_mode or not self.ever_updated

    def _is_false_start(self, batch: Batch) -> bool:
        if not (self._is_unproven and batch.backwards):
            return False
        return bool(self.registry.torch_optimizers) or batch.cleared

    def _is_a_batch(self, batch: Batch, died: bool) -> bool:
        """Of what the script did last: it may have been an evaluation, or nothing."""
        if self._is_unproven:
            return died and batch.announced
        fed = any(loader.held for loader in self.fetches.training)
        if died and (fed or batch.called or batch.computed):
            return True
        return bool(batch.backwards) or (
            batch.called and (fed or self._turns.began_as_usual(batch))
        )

    def _before_pass(self, module: nn.Module | None) -> None:
        """A forward or a backward pass begins. It may be the first of a new batch."""
        if (batch := self.batch) is not None and not self.stepping:
            if self._silent.is_waiting:
                self.look_for_update(turn_is_over=self._turns.has_gone_round(batch, module))
            if self.batch is not batch:
                pass
            elif self._is_false_start(batch):
                if self.registry.torch_optimizers or self._turns.has_gone_round(batch, module):
                    self._start_over()
            elif (batch.stepped or module is not None) and self._turns.is_over(batch, module):
                self._advance()
        if self.batch is None:
            self._open()
        self._passes += 1

    def _training_call(
        self, batch: Batch, module: nn.Module, weighty: bool, arguments: Arguments
    ) -> None:
        self._evaluated = None
        batch.fetched_until = self.fetches.count
        if not self.ever_updated and weighty:
            self._trains_in_eval_mode |= not module.training
        if not batch.called:
            batch.call_site, batch.first_module = self._site(batch, 0), id(module)
            self._begin_forward(batch)
        if self.fetches.any_waiting:
            batch.loaderless = self.given.loaderless = False
            self.fetches.note_arguments(arguments)
        batch.called, batch.is_at_rest, self.gradients_ready = True, False, False

    def _evaluation_returned(self, batch: Batch, output: Any) -> None:
        if not batch.evaluations:
            # Validation code may cast or swap the state, so that is checked after it.
            batch.validated = batch.number - self._last_evaluation >= _BETWEEN_VALIDATIONS
            self._last_evaluation = batch.number
        if len(batch.evaluations) < _MOST_OUTPUTS:
            batch.evaluations.append(largest_of(list(tensors_in(output))[:8]))
            self.listener.evaluated(output)

    def _begin_forward(self, batch: Batch) -> None:
        batch.loaderless = self.given.loaderless = not self.fetches.any_waiting
        if batch.loaderless:
            self.listener.before_first_call()
            batch.lead_in, batch.start = self._lead_in, self.randomness.capture()

    def _take_gradients_set_by_hand(self) -> None:
        """With no backward pass, the gradients are ready when the script first uses them."""
        if not self._differentiated:
            return
        losses, batch = list(self._differentiated), self.batch
        self._differentiated.clear()
        if (
            batch is None
            or not batch.backwards
            or (not self.stepping and self._turns.is_over(batch))
        ):
            batch = self._batch_for_gradients(None)
            if self._scaled is not None:
                (loss, batch.scale), self._scaled = self._scaled, None
                losses = [loss]
            for loss in losses:
                batch.add_loss(loss)
            self.after_backward()

    def _batch_for_gradients(self, loss: torch.Tensor | None) -> Batch:
        self._before_pass(None)
        batch = self.batch
        assert batch is not None
        self._count_fruitless_pass()
        batch.is_at_rest = False
        batch.backward_site = site = self._site(batch, 1)
        if "backward" not in self.lines:
            self.engine = frameworks.foreign_engine()
        self._note_line("backward")
        self._silent.before_backward(site, loss, batch.backwards)
        if self._is_unproven and not batch.backwards:
            # Only now is it known which parameters are trained.
            self._survey()
            self._announce(batch, at_backward=True)
        self.registry.pin()
        self.fetches.adopt(first_batch=not self.ever_updated)
        batch.fetched_until = self.fetches.count
        if batch.number == 0 and not batch.called and not self.fetches.any_waiting:
            batch.loaderless = self.given.loaderless = True
            batch.lead_in = batch.start = self._lead_in
        if self.given.watches_calls:
            self.given.pass_ended(batch, loss)
        return batch

    def _count_fruitless_pass(self) -> None:
        if not (self.ever_updated or self.registry.torch_optimizers):
            if self._fruitless_passes == _MOST_FRUITLESS_PASSES:
                self.listener.sees_no_update(_MOST_FRUITLESS_PASSES)
            self._fruitless_passes += 1

    def _stepped(self, batch: Batch, optimizer: Optimizer, *, updated: bool) -> None:
        number = self.registry.number_of(optimizer)
        batch.stepped.add(number)
        batch.settings[number] = group_settings(optimizer)
        if len(self.registry.optimizers) > 1:
            batch.add_share(number, self.names.of(optimizer))
        batch.updated |= updated
        batch.is_at_rest = True
        self.ever_updated = True
        self.listener.after_update(optimizer)

    def _advance_if_bare(self, batch: Batch) -> None:
        """With no module, loader or closure, nothing shows where the next forward pass begins."""
        bare = not (batch.called or self.fetches.training or self._by_closure)
        finished = len(batch.stepped) >= len(self.registry.optimizers)
        if bare and finished and batch.backwards and batch.scale is None:
            self.gradients_ready = False
            self._advance()
            assert self.batch is not None
            self._begin_forward(self.batch)

    def _site(self, batch: Batch, which: int) -> Site:
        """Walking the stack is costly, and a plain loop makes its calls from the same places."""
        usual = self._usual_sites[which]
        plain = self.fetches.training and self.registry.optimizers_made == 1 and not batch.backwards
        return usual if usual and plain and batch.number % _SITES_HOLD else call_sites.here()

    def _note_line(self, event: str) -> None:
        if event not in self.lines:
            self.lines[event] = Line(*user_code.users_line())

    def _mark(self, batch: Batch) -> None:
        """A script without a loader makes its next batch from the random state it has now."""
        if batch.loaderless:
            self.listener.between_batches()
            self._lead_in = self.randomness.capture()

    def _advance(self) -> None:
        assert self.batch is not None
        if self._is_false_start(self.batch):
            self._start_over()
        else:
            self._close(self.batch, last=False)
            self._open()

    def _start_over(self) -> None:
        assert self.batch is not None
        self.fetches.start_over(self.batch.fetched_until if self.batch.backwards else 0)
        self.registry.set_manual_optimizer(None)
        self._silent = ManualUpdates(self.registry)
        self.given = Inputs(lambda use: self.listener.given(use))
        self._early_metrics = self.batch.metrics
        self.batch, self.next_number, self.first_pass = None, 0, None
        self._trains_in_eval_mode = False
        self.lines.pop("backward", None)

    def _open(self) -> None:
        first, fetched_until = self.batch is None, self.batch.fetched_until if self.batch else 0
        self.batch = batch = Batch(self.next_number, fetched_until=fetched_until)
        self.next_number += 1
        batch.metrics, self._early_metrics = self._early_metrics, {}
        self.given.batch_began()
        if first and not self.registry.optimizers:
            self.first_pass = self._passes
            if not self.listener.begins_unaided(self._passes, at_backward=False):
                return
        if first:
            self._survey()
        self._announce(batch, at_backward=False)

    def _announce(self, batch: Batch, *, at_backward: bool) -> None:
        wanted = not self._is_unproven or self.listener.begins_unaided(
            self.first_pass or 0, at_backward=at_backward
        )
        if wanted and not batch.announced:
            batch.announced = True
            self.listener.opened(batch)
        measuring.at_start(batch, self.registry)

    def _survey(self) -> None:
        # A discarded model or optimizer must not pass for a live one.
        gc_tuning.end(collect=len(self.registry.optimizers) > 1 or len(self.registry.roots) > 1)
        self._began = time.monotonic()
        state = [held.tensor for held in self.registry.module_tensors() if is_plain(held.tensor)]
        found = variables.survey(state, self.registry.trained)
        self.devices = {tensor.device for tensor in state} | self.registry.trained_devices
        self.on_cpu = all(device.type == "cpu" for device in self.devices)
        self.randomness.adopt(found.generators, self.devices)
        self.registry.copies = found.copies
        self.registry.sharded = any(
            ranks.shards_of(parameter) > 1 for parameter in self.registry.trained
        )
        if ranks.world_size() > 1 and not self.registry.sharded:
            if self._local is not None:
                self._local.close()
            self._local = LocalGradients(self.registry.trained)
        reading = StateReading(self.registry)
        Fence(self.devices).wait()
        self.non_finite_at_start = reading.non_finite()

    def _close(self, batch: Batch, *, last: bool) -> None:
        batch.seconds = time.monotonic() - self._began
        if self._first_fetches and not (last or self.listener.steers):
            self.fetches.count_lookahead(self._first_fetches, batch.fetched_until)
        batch.fetches = self.fetches.consume(batch.fetched_until)
        self._first_fetches = batch.fetches if batch.number == 0 else []
        self._turns.closed(batch)
        simple = batch.number >= _SITES_HOLD and batch.stepped and batch.backwards == 1
        self._usual_sites = (batch.call_site, batch.backward_site) if simple else (None, None)
        whole_state = last or batch.thorough or batch.validated or self.lost_gradients(batch)
        measuring.at_end(batch, self.registry, whole_state=whole_state)
        if batch.announced:
            self.listener.closed(batch, last=last)
