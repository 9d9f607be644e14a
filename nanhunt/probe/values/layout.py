"""Batches that differ only in their values: a tensor, or a flat list, tuple or dict of them."""

from operator import attrgetter
from typing import Any, Self

import torch
import xxhash

from nanhunt.model.frame import Tree
from nanhunt.probe.values import packing
from nanhunt.probe.values.hashing import label_flags
from nanhunt.probe.values.tensors import bytes_at
from nanhunt.runs.samples import leaves, map_leaves

_kind_of = attrgetter("__class__", "dtype", "shape", "is_cpu", "layout")


class Layout:
    """Learned from one batch. Another one is then no more than the bytes of its tensors."""

    def __init__(self, value: Any) -> None:
        self._form = (type(value), list(value) if type(value) is dict else None)
        self._kinds = list(map(_kind_of, _tensors_of(value)))
        self._tree = packing.pack(value)
        self._labels = label_flags(leaves(self._tree))

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None for a batch of any other make."""
        if type(value) not in (torch.Tensor, list, tuple, dict):
            return None
        tensors = _tensors_of(value)
        is_flat = all(type(each) is torch.Tensor and _lies_plainly(each) for each in tensors)
        return cls(value) if tensors and is_flat else None

    def contents_of(self, value: Any) -> list[bytes] | None:
        """None if the batch has another layout."""
        if (type(value), list(value) if type(value) is dict else None) != self._form:
            return None
        tensors, contents = _tensors_of(value), []
        if list(map(_kind_of, tensors)) != self._kinds:
            return None
        for tensor in tensors:
            if not tensor.is_contiguous() or tensor.is_neg():
                return None
            contents.append(bytes_at(tensor.data_ptr(), tensor.nbytes))
        return contents

    def tree_of(self, contents: list[bytes]) -> Tree:
        """What `packing.pack` gives for that batch."""
        rest = iter(contents)
        return map_leaves(
            self._tree, lambda leaf: leaf | {"tensor": next(rest)} if type(leaf) is dict else leaf
        )

    def hashes_of(self, contents: list[bytes]) -> tuple[str | None, str | None]:
        """What `hashing.hashes` gives for it."""
        parts: tuple[list[bytes], list[bytes]] = ([], [])
        for is_label, content in zip(self._labels, contents, strict=True):
            parts[is_label].append(content)
        inputs = xxhash.xxh3_64_hexdigest(b"".join(parts[0])) if parts[0] else None
        return inputs, xxhash.xxh3_64_hexdigest(b"".join(parts[1])) if parts[1] else None


def _tensors_of(value: Any) -> Any:
    if type(value) is dict:
        return value.values()
    return [value] if type(value) is torch.Tensor else value


def _lies_plainly(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return (
        tensor.is_cpu and tensor.is_contiguous() and not tensor.is_complex() and tensor.numel() > 0
    )
