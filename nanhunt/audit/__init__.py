"""Rules over a scanned series of checkpoints."""

from nanhunt.audit.engine import run_audit
from nanhunt.audit.result import AuditedCheckpoint, AuditResult, Finding

__all__ = ["AuditResult", "AuditedCheckpoint", "Finding", "run_audit"]
