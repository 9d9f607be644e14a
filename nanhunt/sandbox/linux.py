"""The system calls that Python lacks: private mounts, Landlock, prctl and ptrace."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nanhunt.sandbox import processes

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
# These numbers are the same on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_AT_FDCWD, _AT_RECURSIVE, _OPEN_TREE_CLONE, _FROM_DESCRIPTOR, _READ_ONLY = -100, 0x8000, 1, 4, 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
# Removing or making an entry of any kind.
_ENTRIES = 0b1_1111_1111 << 4


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _widened(arguments: Iterable[int | bytes | None]) -> list[ctypes.c_long | bytes | None]:
    return [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]


def syscall(number: int, *arguments: int | bytes | None) -> int:
    return _checked(_libc.syscall(number, *_widened(arguments)))


def prctl(option: int, first: int, second: int | bytes = 0) -> None:
    _checked(_libc.prctl(option, *_widened([first, second, 0, 0])))


def ptrace(request: int, thread: int, address: int, data: int) -> None:
    _checked(_libc.ptrace(*_widened([request, thread, address, data])))


def forbid_new_privileges() -> None:
    """Landlock and seccomp demand it of an ordinary user."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        prctl(_PR_SET_CHILD_SUBREAPER, 1)


def landlock_version() -> int:
    try:
        return syscall(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow_changes_only_in(places: Iterable[str], *, writes_in: Iterable[str]) -> None:
    version = landlock_version()
    writing = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    changing = writing | _ENTRIES | (_REFER if version >= 2 else 0)
    ruleset = syscall(_CREATE_RULESET, struct.pack("Q", changing), 8, 0)
    rules = [(place, changing if os.path.isdir(place) else writing) for place in places]
    for place, rights in rules + [(folder, writing) for folder in writes_in]:
        with suppress(FileNotFoundError, PermissionError):
            handle = os.open(place, os.O_PATH)
            syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    forbid_new_privileges()
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def enter_private_mounts() -> bool:
    """Return whether that took a user namespace which knows no other owner than this user."""
    own_files_only = False
    if _libc.unshare(_CLONE_NEWNS) < 0:
        own_files_only = os.getuid() != 0
        if own_files_only:
            _enter_as_this_user()
        else:
            _enter_with_all_users()
    # No mount made here appears outside, and those of an automounter still arrive.
    mount("none", "/", flags=_MS_REC | _MS_SLAVE)
    return own_files_only


def _enter_as_this_user() -> None:
    user, group = os.getuid(), os.getgid()
    _checked(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)


def _enter_with_all_users() -> None:
    """Root's right to read any file covers only the owners that its namespace knows."""
    entered, tell_entered = os.pipe()

    # Only a process that is still outside may write such maps.
    def write_maps() -> int:
        os.close(tell_entered)
        os.read(entered, 1)
        with suppress(OSError):
            for name in ("uid_map", "gid_map"):
                ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
                same = "".join(f"{first} {first} {length}\n" for first, _, length in ranges)
                Path(f"/proc/{os.getppid()}", name).write_text(same)
            return 0
        return 1

    helper = processes.Child(write_maps)
    unshared = _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS) == 0
    os.close(tell_entered)
    os.close(entered)
    if helper.wait() or not unshared:
        raise PermissionError("root cannot make a user namespace that has all users")


def mount(kind: str, target: str, options: str = "", flags: int = 0) -> None:
    names = map(os.fsencode, (kind, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def copy_mounts(path: str) -> int:
    """A handle on what lies at `path` now, which later changes to the mounts do not reach."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    return syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)


def attach_mounts(handle: int, path: str) -> None:
    syscall(_MOVE_MOUNT, handle, b"", _AT_FDCWD, os.fsencode(path), _FROM_DESCRIPTOR)
    os.close(handle)


def make_all_read_only() -> None:
    change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    syscall(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, change, len(change))
