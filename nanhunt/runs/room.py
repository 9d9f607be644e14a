"""How much a recording may store. Free space says nothing of a quota, so room is also tried for."""

import ctypes
import errno
import os
import shutil
import tempfile
from pathlib import Path

from nanhunt.model.recording import DEFAULT_BUDGET
from nanhunt.sandbox import mount_table

# A recording takes at most a third of the room that there would be without it.
SHARE = 3
_LARGEST_BUDGET = 2**38
FULL = (errno.ENOSPC, errno.EDQUOT)


def default_budget(folder: Path) -> int:
    """For all the training processes of a run together."""
    budget = min(shutil.disk_usage(folder).free // SHARE, _LARGEST_BUDGET)
    if mount_table.is_local(str(folder)) or _try_to_allocate(folder, 1) is not None:
        return budget
    # A shared file system, on which a quota is likely and cannot be seen.
    return min(budget, DEFAULT_BUDGET)


def has_room(folder: Path, size: int) -> bool:
    """Whether this user could write so many more bytes there, as far as can be told."""
    if shutil.disk_usage(folder).free < size:
        return False
    # On tmpfs the try itself would take that much memory.
    if size == 0 or mount_table.kind_at(str(folder)) == "tmpfs":
        return True
    return _try_to_allocate(folder, size) is not False


def is_full(folder: Path) -> bool:
    """Whether even a small write fails there for lack of room."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(2**20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return is_lack_of_room(error)
    return False


def is_lack_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in FULL


def _try_to_allocate(folder: Path, size: int) -> bool | None:
    """Reserve the blocks, which any kind of quota counts, and free them. None if it cannot be told.

    `os.posix_fallocate` would write the whole file where the file system cannot reserve.
    """
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)
    if fallocate is None:
        return None
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size)) < 0:
                raise OSError(ctypes.get_errno(), "fallocate")
    except OSError as error:
        return False if is_lack_of_room(error) else None
    return True
