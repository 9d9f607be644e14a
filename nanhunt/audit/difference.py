"""Which tensors of two checkpoints differ, and by how much."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nanhunt.audit.parameters import bare
from nanhunt.checkpoints import find_checkpoints
from nanhunt.checkpoints.reading import open_checkpoint
from nanhunt.errors import NanhuntError
from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.lazy import RawTensor, in_step
from nanhunt.tensors.scan import Scan, scan
from nanhunt.tensors.sources import Unreadable
from nanhunt.tensors.statistics import norm

Change = Literal["values", "dtype", "shape", "only_a", "only_b"]


@dataclass(frozen=True)
class TensorDifference:
    """The figures are None unless both sides have the tensor, in one shape."""

    tensor: str
    change: Change
    a: str | None  # dtype and shape
    b: str | None
    elements: int | None = None
    changed: int | None = None
    non_finite: int | None = None  # changed values that are NaN or Inf on either side
    max_abs: float | None = None  # this and the next two cover the values finite on both sides
    l2: float | None = None
    relative: float | None = None  # `l2` over the norm of A


@dataclass(frozen=True)
class DiffResult:
    a: Path
    b: Path
    same: int  # tensors that are equal bit for bit
    differences: list[TensorDifference]

    @property
    def identical(self) -> bool:
        return not self.differences


def run_diff(a: Path, b: Path, show: Callable[[str], None] = lambda text: None) -> DiffResult:
    left, right = _aligned(_tensors(a), _tensors(b))
    shared = [name for name in left if name in right]
    scans, differences = [], []
    for path, side in ((a, left), (b, right)):
        show(f"Reading {path}")
        scans.append(_scan(path, [side[name] for name in shared]))
    for name, before, after in zip(shared, *scans, strict=True):
        if before.hash != after.hash:
            show(f"Comparing {name}")
            differences.append(_compare(name, left[name], right[name], before.figures.l2))
    same = len(shared) - len(differences)
    for name, tensor in left.items():
        if name not in right:
            differences.append(TensorDifference(name, "only_a", _describe(tensor), None))
    for name, tensor in right.items():
        if name not in left:
            differences.append(TensorDifference(name, "only_b", None, _describe(tensor)))
    return DiffResult(a, b, same, differences)


def _tensors(path: Path) -> dict[str, RawTensor]:
    found = find_checkpoints([path])
    found = [one for one in found if one.path == path] or found
    if len(found) != 1:
        example = f", such as {found[0].path}" if found else ""
        raise NanhuntError(f"{path} holds {len(found):,} checkpoints. Give exactly one{example}.")
    contents = open_checkpoint(found[0])
    for _, message, tensor in contents.problems:
        raise NanhuntError(f"{path} cannot be compared: {tensor + ' ' if tensor else ''}{message}.")
    if not contents.tensors:
        raise NanhuntError(f"There are no tensors in {path}. Give a checkpoint.")
    return {tensor.name: tensor for tensor in contents.tensors}


def _aligned(
    left: dict[str, RawTensor], right: dict[str, RawTensor]
) -> tuple[dict[str, RawTensor], dict[str, RawTensor]]:
    """Match `model.fc.weight` with `fc.weight`, if no names match as they are."""
    if left.keys() & right.keys():
        return left, right
    a, b = ({bare(name): tensor for name, tensor in side.items()} for side in (left, right))
    lossless = (len(a), len(b)) == (len(left), len(right))
    return (a, b) if lossless and a.keys() & b.keys() else (left, right)


def _scan(path: Path, tensors: list[RawTensor]) -> list[Scan]:
    results = []
    for tensor, result in zip(tensors, scan(tensors), strict=True):
        if isinstance(result, Unreadable):
            raise NanhuntError(f"{path} cannot be compared: {tensor.name} {result}.")
        results.append(result)
    return results


def _describe(tensor: RawTensor) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"


def _compare(name: str, a: RawTensor, b: RawTensor, norm_of_a: float | None) -> TensorDifference:
    if a.shape != b.shape:
        return TensorDifference(name, "shape", _describe(a), _describe(b))
    changed = non_finite = 0
    largest = l2 = 0.0
    with np.errstate(all="ignore"):
        for x, y in in_step(a, b):
            differs = (x != y) & ((x == x) | (y == y))
            comparable = differs & np.isfinite(x) & np.isfinite(y)
            changed += int(np.count_nonzero(differs))
            non_finite += int(np.count_nonzero(differs ^ comparable))
            if (gaps := _gaps(x[comparable], y[comparable])).size:
                widest = float(gaps.max())
                largest, l2 = max(largest, widest), math.hypot(l2, norm(gaps, widest))
    relative = l2 / norm_of_a if norm_of_a else math.inf if l2 else 0.0
    change: Change = "values" if a.dtype is b.dtype else "dtype"
    sides = _describe(a), _describe(b)
    return TensorDifference(
        name, change, *sides, a.elements, changed, non_finite, largest, l2, relative
    )


def _gaps(x: Array, y: Array) -> Array:
    gaps: Array
    if x.dtype == y.dtype and x.dtype.kind in "iu":  # float64 would round large ones
        gaps = (np.maximum(x, y) - np.minimum(x, y)).view(f"u{x.itemsize}")
    else:
        gaps = np.abs(np.subtract(x, y, dtype=np.result_type(x, y, np.float64)))
    return gaps
