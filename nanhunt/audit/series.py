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
_MOST_HOSTS = 20


def into_series(checkpoints: Sequence[Scanned]) -> list[list[Scanned]]:
    by_name: dict[tuple[Path, str], list[Scanned]] = defaultdict(list)
    for checkpoint in checkpoints:
        by_name[names.series_key(checkpoint.path)].append(checkpoint)
    folders = {folder for folder, pattern in by_name if "#" in pattern}
    for checkpoint in checkpoints:
        pattern = names.series_key(checkpoint.path)[1]
        checkpoint.numbered = "#" in pattern and checkpoint.path not in folders
    groups = [one for group in by_name.values() for one in _by_model(in_training_order(group))]
    by_folder: dict[Path, list[list[Scanned]]] = defaultdict(list)
    # Whole series first, so that `last.pt` and other files of a name of their own can join one.
    for group in sorted(groups, key=lambda group: (len(group) == 1, not group[0].numbered)):
        path = group[0].path
        folder = names.series_key(path)[0]
        nearby = [*by_folder[folder], *by_folder[path]] if len(group) == 1 else []
        hosts = [series for series in nearby[:_MOST_HOSTS] if _belongs(group[0], series)]
        if len(hosts) == 1:
            hosts[0] += group
        else:
            by_folder[folder].append(group)
    everything = [in_training_order(series) for found in by_folder.values() for series in found]
    return sorted(everything, key=lambda series: names.series_key(series[0].path))


def is_of_training(checkpoint: Scanned, series: Sequence[Scanned]) -> bool:
    """Whether anything marks it as a point of a run: a step, an optimizer, or its name."""
    if checkpoint.hyperparameters or any(f(checkpoint) is not None for f in _MEASURES):
        return True
    name = checkpoint.path.name
    if names.is_alias(name) or any(map(names.shows_progress, (name, checkpoint.path.parent.name))):
        return True
    # A number alone may be a model's size, a precision or a shard's.
    return len(series) > 1 and checkpoint.numbered and not names.is_in_version(checkpoint.path)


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
        keys.append((1, max(known)) if value is None and not one.numbered else last)
    return [by_name[at] for at in sorted(range(len(by_name)), key=keys.__getitem__)]


def _name_order(checkpoint: Scanned) -> tuple[object, ...]:
    return not checkpoint.numbered, names.order(checkpoint.path)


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
    pair = checkpoint, other
    a, b = ({r.name: r.shape for r in one.tensors if r.role in MODEL_ROLES} for one in pair)
    if not a or not b:
        a, b = ({r.name: r.shape for r in one.tensors} for one in pair)
    same = sum(b.get(name) == shape for name, shape in a.items())
    if not any(one.step is not None or names.shows_progress(one.path.name) for one in pair):
        return 3 * same >= 2 * max(len(a), len(b))  # resnet18 is a part of resnet34
    # Two shapes change with one layer's width, which is half of a small model.
    return 2 * same >= min(len(a), len(b)) or (len(a) <= 2 and a.keys() == b.keys())


def _belongs(checkpoint: Scanned, series: list[Scanned]) -> bool:
    """Whether a file that shares its name's pattern with no other is a point of `series`."""
    path, first = checkpoint.path, series[0]
    if names.series_key(first.path)[0] == path:  # HF Trainer saves the final model above the rest
        return first.numbered and checkpoint.complete and _same_model(checkpoint, series)
    if names.identity(path.name) not in ([], names.identity(first.path.name)):
        return False
    shared = [f for f in _MEASURES if f(checkpoint) is not None and f(first) is not None]
    if names.is_alias(path.name):
        fits = bool(shared) or (names.is_final(path.name) and first.numbered)
    else:
        # Names such as hashes, or `warmup.pt` and `middle.pt`: only what is stored links them.
        unpatterned = len({names.series_key(one.path) for one in series}) == len(series)
        fits = unpatterned and any(f(checkpoint) not in map(f, series) for f in shared)
    return fits and _same_model(checkpoint, series)
