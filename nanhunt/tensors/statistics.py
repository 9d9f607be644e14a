"""The figures of one block of values, and how blocks add up to a tensor."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nanhunt.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType, decode

# Between these, a block's sum of squares neither overflows nor underflows in float32.
_SQUARABLE = (1e-14, 1e15)
# Below this, a float16 block has enough subnormals to make multiplying them the slower way.
_MANY_SUBNORMALS = 2.0**-7
_INFINITY_BITS = {FLOAT32: 0x7F800000, BFLOAT16: 0x7F80, FLOAT16: 0x7C00}
_HIGH_HALF, _FLOAT16_MAGNITUDE = np.uint32(0xFFFF0000), np.uint32(0x0FFFE000)
_FLOAT16_REBIAS = np.float32(2.0**112)
_largest, _smallest = np.maximum.reduce, np.minimum.reduce


class Figures(NamedTuple):
    """Magnitudes are over the finite values, and None where there are none."""

    minimum: float | None = None  # of the moduli, for complex numbers
    maximum: float | None = None
    l2: float | None = None
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0
    first_nan: int | None = None  # positions in row-major order
    first_inf: int | None = None

    @property
    def inf(self) -> int:
        return self.positive_inf + self.negative_inf

    @property
    def abs_max(self) -> float | None:
        if self.minimum is None or self.maximum is None:
            return None
        return max(abs(self.minimum), abs(self.maximum))


def measure(raw: Array, dtype: DType, scratch: Array, position: int) -> Figures:
    """Measure the block `raw`, whose first element is at `position` in its tensor.

    Both `raw` and `scratch` are overwritten.
    """
    if dtype.kind == "packed":
        return Figures()
    if dtype in _INFINITY_BITS:
        figures = _measure_bits(raw, dtype, scratch)
        if figures:
            return figures
    if dtype.itemsize >= 4:
        return _measure_values(decode(raw, dtype), position)
    # Narrow types widen up to eightfold on the way, so take them a piece at a time.
    step = 2**17
    return combine(
        [
            _measure_values(decode(raw[at : at + step], dtype), position + at // dtype.itemsize)
            for at in range(0, raw.size, step)
        ]
    )


def combine(blocks: Sequence[Figures]) -> Figures:
    if len(blocks) == 1:
        return blocks[0]
    norms = [block.l2 for block in blocks if block.l2 is not None]
    return Figures(
        min((block.minimum for block in blocks if block.minimum is not None), default=None),
        max((block.maximum for block in blocks if block.maximum is not None), default=None),
        math.hypot(*norms) if norms else None,
        sum(block.nan for block in blocks),
        sum(block.positive_inf for block in blocks),
        sum(block.negative_inf for block in blocks),
        next((block.first_nan for block in blocks if block.nan), None),
        next((block.first_inf for block in blocks if block.inf), None),
    )


def _measure_values(values: Array, position: int) -> Figures:
    nan = positive = negative = 0
    first_nan = first_inf = None
    if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
        nans = np.isnan(values)
        infs = ~(finite | nans)
        nan = int(np.count_nonzero(nans))
        if values.dtype.kind == "f":
            negative = int(np.count_nonzero(values == -np.inf))
        positive = int(np.count_nonzero(infs)) - negative
        first_nan = position + int(nans.argmax()) if nan else None
        first_inf = position + int(infs.argmax()) if positive + negative else None
        values = values[finite]
    if not values.size:
        return Figures(None, None, None, nan, positive, negative, first_nan, first_inf)
    if values.dtype.kind == "c":
        values = np.abs(values.astype(np.complex128))
    low, high = float(values.min()), float(values.max())
    l2 = norm(values, max(-low, high))
    return Figures(low, high, l2, nan, positive, negative, first_nan, first_inf)


def norm(values: Array, abs_max: float) -> float:
    """The L2 norm of finite values, free of overflow and underflow on the way."""
    if abs_max == 0 or math.isinf(abs_max):
        return abs(abs_max)
    scale = 1.0 if 1e-140 < abs_max < 1e140 else abs_max
    wide = values.astype(np.float64, copy=False)
    if scale != 1.0:
        wide = wide / scale
    return scale * math.sqrt(np.dot(wide, wide))


def _measure_bits(raw: Array, dtype: DType, scratch: Array) -> Figures | None:
    """The fast path for ordinary values; None if the block needs the careful one.

    Floats of one sign sort as their bits do, so two integer reductions give the range and
    show any NaN or Inf.
    """
    width = dtype.itemsize
    sign = 1 << (8 * width - 1)
    unsigned = raw.view("<u4" if width == 4 else "<u2")
    top = int(_largest(unsigned))
    if top < sign:
        low, high = int(_smallest(unsigned)), top
    else:
        low, high = top, int(_largest(raw.view("<i4" if width == 4 else "<i2")))
        if high < 0:
            high = int(_smallest(unsigned))
    if max(low & ~sign, high & ~sign) >= _INFINITY_BITS[dtype]:
        return None
    minimum, maximum = _from_bits(low, dtype), _from_bits(high, dtype)
    abs_max = max(-minimum, maximum)
    if abs_max == 0:
        return Figures(0.0, 0.0, 0.0)
    if not _SQUARABLE[0] < abs_max < _SQUARABLE[1] or raw.size % 4:
        return None
    if dtype is FLOAT32:
        squares = _squares(raw)
    elif dtype is FLOAT16 and abs_max < _MANY_SUBNORMALS:
        squares = _squares(decode(raw, dtype))
    else:
        widen = _bfloat16_squares if dtype is BFLOAT16 else _float16_squares
        squares = widen(raw.view("<u4"), scratch[: raw.size].view("<u4"))
    return Figures(minimum, maximum, math.sqrt(squares))


def _from_bits(bits: int, dtype: DType) -> float:
    if dtype is FLOAT16:
        return float(struct.unpack("<e", bits.to_bytes(2, "little"))[0])
    wide = bits << 16 if dtype is BFLOAT16 else bits
    return float(struct.unpack("<f", wide.to_bytes(4, "little"))[0])


def _squares(bits: Array) -> float:
    values = bits.view("<f4")
    return float(np.dot(values, values))


def _bfloat16_squares(pairs: Array, scratch: Array) -> float:
    odd = _squares(np.bitwise_and(pairs, _HIGH_HALF, out=scratch))
    return odd + _squares(np.left_shift(pairs, np.uint32(16), out=pairs))


def _float16_squares(pairs: Array, scratch: Array) -> float:
    """Move each half's exponent and fraction to where float32 has them, then fix the bias."""
    np.right_shift(pairs, np.uint32(3), out=scratch)
    np.left_shift(pairs, np.uint32(13), out=pairs)
    total = 0.0
    for wide in (pairs, scratch):
        values = np.bitwise_and(wide, _FLOAT16_MAGNITUDE, out=wide).view("<f4")
        total += _squares(np.multiply(values, _FLOAT16_REBIAS, out=values))
    return total
