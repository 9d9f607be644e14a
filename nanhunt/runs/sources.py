"""Hashes of the user's source files, to tell whether they have changed since a recording."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash


def hash_files(names: Iterable[str]) -> dict[str, str]:
    """Without those that cannot be read."""
    hashes = {}
    for name in names:
        with suppress(OSError):
            hashes[name] = xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
    return hashes
