"""A post-mortem debugger for PyTorch runs that went to NaN."""

# Every recorded Python process imports this module at start-up: keep it free of eager imports.
__version__ = "0.2.0"
__all__ = [
    "AuditResult",
    "DiffResult",
    "NanhuntError",
    "RecordedRun",
    "audit_checkpoints",
    "diff_checkpoints",
    "load_run",
    "watch",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nanhunt.audit.api import audit_checkpoints, diff_checkpoints
    from nanhunt.audit.difference import DiffResult
    from nanhunt.audit.result import AuditResult
    from nanhunt.errors import NanhuntError
    from nanhunt.watching import RecordedRun, load_run, watch
else:
    _HOMES = {
        "AuditResult": "audit.result",
        "DiffResult": "audit.difference",
        "NanhuntError": "errors",
        "audit_checkpoints": "audit.api",
        "diff_checkpoints": "audit.api",
        "RecordedRun": "watching",
        "load_run": "watching",
        "watch": "watching",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'nanhunt' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"nanhunt.{_HOMES[name]}"), name)
