"""A lab that trains nothing. A test says which changes save the run."""

import math
from dataclasses import replace

import numpy as np

from nanhunt.hunt import batches
from nanhunt.hunt.case import Case
from nanhunt.hunt.experiments import Outcome
from nanhunt.model.frame import EpochPlace, Frame, StoredFetch
from nanhunt.model.interventions.base import Unchanged
from nanhunt.model.row import ReplayedRow, Row
from nanhunt.model.terms import BirthKind, Phase
from nanhunt.model.trace import Fault, Origin, Trace

ONSET, SIZE = 40, 8


def origin(op="aten.addmm.default", kind=BirthKind.OVERFLOW, phase=Phase.FORWARD, dtype="float32"):
    return Origin(
        ONSET, phase, kind, "nan", dtype, 3.4e38, op=op, file="train.py", line=7, output=0
    )


def case(born, *, build_up=0, huge=(), onset=ONSET, group=None, **figures):
    """Calm up to the onset. `huge`: the positions of the onset's samples that are far too large."""
    calm = {"loss": 1.0, "grad_norm": 1.0, "lr": 0.1, "update_ratio": 0.01} | figures
    rows = [replace(Row.blank(n), **calm) for n in range(onset + build_up + 1)]
    for n, row in enumerate(rows[onset:], 1):
        row.loss = row.grad_norm = 50.0**n if n <= build_up else math.nan

    def frame(number):
        values = np.random.default_rng(number).uniform(1, 2, (SIZE, 3))
        values[list(huge) if number == onset else []] *= 1000
        data = {"array": values.tobytes(), "dtype": "float64", "shape": [SIZE, 3]}
        indices = list(range(number * SIZE, (number + 1) * SIZE))
        fetch = StoredFetch(0, False, data, indices, None, {}, EpochPlace(0, 0, number))
        return Frame(number, [fetch], None, None, [], {0: [group or {"lr": 0.1, "eps": 1e-8}]}, [])

    return Case(
        rows, onset, onset + build_up, Trace(born), range(len(rows)), frame, calm_until=onset
    )


class ScriptedLab:
    """`saves` answers True, False, or None for an experiment that runs out of memory."""

    can_try_batches, can_spare_one, is_too_slow, launches, seconds_each = True, True, False, 1, 1

    def __init__(self, case, saves, *, no_return=ONSET, length=100, gauges=(), trace=None):
        self.case, self._saves, self._no_return, self._length = case, saves, no_return, length
        self.first_batch, self._gauges, self._trace = max(case.onset - 16, 0), gauges, trace
        self.tried, self.bypassed = [], ()

    def reproduce(self):
        return self.run(Unchanged())

    def gauge(self):
        return list(self._gauges)

    def run(self, change, *, since=None, bypassed=(), must_fail=False):
        self.tried.append(change.label)
        self.bypassed = bypassed
        since = self.first_batch if since is None else since
        if (saved := self._saves(change)) is None:
            return Outcome(change, since, error=Fault("OutOfMemoryError"))
        survived = bool(saved) and since <= self._no_return
        batches = self.case.failure - self.case.onset + self._length * survived
        return Outcome(change, since, survived, batches, 0.5 if survived else None)

    def run_to_failure(self, change):
        return Outcome(change, 0, self._saves(change))

    def try_batch(self, frame, *, early=False, traced=False, change=None):
        """The fault follows the huge samples if there are any, and else the state."""

        def is_huge(frame):
            return any(rows.max() > 100 for _, _, rows, _ in batches.sample_values(frame))

        if change:
            return ReplayedRow(**vars(replace(Row.blank(0), loss=1e-3, grad_norm=1.0)))
        fails = is_huge(frame) or not is_huge(self.case.frame(self.case.onset))
        row = self.case.rows[self.case.onset if fails else 0]
        return ReplayedRow(**vars(row), trace=self._trace if traced else None)

    def method(self):
        return []
