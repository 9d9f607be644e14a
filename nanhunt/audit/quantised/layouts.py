"""How quantisers name a weight's codes and scales, and how they pack the codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from nanhunt.tensors.lazy import RawTensor


class Packing(Enum):
    # One code to an element: float8 or int8.
    PLAIN = auto()
    # Codes of 4 or 8 bits in an int32, along the last axis, with half their range added.
    WORDS = auto()
    # Two float4 codes in a byte.
    FLOAT4 = auto()
    # Its scales can be judged, but its values cannot be had.
    OPAQUE = auto()


class Layout(NamedTuple):
    """The endings of the names, which share all that comes before."""

    codes: str
    scale: str
    zero_point: str | None
    # Of the weight that they stand for.
    weight: str
    is_opaque: bool = False
    # What the stored scale is multiplied by.
    factor: float = 1.0


_PACKED_LINEAR = "_packed_params._packed_params.0"
LAYOUTS = (
    # compressed-tensors
    Layout("weight_packed", "weight_scale", "weight_zero_point", "weight"),
    # torchao, in safetensors and in a pickle
    Layout("_weight_qdata", "_weight_scale", "_weight_zero_point", "weight"),
    Layout(".qdata", ".scale", ".zero_point", ""),
    # quanto
    Layout("._data._data", "._scale", None, "", is_opaque=True),
    Layout("._data", "._scale", None, ""),
    # bitsandbytes
    Layout("", ".absmax", None, "", is_opaque=True),
    Layout("weight", "SCB", None, "weight", factor=1 / 127),
    # GPTQ and AWQ; MLX
    Layout("qweight", "scales", None, "weight", is_opaque=True),
    Layout("weight", "scales", None, "weight", is_opaque=True),
    # ONNX Runtime
    Layout("_quantized", "_scale", "_zero_point", ""),
    Layout("_Q4", "_scales", None, "", is_opaque=True),
    # MXFP4 blocks; torch's own quantised tensors
    Layout("_blocks", "_scales", None, "", is_opaque=True),
    Layout(_PACKED_LINEAR, f"{_PACKED_LINEAR}.q_scale", f"{_PACKED_LINEAR}.q_zero_point", "weight"),
    Layout("", ".q_scale", ".q_zero_point", ""),
    # Most float8 and int8 exports. DeepSeek's `_scale_inv` multiplies too.
    Layout("", "_scale", "_zero_point", ""),
    Layout("", "_scale_inv", None, ""),
    Layout("weight", "scale_weight", None, "weight"),
    Layout("weight", "scale", None, "weight"),
)
# Endings that are nothing but codes, so that a scale must go with them.
CODE_NAMES = ("weight_packed", "qweight", "qdata")
# Further tensors of a quantised layer, which are no weights of the model.
COMPANIONS = (
    *("input_scale", "output_scale", "activation_scale", "k_scale", "v_scale", "kv_scale"),
    *("input_global_scale", "weight_global_scale", "weight_scale_2"),
)


@dataclass(frozen=True)
class Quantised:
    # Of the weight that it stands for.
    name: str
    layout: Layout
    codes: RawTensor
    scale: RawTensor
    zero_point: RawTensor | None
    # Where the codes are packed into words, the weight's own shape.
    stored_shape: RawTensor | None
    # A scale of the whole tensor: compressed-tensors divides by it, and ModelOpt multiplies.
    divisor: RawTensor | None
    multiplier: RawTensor | None

    @property
    def packing(self) -> Packing:
        kind = self.codes.dtype.name
        if self.layout.is_opaque:
            return Packing.OPAQUE
        if kind == "int32" and self.stored_shape:
            return Packing.WORDS
        if kind == "uint8" and (self.multiplier or self.layout.codes == "weight_packed"):
            return Packing.FLOAT4
        is_signed = kind in ("int8", "qint8") or self.codes.dtype.kind == "float"
        is_shifted = kind in ("uint8", "quint8") and self.zero_point is not None
        return Packing.PLAIN if is_signed or is_shifted else Packing.OPAQUE

    @property
    def parts(self) -> list[RawTensor]:
        optional = (self.zero_point, self.stored_shape, self.divisor, self.multiplier)
        return [self.codes, self.scale, *filter(None, optional)]


def find_quantised(tensors: Mapping[str, RawTensor]) -> list[Quantised]:
    return [found for each in tensors.values() if (found := _as_quantised(each, tensors))]


def _as_quantised(codes: RawTensor, tensors: Mapping[str, RawTensor]) -> Quantised | None:
    is_narrow = not codes.dtype.inexact or codes.dtype.itemsize == 1
    # bitsandbytes can keep its codes in a tensor of any dtype.
    markers = (f"{codes.name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    if not codes.elements or not (is_narrow or any(marker in tensors for marker in markers)):
        return None
    for layout in LAYOUTS:
        stem = codes.name.removesuffix(layout.codes)
        scale = tensors.get(stem + layout.scale)
        if codes.name.endswith(layout.codes) and scale and scale.elements:
            name = stem + layout.weight
            more = ("_shape", "_global_scale", "_scale_2")
            zero_point = tensors.get(stem + layout.zero_point) if layout.zero_point else None
            others = (tensors.get(name + ending) for ending in more)
            return Quantised(name, layout, codes, scale, zero_point, *others)
    return None
