"""A tensor that is still on disk, read as logical row-major blocks in bounded memory."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

import numpy as np

from nanhunt.tensors.dtypes import Array, DType, decode
from nanhunt.tensors.ranged import GAP_WORTH_A_REQUEST
from nanhunt.tensors.sources import Source, read_into

# Part of the hash's definition: a tensor's hash is made from those of its blocks.
# A block and its scratch copy fit in a core's own cache.
BLOCK_BYTES = 2**19
_SLAB_BYTES = 8 * 2**20
_SPAN_BYTES = 2 * 2**20
_GAP_WORTH_A_SEEK = 8192

Shape = tuple[int, ...]


class Strided(NamedTuple):
    """Values in one source. Offset and strides count bytes; no strides means row-major."""

    source: Source
    offset: int
    strides: Shape | None = None
    big_endian: bool = False
    negated: bool = False
    conjugated: bool = False


class Tile(NamedTuple):
    start: Shape
    shape: Shape
    data: Strided


class Tiled(NamedTuple):
    """Values spread over the shards of a distributed checkpoint."""

    tiles: tuple[Tile, ...]


@dataclass(slots=True)
class RawTensor:
    name: str
    dtype: DType
    shape: Shape
    data: Strided | Tiled

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def identity(self) -> object:
        """Equal for tied weights."""
        return self.dtype, self.shape, self.data

    @property
    def sources(self) -> list[Source]:
        data = self.data
        return [data.source] if isinstance(data, Strided) else [t.data.source for t in data.tiles]

    @property
    def seekable(self) -> bool:
        """Whether any block can be read without those before it."""
        data = self.data
        return isinstance(data, Strided) and data.strides is None and not data.source.sequential

    def read(self) -> bytes:
        """The logical values: row-major, little-endian, in the stored dtype."""
        return b"".join(block.tobytes() for block in self.blocks())

    def values(self) -> Iterator[Array]:
        return (decode(block, self.dtype) for block in self.blocks())

    def blocks(
        self, first: int = 0, stop: int | None = None, buffer: Array | None = None
    ) -> Iterator[Array]:
        """Blocks `first` to `stop` as bytes. Each one overwrites the one before."""
        data, size = self.data, self.nbytes
        if not size:
            return
        if buffer is None:
            buffer = np.empty(min(size, BLOCK_BYTES), np.uint8)
        if isinstance(data, Tiled) or data.strides is not None:
            yield from itertools.islice(_reblocked(self._slabs(), buffer), first, stop)
            return
        end = size if stop is None else min(size, stop * BLOCK_BYTES)
        with data.source.open() as stream:
            for start in range(first * BLOCK_BYTES, end, BLOCK_BYTES):
                block = buffer[: min(BLOCK_BYTES, end - start)]
                read_into(stream, data.offset + start, block.data)
                _make_logical(block, self.dtype, data)
                yield block

    def _slabs(self) -> Iterator[Array]:
        shape, size = self.shape or (1,), self.dtype.itemsize
        whole = isinstance(self.data, Strided)
        tiles = (Tile((0,) * len(shape), shape, self.data),) if whole else self.data.tiles  # type: ignore[arg-type,union-attr]
        for start, extent in _boxes(shape, _SLAB_BYTES // size):
            slab = np.zeros(extent, f"<u{size}" if size <= 8 else "V16")
            for tile in tiles:
                _copy_overlap(tile, self.dtype, start, slab)
            yield slab.reshape(-1).view(np.uint8)


class HasValues(Protocol):
    def values(self) -> Iterator[Array]:
        """In row-major order. A piece may overwrite the one before."""


def in_rows(pieces: Iterable[Array], width: int) -> Iterator[Array]:
    """Flat values as matrices of whole rows."""
    rest = None
    for piece in pieces:
        values = piece if rest is None else np.concatenate([rest, piece])
        whole = values.size - values.size % width
        if whole:
            yield values[:whole].reshape(-1, width)
        rest = values[whole:].copy() if whole < values.size else None


def in_step(a: HasValues, b: HasValues) -> Iterator[tuple[Array, Array]]:
    """The values of two tensors of one shape, piece by piece, whatever their dtypes."""
    others, rest = b.values(), np.empty(0)
    for values in a.values():
        while values.size:
            rest = rest if rest.size else next(others)
            size = min(values.size, rest.size)
            yield values[:size], rest[:size]
            values, rest = values[size:], rest[size:]


def row_major(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Shape, strides: Shape, itemsize: int) -> int:
    """Bytes from a view's first element to the end of its last."""
    if 0 in shape:
        return 0
    return itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def strides_unless_row_major(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    expected = itemsize
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != expected:
            return tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
        expected *= length
    return None


def _boxes(shape: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut `shape` into boxes of at most `most` elements that follow each other in row order."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= most)
    inner = shape[axis + 1 :]
    rows = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for row in range(0, shape[axis], rows):
            length = min(rows, shape[axis] - row)
            yield (*outer, row, *(0,) * len(inner)), (*(1,) * axis, length, *inner)


def _copy_overlap(tile: Tile, dtype: DType, start: Shape, slab: Array) -> None:
    strides = tile.data.strides or row_major(tile.shape, dtype.itemsize)
    offset, region = tile.data.offset, []
    for at, length, tile_at, tile_length, stride in zip(
        start, slab.shape, tile.start, tile.shape, strides, strict=True
    ):
        low, high = max(at, tile_at), min(at + length, tile_at + tile_length)
        if low >= high:
            return
        offset += (low - tile_at) * stride
        region.append(slice(low - at, high - at))
    target = slab[tuple(region)]
    with tile.data.source.open() as stream:
        gap = GAP_WORTH_A_REQUEST if tile.data.source.remote else _GAP_WORTH_A_SEEK
        _gather(stream, offset, strides, target, gap)
    if tile.data.big_endian or tile.data.negated or tile.data.conjugated:
        stored = np.ascontiguousarray(target)
        _make_logical(stored.reshape(-1).view(np.uint8), dtype, tile.data)
        target[...] = stored


def _gather(stream: IO[bytes], offset: int, strides: Shape, out: Array, gap: int) -> None:
    axis = max(range(out.ndim), key=lambda a: strides[a] if out.shape[a] > 1 else -1)
    rows, step = out.shape[axis], strides[axis]
    whole = span(out.shape, strides, out.itemsize)
    row_span = whole - (rows - 1) * step
    skip_gaps = step - row_span > gap
    needed = rows * row_span if skip_gaps else whole
    if needed > _SPAN_BYTES:
        head, tail = np.split(out, [rows // 2], axis)
        _gather(stream, offset, strides, head, gap)
        _gather(stream, offset + rows // 2 * step, strides, tail, gap)
        return
    stored = memoryview(bytearray(needed))
    if skip_gaps:
        for row in range(rows):
            read_into(stream, offset + row * step, stored[row * row_span : (row + 1) * row_span])
        strides = (*strides[:axis], row_span, *strides[axis + 1 :])
    else:
        read_into(stream, offset, stored)
    out[...] = np.ndarray(out.shape, out.dtype, stored, 0, strides)


def _reblocked(slabs: Iterator[Array], buffer: Array) -> Iterator[Array]:
    filled = 0
    for slab in slabs:
        while slab.size:
            taken = min(buffer.size - filled, slab.size)
            buffer[filled : filled + taken] = slab[:taken]
            slab, filled = slab[taken:], filled + taken
            if filled == buffer.size:
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]


def _make_logical(raw: Array, dtype: DType, data: Strided) -> None:
    width = dtype.real.itemsize
    if data.big_endian:
        raw.view(f"u{width}").byteswap(inplace=True)
    if data.negated and dtype.inexact:
        raw[width - 1 :: width] ^= 0x80
    elif data.negated:
        np.negative(raw.view(dtype.numpy), out=raw.view(dtype.numpy))
    if data.conjugated and dtype.part:
        raw[2 * width - 1 :: 2 * width] ^= 0x80
