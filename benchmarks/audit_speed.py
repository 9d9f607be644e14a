"""Time `nanhunt audit` against the script a user would write, and against only hashing the bytes.

Whole processes, warm cache, taking turns; the median of each is reported. Linux only.

    python benchmarks/audit_speed.py [formats] [size] [tensors] [--repeats N]
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Inputs are written by child processes: a child's peak memory starts at its parent's.
WRITE = """
import sys, torch, safetensors.torch
path, dtype, count, size = sys.argv[1], getattr(torch, sys.argv[2]), *map(int, sys.argv[3:])
torch.manual_seed(0)
values = (torch.randn(size // dtype.itemsize // 16, 16) * 0.02).to(dtype)
tensors = {f"layers.{i}.weight": values.roll(i) for i in range(count)}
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


def run(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[-1]}: wait status {status}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compare(
    label: str, path: Path, dtype: str, count: int, size: int, programs: list[str], repeats: int
) -> None:
    run([sys.executable, "-c", WRITE, str(path), dtype, str(count), str(size)])
    os.sync()
    run([*PROGRAMS["audit"], str(path)])
    rounds = [
        {name: run([*PROGRAMS[name], str(path)]) for name in programs} for _ in range(repeats)
    ]
    path.unlink()
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in programs}
    cells = [
        f"{name} {seconds[name]:.2f} s, {max(one[name][1] for one in rounds):.0f} MiB"
        for name in programs
    ]
    if "baseline" in seconds:
        cells.append(f"{seconds['baseline'] / seconds['audit']:.1f}x the baseline's speed")
    if "hash" in seconds:
        cells.append(f"{seconds['audit'] / seconds['hash']:.1f}x the time of hashing")
    print(label, *cells, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["formats", "size", "tensors"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    repeats = options.repeats
    # As installing does; a checkout may have no bytecode yet.
    compileall.compile_dir(Path(__file__).parent.parent / "nanhunt", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "model.safetensors"), Path(scratch, "model.pt")]
        for dtype in ("float32", "bfloat16", "float16") if "formats" in options.parts else ():
            for file in files:
                label = f"1 GiB {dtype} {file.suffix}"
                compare(label, file, dtype, 64, TENSOR_BYTES, list(PROGRAMS), repeats)
        for gib in (1, 10) if "size" in options.parts else ():
            label = f"{gib} GiB float32 .pt"
            compare(label, files[1], "float32", 64 * gib, TENSOR_BYTES, ["audit", "hash"], repeats)
        for file in files if "tensors" in options.parts else ():
            for count in (10_000, 100_000):
                label = f"{count:,} tensors {file.suffix}"
                compare(label, file, "float32", count, 1024, ["audit", "baseline"], repeats)


if __name__ == "__main__":
    main()
