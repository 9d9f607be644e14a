"""Of the series in an audit, the one that its verdict is about."""

from pathlib import Path

from nanhunt.audit.result import AuditedCheckpoint, AuditResult
from nanhunt.audit.settings import NUMERIC_RULES
from nanhunt.checkpoints.locations import common_folder


def main_series(result: AuditResult) -> list[AuditedCheckpoint]:
    subject = result.first_bad or result.last_healthy
    lead = next((one for one in result.checkpoints if one.path == subject), result.checkpoints[0])
    return [one for one in result.checkpoints if one.series == lead.series]


def folder_of(series: list[AuditedCheckpoint]) -> Path:
    return common_folder([one.path.parent for one in series])


def is_of_training(result: AuditResult) -> bool:
    return any(one._is_of_training for one in main_series(result))


def is_numeric(result: AuditResult) -> bool:
    """Whether the values went wrong, and not only a file."""
    own = {one.path for one in main_series(result)}
    errors = (f for f in result.findings if f.severity == "error" and f.checkpoint in own)
    return result.first_bad is not None and any(finding.rule in NUMERIC_RULES for finding in errors)
