"""Keras weights in HDF5, through h5py. Most datasets are then read in place, by offset."""

import io
import math
from typing import Any

import numpy as np

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.archive import random_access
from nanhunt.checkpoints.contents import Contents, joined
from nanhunt.checkpoints.extras import require
from nanhunt.checkpoints.pickled_tensors import NotRead, numpy_dtype
from nanhunt.tensors.lazy import RawTensor, Strided
from nanhunt.tensors.sources import Damaged, Source, Window

MAGIC = b"\x89HDF\r\n\x1a\n"
_ITERATIONS = "optimizer/vars/0"
_H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


def read_hdf5(source: Source, prefix: str, contents: Contents) -> None:
    h5py = require("h5py", extra="keras")
    source = random_access(source)

    def visit(path: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or item.shape is None or item.dtype.kind == "O":
            return
        name = joined(prefix, path)
        try:
            dtype = numpy_dtype(item.dtype.str)
            if item.external or item.is_virtual:
                raise NotRead("its values lie in another file")
        except NotRead as reason:
            contents.leave(name, str(reason))
            return
        if dtype is None:
            return
        offset, big_endian = item.id.get_offset(), item.dtype.str[0] == ">"
        if offset is None or not item.id.get_storage_size():
            data = Strided(_through_h5py(item), 0, None, big_endian)
        else:
            data = Strided(source, offset, None, big_endian)
        contents.add(RawTensor(name, dtype, limits.whole_numbers(item.shape), data))
        if path == _ITERATIONS and item.shape == () and not dtype.inexact:
            contents.count("iterations", int(item[()]))

    try:
        # Stays open for as long as a chunked dataset refers to it.
        h5py.File(Window(source, 0, source.size), "r").visititems(visit)
    except _H5PY_ERRORS as error:
        raise Damaged(f"is truncated or corrupt: {error}") from None


def _through_h5py(dataset: Any) -> Source:
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    limits.check(max(row_bytes, chunk_bytes), 2**27, "bytes in an HDF5 chunk or chunked row")
    opener: Any = lambda: _Rows(dataset, row_bytes)  # noqa: E731
    return Source(opener, dataset.nbytes, sequential=True)


class _Rows(io.RawIOBase):
    """A chunked or compressed dataset as a stream of its row-major bytes."""

    def __init__(self, dataset: Any, row_bytes: int) -> None:
        self._dataset, self._row_bytes, self._position = dataset, row_bytes, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        first, skip = divmod(self._position, self._row_bytes)
        stop = -(-(self._position + len(buffer)) // self._row_bytes)
        try:
            rows = self._dataset[first:stop] if self._dataset.shape else self._dataset[...]
        except _H5PY_ERRORS as error:
            raise Damaged(f"is corrupt: {error}") from None
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)[skip : skip + len(buffer)]
        buffer[: data.size] = data.data
        self._position += data.size
        return int(data.size)
