"""The random state that a process starts with: saved by a recording, restored by a replay."""

import base64
import os
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanhunt.boot.import_hooks import after_import
from nanhunt.probe.options import ProbeOptions
from nanhunt.runs.jsonfiles import append_line, read_lines

# Spawned workers start anew each epoch, and a dataset may make a generator for each sample.
_MOST_PROCESSES = 64
_MOST_ENTROPY_DRAWS = 256


def install(path: Path, options: ProbeOptions) -> None:
    states = _InitialStates(path, options)
    states.on_python()
    after_import("numpy.random", states.on_numpy)
    after_import("torch", states.on_torch)


class _InitialStates:
    def __init__(self, path: Path, options: ProbeOptions) -> None:
        self._path, self._seed, self._pid = path, options.seed, os.getpid()
        self._saved: dict[str, list[Any]] = {}
        # A recording that verifies an edit is given those of the failed run.
        for line in read_lines(path):
            self._saved.setdefault(line["source"], []).append(line["state"])
        self._is_saving = False
        if options.driver is None:
            path.parent.mkdir(exist_ok=True)
            self._is_saving = len(os.listdir(path.parent)) < _MOST_PROCESSES

    def on_python(self) -> None:
        if self._seed is not None:
            random.seed(self._seed)
        state = random.getstate()
        self._settle("python", state, lambda s: random.setstate((s[0], tuple(s[1]), s[2])))

    def on_numpy(self, module: Any) -> None:
        if self._seed is not None:
            module.seed(self._seed % 2**32)
        kind, key, *rest = module.get_state()
        self._settle("numpy", [kind, key.tolist(), *rest], lambda s: module.set_state(tuple(s)))
        draw, draws = module.bit_generator.randbits, 0

        # `default_rng()` without a seed takes its entropy from here.
        def randbits(bits: int) -> int:
            nonlocal draws
            drawn, draws = [draw(bits)], draws + 1
            if draws <= _MOST_ENTROPY_DRAWS:
                self._settle("entropy", drawn[0], drawn.append)
            return int(drawn[-1])

        module.bit_generator.randbits = randbits

    def on_torch(self, torch: Any) -> None:
        if self._seed is not None:
            torch.manual_seed(self._seed)

        def restore(text: str) -> None:
            state = bytearray(base64.b64decode(text))
            torch.set_rng_state(torch.frombuffer(state, dtype=torch.uint8))

        state = bytes(torch.get_rng_state().tolist())
        self._settle("torch", base64.b64encode(state).decode(), restore)

    def _settle(self, source: str, state: Any, restore: Callable[[Any], object]) -> None:
        """Restore the state that was saved for this source, or else save this one."""
        if os.getpid() != self._pid:
            return
        if self._saved.get(source):
            restore(self._saved[source].pop(0))
        elif self._is_saving:
            with suppress(OSError):
                append_line(self._path, {"source": source, "state": state})
