"""Fetch a spoiled batch again, traced, to find the op inside the dataset that spoiled it."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from nanhunt.probe import internals, packing, user_code
from nanhunt.probe.fetches import Fetch
from nanhunt.probe.randomness import Randomness
from nanhunt.probe.tracing.blame import Blame, Taint
from nanhunt.probe.tracing.graph import Place
from nanhunt.probe.tracing.tracer import Tracer
from nanhunt.runs.track import Track

_MOST_SECONDS = 20
_MOST_TRIES = 200


class Refetcher:
    def __init__(self, iterator: Any, randomness: Randomness, track: Track) -> None:
        self._fetch = internals.loader_fetcher(iterator)
        self._worker_init = internals.loader_worker_init(iterator)
        self._randomness, self._track = randomness, track

    def birth(self, fetch: Fetch, batch: int, samples: list[int]) -> tuple[Taint, bool] | None:
        """The birth, and whether it was seen with the very randomness of the recording."""
        deadline = time.monotonic() + _MOST_SECONDS
        if fetch.before is not None:
            self._randomness.restore(fetch.before)
        else:
            self._wind_worker(fetch, batch, deadline)
        value, taint = _traced(lambda: self._fetch(fetch.indices))
        if packing.hashes([packing.pack(value)]) == packing.hashes([fetch.data]):
            return (taint, True) if taint else None
        for _ in range(_MOST_TRIES):
            if taint or time.monotonic() > deadline:
                break
            taint = _traced(lambda: self._fetch(samples))[1]
        return (taint, False) if taint else None

    def _wind_worker(self, fetch: Fetch, batch: int, deadline: float) -> None:
        """Seed as the worker was seeded, and repeat the fetches that it made before."""
        workers, seed = fetch.place["workers"], fetch.place["seed"]
        worker = fetch.place["position"] % workers
        random.seed(seed + worker)
        torch.manual_seed(seed + worker)
        np.random.seed(internals.numpy_worker_seed(seed, worker))
        if self._worker_init is not None:
            try:
                self._worker_init(worker)
            except AttributeError:
                # It asked for the worker's info, which only a real worker has.
                return
        for earlier in list(self._earlier_fetches(fetch, batch))[::-1]:
            if earlier["place"]["position"] % workers == worker and time.monotonic() < deadline:
                self._fetch(earlier["indices"])

    def _earlier_fetches(self, fetch: Fetch, batch: int) -> Iterator[dict[str, Any]]:
        passed = False
        while batch in self._track.kept:
            for earlier in reversed(self._track.batch(batch)["fetches"]):
                if earlier["loader"] != fetch.loader or earlier["end"]:
                    continue
                if earlier["place"]["seed"] != fetch.place["seed"]:
                    return
                if passed:
                    yield {"place": earlier["place"], "indices": earlier["indices"]}
                passed |= earlier["place"] == fetch.place
            batch -= 1


def _traced(fetch: Callable[[], Any]) -> tuple[Any, Taint | None]:
    tracer = Tracer(lambda: Place("input", None, None, *user_code.users_line()), lambda: False)
    with tracer:
        value = fetch()
    results = [v for tensor in packing.tensors_in(value) if (v := tracer.observe("data", tensor))]
    tracer.settle()
    taint = Blame(tracer.steps, set()).of(results) if tracer.steps else None
    return value, taint if taint and taint.found is None else None
