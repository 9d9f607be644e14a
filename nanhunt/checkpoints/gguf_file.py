"""GGUF, through the `gguf` package. It lists the tensors, and their data is then read by offset."""

import io
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.contents import Contents, joined
from nanhunt.checkpoints.extras import require
from nanhunt.tensors.dtypes import DTYPES, dequantised
from nanhunt.tensors.lazy import RawTensor, Strided
from nanhunt.tensors.sources import Damaged, Source, read_range, window

_PLAIN = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
# Of a remote file. The largest vocabularies take about half of it.
_HEADER_BYTES = 2**25
_MALFORMED = (ValueError, LookupError, OverflowError, RecursionError, struct.error)


def read_gguf(source: Source, prefix: str, contents: Contents) -> None:
    gguf = require("gguf", extra="gguf")
    with _header_on_disk(source) as path, np.errstate(all="ignore"):
        try:
            reader = _reader_class(gguf)(path)
        except _MALFORMED as error:
            raise Damaged(f"is truncated or corrupt: {error}") from None
    if source.remote:
        limits.check(int(reader.data_offset), _HEADER_BYTES, "bytes of GGUF header at a URL")
    big_endian = reader.endianess == gguf.GGUFEndian.BIG
    for listed in reader.tensors:
        name, kind = joined(prefix, listed.name), listed.tensor_type
        # ggml lists the fastest axis first.
        shape = limits.whole_numbers(listed.shape.tolist()[::-1])
        stored = window(source, listed.data_offset, listed.n_bytes)
        if kind.name in _PLAIN:
            data = Strided(source, listed.data_offset, None, big_endian)
            contents.add(RawTensor(name, DTYPES[_PLAIN[kind.name]], shape, data))
        elif big_endian or not _can_dequantise(gguf, kind):
            contents.leave(name, f"the gguf package cannot decode its {kind.name} blocks")
        else:
            opener: Any = partial(_Dequantised, gguf, kind, stored)
            values = Source(opener, 4 * listed.n_elements)
            contents.add(RawTensor(name, dequantised(kind.name), shape, Strided(values, 0)))


def _reader_class(gguf: Any) -> Any:
    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """It skips the vocabulary, for which the package would make an array of each token."""

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            order = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">"
            data, start = memoryview(self.data), int(start)
            item, length = struct.unpack_from(f"{order}IQ", data, start)
            end = start + 12
            if item in self.gguf_scalar_to_np:
                end += length * np.dtype(self.gguf_scalar_to_np[item]).itemsize
            elif item == gguf.GGUFValueType.STRING:
                limits.check(length, limits.JSON_ITEMS, "items in a list")
                for _ in range(length):
                    end += 8 + struct.unpack_from(f"{order}Q", data, end)[0]
            else:
                return super()._get_field_parts(start, kind)
            return end - start, [data[start:end]], [], [kind]

    return Reader


@contextmanager
def _header_on_disk(source: Source) -> Iterator[Path]:
    """The package maps a local file. For a remote one it gets the start, with a hole after it."""
    if source.path and not source.remote:
        yield source.path
        return
    with tempfile.TemporaryDirectory(prefix="nanhunt-", ignore_cleanup_errors=True) as folder:
        with (path := Path(folder, "header.gguf")).open("wb") as file:
            file.write(read_range(source, 0, min(source.size, _HEADER_BYTES)))
            file.truncate(source.size)
        yield path


def _can_dequantise(gguf: Any, kind: Any) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


class _Dequantised(io.RawIOBase):
    """Quantised blocks as a stream of float32 values, in which a NaN scale spoils its block."""

    def __init__(self, gguf: Any, kind: Any, stored: Source) -> None:
        self._gguf, self._kind, self._stored, self._position = gguf, kind, stored, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        values_a_block, bytes_a_block = self._gguf.GGML_QUANT_SIZES[self._kind]
        first, skip = divmod(self._position, 4 * values_a_block)
        blocks = -(-(skip + len(buffer)) // (4 * values_a_block))
        codes = read_range(self._stored, first * bytes_a_block, blocks * bytes_a_block)
        values = self._gguf.dequantize(np.frombuffer(codes, np.uint8), self._kind)
        data = values.astype("<f4", copy=False).view(np.uint8)[skip : skip + len(buffer)]
        buffer[: data.size] = data.data
        self._position += data.size
        return int(data.size)
