"""Sort scanned checkpoints into series, each of one model and in training order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nanhunt.audit.records import Scanned
from nanhunt.audit.roles import MODEL_ROLES
from nanhunt.checkpoints import names

_MEASURES: tuple[Callable[[Scanned], Any], ...] = (
    # A step that starts again with each epoch needs the epoch before it.
    lambda one: None if one.epoch is None or one.step is None else (one.epoch, one.step),
    lambda one: one.step,
    lambda one: one.epoch,
    lambda one: one.updates,
)


def into_series(checkpoints: Sequence[Scanned]) -> list[list[Scanned]]:
    by_name: dict[tuple[Path, str], list[Scanned]] = defaultdict(list)
    for checkpoint in checkpoints:
        by_name[names.series_key(checkpoint.path)].append(checkpoint)
    numbered: list[list[Scanned]] = []
    single: list[list[Scanned]] = []
    for (_, pattern), group in by_name.items():
        for same_model in _by_model(in_training_order(group)):
            (numbered if "#" in pattern else single).append(same_model)
    loose: list[list[Scanned]] = []
    for group in single:
        hosts = [series for series in numbered + loose if _belongs(group[0], series)]
        if len(hosts) == 1:
            hosts[0] += group
        else:
            loose.append(group)
    everything = [in_training_order(series) for series in numbered + loose]
    return sorted(everything, key=lambda series: names.series_key(series[0].path))


def in_training_order(checkpoints: Sequence[Scanned]) -> list[Scanned]:
    """By what is stored first and by name second. One that stores nothing follows its
    neighbour by name."""
    by_name = sorted(checkpoints, key=_name_order)
    measure = max(_MEASURES, key=lambda f: len({f(one) for one in by_name} - {None}))
    known = [value for one in by_name if (value := measure(one)) is not None]
    if not known:
        return by_name
    keys, last = [], (0, min(known))
    for one in by_name:
        if (value := measure(one)) is not None:
            last = (1, value)
        keys.append((1, max(known)) if value is None and _is_last(one) else last)
    return [by_name[at] for at in sorted(range(len(by_name)), key=keys.__getitem__)]


def _is_last(checkpoint: Scanned) -> bool:
    return "#" not in names.series_key(checkpoint.path)[1]


def _name_order(checkpoint: Scanned) -> tuple[object, ...]:
    return _is_last(checkpoint), names.order(checkpoint.path)


def _by_model(ordered: list[Scanned]) -> list[list[Scanned]]:
    groups: list[list[Scanned]] = []
    for checkpoint in ordered:
        group = next((group for group in reversed(groups) if _same_model(checkpoint, group)), None)
        if group is None:
            groups.append([checkpoint])
        else:
            group.append(checkpoint)
    return groups


def _same_model(checkpoint: Scanned, series: list[Scanned]) -> bool:
    """Whether most of their tensors match. A broken file goes by its name."""
    other = next((one for one in reversed(series) if one.complete), None)
    if other is None or not checkpoint.complete:
        return True
    a, b = (
        {r.name: r.shape for r in one.tensors if r.role in MODEL_ROLES}
        or {r.name: r.shape for r in one.tensors}
        for one in (checkpoint, other)
    )
    same = sum(b.get(name) == shape for name, shape in a.items())
    # Two shapes change with one layer's width, which is half of a small model.
    return 2 * same >= min(len(a), len(b)) or (len(a) == 1 and a.keys() == b.keys())


def _belongs(checkpoint: Scanned, series: list[Scanned]) -> bool:
    """Whether `last.pt`, `best.pt` or the like is a point of `series` that can be placed."""
    path, first = checkpoint.path, series[0]
    folder = names.series_key(first.path)[0]
    if folder not in (path.parent, path) or not _same_model(checkpoint, series):
        return False
    placeable = any(f(checkpoint) is not None and f(first) is not None for f in _MEASURES)
    if _is_last(first):
        return placeable and names.is_alias(path.name) and names.is_alias(first.path.name)
    if folder == path:  # the final model, which HF Trainer saves above its checkpoints
        return checkpoint.complete
    return names.is_final(path.name) or (placeable and names.is_alias(path.name))
