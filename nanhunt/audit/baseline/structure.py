"""The tensors that a release lacks, has resized, or has under a name that no loader expects."""

import re
from collections import Counter
from collections.abc import Iterator

from nanhunt.audit.baseline.sides import Comparison, extents, is_matrix
from nanhunt.audit.model_weights import Weight, twins_among
from nanhunt.audit.pairing import WRAPPER
from nanhunt.audit.parameters import bare, is_a_copy
from nanhunt.audit.result import Finding, Severity
from nanhunt.audit.roles import is_resized_on_purpose, leaf, may_be_learned
from nanhunt.units import count

# transformers loads a model's body with or without the name that its head gives it.
_BODY_NAMES = ("model", "transformer")


def check(comparison: Comparison) -> Iterator[Finding | str]:
    """Findings, and notes on what changed on purpose."""
    base = comparison.base.checkpoint.path
    if not comparison.names:
        text = f"it has none of the weights of {base}. An adapter must be merged first"
        yield comparison.finding("missing-tensor", "error", None, text)
        return
    if comparison.is_by_shape:
        yield from _missing_by_size(comparison)
        return
    yield from _prefixes(comparison)
    yield from _missing(comparison)
    for old, new in comparison.pairs:
        if old.shape == new.shape or not (old.has_shape and new.has_shape) or _is_derived(old):
            continue
        text = f"changed shape from {list(old.shape)} to {list(new.shape)}"
        if is_resized_on_purpose(new.name, old.shape, new.shape):
            yield f"{new.name} {text}, as for new tokens or classes."
        else:
            yield comparison.finding("shape-change", "error", new.name, text)


def _prefixes(comparison: Comparison) -> Iterator[Finding]:
    added: Counter[str] = Counter()
    for old, new in comparison.names.items():
        added.update(set(WRAPPER.findall(new)) - set(WRAPPER.findall(old)))
    prefix, release = comparison.pairing.second_prefix, comparison.release
    # torch.save often holds the state under a key of its own.
    if not any(file.suffix == ".safetensors" for file in release.checkpoint.files):
        prefix = bare(prefix)
    model_type = str(release.config.get("model_type", "")).replace("-", "_").split("_")
    is_body = prefix.rstrip(".") in (*_BODY_NAMES, *model_type, "_".join(model_type))
    # Where the base has a body's name too, this one is a second.
    is_second = prefix and any(name.startswith(prefix) for name in comparison.base.weights)
    if prefix and prefix != comparison.pairing.first_prefix and (is_second or not is_body):
        added[prefix.rstrip(".")] = sum(prefix in name for name in comparison.names.values())
    for word, names in added.items():
        text = (
            f"{count(names, 'name')} have `{word}.` in them, which those of "
            f"{comparison.base.checkpoint.path} lack, so a loader will not find these weights"
        )
        yield comparison.finding("prefix", "error", None, text)


def _missing(comparison: Comparison) -> Iterator[Finding | str]:
    base, is_untied = comparison.base, comparison.release.config.get("tie_word_embeddings") is False
    tied = set() if is_untied else twins_among(base.weights, set(comparison.names))
    gone = [
        w for w in comparison.gone if not (w.name in tied or _is_derived(w) or is_a_copy(w.name))
    ]
    if replaced := _replaced_heads(comparison, gone):
        yield f"A new head stands in place of {', '.join(sorted(replaced))}."
    for weight in gone:
        if _top(weight.name, comparison.pairing.first_prefix) not in replaced:
            is_needed = weight.record.role != "buffer" or may_be_learned(weight.name)
            severity: Severity = "error" if is_needed else "warning"
            text = f"is in {base.checkpoint.path} and is gone"
            yield comparison.finding("missing-tensor", severity, weight.name, text)


def _replaced_heads(comparison: Comparison, gone: list[Weight]) -> set[str]:
    """The outermost modules that are wholly gone, if a head for another task has come."""
    _, old_prefix, new_prefix = comparison.pairing
    kept = {_top(name, new_prefix) for name in comparison.names.values()}
    heads = [w for w in comparison.new if is_matrix(w) and _top(w.name, new_prefix) not in kept]
    # With the same shapes it is the old head, under a name that will not load.
    if {head.shape for head in heads} <= {weight.shape for weight in gone}:
        return set()
    kept = {_top(name, old_prefix) for name in comparison.names}
    tops = {_top(weight.name, old_prefix) for weight in gone} - kept
    return {top for top in tops if re.search(r"head|cls|classif|pool|proj|vocab|fc|score|out", top)}


def _top(name: str, prefix: str) -> str:
    return WRAPPER.sub("", name).removeprefix(prefix).partition(".")[0]


def _is_derived(weight: Weight) -> bool:
    """Whether the model makes it anew, so that a newer library no longer saves it."""
    record, last = weight.record, leaf(weight.name)
    if record.exemption or not record.elements:
        return True
    # GPT-2's causal mask of ones and zeros.
    if last == "bias" and len(weight.shape) > 1:
        return (record.figures.minimum, record.figures.maximum) == (0, 1)
    return record.role == "statistic" and not last.startswith("running")


def _missing_by_size(comparison: Comparison) -> Iterator[Finding | str]:
    path = comparison.release.checkpoint.path
    yield f"{path} has names of its own, so its matrices were matched by shape."
    tied = twins_among(comparison.base.weights, set(comparison.names))
    gone = [w for w in comparison.gone if is_matrix(w) and not (w.name in tied or _is_derived(w))]
    spare = [weight for weight in comparison.new if is_matrix(weight)]
    # Matrices may have been fused or split, and an opaque one may hold any of them.
    if not all(weight.has_shape for weight in spare):
        return
    if sum(weight.elements for weight in spare) >= sum(weight.elements for weight in gone):
        return
    for shape, weights in Counter(map(extents, gone)).items():
        example = next(weight.name for weight in gone if extents(weight) == shape)
        text = (
            f"it has {count(weights, 'matrix', 'matrices')} of the shape {list(shape)} fewer than "
            f"{comparison.base.checkpoint.path}, where {example} is one"
        )
        yield comparison.finding("missing-tensor", "error", None, text)
