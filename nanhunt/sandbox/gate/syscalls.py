"""The system calls that the gate stops, and what their arguments mean."""

import os
from enum import Enum, auto
from typing import NamedTuple

_COLUMNS = {"x86_64": 0, "aarch64": 1}
MACHINE = os.uname().machine
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Effect(Enum):
    CONNECT = auto()
    BIND = auto()
    SEND = auto()
    SIGNAL = auto()
    # Of a path: opening it for writing, making it, removing it, or changing its size or metadata.
    OPEN = auto()
    CREATE = auto()
    REMOVE = auto()
    MODIFY = auto()
    RENAME = auto()
    LINK = auto()
    MOUNT = auto()
    # It would get past the gate, and its callers have an older call to fall back on.
    UNAVAILABLE = auto()


class PathArgument(NamedTuple):
    """Positions among a call's arguments. Without a name, the descriptor is the file itself."""

    name: int | None
    descriptor: int | None = None
    follows_link: bool = False


class Syscall(NamedTuple):
    name: str
    # For each machine in `_COLUMNS`; None where it has no such call.
    numbers: tuple[int | None, int | None]
    effect: Effect
    paths: tuple[PathArgument, ...] = ()
    # The position of the flags that say whether it writes, or whether it follows a link.
    flags: int | None = None


_ENTRY, _ENTRY_AT = PathArgument(0), PathArgument(1, 0)
_TARGET, _TARGET_AT = PathArgument(0, None, True), PathArgument(1, 0, True)
_DESCRIPTOR = PathArgument(None, 0)
_TWO, _TWO_AT = (_ENTRY, PathArgument(1)), (_ENTRY_AT, PathArgument(3, 2))

SYSCALLS = (
    Syscall("connect", (42, 203), Effect.CONNECT),
    Syscall("bind", (49, 200), Effect.BIND),
    Syscall("listen", (50, 201), Effect.BIND),
    Syscall("sendto", (44, 206), Effect.SEND),
    Syscall("sendmsg", (46, 211), Effect.SEND),
    Syscall("sendmmsg", (307, 269), Effect.SEND),
    Syscall("kill", (62, 129), Effect.SIGNAL),
    Syscall("tkill", (200, 130), Effect.SIGNAL),
    Syscall("tgkill", (234, 131), Effect.SIGNAL),
    Syscall("rt_sigqueueinfo", (129, 138), Effect.SIGNAL),
    Syscall("rt_tgsigqueueinfo", (297, 240), Effect.SIGNAL),
    Syscall("pidfd_send_signal", (424, 424), Effect.SIGNAL),
    Syscall("open", (2, None), Effect.OPEN, (_TARGET,), flags=1),
    Syscall("openat", (257, 56), Effect.OPEN, (_TARGET_AT,), flags=2),
    Syscall("creat", (85, None), Effect.OPEN, (_TARGET,)),
    Syscall("mkdir", (83, None), Effect.CREATE, (_ENTRY,)),
    Syscall("mkdirat", (258, 34), Effect.CREATE, (_ENTRY_AT,)),
    Syscall("mknod", (133, None), Effect.CREATE, (_ENTRY,)),
    Syscall("mknodat", (259, 33), Effect.CREATE, (_ENTRY_AT,)),
    Syscall("symlink", (88, None), Effect.CREATE, (PathArgument(1),)),
    Syscall("symlinkat", (266, 36), Effect.CREATE, (PathArgument(2, 1),)),
    Syscall("unlink", (87, None), Effect.REMOVE, (_ENTRY,)),
    Syscall("unlinkat", (263, 35), Effect.REMOVE, (_ENTRY_AT,)),
    Syscall("rmdir", (84, None), Effect.REMOVE, (_ENTRY,)),
    Syscall("rename", (82, None), Effect.RENAME, _TWO),
    Syscall("renameat", (264, 38), Effect.RENAME, _TWO_AT),
    Syscall("renameat2", (316, 276), Effect.RENAME, _TWO_AT),
    Syscall("link", (86, None), Effect.LINK, _TWO),
    Syscall("linkat", (265, 37), Effect.LINK, _TWO_AT, flags=4),
    Syscall("truncate", (76, 45), Effect.MODIFY, (_TARGET,)),
    Syscall("chmod", (90, None), Effect.MODIFY, (_TARGET,)),
    Syscall("fchmod", (91, 52), Effect.MODIFY, (_DESCRIPTOR,)),
    Syscall("fchmodat", (268, 53), Effect.MODIFY, (_TARGET_AT,)),
    Syscall("fchmodat2", (452, 452), Effect.MODIFY, (_TARGET_AT,), flags=3),
    Syscall("chown", (92, None), Effect.MODIFY, (_TARGET,)),
    Syscall("lchown", (94, None), Effect.MODIFY, (_ENTRY,)),
    Syscall("fchown", (93, 55), Effect.MODIFY, (_DESCRIPTOR,)),
    Syscall("fchownat", (260, 54), Effect.MODIFY, (_TARGET_AT,), flags=4),
    Syscall("utime", (132, None), Effect.MODIFY, (_TARGET,)),
    Syscall("utimes", (235, None), Effect.MODIFY, (_TARGET,)),
    Syscall("futimesat", (261, None), Effect.MODIFY, (_TARGET_AT,)),
    Syscall("utimensat", (280, 88), Effect.MODIFY, (_TARGET_AT,), flags=3),
    Syscall("setxattr", (188, 5), Effect.MODIFY, (_TARGET,)),
    Syscall("lsetxattr", (189, 6), Effect.MODIFY, (_ENTRY,)),
    Syscall("fsetxattr", (190, 7), Effect.MODIFY, (_DESCRIPTOR,)),
    Syscall("removexattr", (197, 14), Effect.MODIFY, (_TARGET,)),
    Syscall("lremovexattr", (198, 15), Effect.MODIFY, (_ENTRY,)),
    Syscall("fremovexattr", (199, 16), Effect.MODIFY, (_DESCRIPTOR,)),
    Syscall("mount", (165, 40), Effect.MOUNT, (PathArgument(1, None, True),)),
    Syscall("umount2", (166, 39), Effect.MOUNT, (_TARGET,)),
    Syscall("open_tree", (428, 428), Effect.UNAVAILABLE),
    Syscall("fsopen", (430, 430), Effect.UNAVAILABLE),
    Syscall("mount_setattr", (442, 442), Effect.UNAVAILABLE),
    Syscall("io_uring_setup", (425, 425), Effect.UNAVAILABLE),
    Syscall("openat2", (437, 437), Effect.UNAVAILABLE),
    Syscall("setxattrat", (463, 463), Effect.UNAVAILABLE),
    Syscall("removexattrat", (466, 466), Effect.UNAVAILABLE),
    Syscall("file_setattr", (469, 469), Effect.UNAVAILABLE),
)


def by_number() -> dict[int, Syscall]:
    """This machine's calls. Empty for a machine whose numbers are not known."""
    if MACHINE not in _COLUMNS:
        return {}
    numbered = ((each.numbers[_COLUMNS[MACHINE]], each) for each in SYSCALLS)
    return {number: each for number, each in numbered if number is not None}
