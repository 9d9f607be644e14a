"""What a sandbox kept from the outside world."""

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Attempt(StrEnum):
    CONNECTION = "connection"
    SIGNAL = "signal"
    WRITE = "write"
    MOUNT = "mount"


class Refusal(NamedTuple):
    """Something that the kernel did not let the job do."""

    attempt: Attempt
    # An address, a process or a path.
    target: str

    def __str__(self) -> str:
        return f"a {self.attempt} {'on' if self.attempt == Attempt.MOUNT else 'to'} {self.target}"

    @property
    def remedy(self) -> str:
        if self.attempt == Attempt.CONNECTION:
            return (
                f"If it needs that, give --allow-connect {shlex.quote(self.target)}, which also "
                "lets it change what is there. If that is a launcher's daemon, as with srun or "
                "docker, start nanhunt inside the job instead."
            )
        if self.attempt == Attempt.WRITE:
            return "If it needs that, give --allow-write with that file or its folder."
        if self.attempt == Attempt.MOUNT:
            return "If the command starts a container, start nanhunt inside that instead."
        return "Only the job's own processes can be signalled."


Report = Callable[[Refusal], None]


@dataclass
class HeldBack:
    """Totals over all launches."""

    # Files that were made, changed or removed in the scratch folder only.
    writes: int = 0
    # Requests that were answered locally, by host.
    requests: Counter[str] = field(default_factory=Counter)
    refusals: Counter[Refusal] = field(default_factory=Counter)
