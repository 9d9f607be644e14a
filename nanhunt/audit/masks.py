"""Tell a mask from a blown-up weight by its values, since masks go by any name."""

import math

import numpy as np

from nanhunt.audit.roles import leaf
from nanhunt.tensors.lazy import RawTensor
from nanhunt.tensors.statistics import Figures

_LEAST_FILL = -9000.0  # BERT's -10000, as bfloat16 rounds it, is the mildest in common use


def is_mask(tensor: RawTensor, figures: Figures) -> bool:
    """Whether the tensor's -Inf or huge negative values are one constant that was filled in."""
    fill = -math.inf if figures.negative_inf else figures.minimum
    if fill is None or fill > _LEAST_FILL or figures.positive_inf or tensor.dtype.kind != "float":
        return False
    filled, levels = 0, set[float]()
    open_ended = _may_be_causal_bias(tensor) or "mask" in tensor.name.lower()
    largest_other = 0.0
    for values in tensor.values():
        others = values[(values != fill) & ~np.isnan(values)]
        filled += int(np.count_nonzero(values == fill))
        if others.size:
            largest_other = max(largest_other, float(np.abs(others).max()))
            levels |= {float(others.min()), float(others.max())}
            if np.any((others != 0) & (others != 1)):
                levels.add(math.nan)
        if not open_ended and not levels <= {0.0, 1.0}:
            return False
    last = leaf(tensor.name)
    if not levels:  # nothing but the fill
        return last not in ("weight", "bias", "running_mean", "running_var")
    if levels <= {0.0, 1.0}:
        # Layers start as zeros or ones too, and one bad value does not make them a mask.
        common = len(tensor.shape) > 1 and filled * 5 >= tensor.elements
        starts_so = last in ("weight", "running_mean", "running_var") or levels == {1.0}
        return common or not starts_so
    # ALiBi and the like add slopes or a learned bias to what the mask leaves open.
    if largest_other >= min(-fill / 10, 1e5):
        return False
    named = "mask" in last.lower() and filled * 10 >= tensor.elements
    return named or _is_triangle(tensor, filled)


def _may_be_causal_bias(tensor: RawTensor) -> bool:
    return len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2] > 3


def _is_triangle(tensor: RawTensor, filled: int) -> bool:
    if not _may_be_causal_bias(tensor):
        return False
    side = tensor.shape[-1]
    return filled * 2 * side in (tensor.elements * (side - 1), tensor.elements * (side + 1))
