"""The patches on DeepSpeed's engine.

It steps its torch optimizer once for each parameter group, or not at all after an overflow, and
keeps the gradients and the loss scale to itself.
"""

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from nanhunt.boot.import_hooks import after_import
from nanhunt.probe.loop.hooks import Hooks
from nanhunt.probe.patching import wrap


def install(hooks: Hooks) -> None:
    def backward(original: Any, engine: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks.tell(note_scale, engine, loss, kwargs.get("scale_wrt_gas", True))
        return original(engine, loss, *args, **kwargs)

    def note_scale(engine: Any, loss: torch.Tensor, divided: bool) -> None:
        if engine.fp16_enabled():
            share = loss / engine.gradient_accumulation_steps() if divided else loss
            hooks.updates.scaled_by(share, torch.tensor(float(engine.optimizer.loss_scale)))

    def update(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        optimizer = getattr(engine, "basic_optimizer", None)
        hidden = optimizer is not engine.optimizer and isinstance(optimizer, Optimizer)
        if not (hidden and hooks.active):
            original(engine, *args, **kwargs)
            return
        hooks.loop.hides_gradients = True
        hooks.begin_step(engine.basic_optimizer, sys._getframe(), has_closure=False)
        original(engine, *args, **kwargs)
        hooks.tell(lambda: hooks.updates.norm_reported(engine.get_global_grad_norm()))
        overflowed = getattr(engine.optimizer, "overflow", False)
        hooks.end_step(engine.basic_optimizer, updated=not overflowed)

    def patch(module: Any) -> None:
        wrap(module.DeepSpeedEngine, "backward", backward)
        wrap(module.DeepSpeedEngine, "_take_model_step", update)

    after_import("deepspeed.runtime.engine", lambda module: hooks.tell(patch, module))
