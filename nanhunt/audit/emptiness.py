"""Nothing where weights should be: in a tensor, in a checkpoint, or under a path that was named."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nanhunt.audit.records import Scanned, TensorRecord
from nanhunt.audit.result import Finding
from nanhunt.audit.roles import is_named_as_learned, leaf
from nanhunt.checkpoints.contents import Contents, Problem
from nanhunt.checkpoints.discovery import Search, holds_no_weights

_PLACEHOLDER = "has no elements, as in a state_dict() that was not gathered from its ranks"


def without_weights(scanned: Scanned, contents: Contents) -> list[Problem]:
    """The checkpoint's problems, with one for each weight that has no values."""
    problems = [
        problem._replace(kind="empty", message="has no values: it was saved from the meta device")
        if problem.tensor in contents.without_values and is_named_as_learned(problem.tensor or "")
        else problem
        for problem in scanned.problems
    ]
    # A whole ZeRO-3 checkpoint has the values in its optimizer's flat groups.
    if any("fp32_flat_groups" in record.name and record.elements for record in scanned.tensors):
        return problems
    placeholders = [record for record in scanned.tensors if _is_placeholder(record)]
    problems += (Problem("empty", _PLACEHOLDER, record.name) for record in placeholders)
    if scanned.tensors and not (placeholders or scanned.has_values):
        problems.append(Problem("empty", "none of its tensors has any elements"))
    return problems


def _is_placeholder(record: TensorRecord) -> bool:
    """A pruned layer or a rank's shard keeps its other axes, and some layers' biases are empty."""
    is_a_weight = is_named_as_learned(record.name) and "bias" not in leaf(record.name)
    return record.shape == (0,) and is_a_weight and record.role == "weight"


def barren_paths(found: Search, scanned: Sequence[Scanned]) -> Iterator[Finding]:
    """An error for each named path that gave neither values nor a reason to fail."""
    by_path = {one.path: one for one in scanned}
    for path, places in found.by_argument.items():
        # What is not here was left by bisection, or is part of a folder that was read.
        own = [by_path.get(place) for place in places]
        if not any(one is None or _accounts_for(one, path) for one in own):
            yield Finding("empty", "error", path, None, "it holds no values to check")


def _accounts_for(one: Scanned, path: Path) -> bool:
    if one.has_values or any(problem.kind != "unread" for problem in one.problems):
        return True
    # pre-commit names each file of a checkpoint, its scheduler's too.
    return one.path == path and holds_no_weights(path.name) and not one.problems
