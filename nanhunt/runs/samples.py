"""The samples inside a stored batch, read without torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tree = Any


def batch_axis(shape: list[int], size: int) -> int | None:
    """Sequence models often put the batch second."""
    return next((axis for axis, length in enumerate(shape[:2]) if length == size), None)


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Each tensor, array and plain value of a packed batch, with a path like `[0]` or `.ids`."""
    if isinstance(tree, dict) and "class" in tree and "items" not in tree:
        for key, item in tree.get("pairs") or tree.get("fields") or []:
            yield from leaves(item, path if key == "data" else f"{path}.{key}")
    elif isinstance(tree, list) or (isinstance(tree, dict) and "items" in tree):
        for position, item in enumerate(tree if isinstance(tree, list) else tree["items"]):
            yield from leaves(item, f"{path}[{position}]")
    else:
        yield path, tree


def is_array(leaf: Tree) -> bool:
    return isinstance(leaf, dict) and bool(leaf.get("shape")) and 0 not in leaf["shape"]


def numbers(leaf: Tree) -> NDArray[Any] | None:
    """A tensor's or an array's values, where NumPy has their type."""
    data, dtype = leaf.get("tensor", leaf.get("array")), leaf["dtype"]
    if dtype == "bfloat16":
        wide = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        return wide.view(np.float32).reshape(leaf["shape"])
    try:
        values = np.frombuffer(data, dtype)
    except TypeError:
        return None
    return values.reshape(leaf["shape"]) if values.dtype.kind in "biuf" else None


def gather(tree: Tree, rows: list[int], size: int) -> Tree:
    """The given rows of a batch of `size` samples."""
    if isinstance(tree, list):
        if len(tree) == size and all(isinstance(item, str) for item in tree):
            return [tree[row] for row in rows]
        return [gather(item, rows, size) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "class" in tree:
        key = next(key for key in ("items", "pairs", "fields") if key in tree)
        if key == "items":
            return tree | {key: gather(tree[key], rows, size)}
        return tree | {key: [[name, gather(item, rows, size)] for name, item in tree[key]]}
    if not is_array(tree) or (axis := batch_axis(tree["shape"], size)) is None:
        return tree
    key = "tensor" if "tensor" in tree else "array"
    cells = np.frombuffer(tree[key], np.uint8).reshape([*tree["shape"], -1]).take(rows, axis)
    return tree | {key: cells.tobytes(), "shape": list(cells.shape[:-1])}
