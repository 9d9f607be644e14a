"""Find out by trial what this system has to hold a command back with.

It runs as a process of its own, since it forks, and each trial runs in a child, since a namespace
or a filter cannot be left again.
"""

import ctypes
import errno
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from nanhunt.sandbox import linux, mount_table, overlays, processes, scratch
from nanhunt.sandbox.gate.call import Answer, Call, Skip
from nanhunt.sandbox.gate.notification import Listener
from nanhunt.sandbox.gate.ptrace import Tracer
from nanhunt.sandbox.gate.syscalls import by_number
from nanhunt.sandbox.plan import Means

GATES: dict[str, type[Tracer | Listener]] = {"ptrace": Tracer, "notification": Listener}


def survey(places: list[str], *, with_mounts: bool) -> tuple[Means, str]:
    """The means, and the first of the places for scratch space that suits them."""
    question = json.dumps([places, with_mounts and not os.environ.get("NANHUNT_NO_MOUNT")])
    answer = subprocess.check_output([sys.executable, "-P", "-m", __name__, question])
    means, place = json.loads(answer)
    return Means(*means), place


def _find_means(places: list[str], with_mounts: bool) -> tuple[Means, str]:
    if sys.platform != "linux":
        return Means(), places[0]
    _succeeds(_load_gpu_driver)
    mounts = with_mounts and _succeeds(overlays.try_mounts)
    gates = (name for name in GATES if _succeeds(partial(_try_gate, name, mounts=mounts)))
    gate = next(gates, None) if by_number() else None
    place = next(filter(_holds_upper_layers, places), None) if mounts else None
    return Means(gate, mounts, overlays=place is not None), place or places[0]


def _succeeds(trial: Callable[[], object]) -> bool:
    def quietly() -> int:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        trial()
        return 0

    return processes.Child(quietly).wait() == 0


def _load_gpu_driver() -> None:
    """CUDA's first use after a boot runs a setuid helper, which a sandbox would not allow."""
    if os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm"):
        ctypes.CDLL("libcuda.so.1").cuInit(0)


def _try_gate(name: str, *, mounts: bool) -> None:
    """Have it read the paths of two calls, refuse one, and let the other proceed."""

    def decide(call: Call) -> Answer:
        return Skip(errno.EXDEV) if call.path(call.syscall.paths[0]) == "/" else None

    def error_of_making(path: str) -> int | None:
        try:
            os.mkdir(path)
        except OSError as error:
            return error.errno
        return None

    def work() -> int:
        return (error_of_making("/"), error_of_making("/proc")) != (errno.EXDEV, errno.EEXIST)

    # The right to trace can depend on the namespace.
    if mounts:
        linux.enter_private_mounts()
    if GATES[name](work, decide).wait():
        raise OSError(f"the gate does not work by {name}")


def _holds_upper_layers(place: str) -> bool:
    def trial(folder: str) -> None:
        linux.enter_private_mounts()
        overlays.try_upper_layer(folder)

    # Even a trial must not put an overlay on an unknown kind of file system.
    if mount_table.is_local(place):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="nanhunt-", dir=place)
            holds = _succeeds(partial(trial, folder))
            scratch.remove(Path(folder))
            return holds
    return False


if __name__ == "__main__":
    print(json.dumps(_find_means(*json.loads(sys.argv[1]))))
