"""Cut the reading of tensors into jobs for cores, ranks and requests to take in turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nanhunt.tensors.lazy import BLOCK_BYTES, RawTensor, Strided, span
from nanhunt.tensors.ranged import RangedFile, neighbours

SMALL_BYTES = 2**17
_BLOCKS_A_JOB = 16
_SMALL_TENSORS_A_JOB = 64


class Job(NamedTuple):
    """Whole tensors, or blocks `first` to `stop` of a single one."""

    tensors: Sequence[int]
    size: int
    first: int = 0
    stop: int | None = None
    request: tuple[RangedFile, int, int] | None = None  # the range of a remote file to hold


class Plan(NamedTuple):
    jobs: list[Job]
    twins: dict[int, int]  # tied weights are read once


def plan(tensors: Sequence[RawTensor]) -> Plan:
    """The same jobs in the same order for the same files, in whichever process."""
    jobs: list[Job] = []
    twins: dict[int, int] = {}
    first_with: dict[object, int] = {}
    small: dict[RangedFile | None, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes < SMALL_BYTES:
            place = _place(tensor)
            small[place[0] if place and place[2] - place[1] < SMALL_BYTES else None].append(index)
        elif (twin := first_with.setdefault(tensor.identity, index)) != index:
            twins[index] = twin
        else:
            jobs += _cut(index, tensor)
    for file, indexes in small.items():
        jobs += _merged(file, indexes, tensors) if file else _batched(indexes, tensors)
    return Plan(jobs, twins)


def share_of(sizes: Sequence[int], rank: int, ranks: int) -> list[int]:
    """The positions that fall to `rank`, when each goes to whoever has the fewest bytes."""
    if ranks == 1:
        return list(range(len(sizes)))
    loads, own = [0] * ranks, []
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        taker = loads.index(min(loads))
        loads[taker] += sizes[position] or 1
        if taker == rank:
            own.append(position)
    return sorted(own)


def _place(tensor: RawTensor) -> tuple[RangedFile, int, int] | None:
    data = tensor.data
    if not isinstance(data, Strided) or not data.source.remote:
        return None
    file, base = data.source.remote
    width = tensor.dtype.itemsize
    length = span(tensor.shape, data.strides, width) if data.strides else tensor.nbytes
    return file, base + data.offset, base + data.offset + length


def _cut(index: int, tensor: RawTensor) -> Iterator[Job]:
    if not tensor.seekable:
        yield Job([index], tensor.nbytes)
        return
    place, step = _place(tensor), _BLOCKS_A_JOB * BLOCK_BYTES
    for start in range(0, tensor.nbytes, step):
        size, first = min(step, tensor.nbytes - start), start // BLOCK_BYTES
        request = place and (place[0], place[1] + start, place[1] + start + size)
        yield Job([index], size, first, first + _BLOCKS_A_JOB, request)


def _batched(indexes: list[int], tensors: Sequence[RawTensor]) -> Iterator[Job]:
    for at in range(0, len(indexes), _SMALL_TENSORS_A_JOB):
        batch = indexes[at : at + _SMALL_TENSORS_A_JOB]
        yield Job(batch, sum(tensors[index].nbytes for index in batch))


def _merged(file: RangedFile, indexes: list[int], tensors: Sequence[RawTensor]) -> Iterator[Job]:
    ranges = [place[1:] for index in indexes if (place := _place(tensors[index]))]
    for group in neighbours(ranges):
        start, stop = ranges[group[0]][0], max(ranges[at][1] for at in group)
        yield Job([indexes[at] for at in group], stop - start, request=(file, start, stop))
