"""Where a tensor's bytes lie. Everything reads through `Source.open`, by offset."""

import io
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nanhunt.tensors.ranged import RangedFile, neighbours
from nanhunt.tensors.workers import in_requests


class Unreadable(Exception):
    """A file that cannot be read. The message gives the cause; the caller names the file."""


class Damaged(Unreadable):
    """A file of a known format that breaks the format's rules."""


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    open: Callable[[], IO[bytes]]
    size: int
    sequential: bool = False  # compressed: seeking back starts again from the first byte
    remote: tuple[RangedFile, int] | None = None  # the file that it lies in, and from which byte
    path: Path | None = None  # if it is a whole file


def file_source(path: Path) -> Source:
    return Source(lambda: path.open("rb", buffering=0), path.stat().st_size, path=path)


def memory_source(data: bytes) -> Source:
    return Source(lambda: io.BytesIO(data), len(data))


def read_into(stream: Any, offset: int, buffer: memoryview) -> None:
    try:
        stream.seek(offset)
        while buffer.nbytes:
            got = stream.readinto(buffer)
            if not got:
                raise EOFError
            buffer = buffer[got:]
    except EOFError:
        raise Damaged("is truncated: its data ends early") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise Damaged(f"has corrupt compressed data: {error}") from None


def read_range(source: Source, offset: int, length: int) -> bytes:
    if offset < 0 or offset + length > source.size:
        raise Damaged("is truncated: its data ends early")
    data = bytearray(length)
    with source.open() as stream:
        read_into(stream, offset, memoryview(data))
    return bytes(data)


def read_ranges(source: Source, offsets: Sequence[int], length: int) -> list[bytes]:
    """Many short ranges of a remote source, in few and concurrent requests."""
    assert source.remote
    file, base = source.remote

    def read(group: list[int]) -> dict[int, bytes]:
        first = offsets[group[0]]
        data = file.read(base + first, base + offsets[group[-1]] + length)
        return {at: bytes(data[offsets[at] - first :][:length]) for at in group}

    groups = list(neighbours([(offset, offset + length) for offset in offsets]))
    found = {at: data for answer in in_requests(read, groups) for at, data in answer.items()}
    return [found[at] for at in range(len(offsets))]


class Window(io.RawIOBase):
    """A range of a source as a file of its own, for libraries that expect a whole file."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._stream = source.open()
        self._start, self._size, self._position = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        data = bytearray(left if size < 0 else min(size, left))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if wanted.nbytes:
            read_into(self._stream, self._start + self._position, wanted)
        self._position += wanted.nbytes
        return wanted.nbytes

    def close(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()
        super().close()


def window(source: Source, start: int, size: int) -> Source:
    if start < 0 or size < 0 or start + size > source.size:
        raise Damaged("is truncated: its data ends early")
    opener: Any = lambda: Window(source, start, size)  # noqa: E731
    remote = source.remote and (source.remote[0], source.remote[1] + start)
    return Source(opener, size, source.sequential, remote)
