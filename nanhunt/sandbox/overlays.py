"""Make every mount read-only, with copy-on-write overlays on top that take the writes.

Nothing here removes a file: what is to be hidden gets a whiteout in the overlay's upper folder.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from nanhunt.paths import is_under, is_under_any, outermost
from nanhunt.sandbox import linux, mount_table
from nanhunt.sandbox.copies import Copies
from nanhunt.sandbox.gate.sockets import unix_names
from nanhunt.sandbox.plan import SHARED_MEMORY, Plan

_MOST_ADOPTED_ENTRIES = 5000
_LARGEST_ADOPTED_FILE = 2**18


class Overlays(NamedTuple):
    # Each covered folder, with the upper folder that takes its changes.
    uppers: dict[str, str]
    own_files_only: bool


def try_mounts() -> None:
    """Raise OSError unless the mounts can be made read-only. It changes this process for good."""
    linux.enter_private_mounts()
    os.close(linux.copy_mounts("/proc"))
    linux.make_all_read_only()


def try_upper_layer(folder: str) -> None:
    """Raise OSError unless an overlay can keep its changes in an empty folder.

    It needs private mounts. That the mount succeeds is not enough: without extended attributes,
    as on tmpfs before Linux 6.6, a folder that was hidden cannot be made again.
    """
    os.makedirs(f"{folder}/lower/hidden")
    lower = _alias(f"{folder}/lower")
    _cover(f"{folder}/lower", lower, f"{_alias(folder)}/upper", f"{_alias(folder)}/work")
    os.rmdir(f"{folder}/lower/hidden")
    os.mkdir(f"{folder}/lower/hidden")


def mount_all(plan: Plan, caches: list[str], copies: Copies) -> Overlays:
    """What is written to `caches` stays in the scratch folder for the next launch."""
    overlays = Overlays({}, linux.enter_private_mounts())
    folders = mount_table.folders_to_cover(mount_table.read_mounts(), plan.expected)
    shared_memory = os.path.realpath(SHARED_MEMORY)
    stores = dict.fromkeys(folders if plan.means.overlays else [], plan.folder)
    os.mkdir(memory := f"{plan.folder}/memory")
    with suppress(OSError):
        linux.mount("tmpfs", memory)
        try_upper_layer(f"{memory}/trial")
        stores[shared_memory] = memory
    real = _copy_each(outermost([*plan.writable, "/proc"]))
    # Through an overlay, a socket leads nowhere.
    sockets = _copy_each(name for name in unix_names() if is_under_any(name, stores))
    # These paths still lead to the real thing once an overlay lies over it.
    scratch = _alias(plan.scratch)
    lowers = {cache: _alias(cache) for cache in caches if os.path.isdir(cache)}

    for number, (folder, store) in enumerate(stores.items()):
        with suppress(OSError):
            layer = f"{scratch}{store.removeprefix(plan.scratch)}/{number}"
            take_over = _prepare(folder, f"{layer}/upper", plan, adopt=overlays.own_files_only)
            if store != memory:
                copies.put_back(folder, take_over)
            _cover(folder, _alias(folder), f"{layer}/upper", f"{layer}/work")
            overlays.uppers[folder] = f"{store}/{number}/upper"
    for number, cache in enumerate(caches):
        if is_under_any(cache, overlays.uppers):
            with suppress(OSError):
                os.makedirs(cache, exist_ok=True)
                own = f"{scratch}{plan.folder.removeprefix(plan.scratch)}/cache-{number}"
                os.makedirs(empty := f"{own}/empty")
                _cover(cache, lowers.get(cache, empty), f"{scratch}/cache-{number}", f"{own}/work")

    # Without an overlay it must still take a loader's batches, and only the gate guards it.
    diverted = _copy_each(dict.fromkeys([*overlays.uppers, shared_memory]))
    linux.make_all_read_only()
    for place, handle in (diverted | real).items():
        linux.attach_mounts(handle, place)
    for place, handle in sockets.items():
        with suppress(OSError):
            linux.attach_mounts(handle, place)
    return overlays


def _cover(folder: str, lower: str, upper: str, work: str) -> None:
    os.makedirs(upper, exist_ok=True)
    os.makedirs(work)
    # Without `volatile`, unmounting would wait for the whole disk to be flushed.
    options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile"
    linux.mount("overlay", folder, options)


def _prepare(folder: str, upper: str, plan: Plan, *, adopt: bool) -> Callable[[str], str]:
    """Fill an upper folder. Return the function that makes a subfolder's twin there."""

    def take_over(path: str) -> str:
        copy = upper + path.removeprefix(folder)
        if not os.path.isdir(copy):
            if path != folder:
                take_over(os.path.dirname(path))
            os.makedirs(copy)
            os.chmod(copy, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        return copy

    take_over(folder)
    covered = outermost(p for p in [*plan.hidden, *plan.restored] if is_under(p, folder))
    for path in covered:
        if path != folder and os.path.isdir(parent := os.path.dirname(path)):
            os.mknod(f"{take_over(parent)}/{os.path.basename(path)}", stat.S_IFCHR)
    # A write would fail where the kernel must copy up something of another owner or group.
    places = [p for p in plan.expected if is_under(p, folder) and not is_under_any(p, covered)]
    for place in places if adopt else []:
        take_over(place)
        for entry in islice(_shared_entries(place), _MOST_ADOPTED_ENTRIES):
            if is_under_any(entry.path, covered):
                continue
            if entry.is_dir(follow_symlinks=False):
                take_over(entry.path)
            elif entry.is_file(follow_symlinks=False):
                with suppress(OSError):
                    if entry.stat().st_size <= _LARGEST_ADOPTED_FILE:
                        shutil.copy2(entry, take_over(os.path.dirname(entry.path)))
    return take_over


def _shared_entries(place: str) -> Iterator[os.DirEntry[str]]:
    """In a folder that a team shares, what this user may write to, the nearest first."""
    pending = [place] if os.stat(place).st_gid != os.getgid() else []
    for folder in pending:
        with suppress(OSError):
            if not os.access(folder, os.W_OK) or os.stat(folder).st_mode & stat.S_ISVTX:
                continue
            for entry in os.scandir(folder):
                if os.access(entry, os.W_OK):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    yield entry


def _copy_each(paths: Iterable[str]) -> dict[str, int]:
    handles = {}
    for path in paths:
        with suppress(OSError):
            handles[path] = linux.copy_mounts(path)
    return handles


def _alias(path: str) -> str:
    """It also suits a mount's options, which cannot hold every character that a path can."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"
