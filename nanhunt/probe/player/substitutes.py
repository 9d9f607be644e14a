"""Puts what a recorded batch was given in place of what the script has made by itself."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch

from nanhunt.model.frame import Frame, Tree, key_by_form
from nanhunt.probe.loop.input_uses import InputUse, Role
from nanhunt.probe.values import packing
from nanhunt.probe.values.containers import replace_tensors

# all: a replay, or a batch that is wasted. inputs: an experiment's first batch. data: its others.
Extent = Literal["all", "inputs", "data"]
Recorded = tuple[Role, Tree]

_FED: dict[Extent, set[Role]] = {
    "all": {"data", "reset", "carried", "computed", "number"},
    "inputs": {"data", "reset", "carried"},
    "data": {"data", "reset"},
}


class Substitutes:
    def __init__(self, adjust: Callable[[torch.Tensor], torch.Tensor], *, fit: bool) -> None:
        self._adjust, self._fit = adjust, fit
        self.cut_short = False
        self._latest: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}
        self._forms: Counter[tuple[int, str]] = Counter()

    def begin_batch(self) -> None:
        self.cut_short, self._latest, self._forms = False, {}, Counter()

    def find(self, use: InputUse, frame: Frame | None, number: int) -> Recorded | None:
        """In the frame's pass of that number."""
        if frame is None or number >= len(frame.given):
            return None
        uses = frame.given[number]
        if (key := use.key if use.key in uses else self._key_by_form(use, number)) not in uses:
            return None
        role, tree = uses[key]
        if role == "data":
            holder, name = tree
            tree = dict(frame.calls[holder]["pairs"]).get(name)
        return None if role == "data" and tree is None else (role, tree)

    def value_for(self, use: InputUse, recorded: Recorded | None, extent: Extent) -> Any:
        own = use.value
        if recorded is not None and recorded[0] in _FED[extent]:
            with suppress(packing.NotRebuildable):
                return self._in_place_of(own, packing.unpack(recorded[1], self._adjust))
        if use.role == "carried" and extent != "data":
            # The first batch was recorded before anything was known to be carried.
            return replace_tensors(own, lambda t: self._adjust(torch.zeros_like(t)), objects=False)
        if use.role != "data":
            return own
        # A use that reaches no loss, such as a metric, must still fit those that do.
        known, used = self._latest.get(id(own), (lambda: None, own))
        return used if known() is own else self._adjust(own)

    def _in_place_of(self, own: Any, recorded: Any) -> Any:
        if not (isinstance(own, torch.Tensor) and isinstance(recorded, torch.Tensor)):
            return recorded
        recorded = recorded.to(own.device)
        if self._fit:
            recorded = self._fitted(recorded, own)
        if _is_same(own, recorded):
            # A trace can follow the script's own tensor back to where it was made.
            return own
        self._latest[id(own)] = (weakref.ref(own), recorded)
        return recorded

    def _fitted(self, recorded: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """An epoch's short batch falls elsewhere now, and sets the size of the script's tensors."""
        if not own.dim() or own.shape == recorded.shape or own.shape[1:] != recorded.shape[1:]:
            return recorded
        self.cut_short |= len(own) < len(recorded)
        return recorded[torch.arange(len(own), device=own.device) % max(len(recorded), 1)]

    def _key_by_form(self, use: InputUse, number: int) -> str:
        if use.role != "data" or not use.trains:
            return use.key
        form = key_by_form(packing.dtype_name(use.value), list(use.value.shape))
        self._forms[number, form] += 1
        return f"{form}#{self._forms[number, form] - 1}"


def _is_same(own: torch.Tensor, recorded: torch.Tensor) -> bool:
    alike = own.shape == recorded.shape and own.dtype == recorded.dtype
    return alike and packing.tensor_bytes(own) == packing.tensor_bytes(recorded)
