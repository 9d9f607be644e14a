"""A system call that waits at the gate, and the answers that it can get."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nanhunt.paths import is_under
from nanhunt.sandbox.gate.syscalls import PathArgument, Syscall

_LONGEST_PATH = 4096
_AT_FDCWD = -100
# They would lead to the supervisor's own files. Each has its place in the caller's part of /proc.
_NAMES_FOR_ONESELF = {
    "/proc/self": "",
    "/proc/thread-self": "",
    "/dev/fd": "/fd",
    "/dev/stdout": "/fd/1",
    "/dev/stderr": "/fd/2",
}


class Call(NamedTuple):
    syscall: Syscall
    thread: int
    arguments: Sequence[int]

    def integer(self, position: int) -> int:
        """An argument that C declares as `int`."""
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        """The caller's memory. Less than `size` where its mapping ends."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def descriptor(self, position: int) -> str:
        """The link in /proc to the file that an argument stands for."""
        number = self.integer(position)
        return f"/proc/{self.thread}/{'cwd' if number == _AT_FDCWD else f'fd/{number}'}"

    def path(self, argument: PathArgument) -> str:
        """The real path that an argument names."""
        name = ""
        if argument.name is not None and (address := self.arguments[argument.name]):
            name = os.fsdecode(self.read(address, _LONGEST_PATH).partition(b"\0")[0])
        folder = None if argument.descriptor is None else self.descriptor(argument.descriptor)
        return self.resolve(name, folder, follow=argument.follows_link)

    def resolve(self, name: str, folder: str | None = None, *, follow: bool) -> str:
        """A name as the caller means it: relative to `folder`, or to its working directory."""
        own = f"/proc/{self.thread}"
        for alias, place in _NAMES_FOR_ONESELF.items():
            if is_under(name, alias):
                name = own + place + name.removeprefix(alias)
        parent, entry = os.path.split(os.path.join(folder or f"{own}/cwd", name))
        if follow or entry in ("", ".", ".."):
            return os.path.realpath(os.path.join(parent, entry))
        return os.path.join(os.path.realpath(parent), entry)


class Skip(NamedTuple):
    """The call is not made. It fails with this errno, or seems to succeed with 0."""

    error: int


# None lets the call proceed.
Answer = Skip | None
Decide = Callable[[Call], Answer]
