"""Which parameter each piece of optimizer state belongs to, where that can be established."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nanhunt.audit.records import TensorRecord
from nanhunt.audit.roles import MODEL_ROLES
from nanhunt.checkpoints.contents import Contents, FlatGroups
from nanhunt.tensors.lazy import Shape

_COPY = re.compile(r"(^|[._])(ema|swa|teacher|averaged?)([._]|$)")
_HOLDER = re.compile(r"^((model|state_dict|model_state_dict|model_state|module|net|_orig_mod)\.)+")
_NAMED_STATE = re.compile(r"(?:^|\.)state\.(.*[^\d.].*)\.\w+$")
_FLAT = re.compile(
    r"zero_pp_rank_(\d+)_mp_rank_00_optim_states\..*"
    r"(?:single_partition_of_fp32_groups\.(\d+)|\.state\.(\d+)\.\w+)$"
)
_STATE_ROLES = ("momentum", "second_moment", "optimizer")


def bare(name: str) -> str:
    """A model tensor's name without the checkpoint's own key and wrappers' prefixes."""
    return _HOLDER.sub("", name)


def name_parameters(records: Sequence[TensorRecord], contents: Contents) -> None:
    states: dict[str, list[TensorRecord]] = defaultdict(list)
    for record in records:
        if record.role in _STATE_ROLES:
            states[record.name.rpartition(".")[0]].append(record)
            if named := _NAMED_STATE.search(record.name):
                record.parameter = bare(named[1])
    if contents.flat_groups:
        _name_flat(records, contents.flat_groups)
    if contents.flat_groups or not states:
        return
    model = [
        record
        for record in records
        if record.role in MODEL_ROLES
        and not _COPY.search(record.name)
        and not record.name.endswith(("running_mean", "running_var"))
    ]
    in_order = all(record.name in contents.ordered for record in model)
    for group in contents.parameter_groups:
        shapes = {key: _shape(states[key]) for key in group.states if key in states}
        known = {key: shape for key, shape in shapes.items() if shape is not None}
        if group.names:
            names = dict(zip(group.states, group.names, strict=True))
        else:
            names = _by_unique_shape(known, model)
            names |= _by_order(known, model) if in_order else {}
        for key, name in names.items():
            for record in states.get(key, ()):
                record.parameter = record.parameter or bare(name)


def _shape(state: list[TensorRecord]) -> Shape | None:
    full = (
        r for r in state if r.role != "optimizer" and not r.name.endswith(("_row", "_col", "_var"))
    )
    return next((record.shape for record in full), None)


def _by_unique_shape(shapes: dict[str, Shape], model: list[TensorRecord]) -> dict[str, str]:
    having: dict[Shape, list[str]] = defaultdict(list)
    for record in model:
        having[record.shape].append(record.name)
    users: dict[Shape, list[str]] = defaultdict(list)
    for key, shape in shapes.items():
        users[shape].append(key)
    return {
        keys[0]: having[shape][0]
        for shape, keys in users.items()
        if len(keys) == len(having[shape]) == 1
    }


def _by_order(shapes: dict[str, Shape], model: list[TensorRecord]) -> dict[str, str]:
    """A group lists some of the model's tensors in order. A name is certain where matching
    shapes as early as possible and as late as possible give the same one."""
    early = _match(shapes.items(), model)
    late = _match(reversed(shapes.items()), reversed(model))
    if len(early) < len(shapes):
        return {}
    return {key: name for key, name in early.items() if late.get(key) == name}


def _match(shapes: Iterable[tuple[str, Shape]], model: Iterable[TensorRecord]) -> dict[str, str]:
    remaining, names = iter(model), {}
    for key, shape in shapes:
        if record := next((record for record in remaining if record.shape == shape), None):
            names[key] = record.name
    return names


def _name_flat(records: Sequence[TensorRecord], groups: FlatGroups) -> None:
    """ZeRO stages 1 and 2 cut each group's parameters, end to end, into one slice a rank.

    A slice spans many parameters; the one named is that of its first non-finite value.
    """
    slices = [(match, r) for r in records if (match := _FLAT.search(r.name))]
    lengths = {(int(match[2]), int(match[1])): r.elements for match, r in slices if match[2]}
    for match, record in slices:
        rank, group = int(match[1]), int(match[2] or match[3])
        first = record.figures.first_nan if record.figures.nan else record.figures.first_inf
        before = [(group, earlier) for earlier in range(min(rank, len(lengths)) + 1)]
        if first is None or group >= len(groups.sizes) or not set(before) <= set(lengths):
            continue
        position = first + sum(lengths[key] for key in before[:-1])
        sizes = groups.sizes[group]
        ends = zip(sizes, itertools.accumulate(sizes.values()), strict=True)
        record.parameter = next((name for name, end in ends if position < end), None)
