"""Two different sets of weights in one folder, of which a loader picks one without a word."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nanhunt.audit.records import Scanned, TensorRecord
from nanhunt.audit.result import Finding, Severity
from nanhunt.tensors.dtypes import epsilon_of, smallest_of


class _Set(NamedTuple):
    checkpoint: Path
    label: str
    # By their names in its own files.
    records: dict[str, TensorRecord]


def check_weight_sets(checkpoints: Sequence[Scanned]) -> Iterator[Finding]:
    rivals: dict[tuple[Path, bool], list[_Set]] = defaultdict(list)
    for checkpoint in checkpoints:
        for each in _sets_of(checkpoint):
            folder = (
                each.checkpoint.parent if each.label == each.checkpoint.name else each.checkpoint
            )
            rivals[folder, each.label.startswith("adapter")].append(each)
    for (folder, _), sets in rivals.items():
        for a, b in itertools.combinations(sets, 2):
            shared = a.records.keys() & b.records.keys()
            if differing := [name for name in shared if _differ(a.records[name], b.records[name])]:
                # Without a config, they may be two saves that merely share a folder.
                severity: Severity = (
                    "error" if folder in (a.checkpoint, b.checkpoint) else "warning"
                )
                text = (
                    f"{a.label} and {b.label} hold different weights, in {len(differing):,} of "
                    f"{len(shared):,} tensors. A loader takes only one of them"
                )
                yield Finding("two-sets", severity, b.checkpoint, None, text)


def _sets_of(checkpoint: Scanned) -> list[_Set]:
    sets: dict[str, _Set] = {}
    for record in checkpoint.tensors:
        if record.weight_set:
            label, prefix = record.weight_set
            if "*" in label and checkpoint.path.is_file():
                return []  # one shard alone
            name = record.name.removeprefix(f"{prefix}.") if prefix else record.name
            # A name that two sets share has been numbered.
            name = re.sub(r"#\d+$", "", name)
            sets.setdefault(label, _Set(checkpoint.path, label, {})).records[name] = record
    return list(sets.values())


def _differ(a: TensorRecord, b: TensorRecord) -> bool:
    """In another dtype, the least, the largest and the norm of the values agree within rounding."""
    if a.shape != b.shape or a.dtype is b.dtype:
        return a.hash != b.hash
    if a.exemption or b.exemption or not (a.dtype.kind == b.dtype.kind == "float"):
        return False
    if a.codes or b.codes:
        return False
    rounding = max(epsilon_of(a.dtype), epsilon_of(b.dtype), 1e-4)
    tiny = max(smallest_of(a.dtype), smallest_of(b.dtype))
    figures = [(r.figures.minimum or 0.0, r.figures.maximum or 0.0, r.rms) for r in (a, b)]
    return any(abs(x - y) > rounding * abs(x) + tiny for x, y in zip(*figures, strict=True))
