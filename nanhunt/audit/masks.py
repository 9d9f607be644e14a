"""Tell a mask from a ruined parameter. That takes evidence beyond one very negative value."""

import math
import re
from typing import NamedTuple

import numpy as np

from nanhunt.audit.roles import leaf, may_be_learned
from nanhunt.tensors.lazy import RawTensor
from nanhunt.tensors.statistics import Figures

_LEAST_FILL = -9000.0  # BERT's -10000, as bfloat16 rounds it, is the mildest in common use
# No training leaves so many values of one tensor at exactly zero.
_MANY = 16
# These name a mask or its fill outright. Others with the word, such as `mask_token`, are trained.
_MASK = re.compile(r"(\w*_)?(\w*masks?|masked_bias|mask_bias)(_?\d+)?")
_ABOUT_A_MASK = re.compile(r"mask|causal|(^|_)(neg|negative|n?inf|infinity|fill)(_|$)")


class _Rest(NamedTuple):
    """What a tensor holds besides its fill."""

    filled: int
    zeros: int
    ones: int
    others: int
    largest: float


def evidence_of_mask(tensor: RawTensor, figures: Figures, *, is_constant: bool) -> str | None:
    """Why its -Inf or huge negative values are a fill. `is_constant`: the file says so."""
    fill = -math.inf if figures.negative_inf else figures.minimum
    if fill is None or fill > _LEAST_FILL or figures.positive_inf or tensor.dtype.kind != "float":
        return None
    last = leaf(tensor.name).lower()
    is_learned = may_be_learned(tensor.name) and not is_constant
    is_named = bool(_MASK.fullmatch(last) or (_ABOUT_A_MASK.search(last) and not is_learned))
    # No layer has a matrix for a bias, and a bias on the logits is how tokens are banned.
    is_additive = last.endswith("bias") and (len(tensor.shape) > 1 or "logit" in last)
    if is_learned and not (is_named or is_additive):
        return None
    rest = _rest_of(tensor, fill)
    if rest.largest >= min(-fill / 10, 1e5):
        return None
    # ALiBi and the like add slopes or a learned bias to what the mask leaves open.
    if is_named and (not rest.others or rest.filled * 10 >= tensor.elements):
        return "its name says so, and it has one fill"
    if is_constant and not rest.others:
        return "it is a constant of the graph, with one fill"
    if _is_triangle(tensor, rest.filled):
        return "its fill is a causal triangle"
    return None if rest.others else _evidence_of_levels(tensor, rest)


def _evidence_of_levels(tensor: RawTensor, rest: _Rest) -> str | None:
    # Layers start as zeros or ones too, and one bad value does not make them a mask.
    is_patterned = len(tensor.shape) > 1 and rest.filled * 5 >= tensor.elements
    if is_patterned and rest.filled < tensor.elements:
        return "it is a pattern of one fill among exact zeros or ones"
    if rest.zeros >= _MANY and not rest.ones:
        return f"its other {rest.zeros:,} values are exactly zero, as no trained tensor's are"
    return None


def _rest_of(tensor: RawTensor, fill: float) -> _Rest:
    filled = zeros = ones = others = 0
    largest = 0.0
    for values in tensor.values():
        rest = values[(values != fill) & ~np.isnan(values)]
        filled += int(np.count_nonzero(values == fill))
        zeros += int(np.count_nonzero(rest == 0))
        ones += int(np.count_nonzero(rest == 1))
        others += int(np.count_nonzero((rest != 0) & (rest != 1)))
        largest = max(largest, float(np.abs(rest).max(initial=0)))
    return _Rest(filled, zeros, ones, others, largest)


def _is_triangle(tensor: RawTensor, filled: int) -> bool:
    if len(tensor.shape) < 2 or not tensor.shape[-1] == tensor.shape[-2] > 3:
        return False
    side = tensor.shape[-1]
    return filled * 2 * side in (tensor.elements * (side - 1), tensor.elements * (side + 1))
