"""safetensors: a JSON header, then data that its ranges cover exactly."""

import json
import math
from typing import Any

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.contents import Contents, joined
from nanhunt.tensors.dtypes import DTYPES
from nanhunt.tensors.lazy import RawTensor, Shape, Strided
from nanhunt.tensors.sources import Damaged, Source, read_range

_DTYPES = {
    **{f"{letter}{bits}": f"{word}{bits}" for letter, word in (("U", "uint"), ("I", "int"))
       for bits in (8, 16, 32, 64)},
    "BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
    "F6_E2M3": "float6_e2m3", "F6_E3M2": "float6_e3m2",
}  # fmt: skip
_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read_safetensors(source: Source, prefix: str, contents: Contents) -> None:
    length = int.from_bytes(read_range(source, 0, 8), "little")
    if length > source.size - 8:
        raise Damaged(f"is truncated: its header needs {length:,} bytes of {source.size:,}")
    limits.check(length, limits.HEADER_BYTES, "bytes of header")
    header = _parse(read_range(source, 8, length))
    metadata = header.pop("__metadata__", None)
    for key, value in metadata.items() if isinstance(metadata, dict) else ():
        contents.count(key, value)
    entries = sorted(_entry(*header.popitem()) for _ in range(len(header)))
    start, covered = 8 + length, 0
    for begin, end, name, _, _ in entries:
        if begin != covered:
            raise Damaged(f"has a gap or an overlap in its data, at tensor {name}")
        covered = end
    if start + covered != source.size:
        fault = "is truncated" if start + covered > source.size else "has bytes after its data"
        raise Damaged(
            f"{fault}: it holds {source.size:,} bytes and should hold {start + covered:,}"
        )
    for begin, end, name, code, shape in entries:
        if code not in _DTYPES:
            contents.leave(joined(prefix, name), f"its dtype {code[:40]} is unknown")
            continue
        dtype = DTYPES[_DTYPES[code]]
        if math.prod(shape) * _SUB_BYTE_BITS.get(code, 8 * dtype.itemsize) != 8 * (end - begin):
            raise Damaged(f"gives tensor {name} a size that does not fit its shape")
        if code in _SUB_BYTE_BITS:  # count bytes, as torch does
            even = code == "F4" and shape[-1] % 2 == 0
            shape = (*shape[:-1], shape[-1] // 2) if even else (end - begin,)
        contents.add(RawTensor(joined(prefix, name), dtype, shape, Strided(source, start + begin)))


def _parse(text: bytes) -> dict[str, Any]:
    limits.check(text.count(b'"data_offsets"'), limits.TENSORS, "tensors")
    limits.check_json(text)
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise limits.TooLarge("has a header that is nested too deeply") from None
    except ValueError:
        raise Damaged("has a header that is not valid JSON") from None
    if not isinstance(header, dict):
        raise Damaged("has a header that is not a JSON object")
    return header


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise Damaged("names a tensor twice in its header")
    return mapping


def _entry(name: str, entry: Any) -> tuple[int, int, str, str, Shape]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise Damaged(f"has an invalid header entry for {name[:200]}")
    offsets = limits.whole_numbers(entry.get("data_offsets"), "data range")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise Damaged(f"has an invalid data range for {name[:200]}")
    return offsets[0], offsets[1], name, entry["dtype"], limits.whole_numbers(entry.get("shape"))
