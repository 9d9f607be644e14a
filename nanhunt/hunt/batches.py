"""Look at and edit the samples of a recorded batch. Positions count through its micro-batches."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from nanhunt.runs.frames import Document
from nanhunt.runs.samples import Tree, batch_axis, gather, is_array, leaves, numbers


def parts(frame: Document) -> list[tuple[Tree, int]]:
    """Each micro-batch's data, and how many samples it holds."""
    fetches = [fetch for fetch in frame["fetches"] if not fetch["end"]]
    pairs = [(fetch["data"], fetch["indices"]) for fetch in fetches]
    pairs = pairs or [(call, None) for call in frame["calls"]]
    return [(tree, len(indices) if indices else _size(tree)) for tree, indices in pairs]


def _size(tree: Tree) -> int:
    lengths = Counter(leaf["shape"][0] for _, leaf in leaves(tree) if is_array(leaf))
    return int(lengths.most_common(1)[0][0]) if lengths else 0


def size(frame: Document) -> int:
    return sum(length for _, length in parts(frame))


def indices(frame: Document) -> list[int] | None:
    lists = [fetch["indices"] for fetch in frame["fetches"] if not fetch["end"]]
    return [index for each in lists for index in each] if lists and all(lists) else None


def keeping(frame: Document, kept: Collection[int]) -> Document:
    """The batch with every other sample replaced by a copy of a kept one."""
    edited: list[Tree | None] = []
    offset = 0
    for tree, length in parts(frame):
        own = [row for row in range(length) if offset + row in kept]
        rows = [
            row if offset + row in kept else own[row % len(own)] for row in range(length) if own
        ]
        edited.append(gather(tree, rows, length) if own else None if length else tree)
        offset += length
    stand_in = next(tree for tree in edited if tree is not None)
    trees = iter([stand_in if tree is None else tree for tree in edited])
    if not frame["fetches"]:
        return frame | {"calls": list(trees)}
    return frame | {
        "fetches": [f if f["end"] else f | {"data": next(trees)} for f in frame["fetches"]]
    }


def sample_values(frame: Document) -> Iterator[tuple[str, int, NDArray[np.float64], bool]]:
    """For each tensor: its path, its first position, a row a sample, and whether it is floating."""
    offset = 0
    for tree, length in parts(frame):
        for path, leaf in leaves(tree):
            axis = batch_axis(leaf["shape"], length) if is_array(leaf) else None
            if axis is not None and (values := numbers(leaf)) is not None:
                rows = np.moveaxis(values, axis, 0).reshape(length, -1)
                with np.errstate(invalid="ignore"):
                    yield path, offset, rows.astype(float), values.dtype.kind == "f"
        offset += length


def with_data_of(frame: Document, other: Document) -> Document:
    """The same place in the run, with another batch's data."""
    if not frame["fetches"]:
        return other
    data = cycle([tree for tree, _ in parts(other)])
    return frame | {
        "fetches": [f if f["end"] else f | {"data": next(data)} for f in frame["fetches"]]
    }
