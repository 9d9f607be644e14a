"""Hash and measure tensors in one pass over their bytes, on several cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.lazy import BLOCK_BYTES, RawTensor, Strided
from nanhunt.tensors.sources import Unreadable
from nanhunt.tensors.statistics import Figures, combine, measure
from nanhunt.tensors.workers import run_jobs

ALGORITHM = "xxh3-128"
_BLOCKS_A_PIECE = 16
# Below this a tensor's cost is Python's, and a child would end up copying its parent's heap.
_SMALL_BYTES = 2**17


class Scan(NamedTuple):
    hash: str
    figures: Figures


class _Piece(NamedTuple):
    tensor: int
    first: int
    stop: int | None


class _Part(NamedTuple):
    digests: bytes
    figures: Figures


def scan(
    tensors: Sequence[RawTensor], advance: Callable[[int], None] = lambda size: None
) -> list[Scan | Unreadable]:
    """One result a tensor. `advance` hears of bytes as they are done."""
    large = [index for index, tensor in enumerate(tensors) if tensor.nbytes >= _SMALL_BYTES]
    # Tied weights are read once.
    first_with = {_identity(tensors[index]): index for index in reversed(large)}
    pieces = {index: list(_cut(index, tensors[index])) for index in sorted(first_with.values())}
    parts = _in_parallel(tensors, [piece for cut in pieces.values() for piece in cut], advance)
    buffers = _buffers()
    results: list[Scan | Unreadable] = []
    with np.errstate(all="ignore"):
        for tensor in tensors:
            if tensor.nbytes >= _SMALL_BYTES:
                own = [parts[piece] for piece in pieces[first_with[_identity(tensor)]]]
            else:
                own = [_read(tensor, 0, None, buffers)]
                advance(tensor.nbytes)
            results.append(_assemble(tensor, own))
    return results


def hash_of_named(hashes: Iterable[tuple[str, str]]) -> str:
    """One hash for a set of (name, tensor hash), whatever their order."""
    state = xxhash.xxh3_128()
    for name, tensor_hash in sorted(hashes):
        encoded = name.encode("utf-8", "surrogatepass")
        state.update(b"%d:%s%s" % (len(encoded), encoded, tensor_hash.encode()))
    return f"{ALGORITHM}:{state.hexdigest()}"


def _identity(tensor: RawTensor) -> object:
    return tensor.dtype, tensor.shape, tensor.data


def _cut(index: int, tensor: RawTensor) -> Iterator[_Piece]:
    if not tensor.seekable:
        yield _Piece(index, 0, None)
        return
    for first in range(0, -(-tensor.nbytes // BLOCK_BYTES), _BLOCKS_A_PIECE):
        yield _Piece(index, first, first + _BLOCKS_A_PIECE)


def _buffers() -> tuple[Array, Array]:
    # Vector loads that straddle cache lines are slower.
    memory = np.empty(2 * BLOCK_BYTES + 64, np.uint8)
    memory = memory[-memory.__array_interface__["data"][0] % 64 :]
    return memory[:BLOCK_BYTES], memory[BLOCK_BYTES : 2 * BLOCK_BYTES]


def _read(
    tensor: RawTensor, first: int, stop: int | None, buffers: tuple[Array, Array]
) -> _Part | Unreadable:
    digests, figures = [], []
    elements_a_block = BLOCK_BYTES // tensor.dtype.itemsize
    try:
        for number, block in enumerate(tensor.blocks(first, stop, buffers[0]), first):
            digests.append(xxhash.xxh3_128_digest(block.data))
            figures.append(measure(block, tensor.dtype, buffers[1], number * elements_a_block))
    except Unreadable as error:
        return error.with_traceback(None)
    except OSError as error:
        return Unreadable(f"cannot be read: {error.strerror or error}")
    return _Part(b"".join(digests), combine(figures))


def _assemble(tensor: RawTensor, parts: Sequence[_Part | Unreadable]) -> Scan | Unreadable:
    state = xxhash.xxh3_128(f"{tensor.dtype.name}[{','.join(map(str, tensor.shape))}]".encode())
    figures = []
    for part in parts:
        if isinstance(part, Unreadable):
            return part
        state.update(part.digests)
        figures.append(part.figures)
    return Scan(f"{ALGORITHM}:{state.hexdigest()}", combine(figures))


def _in_parallel(
    tensors: Sequence[RawTensor], pieces: list[_Piece], advance: Callable[[int], None]
) -> dict[_Piece, _Part | Unreadable]:
    own = threading.local()
    reported = 0

    def read(number: int) -> _Part | Unreadable:
        index, first, stop = pieces[number]
        own.buffers = getattr(own, "buffers", None) or _buffers()
        with np.errstate(all="ignore"):
            return _read(tensors[index], first, stop, own.buffers)

    def done(number: int) -> None:
        nonlocal reported
        for index, first, stop in pieces[reported : number + 1]:
            size = tensors[index].nbytes
            advance(min(size, stop * BLOCK_BYTES if stop else size) - first * BLOCK_BYTES)
        reported = max(reported, number + 1)

    # h5py's open file would share its position with a child.
    data = (tensors[piece.tensor].data for piece in pieces)
    may_fork = not any(isinstance(one, Strided) and one.source.sequential for one in data)
    return dict(zip(pieces, run_jobs(read, len(pieces), done, may_fork), strict=True))
