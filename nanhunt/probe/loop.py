"""Follows the script's training loop from its calls, and cuts it into batches.

A batch ends at the first sign of the next one, so an EMA update, a scheduler step or a
validation pass that follows the update still belongs to it.
"""

import math
import time
from collections import deque
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from nanhunt.probe import haste, internals, measuring, packing, ranks, user_code
from nanhunt.probe.batch import Batch, StateReading, group_settings
from nanhunt.probe.census import Census
from nanhunt.probe.fetches import Fetch, Fetches, Loader
from nanhunt.probe.gauges import is_plain, largest_of, to_host
from nanhunt.probe.given_data import GivenData
from nanhunt.probe.latecomer import Latecomer
from nanhunt.probe.listener import Arguments, Listener
from nanhunt.probe.local_gradients import LocalGradients
from nanhunt.probe.randomness import Randomness, States

_AVERAGING_NODES = ("Loss", "Mean", "CrossEntropy")


class Loop:
    def __init__(self) -> None:
        self.listener = Listener()
        self.census = Census()
        self.randomness = Randomness()
        self.fetches = Fetches()
        self.given = GivenData()
        self.batch: Batch | None = None
        self.next_number = 0
        # The script's grad mode; the probe's own work runs without gradients.
        self.grad_enabled = True
        # From the end of a backward pass to the next forward one.
        self.gradients_ready = False
        self.stepping = 0
        self.in_closure = False
        self.devices: set[torch.device] = set()
        self.counter: tuple[str, int] | None = None
        self.non_finite_at_start: dict[str, str] = {}
        self.ever_updated = False
        # Where the script makes its optimizer, calls backward and steps, for advice on edits.
        self.lines: dict[str, dict[str, Any]] = {}
        # The library that runs the backward pass, if it is one whose state no replay can reach.
        self.engine: str | None = None
        self.latecomer: Latecomer | None = None
        self._local: LocalGradients | None = None
        self._early_metrics: dict[str, torch.Tensor | float] = {}
        self._began = 0.0
        self._trains_in_eval_mode = False
        self._lead_in: States | None = None
        self._last_site: int | None = None
        self._evaluated: int | None = None
        self._scaled: tuple[torch.Tensor, torch.Tensor] | None = None
        self._zeroed = self._by_closure = False
        # The losses that went to `torch.autograd.grad` since the last update.
        self._differentiated: deque[torch.Tensor] = deque(maxlen=64)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.census.add_optimizer(optimizer)
        self._note_line("optimizer")
        if self.batch is None:
            self._lead_in = self.randomness.capture()

    def before_fetch(self, iterator: Any) -> Loader:
        self.stepping, self.gradients_ready = 0, False
        loader = self.fetches.loader_of(iterator)
        batch = self.batch
        if self._evaluated is not None and not loader.lookahead:
            self.fetches.discard_evaluated(loader, since=self._evaluated)
        self._evaluated = None
        if loader.number is not None and batch is not None:
            abandoned = batch.called and not batch.backwards and bool(loader.held)
            # A loop may also run several fetches through the model before one backward pass.
            if abandoned and self.ever_updated and loader.per_batch == 1 and not batch.calls:
                batch.cleared = True
            if batch.stepped or batch.cleared:
                self._advance()
        return loader

    def after_fetch(self, loader: Loader, fetch: Fetch, value: Any) -> Any:
        value = self.listener.fetched(loader, fetch, value)
        if fetch.leg is None:
            fetch.after = after = self.randomness.capture()
            if fetch.before:
                fetch.before = {k: v for k, v in fetch.before.items() if v != after.get(k)}
                # An epoch's first fetch draws the order.
                loader.draws |= bool(fetch.before and fetch.place["position"])
        if fetch.data is None and not fetch.end:
            fetch.data = packing.pack(value)
        self.fetches.add(loader, fetch, value)
        return value

    def before_call(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        """A call of a module from outside any module. None unless it is part of training."""
        batch = self.batch
        if self.latecomer and self.grad_enabled:
            self.latecomer.called(module)
        weighty = self.census.has_parameters(module)
        if weighty and not self.ever_updated:
            self.given.model_called(arguments)
        if not self._is_training(module, weighty):
            if weighty and batch is not None and not (batch.called or batch.backwards):
                self._evaluated = batch.fetched_until
            return None
        if batch is not None and weighty and self._turn_is_over(batch):
            self._advance()
        elif batch is None and weighty:
            self._open()
        batch = self.batch
        if batch is None or not (weighty or batch.called):
            return None
        self._evaluated = None
        batch.fetched_until = self.fetches.count
        loaderless = not self.fetches.any_waiting
        if not batch.called and (loaderless or len(self.census.optimizers) > 1):
            batch.site = user_code.call_site()
        if not self.ever_updated and weighty:
            self._trains_in_eval_mode |= not module.training
        if not loaderless:
            self.fetches.note_arguments(arguments)
        else:
            if not batch.called:
                self.listener.before_first_call()
                batch.lead_in, batch.start = self._lead_in, self.randomness.capture()
            arguments = self.given.take(batch, arguments, self.listener, by_model=weighty)
        batch.called, self.gradients_ready = True, False
        return arguments

    def before_loss(self, target: torch.Tensor) -> torch.Tensor:
        """A call of one of torch's loss functions from outside any module."""
        batch = self.batch
        if batch is None or not batch.calls or not self.grad_enabled:
            return target
        args, _ = self.given.take(batch, ((target,), {}), self.listener, by_model=False)
        return cast(torch.Tensor, args[0])

    def after_call(self, module: nn.Module, output: Any, *, training: bool) -> None:
        batch = self.batch
        if batch is None:
            return
        if not self.fetches.training and self.census.has_parameters(module):
            self.given.model_returned(output)
        if not training:
            if batch.stepped or batch.cleared:
                self._mark(batch)
        elif self.census.has_parameters(module) and len(batch.outputs) < 256:
            batch.outputs.append(largest_of(list(packing.tensors_in(output))[:8]))

    def scaled(self, scaler: Any, loss: Any) -> None:
        self.census.add_scaler(scaler)
        if scaler.is_enabled() and isinstance(loss, torch.Tensor):
            self._scaled = (loss, to_host(internals.loss_scale(scaler)))

    def before_backward(self, loss: torch.Tensor) -> None:
        if self.latecomer and not self.census.optimizers:
            self.latecomer.adopt(internals.leaves_of(loss))
        self._differentiated.clear()
        if (batch := self._batch_for_gradients()) is None:
            return
        if batch.cleared and not batch.stepped:
            # The earlier pass served something else, such as an adversarial example.
            batch.cleared, batch.backwards, batch.losses, batch.summed = False, 0, [], []
        if not batch.backwards:
            measuring.before_first_backward(batch, self.census)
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

    def after_backward(self) -> None:
        if (batch := self.batch) is None:
            return
        batch.backwards += 1
        self.gradients_ready = True
        self.listener.after_backward()
        if self._local is not None:
            batch.local_norm = self._local.take()
        measuring.after_backward(batch, self.census)

    def differentiating(self, loss: torch.Tensor, inputs: tuple[Any, ...]) -> None:
        if internals.is_transforming():
            self._differentiated.append(internals.untransformed(loss))
        elif is_plain(loss) and any(isinstance(each, nn.Parameter) for each in inputs):
            self._differentiated.append(loss.detach())
            if self.batch is not None and not self.batch.backwards:
                self.listener.before_backward(self.batch, loss)

    def _take_gradients_set_by_hand(self) -> None:
        """With no backward pass, the gradients are ready when the script first uses them."""
        if not self._differentiated:
            return
        losses, batch = list(self._differentiated), self.batch
        self._differentiated.clear()
        due = batch is None or not batch.backwards or self._turn_is_over(batch)
        if due and (batch := self._batch_for_gradients()):
            if self._scaled is not None:
                (loss, batch.scale), self._scaled = self._scaled, None
                losses = [loss]
            for loss in losses:
                batch.add_loss(loss)
            self.after_backward()

    def _batch_for_gradients(self) -> Batch | None:
        if self.batch is None and self.census.optimizers:
            self._open()
        elif self.batch is not None and self.batch.stepped and self._turn_is_over(self.batch):
            self._advance()
        if (batch := self.batch) is None:
            return None
        self.census.pin()
        if "backward" not in self.lines:
            self.engine = user_code.foreign_engine()
        self._note_line("backward")
        self.fetches.adopt(first_batch=not self.ever_updated)
        batch.fetched_until = self.fetches.count
        return batch

    def zeroed(self) -> None:
        self._zeroed = True
        batch = self.batch
        if batch is None or not batch.backwards or batch.stepped or self.stepping:
            return
        batch.cleared = True
        self._mark(batch)
        fetched_since = (f.order for each in self.fetches.training for f in each.held)
        if max(fetched_since, default=0) > batch.fetched_until:
            self._advance()

    def clipping(self, kind: str, limit: float) -> None:
        self._take_gradients_set_by_hand()
        if (batch := self.batch) is None:
            return
        if not batch.backwards or len(batch.stepped) == len(self.census.optimizers):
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
        self.census.add_optimizer(optimizer)
        self._by_closure = closure
        if not closure:
            self._take_gradients_set_by_hand()
            return
        if self.batch is None:
            self._open()
        elif self.census.number_of(optimizer) in self.batch.stepped:
            self._advance()
        self.listener.before_closure(self.census.number_of(optimizer), optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        self._take_gradients_set_by_hand()
        if self.batch is not None:
            self.listener.before_update(self.batch, self.census.number_of(optimizer), optimizer)

    def after_step(self, optimizer: Any, *, updated: bool) -> None:
        """Also after a scaler's step, which may have skipped the optimizer's."""
        batch, number = self.batch, self.census.number_of(optimizer)
        if batch is None or number < 0 or (number in batch.stepped and not updated):
            return
        optimizer = self.census.optimizers[number]
        if not updated:
            self.listener.before_update(batch, number, optimizer)
        batch.stepped.add(number)
        batch.settings[str(number)] = group_settings(optimizer)
        batch.updated |= updated
        self.ever_updated = True
        self._note_line("step")
        self.listener.after_update(optimizer)
        self._mark(batch)
        # With no module, loader or closure, nothing shows where the next forward pass begins.
        bare = not (batch.called or self.fetches.training or self._by_closure)
        if bare and batch.backwards and batch.scale is None and self._turn_is_over(batch):
            self.gradients_ready = False
            self._advance()

    def add_metrics(self, figures: dict[str, torch.Tensor | float]) -> None:
        (self.batch.metrics if self.batch else self._early_metrics).update(figures)

    def finish(self, ending: dict[str, Any]) -> None:
        batch = self.batch
        if batch is not None:
            fed = any(loader.held for loader in self.fetches.training)
            looping = batch.called and (batch.number == 0 or batch.site == self._last_site)
            if batch.backwards or looping or (fed and (batch.called or ending.get("error"))):
                if not batch.backwards:
                    self.fetches.adopt(first_batch=batch.number == 0)
                    batch.fetched_until = self.fetches.count
                self._close(batch, last=True)
        if self._local is not None:
            self._local.close()
        self.listener.exited(ending)
        self.batch = None
        self.census.unpin()

    def _note_line(self, event: str) -> None:
        if event not in self.lines:
            self.lines[event] = dict(zip(("file", "line"), user_code.users_line(), strict=True))

    def lost_gradients(self, batch: Batch) -> bool:
        """Known at once only on the CPU; elsewhere asking would make the host wait."""
        on_cpu = all(device.type == "cpu" for device in self.devices)
        return on_cpu and not all(math.isfinite(norm) for norm, _ in batch.gradient_sizes())

    def _is_training(self, module: nn.Module, weighty: bool) -> bool:
        if not self.grad_enabled or not self.census.optimizers:
            return False
        return module.training or not weighty or self._trains_in_eval_mode or not self.ever_updated

    def _turn_is_over(self, batch: Batch) -> bool:
        if self.stepping or not (batch.stepped or batch.cleared):
            return False
        if len(batch.stepped) >= len(self.census.optimizers):
            return True
        return batch.site is not None and batch.site == user_code.call_site()

    def _mark(self, batch: Batch) -> None:
        """A script without a loader makes its next batch from the random state it has now."""
        if batch.calls:
            self.listener.between_batches()
            self._lead_in = self.randomness.capture()

    def _advance(self) -> None:
        assert self.batch is not None
        self._close(self.batch, last=False)
        self._open()

    def _open(self) -> None:
        if self.batch is None:
            self._survey()
        fetched_until = self.batch.fetched_until if self.batch else 0
        self.batch = batch = Batch(self.next_number, fetched_until=fetched_until)
        self.next_number += 1
        batch.metrics, self._early_metrics = self._early_metrics, {}
        self.listener.opened(batch)
        measuring.at_start(batch, self.census)

    def _survey(self) -> None:
        # A discarded model or optimizer must not pass for a live one.
        haste.end(collect=len(self.census.optimizers) > 1 or len(self.census.roots) > 1)
        self._began = time.monotonic()
        state = [held.tensor for held in self.census.module_tensors() if is_plain(held.tensor)]
        variables = user_code.survey_variables(state, self.census.trained)
        self.devices = {tensor.device for tensor in state} | self.census.trained_devices
        self.randomness.adopt(variables.generators, self.devices)
        self.census.copies, self.counter = variables.copies, variables.counter
        self.census.sharded = any(
            ranks.shards_of(parameter) > 1 for parameter in self.census.trained
        )
        if ranks.world_size() > 1 and not self.census.sharded:
            self._local = LocalGradients(self.census.trained)
        reading = StateReading(self.census)
        for device in self.devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        self.non_finite_at_start = reading.non_finite()

    def _close(self, batch: Batch, *, last: bool) -> None:
        batch.seconds = time.monotonic() - self._began
        batch.fetches = self.fetches.consume(batch.fetched_until)
        self._last_site = batch.site
        # A compiled optimizer step fires no hook, but leaves its mark on the weights.
        if not batch.stepped and measuring.weights_have_changed(batch, self.census):
            batch.updated = batch.cleared = self.ever_updated = True
        whole_state = last or batch.thorough or self.lost_gradients(batch)
        measuring.at_end(batch, self.census, whole_state=whole_state)
        self.listener.closed(batch, last=last)
