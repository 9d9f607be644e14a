"""Ranks that each hold a shard log the figures of their own; these make the job's from them."""

import math
from collections.abc import Sequence
from typing import Any

from nanhunt.runs.frames import Document

_NORMS = ("grad_norm", "param_norm", "state_norm")


def is_clipped(clip: Sequence[Any] | None, norm: float | None, largest: float | None) -> bool:
    if clip is None or norm is None or largest is None:
        return False
    return (norm if clip[0] == "norm" else largest) > float(clip[1])


def merge(rows: Sequence[Document]) -> None:
    """Give each rank's row of one batch the figures of the whole model."""
    whole: Document = {}
    for key in (*_NORMS, "grad_max"):
        parts = [row[key] for row in rows if row.get(key) is not None]
        if not all(key in row for row in rows):
            continue
        if not parts or any(map(math.isnan, parts)):
            whole[key] = math.nan if parts else None
        else:
            whole[key] = math.hypot(*parts) if key in _NORMS else max(parts)
    spoiled = next((row["spoiled"] for row in rows if row.get("spoiled")), None)
    for row in rows:
        # A figure that only some ranks sampled is no figure of the job.
        for key in _NORMS:
            row.pop(key, None)
        row |= whole | ({"spoiled": spoiled} if spoiled else {})
        row["clipped"] = is_clipped(row.get("clip"), row["grad_norm"], row["grad_max"])
