"""Where in a series the trouble began."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nanhunt.audit.result import AuditedCheckpoint, Finding

# These say nothing of how training went.
_NOT_OF_TRAINING = ("unread", "manifest")
Subject = tuple[str, str | None]


def warnings_in(findings: Iterable[Finding]) -> dict[Path, set[Subject]]:
    """For each checkpoint, the rules and tensors of the warnings that could be an onset."""
    warnings = defaultdict(set)
    for finding in findings:
        if finding.severity == "warning" and finding.rule not in _NOT_OF_TRAINING:
            warnings[finding.checkpoint].add((finding.rule, finding.tensor))
    return warnings


def suspects(series: Sequence[Path], findings: Sequence[Finding]) -> set[Path]:
    """The checkpoints with a warning other than those that stand from the series' start on."""
    warnings = warnings_in(findings)
    errors = [finding for finding in findings if finding.severity == "error"]
    broken = {finding.checkpoint for finding in errors}
    end = next((at for at, path in enumerate(series) if path in broken), len(series))
    standing = set.intersection(*(warnings[path] for path in series[:end])) if end else set()
    # One that turns into an error was that error's beginning.
    standing -= {(f.rule, f.tensor) for f in errors if f.checkpoint in series[end : end + 1]}
    return {path for path in series if warnings[path] - standing}


def bracket(
    series: Sequence[AuditedCheckpoint],
) -> tuple[AuditedCheckpoint | None, AuditedCheckpoint | None]:
    """The last healthy checkpoint and the first bad one."""
    statuses = [checkpoint.status for checkpoint in series]
    if "error" not in statuses:
        return next((one for one in reversed(series) if not one._is_suspect), series[-1]), None
    first = statuses.index("error")
    while first and series[first - 1]._is_suspect:
        first -= 1
    return series[first - 1] if first else None, series[first]
