"""Which folders to lay an overlay over. What is left out is read-only, so it is no less safe."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from nanhunt.paths import is_under

_KERNELS_OWN = ("/dev", "/proc", "/sys")
_SYSTEMS_OWN = ("/bin", "/boot", "/etc", "/lib", "/lib64", "/run", "/sbin", "/snap", "/usr")
# Touching a network file system can hang, so those are covered only where writes are expected.
_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs", "tmpfs", "xfs", "zfs"}
# No other kind gets an overlay: on GPFS the mount succeeds, and can then panic the node.
_BEAR_AN_OVERLAY = _LOCAL | {"nfs", "nfs4"}
_MOST_SUBFOLDERS = 64


class Mount(NamedTuple):
    kind: str
    writable: bool


def read_mounts() -> dict[str, Mount]:
    mounts = {}
    with (
        suppress(FileNotFoundError),
        open("/proc/self/mountinfo", errors="surrogateescape") as table,
    ):
        for fields in map(str.split, table):
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4])
            mounts[point] = Mount(fields[fields.index("-") + 1], "rw" in fields[5].split(","))
    return mounts


def folders_to_cover(mounts: dict[str, Mount], expected: list[str]) -> list[str]:
    """The largest that hold no other mount, which an overlay would hide."""

    def is_expected(folder: str) -> bool:
        return any(is_under(place, folder) for place in expected)

    def visit(folder: str, mount: Mount) -> Iterator[str]:
        mount = mounts.get(folder, mount)
        unlikely = folder in _SYSTEMS_OWN or mount.kind not in _LOCAL
        if folder in _KERNELS_OWN or (unlikely and not is_expected(folder)):
            return
        if folder != "/" and not any(is_under(p, folder) and p != folder for p in mounts):
            if mount.writable and mount.kind in _BEAR_AN_OVERLAY:
                yield folder
            return
        subfolders = _subfolders(folder)
        for each in subfolders:
            if len(subfolders) <= _MOST_SUBFOLDERS or is_expected(each):
                yield from visit(each, mount)

    return list(visit("/", Mount("rootfs", True)))


def kind_at(path: str) -> str:
    """The kind of file system that holds a path. Empty where the system does not tell."""
    mounts, path = read_mounts(), os.path.realpath(path)
    points = [point for point in mounts if is_under(path, point)]
    return mounts[max(points, key=len)].kind if points else ""


def is_local(path: str) -> bool:
    return kind_at(path) in _LOCAL


def _subfolders(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    return []
