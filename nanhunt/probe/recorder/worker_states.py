"""The random states with which a loader's worker began a large batch.

The worker leaves them in a file, and the training process takes that when the batch arrives.
"""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash

from nanhunt.model.frame import RngStates
from nanhunt.model.recording import LARGE_BATCH
from nanhunt.probe import torch_api
from nanhunt.probe.loop.dataset_indices import plain_indices
from nanhunt.probe.patching import wrap
from nanhunt.probe.state.rng import Randomness
from nanhunt.probe.values.containers import data_tensors
from nanhunt.probe.values.tensors import is_plain
from nanhunt.runs import frames

# A worker is only a few batches ahead, so older files are of a loader that trains nothing.
_MOST_FILES = 64


class WorkerStates:
    def __init__(self, folder: str) -> None:
        """With no folder, none are kept."""
        self._folder = folder
        # These two are a worker's own.
        self._randomness: Randomness | None = None
        self._written: list[Path] = []

    def install(self) -> None:
        def work(original: Any, /, *args: Any, **kwargs: Any) -> None:
            self._randomness = Randomness()
            wrap(torch_api.IndexedFetcher, "fetch", self._fetch)
            original(*args, **kwargs)

        if self._folder:
            wrap(*torch_api.WORKER_LOOP, work)

    def take(self, seed: int, indices: list[int]) -> RngStates | None:
        if self._folder:
            with suppress(OSError):
                data = (file := self._file(seed, indices)).read_bytes()
                file.unlink()
                return frames.decode(io.BytesIO(data).read)
        return None

    def _fetch(self, original: Any, fetcher: Any, asked: Any) -> Any:
        assert self._randomness is not None
        states, worker = self._randomness.capture(), torch.utils.data.get_worker_info()
        value = original(fetcher, asked)
        size = sum(tensor.nbytes for tensor in data_tensors(value) if is_plain(tensor))
        if size > LARGE_BATCH and worker and (indices := plain_indices(asked)):
            self._written.append(self._file(worker.seed - worker.id, indices))
            with suppress(OSError):
                self._written[-1].write_bytes(frames.encode(states))
                if len(self._written) > _MOST_FILES:
                    os.unlink(self._written.pop(0))
        return value

    def _file(self, seed: int, indices: list[int]) -> Path:
        return Path(
            self._folder, f"worker-{seed}-{xxhash.xxh3_64_hexdigest(str(indices).encode())}"
        )
