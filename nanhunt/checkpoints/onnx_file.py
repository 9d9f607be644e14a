"""ONNX, through the `onnx` package. It parses a model whole. External data is read by offset."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.contents import Contents, joined
from nanhunt.checkpoints.extras import require
from nanhunt.checkpoints.locations import source_of
from nanhunt.tensors.dtypes import DTYPES
from nanhunt.tensors.jobs import SMALL_BYTES
from nanhunt.tensors.lazy import RawTensor, Strided
from nanhunt.tensors.sources import Damaged, Source, Window, memory_source

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
# What exporters call a value of the traced program, which is no parameter of the model.
_FOLDED = re.compile(r"/.*_output_\d+|(val|const(ant)?|scalar_tensor)(_\w*)?", re.IGNORECASE)
# An operand of these is chosen or compared, and never computed with.
_SELECTING = {"Where", "Clip", "Pad", "Min", "Max", "Equal", "Less", "Greater"}


class _Stored(NamedTuple):
    name: str
    tensor: Any
    is_constant: bool


def read_onnx(source: Source, prefix: str, contents: Contents) -> None:
    onnx = require("onnx", extra="onnx")
    from google.protobuf.message import DecodeError

    limits.check(source.size, 2**31, "bytes of ONNX, which is all that protobuf holds")
    with Window(source, 0, source.size) as stream:
        stream.readinto(whole := bytearray(source.size))
    try:
        (model := onnx.ModelProto()).ParseFromString(whole)
    except DecodeError:
        raise Damaged("is truncated or corrupt: it is not a whole ONNX model") from None
    # The operator sets come after the graph.
    if not (model.HasField("graph") and model.opset_import):
        raise Damaged("is truncated or corrupt: it lacks its graph or its operator sets")
    functions = (stored for function in model.functions for stored in _in_nodes(function.node))
    file = _File(onnx, source, whole)
    for own_name, tensor, is_constant in (*_in_graph(model.graph), *functions):
        if not isinstance(own_name, str):
            raise Damaged("is corrupt: a tensor's name is not text")
        name = joined(prefix, own_name)
        if tensor.data_type != onnx.TensorProto.STRING:
            file.add(name, tensor, contents)
        if is_constant:
            contents.constants.add(name)


def _in_graph(graph: Any) -> Iterator[_Stored]:
    yield from _in_nodes(graph.node)
    users = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            users[name].add(node.op_type)
    for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer)):
        is_only_selected = bool(users[tensor.name]) and users[tensor.name] <= _SELECTING
        is_folded = bool(_FOLDED.fullmatch(str(tensor.name)))
        yield _Stored(tensor.name, tensor, is_only_selected or is_folded)


def _in_nodes(nodes: Iterable[Any]) -> Iterator[_Stored]:
    for node in nodes:
        for attribute in node.attribute:
            tensors = [attribute.t] if attribute.HasField("t") else list(attribute.tensors)
            if attribute.HasField("sparse_tensor"):
                tensors.append(attribute.sparse_tensor.values)
            for tensor in tensors:
                yield _Stored(next(iter(node.output), tensor.name), tensor, True)
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _in_graph(graph)


class _File:
    def __init__(self, onnx: Any, source: Source, whole: bytearray) -> None:
        self._onnx, self._source, self._whole = onnx, source, whole
        self._found_up_to = 0
        self._external: dict[str, Source] = {}

    def add(self, name: str, tensor: Any, contents: Contents) -> None:
        try:
            kind = self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        except KeyError:
            kind = ""
        shape = limits.whole_numbers(list(tensor.dims))
        if kind in _PACKED_BITS:
            kind, shape = "bits8", (math.ceil(math.prod(shape) * _PACKED_BITS[kind] / 8),)
        if kind not in DTYPES:
            contents.leave(name, f"its ONNX data type {tensor.data_type} is unknown")
            return
        if tensor.data_location == self._onnx.TensorProto.EXTERNAL:
            source, offset, size = self._outside(name, tensor, contents)
        else:
            source, offset, size = self._inside(name, tensor)
        raw = RawTensor(name, DTYPES[kind], shape, Strided(source, offset))
        if raw.nbytes > size:
            raise Damaged(f"is truncated: {name} needs {raw.nbytes:,} bytes and has {size:,}")
        contents.add(raw)

    def _inside(self, name: str, tensor: Any) -> tuple[Source, int, int]:
        if not tensor.HasField("raw_data"):
            helper = self._onnx.numpy_helper
            try:
                tensor = helper.from_array(helper.to_array(tensor))
            except (ValueError, TypeError):
                raise Damaged(f"gives tensor {name} a size that does not fit its shape") from None
        data = tensor.raw_data
        # Its place in the file serves in its stead, so that the parsed model can be freed.
        at = self._whole.find(data, self._found_up_to) if len(data) >= SMALL_BYTES else -1
        if at < 0:
            return memory_source(data), 0, len(data)
        self._found_up_to = at + len(data)
        return self._source, at, len(data)

    def _outside(self, name: str, tensor: Any, contents: Contents) -> tuple[Source, int, int]:
        facts = {entry.key: str(entry.value) for entry in tensor.external_data}
        location, offset = facts.get("location", ""), facts.get("offset") or "0"
        place = PurePosixPath(location.replace("\\", "/"))
        if place.is_absolute() or ".." in place.parts or not offset.isdecimal():
            raise Damaged(f"puts the data of {name} at {location}, outside its own folder")
        if location not in self._external:
            assert self._source.path
            if not (path := self._source.path.parent / place).is_file():
                raise Damaged(f"is missing its external data, {location}")
            self._external[location] = source_of(path)
            contents.external_files.append(path)
        source = self._external[location]
        return source, int(offset), max(source.size - int(offset), 0)
