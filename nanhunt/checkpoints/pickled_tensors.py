"""Recognise the calls with which torch and NumPy rebuild a tensor from a pickle."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.archive import random_access
from nanhunt.checkpoints.inert_pickle import Blob, Global, Instance, as_mapping
from nanhunt.checkpoints.torch_file import Storage, load_legacy
from nanhunt.tensors.dtypes import DTYPES, DType
from nanhunt.tensors.lazy import (
    RawTensor,
    Shape,
    Strided,
    row_major,
    span,
    strides_unless_row_major,
)
from nanhunt.tensors.sources import Damaged, Source, memory_source, read_range

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_nested_tensor",
)

# Pairs of a name to append ("" for none) and a value to look into.
Parts = Iterator[tuple[str, Any]]


class NotRead(Exception):
    """A tensor that is sound, for all we know, but whose values are not to be had."""


class NoValues(NotRead):
    """A tensor whose values are not in the file at all."""


def whole_storage(storage: Storage) -> RawTensor:
    return _view(storage, storage.dtype, 0, (storage.size // _size_of(storage.dtype),), (1,), {})


def parts_of(call: Instance) -> Parts | None:
    """What a tensor-building call holds; None for any other call."""
    if not isinstance(call.kind, Global):
        return None
    package, name = call.kind.module.partition(".")[0], call.kind.name
    if package == "torch" and (name.startswith("_rebuild_") or name == "_load_from_bytes"):
        return _torch_parts(call)
    if package == "numpy" and name in ("_reconstruct", "_frombuffer", "_mareconstruct"):
        return _numpy_parts(call)
    return None


def _torch_parts(call: Instance) -> Parts:
    name, args = call.name, call.args
    if name in _VIEWS:
        storage, offset, size, stride, *rest = args
        if isinstance(storage, Instance) and storage.name == "_load_from_bytes":
            storage = _embedded_storage(storage)
        if not isinstance(storage, Storage):
            raise NotRead("its storage is of an unknown kind")
        dtype = DTYPES.get(rest.pop(2).name) if name == "_rebuild_tensor_v3" else storage.dtype
        flags = as_mapping(rest[2]) if len(rest) > 2 and name != "_rebuild_qtensor" else None
        if dtype and dtype.name in ("quint4x2", "quint2x4"):
            yield "", whole_storage(storage)
        else:
            yield "", _view(storage, dtype, offset, size, stride, flags or {})
        if name == "_rebuild_qtensor":
            yield "q_scale", _as_tensor(rest[0][1])
            yield "q_zero_point", _as_tensor(rest[0][2])
    elif name in _WRAPPERS:
        yield "", args[0]
        if name == "_rebuild_parameter_with_state":
            yield "", args[3]
    elif name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
        inner = Instance(args[0], args[2])
        inner.state = args[3]
        yield "", inner
    elif name == "_rebuild_sparse_tensor":
        indices = 1 if _is_coo(args[0]) else 2
        yield from zip(("_indices", "_plain_indices"), args[1][:indices], strict=False)
        yield "_values", args[1][indices]
    elif name == "_rebuild_meta_tensor_no_storage":
        raise NoValues("it was saved from the meta device, without values")
    elif name == "_load_from_bytes":
        yield "", _embedded_storage(call)
    elif name != "_rebuild_wrapper_subclass":
        yield "", args
    if call.state is not None:
        fields = call.fields
        if "_local_tensor" in fields:  # a DTensor: one rank's shard
            yield "", fields["_local_tensor"]
        else:
            yield "", fields or call.state


def _is_coo(layout: Any) -> bool:
    label = layout.args[0] if isinstance(layout, Instance) else layout.name
    return isinstance(label, str) and label.endswith("coo")


def _embedded_storage(call: Instance) -> Storage:
    """Plain `pickle` stores a torch storage as a whole legacy file."""
    storage = load_legacy(*_located(call.args[0])[:2])
    if not isinstance(storage, Storage):
        raise Damaged("is corrupt: its pickle holds an invalid storage")
    return storage


def _size_of(dtype: DType | None) -> int:
    if dtype is None:
        raise NotRead("its dtype is unknown")
    return dtype.itemsize


def _view(
    storage: Storage,
    dtype: DType | None,
    offset: Any,
    size: Any,
    stride: Any,
    flags: dict[Any, Any],
) -> RawTensor:
    width = _size_of(dtype)
    shape = limits.whole_numbers(size.args[0] if isinstance(size, Instance) else size)
    strides = tuple(width * step for step in limits.whole_numbers(stride, "stride"))
    start = width * limits.whole_numbers([offset], "offset")[0]
    if storage.source is None or dtype is None:
        raise Damaged("lacks the data of one of its tensors")
    if 0 not in shape and start + span(shape, strides, width) > storage.size:
        raise Damaged("holds a tensor that reaches past the end of its storage")
    unusual = strides_unless_row_major(shape, strides, width)
    if unusual or start:
        storage.source = random_access(storage.source)
    data = Strided(
        storage.source,
        storage.offset + start,
        unusual,
        storage.big_endian,
        flags.get("neg") is True,
        flags.get("conj") is True,
    )
    return RawTensor("", dtype, shape, data)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return RawTensor("", DTYPES["float64"], (), Strided(memory_source(struct.pack("<d", value)), 0))


def _numpy_parts(call: Instance) -> Parts:
    mask = None
    if call.name == "_frombuffer":
        data, dtype, shape, order, *rest = call.args
        axes = reversed_axes(shape) if order == "F" else None
        if order == "K" and rest and rest[0] is not None:
            # The shape is then that of the array as it lies in memory.
            axes = limits.whole_numbers(rest[0], "order of axes")
            shape = [shape[axis] for axis in axes]
    else:
        is_masked = call.name == "_mareconstruct"
        shape, dtype, fortran, data = call.state[1:5] if is_masked else call.state[-4:]
        axes = reversed_axes(shape) if fortran is True else None
        mask = call.state[5] if is_masked else None
    if isinstance(data, list):  # an array of objects
        yield "", data[0] if len(data) == 1 else data
        return
    if mask is not None and numpy_dtype(_descriptor(dtype)):
        data = _without_masked_values(data, mask)
    if tensor := numpy_tensor(_descriptor(dtype), shape, axes, *_located(data)):
        yield "", tensor


def _without_masked_values(data: Any, mask: Any) -> bytes:
    """What a masked array hides is read as zero. It is often NaN, on purpose."""
    hidden = np.frombuffer(read_range(*_located(mask)), bool)
    values = np.frombuffer(read_range(*_located(data)), np.uint8).copy()
    if hidden.size:
        values.reshape(hidden.size, -1)[hidden] = 0
    return values.tobytes()


def reversed_axes(shape: Any) -> Shape:
    return tuple(reversed(range(len(shape))))


def numpy_scalar(call: Instance) -> RawTensor | None:
    if call.name != "scalar" or not call.kind.module.startswith("numpy"):
        return None
    return numpy_tensor(_descriptor(call.args[0]), (), None, *_located(call.args[1]))


def _descriptor(dtype: Instance) -> str:
    code = dtype.args[0]
    if isinstance(code, Global):  # ml_dtypes
        return code.name
    if not isinstance(code, str) or not isinstance(dtype.state[1], str):
        raise NotRead("its dtype is unknown")
    return dtype.state[1] + code


def _located(data: Any) -> tuple[Source, int, int]:
    if isinstance(data, Instance) and data.name in ("encode", "bytes", "bytearray"):
        data = data.args[0] if data.args else b""
    if isinstance(data, str):  # protocol 2 has no bytes, and spells them as text
        data = data.encode("latin-1")
    if isinstance(data, bytes):
        return memory_source(data), 0, len(data)
    if not isinstance(data, Blob):
        raise NotRead("its data is of an unknown kind")
    return data


def numpy_dtype(descriptor: Any) -> DType | None:
    """None for text and dates, which hold nothing to check."""
    match = (
        re.fullmatch(r"[<>|=]?(\w)(\d*)(\[\w+\])?", descriptor) if type(descriptor) is str else None
    )
    if match is None:
        if type(descriptor) is str and descriptor in DTYPES:
            return DTYPES[descriptor]
        raise NotRead("its dtype is structured or unknown")
    kind, size = match[1], int(match[2][:9] or 0)
    if kind in "USMm":
        return None
    # NumPy writes bfloat16 as two anonymous bytes, and nothing else in common use.
    name = {"b1": "bool", "V2": "bfloat16"}.get(f"{kind}{size}")
    dtype = DTYPES.get(name or f"{_NUMPY_KINDS.get(kind)}{8 * size}")
    if dtype is None:
        raise NotRead(f"its dtype {descriptor[:40]} is not supported")
    return dtype


def numpy_tensor(
    descriptor: Any, size: Any, axes: Shape | None, source: Source, offset: int, available: int
) -> RawTensor | None:
    """`axes` gives each axis its place in memory, slowest first, unless that is its own order."""
    dtype = numpy_dtype(descriptor)
    if dtype is None:
        return None
    shape: Shape = limits.whole_numbers(size)
    needed = math.prod(shape) * dtype.itemsize
    if needed > available:
        raise Damaged(f"is truncated: an array needs {needed:,} bytes and has {available:,}")
    strides = None
    if axes:
        stored = row_major(tuple(shape[axes.index(at)] for at in range(len(shape))), dtype.itemsize)
        strides = strides_unless_row_major(shape, tuple(stored[at] for at in axes), dtype.itemsize)
    source = random_access(source) if strides else source
    return RawTensor("", dtype, shape, Strided(source, offset, strides, descriptor[0] == ">"))
