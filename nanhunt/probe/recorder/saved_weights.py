"""Tells the saving of a checkpoint from the script's other saves, such as of a pickled tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nanhunt.probe import torch_api
from nanhunt.probe.state.registry import parameters_of
from nanhunt.probe.values.containers import data_tensors


class SavedWeights:
    """Counts what is saved between two batches, since a checkpoint may be saved piece by piece."""

    def __init__(self, optimizers: list[Optimizer], ranks: int) -> None:
        trained = [[p for p in parameters_of(each) if p.requires_grad] for each in optimizers]
        # Half of what one optimizer trains, which the ranks of a job may share out.
        counts = (sum(each.numel() for each in parameters) for parameters in trained if parameters)
        self._enough = min(counts, default=2) / 2 / ranks
        local = (torch_api.local_part(each) for parameters in trained for each in parameters)
        self._counts_by_size = {each.numel() * each.element_size(): each.numel() for each in local}
        self._count = 0

    def add(self, content: Any) -> bool:
        """Whether the weights may all have been saved by now."""
        if isinstance(content, torch.Tensor):
            self._count += self._counts_by_size.get(content.numel() * content.element_size(), 0)
        elif torch.is_storage(content):
            self._count += self._counts_by_size.get(torch_api.storage_size(content), 0)
        else:
            self._count += sum(
                each.numel() for each in _tensors_of(content) if each.is_floating_point()
            )
        return self._count >= self._enough


def _tensors_of(content: Any) -> list[torch.Tensor]:
    """With those of whole modules, which may be saved alone or in a dict."""
    parts = content.values() if isinstance(content, Mapping) else [content]
    modules = (part for part in parts if isinstance(part, nn.Module))
    return data_tensors(content) + [each for module in modules for each in module.parameters()]
