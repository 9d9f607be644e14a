"""Zip archives, read in place. `zipfile` lists the members; their data is read by offset."""

import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.contents import Checksum
from nanhunt.tensors.sources import (
    Damaged,
    Source,
    Unreadable,
    Window,
    file_source,
    read_into,
    read_range,
    read_ranges,
)

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK = 2**20
_FEW_MEMBERS = 8  # as in a torch file of one tensor


class _Member(NamedTuple):
    """Smaller than a ZipInfo, which matters at a member for each of 100,000 tensors."""

    header: int
    stored_size: int
    size: int
    method: int
    crc: int


class Archive:
    def __init__(self, source: Source) -> None:
        self._source = source
        _check_directory_size(source)
        try:
            with Window(source, 0, source.size) as stream, zipfile.ZipFile(stream) as listing:
                self.members = {
                    i.filename: _Member(
                        i.header_offset, i.compress_size, i.file_size, i.compress_type, i.CRC
                    )
                    for i in listing.infolist()
                }
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error):
            raise Damaged(
                "is truncated or corrupt: its zip directory is missing or invalid"
            ) from None
        limits.check_expansion(sum(member.size for member in self.members.values()), source.size)
        self._opened: dict[int, zipfile.ZipFile] = {}
        self._headers: dict[int, bytes] = {}
        if source.remote and len(self.members) > _FEW_MEMBERS:
            offsets = [member.header for member in self.members.values() if member.header >= 0]
            headers = zip(offsets, read_ranges(source, offsets, _LOCAL_HEADER.size), strict=True)
            self._headers = {at: data for at, data in headers if len(data) == _LOCAL_HEADER.size}

    def locate(self, name: str) -> tuple[Source, int, int]:
        """The source, offset and size of a member's content."""
        if name not in self.members:
            raise Damaged(f"lacks its zip member {name}")
        at, stored, size, method, _ = self.members[name]
        header = self._headers.get(at) or read_range(self._source, at, _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        start = at + _LOCAL_HEADER.size + sum(lengths)
        if magic != b"PK\3\4" or start + stored > self._source.size:
            raise Damaged(f"has a corrupt zip member {name}")
        if method == zipfile.ZIP_STORED and size == stored:
            return self._source, start, size
        if method != zipfile.ZIP_DEFLATED:
            raise Unreadable(
                f"compresses {name} by a method other than deflate. Unzip and rezip it"
            )
        return Source(partial(self._inflate, name), size, sequential=True), 0, size

    def _inflate(self, name: str) -> IO[bytes]:
        # A forked worker must not share an open file's position with its parent.
        if os.getpid() not in self._opened:
            self._opened[os.getpid()] = zipfile.ZipFile(Window(self._source, 0, self._source.size))
        try:
            return self._opened[os.getpid()].open(name)
        except (zipfile.BadZipFile, RuntimeError, ValueError):
            raise Damaged(f"has a corrupt or encrypted zip member {name}") from None

    def checksums(self) -> Iterator[Checksum]:
        for name, member in self.members.items():
            yield Checksum(member.size, partial(self.wrong_checksum, name))

    def wrong_checksum(self, name: str) -> str | None:
        expected = self.members[name].crc
        at = self.members[name].header + _LOCAL_HEADER.size
        if name.isascii() and read_range(self._source, at, len(name)) != name.encode():
            return f"has a corrupt zip directory: its entry {name} names another member"
        if not expected:  # torch can be told not to compute them
            return None
        source, start, size = self.locate(name)
        crc, buffer = 0, memoryview(bytearray(min(size, _CHUNK)))
        with source.open() as stream:
            for done in range(0, size, _CHUNK):
                chunk = buffer[: size - done]
                read_into(stream, start + done, chunk)
                crc = zlib.crc32(chunk, crc)
        return None if crc == expected else f"fails its CRC check, in zip member {name}"


def random_access(source: Source) -> Source:
    """`source`, inflated into a temporary file if it can only be read from the start."""
    if not source.sequential:
        return source
    with tempfile.NamedTemporaryFile(prefix="nanhunt-", delete=False) as copy:
        path = Path(copy.name)
        try:
            with Window(source, 0, source.size) as stream:
                shutil.copyfileobj(stream, copy)
        except BaseException:
            path.unlink()
            raise
    inflated = file_source(path)
    weakref.finalize(inflated.open, path.unlink, missing_ok=True)
    return inflated


def _check_directory_size(source: Source) -> None:
    """`zipfile` reads the whole directory at once, so look at the size that it claims first."""
    length = min(source.size, 2**16 + 128)
    tail = read_range(source, source.size - length, length)
    wide, narrow = tail.rfind(b"PK\6\6"), tail.rfind(b"PK\5\6")
    field = tail[wide + 40 : wide + 48] if narrow - wide == 76 else tail[narrow + 12 : narrow + 16]
    claimed = int.from_bytes(field, "little")
    if narrow >= 0 and claimed <= source.size:
        limits.check(claimed, limits.ZIP_DIRECTORY_BYTES, "bytes of zip directory")
