"""Without a loader, a batch's data is what the script gives to its modules and its loss.

What a model computed is no data: an experiment must let the changed model compute it again.
"""

from collections import deque
from collections.abc import Iterator, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nanhunt.probe import packing
from nanhunt.probe.batch import Batch
from nanhunt.probe.gauges import is_plain
from nanhunt.probe.listener import Arguments, Listener

_MOST_TENSORS = 128


class GivenData:
    def __init__(self) -> None:
        # Unknown until the first loss. Where a second model makes them, they are not.
        self.targets_are_data: bool | None = None
        self._model_calls = 0
        self._outputs: deque[StorageWeakRef] = deque(maxlen=32)

    def model_called(self, arguments: Arguments) -> None:
        if self.targets_are_data is None:
            self._model_calls += not any(t.requires_grad for t in packing.tensors_in(arguments))

    def model_returned(self, output: Any) -> None:
        tensors = [tensor for tensor in packing.tensors_in(output) if is_plain(tensor)]
        self._outputs += (StorageWeakRef(tensor.untyped_storage()) for tensor in tensors[:8])

    def take(
        self, batch: Batch, arguments: Arguments, listener: Listener, *, by_model: bool
    ) -> Arguments:
        """Add the data among the arguments to the batch, once the listener has had its say."""
        args, kwargs = list(arguments[0]), dict(arguments[1])
        places = [*_places(args), *_places(kwargs)]
        places = [(holder, key) for holder, key in places if self._is_data(holder[key])]
        if places and not by_model and self.targets_are_data is None:
            self.targets_are_data = self._model_calls <= 1
        if not batch.calls or batch.calls_after != batch.backwards:
            batch.calls.append(packing.pack({}))
            batch.calls_after = batch.backwards
        pairs = batch.calls[-1]["pairs"]
        for holder, key in places if by_model or self.targets_are_data else []:
            if sum(len(each["pairs"]) for each in batch.calls) >= _MOST_TENSORS:
                break
            name = key if isinstance(key, str) else "input" if by_model else "target"
            name += str(len(pairs)) if any(name == taken for taken, _ in pairs) else ""
            if (tensor := listener.given(batch, name, holder[key])) is not holder[key]:
                holder[key] = tensor
            pairs.append([name, packing.pack(tensor)])
        return tuple(args), kwargs

    def _is_data(self, value: torch.Tensor) -> bool:
        if value.requires_grad:
            return False
        return not is_plain(value) or StorageWeakRef(value.untyped_storage()) not in self._outputs


def _places(holder: Any, depth: int = 2) -> Iterator[tuple[Any, Any]]:
    """Each container and key at which a tensor could be replaced."""
    if is_dataclass(holder):
        holder = getattr(holder, "__dict__", {})
    if isinstance(holder, list | MutableMapping):
        for key in range(len(holder)) if isinstance(holder, list) else holder:
            if isinstance(holder[key], torch.Tensor):
                yield holder, key
            elif depth:
                yield from _places(holder[key], depth - 1)
