"""Writes recent batches to disk, a few dozen to a file."""

import os

from nanhunt.model.codec import to_json
from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.loop.layer_index import LayerIndex
from nanhunt.probe.recorder.retention import Retention, Stored
from nanhunt.runs.frames import FrameSeries
from nanhunt.runs.track import Track

_BATCHES_A_FILE, _LARGEST_FILE = 64, 2**26
# Smaller parts are joined, to be written with one call.
_LARGE_PART = 2**20


class BatchFiles:
    def __init__(self, track: Track, retention: Retention, layers: LayerIndex) -> None:
        self._track, self._retention, self._layers = track, retention, layers
        retention.fit_budget(retention.held, retention.held + _LARGEST_FILE)
        self._file = -1
        self._open: Stored | None = None
        self._series = FrameSeries()
        self._unwritten: list[bytes] = []
        # The size of the largest batch so far.
        self.largest = 0

    def add(self, batch: Batch) -> None:
        """It is on disk after the next `flush`."""
        document, chunk = to_json(batch.frame(self._layers.table(batch))), self._open
        room = min(self._retention.budget // 16, _LARGEST_FILE)
        if chunk and self._continues(chunk, batch.number):
            parts = self._series.parts_of(document)
            if chunk.size + (size := sum(map(len, parts))) <= room:
                self._append(chunk, batch.number, parts, size)
                return
        self.close()
        self._series = FrameSeries()
        parts = self._series.parts_of(document)
        self.largest = max(self.largest, size := sum(map(len, parts)))
        chunk = Stored("batches", self._track.chunk_file(batch.number), batch.number, batch.number)
        if self._retention.admit(chunk, reserve=max(size, room)):
            self._open, self._file = chunk, os.open(chunk.path, os.O_WRONLY | os.O_CREAT, 0o666)
            self._append(chunk, batch.number, parts, size)

    def flush(self) -> None:
        parts, self._unwritten = self._unwritten, []
        if parts and max(map(len, parts)) < _LARGE_PART:
            parts = [b"".join(parts)]
        for part in parts:
            write_whole(self._file, part)

    def close(self) -> None:
        file, self._open = self._file, None
        if file >= 0:
            try:
                self.flush()
            finally:
                self._file = -1
                os.close(file)

    def _continues(self, chunk: Stored, number: int) -> bool:
        follows = chunk.last == number - 1 and number - chunk.first < _BATCHES_A_FILE
        return follows and chunk in self._retention.files

    def _append(self, chunk: Stored, number: int, parts: list[bytes], size: int) -> None:
        chunk.last, chunk.size, self.largest = number, chunk.size + size, max(self.largest, size)
        self._unwritten += parts


def write_whole(file: int, data: bytes) -> None:
    """A write that stops short has its cause, such as a full disk, raised by the next."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]
