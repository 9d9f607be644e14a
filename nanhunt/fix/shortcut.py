"""Whether an edit may be tried from a restart point, where batches and rates are recorded ones."""

import ast
import difflib
from collections.abc import Mapping, Sequence

from nanhunt.fix.source import SourceFile
from nanhunt.model.row import Row
from nanhunt.model.trace import Line
from nanhunt.replay.comparison import is_close

# A clamp or a cast moves a healthy loss by less. Beyond it, the weights would be others.
_SAME_LOSS = 0.02
_SCOPES = (ast.FunctionDef, ast.For, ast.While)


def is_confined(versions: Mapping[str, tuple[bytes, bytes]], places: Sequence[Line]) -> bool:
    """Whether each change lies in a function or loop body that the failure passed through.

    `versions` has each changed file as it was and as it is.
    """
    for path, (then, now) in versions.items():
        source = SourceFile(path, then)
        scopes = (source.innermost(p.line, *_SCOPES) for p in places if p.file == path and p.line)
        bodies = [(each.lineno, each.end_lineno or 0) for each in scopes if each]
        lines = then.splitlines(), now.splitlines()
        for kind, first, end, new, new_end in difflib.SequenceMatcher(None, *lines).get_opcodes():
            text = b"".join(lines[0][first:end] + lines[1][new:new_end])
            inside = any(low <= first and end <= high for low, high in bodies)
            if kind != "equal" and (not inside or b"param_groups" in text):
                return False
    return True


def begins_alike(recorded: Sequence[Row], edited: Sequence[Row], batches: int) -> bool:
    """Whether the edit leaves the data, the rates and the model of healthy batches alone."""
    return len(edited) >= batches and all(
        (then.inputs, then.labels, then.lr) == (now.inputs, now.labels, now.lr)
        and is_close(then.loss, now.loss, _SAME_LOSS)
        for then, now in zip(recorded[:batches], edited, strict=False)
    )
