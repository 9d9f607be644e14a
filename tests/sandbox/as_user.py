"""Run a command as an ordinary user, on a system that lacks some of what a sandbox uses.

    python as_user.py [LACK...] -- COMMAND...

A LACK is `namespaces`, or a key of `MISSING`. The caller's files appear as that user's, and the
kernel itself refuses what is switched off.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

IS_X86 = os.uname().machine == "x86_64"
# The system calls that then fail.
MISSING = {
    "landlock": [444],
    "mount-api": [428, 429, 442],
    "ptrace": [101 if IS_X86 else 117],
    "notification": [317 if IS_X86 else 277],
}
LOAD_NUMBER, ALLOW, FAIL = (0x20, 0, 0, 0), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50000 | errno.ENOSYS)

libc = ctypes.CDLL(None, use_errno=True)
lacks, command = sys.argv[1 : sys.argv.index("--")], sys.argv[sys.argv.index("--") + 1 :]
user, group = os.getuid(), os.getgid()

if libc.unshare(0x10000000):  # CLONE_NEWUSER
    sys.exit("cannot make a user namespace")
Path("/proc/self/setgroups").write_text("deny")
Path("/proc/self/uid_map").write_text(f"1234 {user} 1")
Path("/proc/self/gid_map").write_text(f"1234 {group} 1")
if "namespaces" in lacks:
    # This limit belongs to the namespace that was just made.
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
steps = [LOAD_NUMBER]
for lack in lacks:
    for number in MISSING.get(lack, []):
        steps += [(0x15, 0, 1, number), FAIL]
steps.append(ALLOW)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
if libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0):
    sys.exit("cannot install a seccomp filter")
os.execvp(command[0], command)
