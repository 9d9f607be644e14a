"""The rule that judges quantised weights with their scales."""

from collections.abc import Iterator

from nanhunt.audit.quantised.layouts import CODE_NAMES, COMPANIONS
from nanhunt.audit.records import Codes, Scanned, TensorRecord
from nanhunt.audit.result import Finding, Severity, about
from nanhunt.audit.roles import leaf
from nanhunt.checkpoints.discovery import SHARD
from nanhunt.units import number

RULE = "quantisation"
# What `torch.empty` leaves behind, and the least of a dtype, lie far beyond these.
_LEAST_SCALE, _LARGEST_SCALE = 1e-15, 1e15
# By the codes' bits: the share at the ends of their range that sound weights stay below, besides
# the two of each group that set its scale. Beyond the margin it is an error.
_SATURATED, _MARGIN = {8: 0.1, 4: 0.35}, 0.15
_FEW = 0.01


def check_quantised(checkpoint: Scanned) -> Iterator[Finding]:
    narrow = [r for r in checkpoint.tensors if r.dtype.itemsize == 1 or r.role == "integer"]
    if not narrow:
        return
    records, path = {record.name: record for record in checkpoint.tensors}, checkpoint.path
    for record in narrow:
        if record.codes and (fault := _fault(record, record.codes, records[record.codes.scale])):
            yield about(RULE, fault[0], path, record, fault[1])
    if any(record.codes for record in narrow):
        for record in records.values():
            if leaf(record.name) in COMPANIONS and record.elements == 1 and _is_unset(record):
                text = f"was never set: it is {number(record.figures.minimum)}"
                yield about(RULE, "error", path, record, text)
    # The scales of one shard's codes may lie in the next.
    if checkpoint.complete and not SHARD.fullmatch(path.name):
        yield from _without_scales(checkpoint, narrow)


def _fault(record: TensorRecord, codes: Codes, scale: TensorRecord) -> tuple[Severity, str] | None:
    name, figures = scale.name.removeprefix(record.name.rpartition(".")[0] + "."), scale.figures
    if _is_unset_scale(scale, codes):
        value = figures.minimum if figures.abs_max != figures.maximum else figures.maximum
        return "error", f"has a scale that was never set: {name} is {number(value)}"
    if codes.unscaled and not codes.is_blank:
        severity: Severity = "error" if codes.unscaled >= _FEW else "warning"
        return severity, f"has a scale of zero in {name}, for {codes.unscaled:.1%} of its codes"
    if codes.bits not in _SATURATED:
        return None
    if figures.abs_max == 0 and not codes.is_blank and scale.dtype.inexact:
        return "error", f"has a scale of zero: {name}"
    usual = _SATURATED[codes.bits] + 2 * scale.elements / _count(record, codes)
    if codes.saturated <= usual:
        return None
    text = f"has {codes.saturated:.0%} of its codes at the end of their range: {name} is too small"
    return "error" if codes.saturated > usual + _MARGIN else "warning", text


def _count(record: TensorRecord, codes: Codes) -> int:
    """Of the codes, several of which an element may hold."""
    if record.dtype.name in ("int32", "uint8"):
        return record.elements * 8 * record.dtype.itemsize // codes.bits
    return record.elements


def _is_unset_scale(scale: TensorRecord, codes: Codes) -> bool:
    """Some quantisers give sound weights negative scales, so the sign says nothing."""
    figures, size = scale.figures, scale.figures.abs_max
    if size is None:
        return False
    if not scale.dtype.inexact:
        # As an exponent, 255 is NaN. bitsandbytes quantises its `absmax` to any byte.
        is_exponent = not scale.name.endswith("absmax")
        return is_exponent and (size == 255 or (size == 0 and not codes.is_blank))
    if size > _LARGEST_SCALE or (scale.dtype.itemsize > 1 and size == scale.dtype.largest):
        return True
    # Codes that were cast without a scale do not come near the end of their range.
    is_still_one = figures.minimum == figures.maximum == 1 and codes.fills_range
    return is_still_one or (0 < size < _LEAST_SCALE and not codes.is_blank)


def _is_unset(companion: TensorRecord) -> bool:
    value = companion.figures.minimum
    return value is not None and not _LEAST_SCALE < value < _LARGEST_SCALE


def _without_scales(checkpoint: Scanned, narrow: list[TensorRecord]) -> Iterator[Finding]:
    """Codes in whose layer there is nothing that could be a scale."""
    suspects = [record for record in narrow if not record.codes and _looks_like_codes(record)]
    # In a model that is not quantised, one such tensor is a table of some kind.
    if not suspects or len(suspects) + sum(bool(record.codes) for record in narrow) < 2:
        return
    scaled = {_layer(record) for record in checkpoint.tensors if _may_be_a_scale(record)}
    for record in suspects:
        if _layer(record) not in scaled:
            text = "holds quantised codes, and their scale is missing"
            yield about(RULE, "error", checkpoint.path, record, text)


def _layer(record: TensorRecord) -> str:
    return record.name.rpartition(".")[0].removesuffix(".weight")


def _may_be_a_scale(record: TensorRecord) -> bool:
    """In a layout that is not known, a weight's scale may have any name."""
    if leaf(record.name) in ("weight", "bias", *COMPANIONS, *CODE_NAMES):
        return False
    return record.role != "integer" or "scale" in record.name.lower()


def _looks_like_codes(record: TensorRecord) -> bool:
    if leaf(record.name) in CODE_NAMES:
        return True
    largest = record.dtype.largest or 127
    is_plain = record.dtype.inexact or record.dtype.name == "int8"
    fills_range = (record.figures.abs_max or 0) >= largest and record.rms > largest / 100
    return leaf(record.name) == "weight" and len(record.shape) > 1 and is_plain and fills_range
