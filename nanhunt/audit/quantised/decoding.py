"""A quantised weight's codes, scales and values, a few rows at a time."""

import math
from collections.abc import Iterator

import numpy as np

from nanhunt.audit.quantised.layouts import Packing, Quantised
from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.lazy import RawTensor, Shape, in_rows

_FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E8M0_BIAS, _E8M0_NAN = 127, 255


class Decoder:
    """For an opaque packing, the codes are the stored words and there are no `values`."""

    def __init__(self, weight: Quantised) -> None:
        self._weight, self.packing = weight, weight.packing
        self.name, self.shape = weight.name, weight.codes.shape or (1,)
        # Of one code that is packed into a word.
        self.bits = 0
        if self.packing == Packing.FLOAT4:
            self.shape = (*self.shape[:-1], 2 * self.shape[-1])
        elif self.packing == Packing.WORDS:
            self._take_stored_shape()
        self._scale_shape = self._aligned(weight.scale.shape)

    @property
    def has_scales_in_line(self) -> bool:
        """Whether it is known which codes each scale belongs to."""
        return self._scale_shape is not None

    @property
    def has_values(self) -> bool:
        if self.packing == Packing.OPAQUE or not self.has_scales_in_line:
            return False
        zero_point = self._weight.zero_point
        if zero_point is None or zero_point.elements in (1, self._weight.scale.elements):
            return True
        return self.packing == Packing.WORDS and len(zero_point.shape) == 2

    def codes(self) -> Iterator[Array]:
        stored = self._weight.codes
        for rows in in_rows(stored.values(), (stored.shape or (1,))[-1]):
            if self.packing == Packing.FLOAT4:
                yield _FLOAT4[_fields(rows, 4)]
            elif self.packing == Packing.WORDS:
                yield self._unpacked(rows)[:, : self.shape[-1]]
            else:
                yield rows

    def with_scales(self) -> Iterator[tuple[Array, Array]]:
        """The codes less their zero points, and the scale of each."""
        assert self._scale_shape is not None
        scales, zero_points, first = (
            self.scales().reshape(self._scale_shape),
            self._zero_points(),
            0,
        )
        for codes in self.codes():
            rows = np.arange(first, first + len(codes))
            first += len(codes)
            if zero_points is not None:
                codes = codes.astype(np.float32) - self._spread(zero_points, rows)
            yield codes, self._spread(scales, rows)

    def values(self) -> Iterator[Array]:
        factor = self._weight.layout.factor
        with np.errstate(all="ignore"):
            if self._weight.divisor:
                factor /= _whole(self._weight.divisor)[0]
            if self._weight.multiplier:
                factor *= _whole(self._weight.multiplier)[0]
        for codes, scales in self.with_scales():
            with np.errstate(all="ignore"):
                values = (codes * (scales * factor)).astype(np.float32)
            yield values.reshape(-1)

    def scales(self) -> Array:
        stored = _whole(self._weight.scale)
        if not is_exponent(self._weight.scale):
            return stored
        powers: Array = np.exp2(stored.astype(np.float64) - _E8M0_BIAS)
        return np.where(stored == _E8M0_NAN, np.nan, powers)

    def _take_stored_shape(self) -> None:
        assert self._weight.stored_shape
        shape = tuple(int(length) for length in _whole(self._weight.stored_shape))
        fitting = [n for n in (4, 8) if shape and math.ceil(shape[-1] * n / 32) == self.shape[-1]]
        if fitting and shape[:-1] == self.shape[:-1]:
            self.shape, self.bits = shape, fitting[0]
        else:
            self.packing = Packing.OPAQUE

    def _unpacked(self, words: Array) -> Array:
        return _fields(words, self.bits).astype(np.int16) - (1 << (self.bits - 1))

    def _zero_points(self) -> Array | None:
        zero_point, shape = self._weight.zero_point, self._scale_shape
        if zero_point is None or shape is None or not self.has_values:
            return None
        stored = _whole(zero_point)
        if stored.size in (1, math.prod(shape)):
            return stored.reshape(shape if stored.size > 1 else (1,) * len(shape))
        # They are packed along the first axis.
        return self._unpacked(stored.reshape(zero_point.shape).T.copy()).T[: shape[0]]

    def _aligned(self, scale: Shape) -> Shape | None:
        """The scale's shape, with as many axes as the codes have."""
        shape, missing = self.shape, (1,) * (len(self.shape) - len(scale))
        if math.prod(scale) == 1:
            return (1,) * len(shape)
        # ONNX stores a linear layer transposed.
        is_onnx_matrix = self._weight.layout.codes == "_quantized" and len(shape) == 2
        if is_onnx_matrix and scale == shape[-1:]:
            return (1, *scale)
        if missing:
            return scale + missing if scale == shape[: len(scale)] else None
        if len(scale) > len(shape) or any(n < s for n, s in zip(shape, scale, strict=True)):
            return None
        is_even = all(n % s == 0 for n, s in zip(shape, scale, strict=True))
        return scale if is_even or self.packing != Packing.OPAQUE else None

    def _spread(self, blocks: Array, rows: Array) -> Array:
        """For these rows of the codes, each one's value in `blocks`."""
        *sizes, width = map(_block_size, self.shape, blocks.shape)
        positions = np.unravel_index(rows, self.shape[:-1]) if sizes else ()
        picked = np.atleast_2d(
            blocks[tuple(at // n for at, n in zip(positions, sizes, strict=True))]
        )
        return picked if blocks.shape[-1] == 1 else np.repeat(picked, width, 1)[:, : self.shape[-1]]


def is_exponent(scale: RawTensor) -> bool:
    """Microscaling formats store a power of two as one byte."""
    return scale.dtype.name == "uint8" and not scale.name.endswith("absmax")


def _block_size(length: int, blocks: int) -> int:
    """Where the last block is cut short, the others have a power of two."""
    if length % blocks == 0:
        return length // blocks
    return 1 << (length // blocks).bit_length()


def _fields(words: Array, bits: int) -> Array:
    """Each row's packed fields, the lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], -1).reshape(len(words), -1)


def _whole(tensor: RawTensor) -> Array:
    return np.concatenate([values.copy() for values in tensor.values()] or [np.empty(0)])
