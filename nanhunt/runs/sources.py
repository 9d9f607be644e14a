"""The user's source files as they were recorded: a hash of each, and a copy named after that."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from nanhunt.atomic import replacing
from nanhunt.runs.privacy import restrict_to_source

_LARGEST_COPY = 2**20


def hash_files(names: Iterable[str]) -> dict[str, str]:
    """Without those that cannot be read."""
    hashes = {}
    for name in names:
        with suppress(OSError):
            hashes[name] = xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
    return hashes


def keep_copies(hashes: dict[str, str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, digest in hashes.items():
        with suppress(OSError):
            if os.path.getsize(name) <= _LARGEST_COPY:
                with replacing(folder / digest) as draft:
                    shutil.copyfile(name, draft)
                    restrict_to_source(draft, Path(name))
