"""Hash and measure tensors in one pass over their bytes, on several threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.lazy import BLOCK_BYTES, RawTensor
from nanhunt.tensors.sources import Unreadable
from nanhunt.tensors.statistics import Figures, combine, measure

ALGORITHM = "xxh3-128"
_BLOCKS_A_PIECE = 16
_MOST_THREADS = 8
# Below this a tensor's cost is Python's, and threads would only fight for the interpreter.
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
    parts = _in_threads(tensors, [piece for cut in pieces.values() for piece in cut], advance)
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


def _in_threads(
    tensors: Sequence[RawTensor], pieces: list[_Piece], advance: Callable[[int], None]
) -> dict[_Piece, _Part | Unreadable]:
    parts: dict[_Piece, _Part | Unreadable] = {}
    waiting, failures = pieces[::-1], []

    def work() -> None:
        buffers = _buffers()
        try:
            with np.errstate(all="ignore"):
                while piece := _take(waiting):
                    tensor = tensors[piece.tensor]
                    parts[piece] = _read(tensor, piece.first, piece.stop, buffers)
                    end = tensor.nbytes if piece.stop is None else piece.stop * BLOCK_BYTES
                    advance(min(end, tensor.nbytes) - piece.first * BLOCK_BYTES)
        except BaseException as error:
            failures.append(error)
            waiting.clear()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    extra = min(cores or 1, _MOST_THREADS, len(pieces)) - 1
    helpers = [threading.Thread(target=work, daemon=True) for _ in range(extra)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return parts


def _take(waiting: list[_Piece]) -> _Piece | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
