"""Run numbered jobs on several cores.

The scan makes thousands of short NumPy calls a second. Threads hand the interpreter's lock over
at each one, which on a virtual machine can cost more than a second core gains. So workers are
forked where that is safe, and are threads elsewhere. `ProcessPoolExecutor` takes longer to
start, which doubles the time for a series of small checkpoints.
"""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_WORKERS = 8
_REQUESTS_AT_ONCE = 8
_TICKETS = 1024  # of two bytes each, so that they all fit in the smallest pipe


def run_jobs(
    job: Callable[[int], Result], total: int, done: Callable[[int], None], may_fork: bool
) -> list[Result]:
    """`job(n)` for each n below `total`. `done(n)` hears now and then how far they have got."""
    helpers = min(_own_cores(), _MOST_WORKERS, total) - 1
    results: dict[int, Result] = {}

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            results[number] = job(number)
            done(number)

    if helpers > 0 and may_fork and _is_single_threaded():
        _in_processes(job, work, total, helpers, results)
    elif helpers > 0:
        for number, result in enumerate(_in_threads(job, range(total), helpers + 1)):
            results[number] = result
            done(number)
    work(number for number in range(total) if number not in results)  # also if a child died
    return [results[number] for number in range(total)]


def in_requests(job: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, for jobs that mostly wait for the network."""
    return _in_threads(job, items, _REQUESTS_AT_ONCE) if len(items) > 1 else map(job, items)


def _in_threads(
    job: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _own_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's ranks on this node
    return max((cores or 1) // max(int(ranks) if ranks.isdecimal() else 1, 1), 1)


def _is_single_threaded() -> bool:
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    return os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) == 1


def _in_processes(
    job: Callable[[int], Result],
    work: Callable[[Iterator[int]], None],
    total: int,
    helpers: int,
    results: dict[int, Result],
) -> None:
    share = -(-total // _TICKETS)
    tickets, issuer = os.pipe()
    os.write(issuer, b"".join(number.to_bytes(2) for number in range(-(-total // share))))
    os.close(issuer)

    def numbers() -> Iterator[int]:
        while ticket := os.read(tickets, 2):
            first = int.from_bytes(ticket) * share
            yield from range(first, min(first + share, total))

    children = {}
    try:
        for _ in range(helpers):
            reader, writer = os.pipe()
            try:
                child = os.fork()
            except OSError:  # out of processes or memory: go on with fewer
                os.close(reader)
                os.close(writer)
                break
            if not child:
                try:
                    os.close(reader)
                    with open(writer, "wb") as pipe:
                        pickle.dump({number: job(number) for number in numbers()}, pipe)
                finally:
                    os._exit(0)
            os.close(writer)
            children[child] = open(reader, "rb")  # noqa: SIM115
        work(numbers())
        for answer in children.values():
            with suppress(EOFError, pickle.UnpicklingError):
                results |= pickle.load(answer)
    finally:
        os.close(tickets)
        for child, answer in children.items():
            answer.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
