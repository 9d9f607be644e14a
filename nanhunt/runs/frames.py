"""Frames: JSON documents whose byte strings are stored raw after the text."""

import json
import struct
from collections.abc import Callable
from typing import Any

from nanhunt.model.codec import Json

HEADER = struct.Struct("<QQ")


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Template:
    """The text of frames that differ in a few values, and in none of their byte strings' sizes."""

    # Stands for each of those values.
    HOLE = "\0"

    def __init__(self, text: bytes, data_size: int) -> None:
        self.text = text.replace(b"%", b"%%").replace(compact(self.HOLE), b"%b")
        self.data_size = data_size


class FrameSeries:
    """The frames of one file. A byte string that the frame before had too is not stored again."""

    def __init__(self) -> None:
        self._size = self._end = 0
        self._blobs: list[bytes] = []
        # By the id of each value of this frame: the value, and where its bytes are.
        self._own: dict[int, tuple[Any, Json]] = {}
        # The same for the frame before, and where in the file its bytes begin.
        self._before: dict[int, tuple[Any, Json]] = {}
        self._start_before = 0
        self._encode = json.JSONEncoder(
            default=self._store, separators=(",", ":"), check_circular=False
        ).encode

    def parts_of(self, document: Json) -> list[bytes]:
        """The next frame in pieces, which spares a large one a copy."""
        text, blobs, end = self._encode(document).encode(), self._blobs, self._end
        self._start_before = self._size + HEADER.size + len(text)
        self._size = self._start_before + end
        self._before, self._own, self._blobs, self._end = self._own, {}, [], 0
        return [HEADER.pack(len(text), end), text, *blobs]

    def template_of(self, document: Json) -> Template:
        """For frames that follow. The document itself takes no place in the file."""
        template = Template(self._encode(document).encode(), self._end)
        self._own, self._blobs, self._end = {}, [], 0
        return template

    def filled(
        self, template: Template, holes: tuple[bytes, ...], blobs: list[bytes]
    ) -> list[bytes]:
        """The next frame, from its values' JSON and its new byte strings, in their order."""
        text = template.text % holes
        self._size += HEADER.size + len(text) + template.data_size
        return [HEADER.pack(len(text), template.data_size), text, *blobs]

    def _store(self, value: Any) -> Json:
        if (known := self._own.get(key := id(value))) is not None:
            return known[1]
        if (known := self._before.get(key)) is None:
            self._blobs.append(blob := bytes(value))
            place = {"$bytes": [self._end, self._end + len(blob)]}
            self._end += len(blob)
        elif "$bytes" in (place := known[1]):
            place = {"$earlier": [self._start_before + offset for offset in place["$bytes"]]}
        self._own[key] = (value, place)
        return place


def compact(value: Any) -> bytes:
    return _encode(value).encode()


def encode(document: Json) -> bytes:
    return b"".join(FrameSeries().parts_of(document))


def decode(
    read: Callable[[int], bytes], earlier: Callable[[int, int], bytes] | None = None
) -> Json | None:
    """The next frame, or None at the end or at one that was cut off.

    `earlier` gives the bytes between two offsets of the file, for a frame of a series.
    """
    header = read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    text_size, data_size = HEADER.unpack(header)
    text, data = read(text_size), read(data_size)
    if len(text) < text_size or len(data) < data_size:
        return None

    def fetch(node: Json) -> Any:
        if "$earlier" in node and earlier:
            return earlier(*node["$earlier"])
        return data[slice(*node["$bytes"])] if "$bytes" in node else node

    document: Json = json.loads(text, object_hook=fetch)
    return document
