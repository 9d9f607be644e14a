"""How the job's Python speaks to the gate: by a null signal to a pid that cannot exist."""

import os
from enum import IntEnum


class Knock(IntEnum):
    # Only to learn whether the gate is there. It also takes back the knock before.
    HELLO = 2**31 - 1
    # Until the next knock, this thread connects for a request that only reads.
    READ = 2**31 - 2
    # Until the next knock, this thread's `connect` only asks whether it would be allowed.
    ASK = 2**31 - 3


def knock(reason: Knock) -> bool:
    """Whether the gate answered."""
    try:
        os.kill(reason, 0)
    except OSError:
        return False
    return True
