"""What Linux offers without privilege: a private overlay mount, and Landlock."""

import ctypes
import os
import struct
import sys
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
# Writing a file, and removing or making an entry of any kind.
_CHANGES = 1 << 1 | 0b1_1111_1111 << 4
_REFER, _TRUNCATE = 1 << 13, 1 << 14


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def landlock_version() -> int:
    return max(_libc.syscall(_CREATE_RULESET, None, 0, 1), 0) if sys.platform == "linux" else 0


def allow_changes_only_in(folders: list[str]) -> None:
    version = landlock_version()
    rights = _CHANGES | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0))
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            _checked(_libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0))
            os.close(handle)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def enter_private_mounts() -> None:
    user, group = os.getuid(), os.getgid()
    if _libc.unshare(_CLONE_NEWNS) < 0:
        _checked(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # Without this, a mount made here would appear to the rest of the system.
    _mount("none", "/", "none", _MS_REC | _MS_PRIVATE)


def cover(folder: str, store: str, expose: list[str]) -> None:
    """Mount a copy-on-write view over `folder`. The folders in `expose` stay the real ones."""
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        points = [line.split()[4].replace("\\040", " ") for line in table]
    if any(point.startswith(folder.rstrip("/") + "/") for point in points):
        raise OSError("an overlay would hide the mounts inside this folder")
    for part in ("upper", "work"):
        os.makedirs(f"{store}/{part}")
    # By descriptor, since the options cannot hold every character that a path can.
    lower, upper, work = (_alias(path) for path in (folder, f"{store}/upper", f"{store}/work"))
    exposed = {path: _alias(path) for path in expose}
    options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    _mount("overlay", folder, "overlay", 0, options)
    for path, alias in exposed.items():
        _mount(alias, path, "none", _MS_BIND)


def _alias(path: str) -> str:
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"
