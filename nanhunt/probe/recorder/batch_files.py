"""Writes recent batches to disk, a few dozen to a file."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from nanhunt.model.codec import to_json
from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.loop.layer_index import LayerIndex
from nanhunt.probe.recorder.retention import Retention, Stored
from nanhunt.probe.values.norms import Fence
from nanhunt.runs import frames
from nanhunt.runs.track import Track

_BATCHES_A_FILE, _LARGEST_FILE = 64, 2**26
# From this size on, hashing and writing are worth a thread: both release the interpreter.
_LARGE = 2**21


class Pending(NamedTuple):
    """A batch whose figures may still be on a device, and whose data may still be being hashed."""

    batch: Batch
    fence: Fence
    hashing: Future[Any] | None

    @property
    def is_ready(self) -> bool:
        return self.fence.passed() and (self.hashing is None or self.hashing.done())

    def wait(self) -> Batch:
        self.fence.wait()
        if self.hashing:
            self.hashing.result()
        return self.batch


class BatchFiles:
    def __init__(self, track: Track, retention: Retention, layers: LayerIndex) -> None:
        self._track, self._retention, self._layers = track, retention, layers
        retention.fit_budget(retention.held, retention.held + _LARGEST_FILE)
        self._file = -1
        self._open: Stored | None = None
        # The size of the largest batch so far.
        self.largest = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[Any] | None = None

    @property
    def _room(self) -> int:
        return min(self._retention.budget // 16, _LARGEST_FILE)

    def prepare(self, batch: Batch, fence: Fence) -> Pending:
        def hashes() -> object:
            fence.wait()
            return batch.hashes

        return Pending(batch, fence, self._in_background(hashes) if self.largest > _LARGE else None)

    def write(self, batch: Batch) -> None:
        parts = frames.parts_of(to_json(batch.frame(self._layers.table(batch))))
        size = sum(map(len, parts))
        self.largest = max(self.largest, size)
        self._finish_writing()
        if (chunk := self._chunk_for(batch.number, size)) is None:
            return
        chunk.last, chunk.size = batch.number, chunk.size + size
        if size > _LARGE:
            self._writing = self._in_background(partial(_write_all, self._file, parts))
        else:
            write_whole(self._file, b"".join(parts))

    def close(self) -> None:
        self._finish_writing()
        if self._file >= 0:
            os.close(self._file)
        self._file = -1

    def _in_background(self, work: Callable[[], object]) -> Future[Any] | None:
        try:
            return self._thread.submit(work)
        except RuntimeError:
            # The interpreter is shutting down, and starts no more threads.
            work()
            return None

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _chunk_for(self, number: int, size: int) -> Stored | None:
        chunk = self._open
        if chunk and chunk.last == number - 1 and chunk in self._retention.files:
            has_room = number - chunk.first < _BATCHES_A_FILE and chunk.size + size <= self._room
            if has_room:
                return chunk
        chunk = Stored("batches", self._track.chunk_file(number), number, number)
        if not self._retention.admit(chunk, reserve=max(size, self._room)):
            return None
        self.close()
        self._open, self._file = chunk, os.open(chunk.path, os.O_WRONLY | os.O_CREAT, 0o666)
        return chunk


def write_whole(file: int, data: bytes) -> None:
    if os.write(file, data) < len(data):
        raise OSError(errno.ENOSPC, "the disk is full")


def _write_all(file: int, parts: list[bytes]) -> None:
    for part in parts:
        write_whole(file, part)
