"""Time `nanhunt audit` against the script a user would write, and against only hashing the bytes.

Whole processes, warm cache, taking turns; the median of each is reported. CPU time includes forked
workers, and memory is the largest process's peak. Linux only; needs 11 GiB of disk and of page
cache, and three to four minutes.

    python benchmarks/audit_speed.py [formats] [size] [tensors] [cache] [--repeats N]
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Inputs are written by child processes: a child's peak memory starts at its parent's.
WRITE = """
import sys, torch, safetensors.torch
dtype, count, size, *paths = getattr(torch, sys.argv[1]), *map(int, sys.argv[2:4]), *sys.argv[4:]
torch.manual_seed(0)
values = (torch.randn(size // dtype.itemsize // 16, 16) * 0.02).to(dtype)
if count * size > 2**30:  # one block of memory under many storages, each saved by itself
    each = lambda: torch.from_numpy(values.numpy())
else:
    each = values.clone
tensors = {f"layers.{i}.weight": each() for i in range(count)}
for path in paths:
    (torch.save if path.endswith(".pt") else safetensors.torch.save_file)(tensors, path)
"""
BASELINE = """
import hashlib, sys, torch, safetensors.torch
path = sys.argv[1]
tensors = torch.load(path) if path.endswith(".pt") else safetensors.torch.load_file(path)
for name, tensor in tensors.items():
    digest = hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()
    finite = torch.isfinite(tensor).all().item()
    print(name, digest, finite, tensor.abs().max().item(), tensor.norm().item())
"""
READ_AND_HASH = """
import os, sys, threading, xxhash
file, threads = os.open(sys.argv[1], os.O_RDONLY), min(8, len(os.sched_getaffinity(0)))
def work(first):
    buffer = memoryview(bytearray(2**20))
    for offset in range(first * 2**20, os.fstat(file).st_size, threads * 2**20):
        xxhash.xxh3_128_digest(buffer[: os.preadv(file, [buffer], offset)])
for first in range(threads):
    threading.Thread(target=work, args=[first]).start()
"""
PROGRAMS = {
    "audit": [sys.executable, "-m", "nanhunt", "audit"],
    "baseline": [sys.executable, "-c", BASELINE],
    "hash": [sys.executable, "-c", READ_AND_HASH],
}
TENSOR_BYTES = 16 * 2**20
GIB = 2**30 // TENSOR_BYTES


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} CPU), {self.mib:.0f} MiB"


def run(*command: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[-1]}: wait status {status}")
    seconds = time.perf_counter() - start
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def write(paths: Sequence[Path], dtype: str, count: int, size: int) -> None:
    run(sys.executable, "-c", WRITE, dtype, count, size, *paths)
    os.sync()


def compare(label: str, path: Path, programs: Sequence[str], repeats: int) -> None:
    run(*PROGRAMS["hash"], path)  # the first read after a write is slower, whoever makes it
    rounds = [{name: run(*PROGRAMS[name], path) for name in programs} for _ in range(repeats)]
    path.unlink()
    costs = {
        name: Cost(*map(statistics.median, zip(*(one[name] for one in rounds), strict=True)))
        for name in programs
    }
    cells, audit = [f"{name} {cost}" for name, cost in costs.items()], costs["audit"].seconds
    if "baseline" in costs:
        cells.append(f"{costs['baseline'].seconds / audit:.1f}x the baseline's speed")
    if "hash" in costs:
        cells.append(f"{audit / costs['hash'].seconds:.1f}x the time of hashing")
    print(label, *cells, sep=" | ", flush=True)


def formats(files: Sequence[Path], repeats: int) -> None:
    for dtype in ("float32", "bfloat16", "float16"):
        write(files, dtype, GIB, TENSOR_BYTES)
        for file in files:
            compare(f"1 GiB {dtype} {file.suffix}", file, list(PROGRAMS), repeats)


def size(files: Sequence[Path], repeats: int) -> None:
    for label, count in (("16 MiB", 1), ("1 GiB", GIB), ("10 GiB", 10 * GIB)):
        write(files[1:], "float32", count, TENSOR_BYTES)
        compare(f"{label} float32 .pt", files[1], ["audit", "hash"], repeats)


def tensors(files: Sequence[Path], repeats: int) -> None:
    for count in (10_000, 100_000):
        write(files, "float32", count, 1024)
        for file in files:
            runs = repeats if count < 100_000 else 1  # long enough to be steady
            compare(f"{count:,} tensors {file.suffix}", file, ["audit"], runs)


def cache(files: Sequence[Path], repeats: int) -> None:
    folder = files[0].parent
    # As runs of their own, since a series of equal weights would have stalled.
    paths = [folder / f"seed{seed}.safetensors" for seed in range(9)]
    write(paths, "float32", GIB // 4, TENSOR_BYTES)
    for label, given in (("8 new", paths[:8]), ("8 cached, 1 new", paths), ("9 cached", paths)):
        cost = run(*PROGRAMS["audit"], *given, "--cache", folder / "cache")
        print(f"256 MiB checkpoints, {label} | audit {cost}", flush=True)
    for path in paths:
        path.unlink()


def main() -> None:
    parts = {part.__name__: part for part in (formats, size, tensors, cache)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # As installing does; a checkout may have no bytecode yet.
    compileall.compile_dir(Path(__file__).parent.parent / "nanhunt", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "model.safetensors"), Path(scratch, "model.pt")]
        for name in options.parts:
            parts[name](files, options.repeats)


if __name__ == "__main__":
    main()
