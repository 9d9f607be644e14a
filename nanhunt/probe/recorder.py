"""Writes a training process's track as it goes."""

import os
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Any

from nanhunt.probe import conditions, file_notes, internals, state
from nanhunt.probe.batch import Batch
from nanhunt.probe.gauges import Fence
from nanhunt.probe.loop import Listener, Loop
from nanhunt.probe.orders import Orders
from nanhunt.probe.retention import AFTERMATH, Retention, Stored
from nanhunt.probe.startup import warn_stopped
from nanhunt.runs import frames
from nanhunt.runs.frames import Document
from nanhunt.runs.jsonfiles import append_line, dumps, write_document
from nanhunt.runs.track import Track
from nanhunt.timeline.watch import Watch

# A state of up to this many bytes is cheap to measure and to snapshot.
_SMALL_STATE = 2**23
_EARLY_BATCHES = 256
_SNAPSHOT_SHARE_OF_TIME = 0.01
_CHUNK_BATCHES = 64
_MOST_IN_FLIGHT = 8


class Recorder(Listener):
    def __init__(self, loop: Loop, track: Track, orders: Orders) -> None:
        self._loop, self._track, self._orders = loop, track, orders
        self._retention = Retention(orders.budget)
        self._watch = Watch()
        self._process: Document = {}
        self._in_flight: deque[tuple[Batch, Fence]] = deque()
        self._positions: dict[int, int] = {}
        self._log = self._chunk = -1
        self._state_size = 0
        self._snapshot_due = 0.0
        self._snapshot_planned = False
        self._stale_gradients = False

    def opened(self, batch: Batch) -> None:
        number = batch.number
        if number == 0:
            self._begin()
        elif self._snapshot_planned and not self._watch.spoiled:
            self._snapshot(number)
        small = self._state_size <= _SMALL_STATE
        early = number < _EARLY_BATCHES
        spacing = 16 if early or not small else 128
        due = (number + 1) % spacing == 0
        self._snapshot_planned = due and (small or time.monotonic() >= self._snapshot_due)
        sampled = (number + 1) % (8 if small else 16) == 0
        batch.thorough = sampled or (small and early) or self._watch.wants_detail(number)

    def closed(self, batch: Batch, *, last: bool) -> None:
        self._in_flight.append((batch, Fence(self._loop.devices)))
        # A snapshot waits for the device anyway, and must know that the state is sound.
        self._flush(keep=0 if last or self._snapshot_planned else _MOST_IN_FLIGHT)

    def exited(self, ending: dict[str, Any]) -> None:
        if self._process:
            self._flush(keep=0)
            self._describe(ending=ending, compiled=internals.has_compiled())

    def failed(self, error: Exception) -> None:
        warn_stopped(error)
        with suppress(OSError):
            self._describe(stopped=f"{type(error).__name__}: {error}")

    def saved(self, path: str, step: int | None) -> None:
        batch = self._loop.batch
        if batch is None:
            return
        following = batch.number + bool(batch.stepped or batch.cleared)
        if os.path.isfile(path):
            note = {"path": path, "batch": following, "step": step}
            append_line(self._track.saves_file, note | {"modified": os.stat(path).st_mtime_ns})
        file = self._track.fingerprint_file(following)
        if not file.exists() and not self._watch.spoiled:
            data = frames.encode(state.fingerprint(self._loop.census))
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(data)
            self._retention.fingerprints.append(Stored(file, following, following, len(data)))

    def _begin(self) -> None:
        loop = self._loop
        file_notes.training_began()
        self._track.chunk_file(0).parent.mkdir(parents=True)
        self._positions = loop.layer_positions()
        self._process = conditions.describe(loop)
        self._describe(layers=[[held.label, held.tensor.numel()] for held in loop.layers()])
        self._log = os.open(self._track.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._snapshot(0)

    def _describe(self, **facts: Any) -> None:
        self._process |= facts
        write_document(self._track.process_file, self._process)

    def _snapshot(self, number: int) -> None:
        began, census = time.monotonic(), self._loop.census
        gradients = self._stale_gradients
        tensors = state.state_tensors(census, gradients=gradients)
        self._state_size = size = sum(tensor.nbytes for tensor in tensors.values())
        if size <= self._orders.budget / 3 and self._retention.make_room(number, size):
            path = self._track.snapshot_file(number)
            state.write_snapshot(census, path, gradients=gradients)
            self._retention.snapshots.append(Stored(path, number, number, size))
        # The first one lacks the optimizer's state, so later ones are up to three times as large.
        cost = (time.monotonic() - began) * (1 if number else 3)
        self._snapshot_due = began + cost / _SNAPSHOT_SHARE_OF_TIME

    def _flush(self, keep: int) -> None:
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][1].passed()):
            batch, fence = self._in_flight.popleft()
            fence.wait()
            self._write(batch)

    def _write(self, batch: Batch) -> None:
        row, watch = batch.row(self._loop.non_finite_at_start), self._watch
        if batch.number == 0:
            self._describe(lines=self._loop.lines, first_step=self._script_step(batch))
        self._stale_gradients = "stale_gradients" in row.get("mistakes", ())
        for reason in watch.see(row):
            self._retention.pin(reason, batch.number)
        if watch.dead_for(batch.number) <= AFTERMATH:
            self._store(batch)
        line = (dumps(row) + "\n").encode()
        if os.write(self._log, line) < len(line):
            raise OSError("the disk is full")
        if self._orders.stop_when_dead and watch.dead_for(batch.number) > 2 * AFTERMATH:
            self._describe(cut_short=True, compiled=internals.has_compiled())
            sys.stdout.flush()
            os.killpg(0, signal.SIGKILL)

    def _script_step(self, batch: Batch) -> int | None:
        name, value = self._loop.counter or (None, None)
        # A variable called `step` often counts micro-batches or the turns of one optimizer.
        reliable = len(batch.settings) == 1 and (name != "step" or batch.backwards <= 1)
        return value if reliable else None

    def _store(self, batch: Batch) -> None:
        data = frames.encode(batch.frame() | {"layers": batch.layers(self._positions)})
        chunks, number = self._retention.chunks, batch.number
        chunk = chunks[-1] if chunks else None
        if (
            chunk is None
            or chunk.last != number - 1
            or number - chunk.first >= _CHUNK_BATCHES
            or chunk.size + len(data) > chunk_room(self._orders.budget)
        ):
            if not self._retention.make_room(
                number, max(len(data), chunk_room(self._orders.budget))
            ):
                return
            if chunk is not None:
                os.close(self._chunk)
            chunks.append(chunk := Stored(self._track.chunk_file(number), number, number))
            self._chunk = os.open(chunk.path, os.O_WRONLY | os.O_CREAT, 0o666)
        if os.write(self._chunk, data) < len(data):
            raise OSError("the disk is full")
        chunk.last, chunk.size = number, chunk.size + len(data)


def chunk_room(budget: int) -> int:
    return min(budget // 16, 2**26)
