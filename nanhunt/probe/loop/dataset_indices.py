"""A loader's indices, and what they are in the datasets behind a `Subset` or `ConcatDataset`."""

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from nanhunt.model.frame import Source

_VIEWS = (Subset, ConcatDataset)


def sources_of(dataset: Any, indices: list[int] | None) -> list[Source] | None:
    """None where the indices are the user's own already."""
    if not indices or not isinstance(dataset, _VIEWS):
        return None
    try:
        return [_source(dataset, index) for index in indices]
    except (AttributeError, LookupError, TypeError, ValueError):
        # A subclass may keep other things there, or a Subset may pick by name.
        return None


def _source(dataset: Any, index: int) -> Source:
    parts: list[int] = []
    while isinstance(dataset, _VIEWS):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            index %= len(dataset)
            parts.append(part := bisect_right(dataset.cumulative_sizes, index))
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
    return Source(index, tuple(parts))


def plain_indices(indices: Any) -> list[int] | None:
    """None for an iterable dataset, whose sampler yields only None."""
    try:
        return list(map(int, indices if hasattr(indices, "__iter__") else [indices]))
    except (TypeError, ValueError):
        return None
