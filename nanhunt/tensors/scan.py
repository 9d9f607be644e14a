"""Hash and measure tensors in one pass over their bytes, on several cores."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import xxhash

from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.jobs import SMALL_BYTES, Job, Plan, plan
from nanhunt.tensors.lazy import BLOCK_BYTES, RawTensor
from nanhunt.tensors.sources import Unreadable
from nanhunt.tensors.statistics import Figures, combine, measure
from nanhunt.tensors.workers import in_requests, run_jobs

ALGORITHM = "xxh3-128"


class Scan(NamedTuple):
    hash: str
    figures: Figures


class _Part(NamedTuple):
    digests: bytes
    figures: Figures


# For each tensor of a job. Only a job with a `stop` gives a part.
Outcome = list[Scan | _Part | Unreadable]
Advance = Callable[[int], None]


def scan(tensors: Sequence[RawTensor]) -> list[Scan | Unreadable]:
    """One result a tensor."""
    planned = plan(tensors)
    return assemble(tensors, planned, do_jobs(tensors, planned.jobs))


def do_jobs(
    tensors: Sequence[RawTensor], jobs: Sequence[Job], advance: Advance = lambda size: None
) -> list[Outcome]:
    """`advance` hears of bytes as they are done."""
    own = threading.local()

    def do(job: Job) -> Outcome:
        own.buffers = getattr(own, "buffers", None) or _buffers()
        held = job.request[0].holding(*job.request[1:]) if job.request else nullcontext()
        with held, np.errstate(all="ignore"):
            return [_read(tensors[index], job, own.buffers) for index in job.tensors]

    def advanced(job: Job, outcome: Outcome) -> Outcome:
        advance(job.size)
        return outcome

    def is_large(job: Job) -> bool:
        return tensors[job.tensors[0]].nbytes >= SMALL_BYTES

    sources = {source for job in jobs for source in tensors[job.tensors[0]].sources}
    if any(source.remote for source in sources):
        return list(map(advanced, jobs, in_requests(do, jobs)))
    # A small tensor's cost is Python's, and a child would end up copying its parent's heap.
    large, reported = list(filter(is_large, jobs)), 0

    def done(number: int) -> None:
        nonlocal reported
        advance(sum(job.size for job in large[reported : number + 1]))
        reported = max(reported, number + 1)

    # h5py's open file would share its position with a child.
    may_fork = not any(source.sequential for source in sources)
    ready = iter(run_jobs(lambda number: do(large[number]), len(large), done, may_fork))
    return [next(ready) if is_large(job) else advanced(job, do(job)) for job in jobs]


def assemble(
    tensors: Sequence[RawTensor], planned: Plan, outcomes: Iterable[Outcome]
) -> list[Scan | Unreadable]:
    """One result a tensor, from the outcome of each job in order."""
    results: dict[int, Scan | Unreadable] = {}
    parts: dict[int, list[_Part]] = defaultdict(list)
    for job, outcome in zip(planned.jobs, outcomes, strict=True):
        for index, result in zip(job.tensors, outcome, strict=True):
            if isinstance(result, _Part):
                parts[index].append(result)
            else:
                results.setdefault(index, result)
    for index, own in parts.items():
        results.setdefault(index, _whole(tensors[index], own))
    return [results[planned.twins.get(index, index)] for index in range(len(tensors))]


def hash_of_named(hashes: Iterable[tuple[str, str]]) -> str:
    """One hash for a set of (name, tensor hash), whatever their order."""
    state = xxhash.xxh3_128()
    for name, tensor_hash in sorted(hashes):
        encoded = name.encode("utf-8", "surrogatepass")
        state.update(b"%d:%s%s" % (len(encoded), encoded, tensor_hash.encode()))
    return f"{ALGORITHM}:{state.hexdigest()}"


def _buffers() -> tuple[Array, Array]:
    # Vector loads that straddle cache lines are slower.
    memory = np.empty(2 * BLOCK_BYTES + 64, np.uint8)
    memory = memory[-memory.__array_interface__["data"][0] % 64 :]
    return memory[:BLOCK_BYTES], memory[BLOCK_BYTES : 2 * BLOCK_BYTES]


def _read(tensor: RawTensor, job: Job, buffers: tuple[Array, Array]) -> Scan | _Part | Unreadable:
    digests, figures = [], []
    elements_a_block = BLOCK_BYTES // tensor.dtype.itemsize
    try:
        for number, block in enumerate(tensor.blocks(job.first, job.stop, buffers[0]), job.first):
            digests.append(xxhash.xxh3_128_digest(block.data))
            figures.append(measure(block, tensor.dtype, buffers[1], number * elements_a_block))
    except Unreadable as error:
        return error.with_traceback(None)
    except OSError as error:
        return Unreadable(f"cannot be read: {error.strerror or error}")
    part = _Part(b"".join(digests), combine(figures))
    return part if job.stop else _whole(tensor, [part])


def _whole(tensor: RawTensor, parts: Sequence[_Part]) -> Scan:
    state = xxhash.xxh3_128(f"{tensor.dtype.name}[{','.join(map(str, tensor.shape))}]".encode())
    for part in parts:
        state.update(part.digests)
    return Scan(f"{ALGORITHM}:{state.hexdigest()}", combine([part.figures for part in parts]))
