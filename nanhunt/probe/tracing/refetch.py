"""Fetch a spoiled batch again, traced, to find the op inside the dataset that spoiled it."""

import random
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nanhunt.model.frame import StoredFetch
from nanhunt.model.terms import BirthKind, Phase
from nanhunt.probe import torch_api, user_code
from nanhunt.probe.machine.fetches import Fetch
from nanhunt.probe.state.rng import Randomness
from nanhunt.probe.tracing.blame import Blame, Taint
from nanhunt.probe.tracing.graph import place_here
from nanhunt.probe.tracing.tracer import Tracer, is_birth
from nanhunt.probe.values import packing
from nanhunt.probe.values.containers import data_tensors
from nanhunt.probe.values.hashing import hashes
from nanhunt.runs.track import Track

_MOST_SECONDS = 20
_MOST_TRIES = 200


class NumPyBirth(NamedTuple):
    op: str
    file: str | None
    line: int | None
    kind: BirthKind


class Refetcher:
    def __init__(self, iterator: Any, randomness: Randomness, track: Track) -> None:
        self._fetch = torch_api.loader_fetcher(iterator)
        self._worker_init = torch_api.loader_worker_init(iterator)
        self._randomness, self._track = randomness, track

    def birth(self, fetch: Fetch, batch: int, samples: list[int]) -> tuple[Taint, bool] | None:
        """The birth, and whether it was seen with the very randomness of the recording."""
        deadline = time.monotonic() + _MOST_SECONDS
        self._rewind(fetch, batch)
        value, taint = _traced(lambda: self._fetch(fetch.indices))
        if hashes([packing.pack(value)]) == hashes([fetch.data]):
            return (taint, True) if taint else None
        for _ in range(_MOST_TRIES):
            if taint or time.monotonic() > deadline:
                break
            taint = _traced(lambda: self._fetch(samples))[1]
        return (taint, False) if taint else None

    def spoiled_samples(self, fetch: Fetch, batch: int, value: str) -> list[int]:
        """Positions, for samples that the collation has joined end to end."""
        self._rewind(fetch, batch)
        holds = torch.isnan if value == "nan" else torch.isinf
        alone = (data_tensors(self._fetch([index])) for index in fetch.indices or [])
        return [at for at, tensors in enumerate(alone) if any(holds(t).any() for t in tensors)]

    def numpy_birth(self, fetch: Fetch, batch: int, samples: list[int]) -> NumPyBirth | None:
        """What NumPy warns of for this batch, and not for its innocent samples."""
        self._rewind(fetch, batch)
        warned = _numpy_warnings(lambda: self._fetch(fetch.indices))
        innocent = [index for index in fetch.indices or [] if index not in samples]
        usual = _numpy_warnings(lambda: self._fetch(innocent)) if innocent and warned else []
        return next((birth for birth in warned if birth not in usual), None)

    def _rewind(self, fetch: Fetch, batch: int) -> None:
        if fetch.before is not None:
            self._randomness.restore(fetch.after | fetch.before)
        else:
            self._wind_worker(fetch, batch, time.monotonic() + _MOST_SECONDS)

    def _wind_worker(self, fetch: Fetch, batch: int, deadline: float) -> None:
        """Seed as the worker was seeded, and repeat the fetches that it made before."""
        workers, seed = fetch.place.workers, fetch.place.seed
        worker = fetch.place.position % workers
        random.seed(seed + worker)
        torch.manual_seed(seed + worker)
        np.random.seed(torch_api.numpy_worker_seed(seed, worker))
        if self._worker_init is not None:
            try:
                self._worker_init(worker)
            except AttributeError:
                # It asked for the worker's info, which only a real worker has.
                return
        for earlier in list(self._earlier_fetches(fetch, batch))[::-1]:
            if earlier.place.position % workers == worker and time.monotonic() < deadline:
                self._fetch(earlier.indices)

    def _earlier_fetches(self, fetch: Fetch, batch: int) -> Iterator[StoredFetch]:
        passed = False
        while batch in self._track.kept:
            for earlier in reversed(self._track.batch(batch).fetches):
                if earlier.loader != fetch.loader or earlier.end:
                    continue
                if earlier.place.seed != fetch.place.seed:
                    return
                if passed:
                    yield earlier
                passed |= earlier.place == fetch.place
            batch -= 1


def _numpy_warnings(fetch: Callable[[], Any]) -> list[NumPyBirth]:
    births = []

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        what, found, op = str(message).partition(" encountered in ")
        if found:
            kind = BirthKind.OVERFLOW if what == "overflow" else BirthKind.INVALID
            births.append(NumPyBirth(f"numpy.{op.split()[-1]}", *user_code.users_line(), kind))

    with warnings.catch_warnings(), np.errstate(all="warn", under="ignore"):
        warnings.simplefilter("always")
        warnings.showwarning = note
        fetch()
    return births


def _traced(fetch: Callable[[], Any]) -> tuple[Any, Taint | None]:
    tracer = Tracer(lambda: place_here(Phase.INPUT), lambda: False)
    with tracer:
        value = fetch()
    results = [v for tensor in data_tensors(value) if (v := tracer.observe("data", tensor))]
    taint = Blame(tracer.steps, set()).of(results) if tracer.steps else None
    # An op that merely passes on what the dataset stores is no birth.
    return value, taint if taint and taint.found is None and is_birth(taint.birth) else None
