"""What a sandbox tells its supervisor, and the supervisor each Python process."""

import json
import os
from typing import NamedTuple, Self

SHARED_MEMORY = "/dev/shm"
_RULES = "NANHUNT_SANDBOX"


class Means(NamedTuple):
    """What this system has to hold a command back with."""

    # How the gate is asked: a key of `survey.GATES`.
    gate: str | None = None
    # Whether all mounts can be made read-only, and whether overlays can then take the writes.
    mounts: bool = False
    overlays: bool = False


class Plan(NamedTuple):
    command: list[str]
    directory: str
    environment: dict[str, str]
    # Scratch space for all launches, and inside it for this one.
    scratch: str
    folder: str
    # A way to `scratch` that is short enough for a socket's path.
    short_scratch: str
    # Where writes are real.
    writable: list[str]
    # See `View`.
    hidden: list[str]
    restored: dict[str, str]
    expected: list[str]
    # See `Permissions`.
    network: bool
    addresses: list[str]
    means: Means
    # Whether later launches repeat this one.
    is_first: bool = False

    @classmethod
    def parse(cls, line: str) -> Self:
        fields = json.loads(line)
        return cls(**fields | {"means": Means(*fields["means"])})


class Rules(NamedTuple):
    folder: str
    # Where writes are real, and where an overlay mount diverts them.
    writable: list[str]
    overlays: list[str]
    # In a user namespace, an overlay cannot take over what has another owner or group.
    own_files_only: bool
    # What /dev/shm held before the launch, if no overlay covers it.
    shared_memory: list[str]
    network: bool
    addresses: list[str]
    # How a process knows that it is inside: the gate answers, or else its mounts are these.
    has_gate: bool
    mount_namespace: str | None
    # Source files for which others stand in, where no overlay shows that.
    sources: tuple[str, ...] = ()

    def environment(self) -> dict[str, str]:
        with open(path := f"{self.folder}/rules.json", "w") as file:
            json.dump(self._asdict(), file)
        return {_RULES: path}

    @classmethod
    def received(cls) -> Self | None:
        if _RULES not in os.environ:
            return None
        with open(os.environ[_RULES]) as file:
            return cls(**json.load(file))


def mount_namespace() -> str:
    return os.readlink("/proc/self/ns/mnt")


def requests_file(folder: str) -> str:
    """It has a line with the host of each request that was held back."""
    return f"{folder}/requests"
