"""Measure a quantised weight's codes: how many saturate, and how many have lost their scale."""

import math

import numpy as np

from nanhunt.audit.quantised.decoding import Decoder
from nanhunt.audit.quantised.layouts import Packing, Quantised
from nanhunt.audit.records import Codes
from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.statistics import Figures

# With a tenth of the codes at the end of their range, their rms is above this part of it.
_CROWDED_RMS = 0.3
# Where it is not known which codes a scale belongs to, a few zeros may be pruned rows.
_MANY_ZERO_SCALES = 0.1
_LARGEST_INT4, _LARGEST_INT8, _LARGEST_FLOAT4 = 7, 127, 6
# For each byte, how many of its halves are -8, -7 or 7 as GPTQ and AWQ store those.
_ENDS_IN_BYTE = np.array([sum(n in (0, 1, 15) for n in divmod(byte, 16)) for byte in range(256)])


def measure_codes(weight: Quantised, figures: Figures, scale: Figures) -> Codes:
    decoder = Decoder(weight)
    bits, end = _range_of(weight, decoder, figures)
    codes = Codes(weight.scale.name, bits)
    if decoder.packing == Packing.PLAIN and weight.codes.dtype.name not in ("uint8", "quint8"):
        codes = codes._replace(is_blank=not figures.l2, fills_range=(figures.abs_max or 0) >= end)
        if (figures.l2 or 0) >= _CROWDED_RMS * end * math.sqrt(weight.codes.elements):
            codes = codes._replace(saturated=_share_at_ends(decoder, end)[0])
    else:
        saturated, is_blank = _share_at_ends(decoder, end)
        codes = codes._replace(saturated=saturated, is_blank=is_blank, fills_range=saturated > 0)
    may_hold_zero = weight.scale.dtype.inexact and (scale.minimum or 0) <= 0
    return codes._replace(unscaled=_share_unscaled(decoder)) if may_hold_zero else codes


def _range_of(weight: Quantised, decoder: Decoder, figures: Figures) -> tuple[int, float]:
    """How many bits the codes have, and the size from which one is at the end of its range."""
    if decoder.packing == Packing.FLOAT4:
        return 4, _LARGEST_FLOAT4
    if decoder.packing == Packing.WORDS:
        return decoder.bits, 2 ** (decoder.bits - 1) - 1
    if decoder.packing == Packing.OPAQUE:
        is_gptq = weight.layout.codes == "qweight" and weight.codes.dtype.name == "int32"
        return (4, _LARGEST_INT4) if is_gptq else (0, math.inf)
    # torchao keeps 4-bit codes in int8.
    if not weight.codes.dtype.inexact and figures.abs_max in (_LARGEST_INT4, _LARGEST_INT4 + 1):
        return 4, _LARGEST_INT4
    return 8, weight.codes.dtype.largest or _LARGEST_INT8


def _share_at_ends(decoder: Decoder, end: float) -> tuple[float, bool]:
    """And whether all the codes are blank."""
    at_ends, is_blank = 0.0, True
    for codes in decoder.codes():
        is_blank = is_blank and not _is_live(codes, decoder).any()
        if decoder.packing == Packing.OPAQUE and math.isfinite(end):
            at_ends += np.bincount(codes.view(np.uint8).ravel(), minlength=256) @ _ENDS_IN_BYTE / 8
        elif codes.dtype == np.uint8 and decoder.packing == Packing.PLAIN:
            # Its zero point may be 0, so only the upper end tells. The lower has as many.
            at_ends += 2 * np.count_nonzero(codes == 255)
        elif decoder.packing != Packing.OPAQUE:
            at_ends += np.count_nonzero((codes >= end) | (codes <= -end))
    return min(float(at_ends) / math.prod(decoder.shape), 1.0), is_blank


def _share_unscaled(decoder: Decoder) -> float:
    zeros = float(np.mean(decoder.scales() == 0))
    if not zeros or not decoder.has_scales_in_line:
        return zeros if zeros >= _MANY_ZERO_SCALES else 0.0
    pieces = decoder.with_scales()
    lost = sum(np.count_nonzero(_is_live(codes, decoder) & (scale == 0)) for codes, scale in pieces)
    return float(lost) / math.prod(decoder.shape)


def _is_live(codes: Array, decoder: Decoder) -> Array:
    """Whether each stands for more than zero. In an opaque word, zeros are all alike."""
    if decoder.packing != Packing.OPAQUE:
        return np.asarray(codes != 0)
    data = np.ascontiguousarray(codes).view(np.uint8).reshape(*codes.shape, -1)
    first = data[..., :1]
    if data.shape[-1] == 1:
        return np.asarray(first[..., 0] >> 4 != first[..., 0] & 15)
    return np.asarray((data != first).any(-1))
