"""Writes recent batches to disk, a few dozen to a file."""

import os
import time

from nanhunt.probe.batch import Batch
from nanhunt.probe.layer_index import LayerIndex
from nanhunt.probe.retention import Retention, Stored
from nanhunt.runs import frames
from nanhunt.runs.track import Track

_BATCHES_A_FILE = 64
# Very quick batches are encoded several at a time, which takes half as long.
_LONGEST_WAIT = 0.05


class BatchFiles:
    def __init__(self, track: Track, retention: Retention, layers: LayerIndex) -> None:
        self._track, self._retention, self._layers = track, retention, layers
        self._room = min(retention.budget // 16, 2**26)
        self._waiting: list[Batch] = []
        self._flushed, self._file = 0.0, -1

    def add(self, batch: Batch, *, urgent: bool) -> None:
        self._waiting.append(batch)
        if urgent or time.monotonic() - self._flushed > _LONGEST_WAIT:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._flushed = self._waiting, [], time.monotonic()
        for batch in waiting:
            data = frames.encode(batch.frame() | {"layers": self._layers.table(batch)})
            if (chunk := self._chunk_for(batch.number, len(data))) is not None:
                write_whole(self._file, data)
                chunk.last, chunk.size = batch.number, chunk.size + len(data)

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file = -1

    def _chunk_for(self, number: int, size: int) -> Stored | None:
        chunks = self._retention.chunks
        if chunks and chunks[-1].last == number - 1:
            chunk = chunks[-1]
            if number - chunk.first < _BATCHES_A_FILE and chunk.size + size <= self._room:
                return chunk
        if not self._retention.make_room(number, max(size, self._room)):
            return None
        chunks.append(Stored(self._track.chunk_file(number), number, number))
        self.close()
        self._file = os.open(chunks[-1].path, os.O_WRONLY | os.O_CREAT, 0o666)
        return chunks[-1]


def write_whole(file: int, data: bytes) -> None:
    if os.write(file, data) < len(data):
        raise OSError("the disk is full")
