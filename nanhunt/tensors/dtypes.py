"""Every stored element type, under torch's name for it, and how to decode it with NumPy."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    itemsize: int
    kind: Literal["float", "complex", "integer", "packed"]
    numpy: str = ""
    largest: float | None = None
    part: "DType | None" = None  # of a complex number

    @property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def real(self) -> "DType":
        return self.part or self

    def __reduce__(self) -> tuple[object, ...]:
        return named, (self.name,)  # they are compared by identity, also after a trip to a rank


FLOAT16 = DType("float16", 2, "float", "<f2", 65504.0)
BFLOAT16 = DType("bfloat16", 2, "float", "", 3.3895313892515355e38)
FLOAT32 = DType("float32", 4, "float", "<f4", 3.4028234663852886e38)
FLOAT64 = DType("float64", 8, "float", "<f8", 1.7976931348623157e308)

# An audit imports no torch, which takes longer than most scans, and NumPy has no float8.
# Exponent bits, bias, the bytes that mean NaN, and the byte of +Inf.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7, (0x7F, 0xFF), None),
    "float8_e5m2": (5, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), 0x7C),
    "float8_e4m3fnuz": (4, 8, (0x80,), None),
    "float8_e5m2fnuz": (5, 16, (0x80,), None),
}
_GGUF = "gguf_"
_PACKED_BYTES = "float4_e2m1fn_x2 float6_e2m3 float6_e3m2 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2"

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT16,
        BFLOAT16,
        FLOAT32,
        FLOAT64,
        DType("float8_e4m3fn", 1, "float", "", 448.0),
        DType("float8_e5m2", 1, "float", "", 57344.0),
        DType("float8_e4m3fnuz", 1, "float", "", 240.0),
        DType("float8_e5m2fnuz", 1, "float", "", 57344.0),
        DType("float8_e8m0fnu", 1, "float", "", 2.0**127),
        DType("complex32", 4, "complex", "", FLOAT16.largest, FLOAT16),
        DType("complex64", 8, "complex", "<c8", FLOAT32.largest, FLOAT32),
        DType("complex128", 16, "complex", "<c16", FLOAT64.largest, FLOAT64),
        DType("bool", 1, "integer", "u1"),
        *(DType(f"int{8 * size}", size, "integer", f"<i{size}") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", size, "integer", f"<u{size}") for size in (1, 2, 4, 8)),
        DType("qint8", 1, "integer", "i1"),
        DType("quint8", 1, "integer", "u1"),
        DType("qint32", 4, "integer", "<i4"),
        *(DType(name, 1, "packed", "u1") for name in _PACKED_BYTES.split()),
        *(DType(f"{u}int{bits}", 1, "packed", "u1") for u in ("", "u") for bits in range(1, 8)),
        DType("bits8", 1, "packed", "u1"),
        DType("bits16", 2, "packed", "<u2"),
    )
}


@cache
def dequantised(block_type: str) -> DType:
    """A GGUF type of quantised blocks, whose values are read as float32."""
    return DType(f"{_GGUF}{block_type.lower()}", 4, "float", "<f4", FLOAT32.largest)


def named(name: str) -> DType:
    return dequantised(name.removeprefix(_GGUF).upper()) if name.startswith(_GGUF) else DTYPES[name]


def epsilon_of(dtype: DType) -> float:
    """The gap above 1 in a floating-point dtype, which is twice its largest rounding error."""
    if dtype.name in _FLOAT8:
        return 2.0 ** (_FLOAT8[dtype.name][0] - 7)
    return float(np.finfo(dtype.numpy).eps) if dtype.numpy else 2.0**-7


def smallest_of(dtype: DType) -> float:
    """The least positive value of a floating-point dtype: the one whose bits are 1."""
    return float(decode(np.array([1], f"<u{dtype.itemsize}").view(np.uint8), dtype)[0])


def decode(raw: Array, dtype: DType) -> Array:
    """The values in `raw` (flat bytes), in a type that NumPy computes with quickly."""
    if dtype is BFLOAT16:
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype is FLOAT16:
        return _float16_values().take(raw.view("<u2"), mode="wrap")
    if dtype.numpy:
        return raw.view(dtype.numpy)
    if dtype.part:
        return decode(raw, dtype.part).view(np.complex64)
    return _float8_values(dtype.name)[raw]


@cache
def _float16_values() -> Array:
    """Looking a value up is quicker than `astype`, above all for subnormals."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def _float8_values(name: str) -> Array:
    codes = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.array([*(2.0 ** (code - 127) for code in range(255)), np.nan], np.float32)
    exponent_bits, bias, nans, infinity = _FLOAT8[name]
    steps = 2 ** (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 0x7F, steps)
    size = ((exponent > 0) + fraction / steps) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values: Array = np.where(codes < 128, size, -size).astype(np.float32)
    values[list(nans)] = np.nan
    if infinity:
        values[[infinity, infinity | 0x80]] = np.inf, -np.inf
    return values
