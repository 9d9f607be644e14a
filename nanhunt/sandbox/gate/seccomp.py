"""The seccomp filter that has the kernel stop the gate's system calls."""

import ctypes
import errno
import struct

from nanhunt.sandbox import linux
from nanhunt.sandbox.gate.syscalls import MACHINE, WRITING_FLAGS, Effect, Syscall, by_number

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SECCOMP_SYSCALL = {"x86_64": 317, "aarch64": 277}
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _NOTIFY, _MISSING = 0x7FFF0000, 0x7FF00000, 0x7FC00000, 0x50000 | errno.ENOSYS
# Offsets in `struct seccomp_data`.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_ADDRESS_LENGTH_OF_SENDTO, _ALL_BITS = 5, 0xFFFFFFFF

# A code, how far to jump if its test holds and if it does not, and a value.
Instruction = tuple[int, int, int, int]


def stop_for_tracer() -> None:
    """From now on, this thread and all that it starts stop for their ptrace tracer."""
    code = _assemble(_TRACE)
    linux.forbid_new_privileges()
    linux.prctl(_PR_SET_SECCOMP, _MODE_FILTER, _program(code))


def stop_for_listener() -> int:
    """The same for whoever reads the descriptor that is returned."""
    code = _assemble(_NOTIFY)
    linux.forbid_new_privileges()
    return linux.syscall(_SECCOMP_SYSCALL[MACHINE], _SET_MODE_FILTER, _NEW_LISTENER, _program(code))


def _assemble(stop: int) -> ctypes.Array[ctypes.c_char]:
    steps: list[Instruction] = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[MACHINE]),
        # A 32-bit program has other numbers, so none of its calls can be checked.
        (_RETURN, 0, 0, _MISSING),
        (_LOAD, 0, 0, _NUMBER),
    ]
    for number, syscall in by_number().items():
        decision = _decision(syscall, stop)
        steps += [(_JUMP_IF_EQUAL, 0, len(decision), number), *decision]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = b"".join(struct.pack("HBBI", *step) for step in steps)
    return ctypes.create_string_buffer(code, len(code))


def _decision(syscall: Syscall, stop: int) -> list[Instruction]:
    """The kernel itself lets the commonest pass: reading a file, and sending on a connection."""
    if syscall.effect == Effect.UNAVAILABLE:
        return [(_RETURN, 0, 0, _MISSING)]
    if syscall.effect == Effect.OPEN and syscall.flags is not None:
        return _stop_if_any_bit(syscall.flags, WRITING_FLAGS, stop)
    if syscall.name == "sendto":
        return _stop_if_any_bit(_ADDRESS_LENGTH_OF_SENDTO, _ALL_BITS, stop)
    return [(_RETURN, 0, 0, stop)]


def _stop_if_any_bit(argument: int, bits: int, stop: int) -> list[Instruction]:
    return [
        (_LOAD, 0, 0, _ARGUMENTS + 8 * argument),
        (_JUMP_IF_ANY_BIT, 0, 1, bits),
        (_RETURN, 0, 0, stop),
        (_RETURN, 0, 0, _ALLOW),
    ]


def _program(code: ctypes.Array[ctypes.c_char]) -> bytes:
    return struct.pack("HP", len(code) // 8, ctypes.addressof(code))
