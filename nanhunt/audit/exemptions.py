"""The tensors that may hold Inf or huge values, each with the evidence for that."""

from nanhunt.audit.masks import evidence_of_mask
from nanhunt.audit.records import Exemption, TensorRecord
from nanhunt.audit.roles import MODEL_ROLES, leaf, may_be_learned
from nanhunt.tensors.lazy import RawTensor

_UPPER, _LOWER = {"upper", "high", "ceiling"}, {"lower", "low", "floor"}
_BOUNDS = {"bound", "bounds", "limit", "limits"}
_LIMITING = {*_BOUNDS, "clip", "clamp", "action"}


def exemption_of(record: TensorRecord, tensor: RawTensor, *, is_constant: bool) -> Exemption | None:
    """`is_constant`: the file says that it is a constant of a graph."""
    if record.role == "bookkeeping":
        return Exemption("sentinel", "its name is that of the training loop's state")
    if record.role not in MODEL_ROLES:
        return None
    if is_constant and record.elements == 1:
        return Exemption("constant", "the graph holds it as a number of the program")
    if evidence := evidence_of_mask(tensor, record.figures, is_constant=is_constant):
        return Exemption("mask", evidence)
    if not record.figures.inf or may_be_learned(record.name):
        return None
    words = set(leaf(record.name).lower().split("_"))
    if _is_open_bound(words, record):
        return Exemption("bound", "its name is that of a bound, and Inf leaves that side open")
    if _has_seen_nothing(words, record):
        return Exemption("sentinel", "it is named as a minimum or maximum, and is as that starts")
    return None


def _is_open_bound(words: set[str], record: TensorRecord) -> bool:
    """An upper bound of +Inf, or a lower one of -Inf, says that there is none."""
    # By themselves, `min` and `max` name what an observer has seen.
    sides = words & {"min", "max"} if words & _LIMITING else set()
    upper, lower = words & _UPPER or "max" in sides, words & _LOWER or "min" in sides
    if not (upper or lower):
        return bool(words & _BOUNDS)
    figures = record.figures
    return bool((upper or not figures.positive_inf) and (lower or not figures.negative_inf))


def _has_seen_nothing(words: set[str], record: TensorRecord) -> bool:
    """A minimum starts at +Inf and a maximum at -Inf, and so they stay until something is seen."""
    figures = record.figures
    if "min" in words and figures.positive_inf == record.elements:
        return True
    return "max" in words and figures.negative_inf == record.elements
