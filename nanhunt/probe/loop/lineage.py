"""Which tensors descend from a model, or from data that the probe has seen already."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from nanhunt.probe import torch_api
from nanhunt.probe.values.containers import tensors_in
from nanhunt.probe.values.tensors import is_plain

_MOST_KNOWN = 4096
_MOST_OUTPUTS = 16
# The moment of a weight, which belongs to no one batch.
_TIMELESS = -1


class Ancestry(NamedTuple):
    by_model: bool
    # When a model last computed anything that went into it.
    moment: int = _TIMELESS
    # A bit for each use of the current pass that went into it.
    sources: int = 0

    @property
    def is_weight(self) -> bool:
        return self.by_model and self.moment == _TIMELESS

    def joined(self, other: "Ancestry") -> "Ancestry":
        moment, sources = max(self.moment, other.moment), self.sources | other.sources
        return Ancestry(self.by_model or other.by_model, moment, sources)


class _Entry(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    ancestry: Ancestry
    made_in_pass: int


class Lineage:
    """Time passes in moments: one begins with each batch, and one after each backward pass."""

    def __init__(self) -> None:
        self.moment = 0
        self._batch_began = 0
        self._passes = 0
        # The number of autograd's first node in each of the latest moments.
        self._first_nodes: deque[int] = deque([0], maxlen=3)
        self._known: dict[int, _Entry] = {}
        self._older: dict[int, _Entry] = {}
        # Where no op is watched, an output that was detached is still known by its memory.
        self._outputs: deque[tuple[StorageWeakRef, int]] = deque(maxlen=2 * _MOST_OUTPUTS)

    def batch_began(self) -> None:
        self._tick()
        self._batch_began = self.moment

    def pass_ended(self) -> None:
        self._tick()
        self._passes += 1
        # What the script keeps for longer lies in a store, and is data when it comes out again.
        self._known, self._older = {}, self._known

    def forget(self) -> None:
        self._known, self._older = {}, {}
        self._outputs.clear()

    def of(self, tensor: torch.Tensor) -> Ancestry | None:
        """None for a tensor that the script has made or read by itself."""
        entry = self._known.get(id(tensor)) or self._older.get(id(tensor))
        if entry is not None and entry.tensor() is tensor:
            if entry.made_in_pass == self._passes:
                return entry.ancestry
            return entry.ancestry._replace(sources=0) if entry.ancestry.by_model else None
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            return Ancestry(True, self._moment_of(tensor.grad_fn))
        if not (self._outputs and is_plain(tensor)):
            return None
        memory = StorageWeakRef(tensor.untyped_storage())
        return next((Ancestry(True, at) for known, at in self._outputs if known == memory), None)

    def note(self, result: Any, ancestry: Ancestry) -> None:
        if len(self._known) > _MOST_KNOWN:
            self._known = {key: e for key, e in self._known.items() if e.tensor() is not None}
        for tensor in tensors_in(result):
            if not (isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)):
                self._known[id(tensor)] = _Entry(weakref.ref(tensor), ancestry, self._passes)

    def note_memory(self, output: Any) -> None:
        tensors = [t for t in tensors_in(output) if is_plain(t) and t.requires_grad]
        for tensor in tensors[:_MOST_OUTPUTS]:
            self._outputs.appendleft((StorageWeakRef(tensor.untyped_storage()), self.moment))

    def is_current(self, ancestry: Ancestry) -> bool:
        return ancestry.moment in (_TIMELESS, self.moment)

    def predates_batch(self, ancestry: Ancestry) -> bool:
        return _TIMELESS < ancestry.moment < self._batch_began

    def is_carried(self, tensor: torch.Tensor) -> bool:
        """Whether a model made it in an earlier batch, and not while this one was prepared."""
        ancestry = None if tensor.requires_grad else self.of(tensor)
        return ancestry is not None and _TIMELESS < ancestry.moment < self._batch_began - 1

    def _tick(self) -> None:
        self.moment += 1
        self._first_nodes.append(torch_api.newest_node_number() + 1)

    def _moment_of(self, node: Any) -> int:
        if node is None:
            return _TIMELESS
        number = torch_api.node_number(node)
        return max(self.moment - sum(number < first for first in self._first_nodes), 0)
