"""Time `nanhunt timeline` on a million rows, against `pandas.read_csv` in a process of its own.

python benchmarks/timeline_speed.py [--rows N] [--repeats N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas

BASELINE = "import pandas, sys; pandas.read_csv(sys.argv[1], sep=sys.argv[2], decimal=sys.argv[3])"


def logs(rows: int) -> Iterator[tuple[str, pandas.DataFrame, str, str]]:
    """Each with its separator and its decimal mark."""
    random, steps = np.random.default_rng(0), np.arange(rows)
    loss = (2 + 8 * np.exp(-20 * steps / rows)) * random.lognormal(0, 0.02, rows)
    norm = random.lognormal(0, 0.2, rows)
    healthy = pandas.DataFrame({"step": steps, "loss": loss, "grad_norm": norm, "lr": 3e-4})
    yield "healthy", healthy, ",", "."
    yield "healthy, 4 decimals", healthy.round(4), ",", "."
    broken = healthy.round(4)
    broken.loc[rows - 1000 :, ["loss", "grad_norm"]] *= (
        10.0 ** np.arange(2, 1002).clip(max=30)[:, None]
    )
    broken.loc[rows - 990 :, ["loss", "grad_norm"]] = np.nan
    yield "blows up", broken, ",", "."
    yield "blows up, decimal commas", broken, ";", ","
    rough = broken.copy()
    rough["grad_norm"] *= np.where(random.random(rows) < 0.01, 50, 1)
    rough.loc[::2000, "grad_norm"] = np.nan
    yield "blows up after spikes and overflows", rough, ",", "."
    sparse = broken.astype(str).fillna("nan").assign(epoch=steps // 10_000, val_loss="")
    sparse.loc[1::2, "loss"], sparse.loc[::2, "grad_norm"] = "", ""
    sparse.loc[::1000, "val_loss"] = "2.5"
    yield "blows up, two sparse rows a step", sparse.assign(step=steps // 2), ",", "."


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"{'log':38}{'read_csv':>9}{'timeline':>10}{'ratio':>7}  verdict")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "log.csv")
        for name, table, separator, decimal in logs(options.rows):
            table.to_csv(path, sep=separator, decimal=decimal, index=False, na_rep="nan")
            reading = [sys.executable, "-c", BASELINE, path, separator, decimal]
            timeline = [sys.executable, "-m", "nanhunt", "timeline", path]
            # In turns, so that other load on the machine falls on both alike.
            times = [(seconds(reading), seconds(timeline)) for _ in range(options.repeats)]
            baseline, own = np.min(times, axis=0)
            found = json.loads(subprocess.run([*timeline, "--json"], capture_output=True).stdout)
            verdict = f"{found['verdict']}, onset {found['onset'] and found['onset']['batch']}"
            print(f"{name:38}{baseline:8.2f}s{own:9.2f}s{own / baseline:7.2f}  {verdict}")


if __name__ == "__main__":
    main()
