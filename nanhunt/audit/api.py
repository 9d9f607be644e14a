"""The functions that `nanhunt` exports. They give what the commands of the same name give."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from nanhunt.audit.difference import DiffResult, run_diff
from nanhunt.audit.engine import run_audit
from nanhunt.audit.result import AuditResult
from nanhunt.audit.settings import load_settings
from nanhunt.checkpoints.locations import locate

StrPath = str | os.PathLike[str]


def audit_checkpoints(
    paths: StrPath | Iterable[StrPath],
    *,
    fail_on: Literal["error", "warning"] | None = None,
    target_dtype: str | None = None,
    ignore: Iterable[str] = (),
    thresholds: Mapping[str, float] | None = None,
    config: StrPath | None = None,
    verify: bool = False,
    bisect: bool = False,
    manifest: StrPath | None = None,
    cache: StrPath | None = None,
    baseline: StrPath | None = None,
) -> AuditResult:
    """Audit checkpoints, or folders of them. The arguments are those of `nanhunt audit`.

    Raises NanhuntError when there is nothing to read or a setting is invalid.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    settings = load_settings(None if config is None else Path(config))
    return run_audit(
        [locate(path) for path in listed],
        settings=settings.updated(fail_on, target_dtype, ignore, thresholds),
        verify=verify,
        bisect=bisect,
        manifest=None if manifest is None else Path(manifest),
        cache=None if cache is None else locate(cache),
        baseline=None if baseline is None else locate(baseline),
    )


def diff_checkpoints(a: StrPath, b: StrPath, *, tolerance: float | None = None) -> DiffResult:
    """Compare two checkpoints tensor by tensor. Raises NanhuntError if either cannot be read."""
    return run_diff(locate(a), locate(b), tolerance)
