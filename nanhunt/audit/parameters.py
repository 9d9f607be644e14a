"""Which parameter each piece of optimizer state belongs to, where that can be established."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nanhunt.audit.records import TensorRecord
from nanhunt.audit.roles import MEGATRON_STATE, MODEL_ROLES
from nanhunt.checkpoints.contents import Contents, FlatGroups
from nanhunt.tensors.lazy import Shape

_COPY = re.compile(r"(^|[._])(ema|swa|teacher|averaged?)([._]|$)")
_HOLDER = re.compile(r"^((model|state_dict|model_state_dict|model_state|module|net|_orig_mod)\.)+")
_NAMED_STATE = re.compile(r"(?:^|\.)state\.(?P<parameter>.*[^\d.].*)\.\w+$")
_FLAT = re.compile(
    r"zero_pp_rank_(\d{1,6})_mp_rank_00_optim_states\..*"
    r"(single_partition_of_fp32_groups|fp32_flat_groups|state)\.(\d{1,6})(\.\w+)?$"
)
_STATE_ROLES = ("momentum", "second_moment", "optimizer")


def bare(name: str) -> str:
    """A model tensor's name without the checkpoint's own key and wrappers' prefixes."""
    return _HOLDER.sub("", name)


def layer_of(name: str) -> str:
    return bare(name).removesuffix(".weight").removesuffix(".bias")


def is_a_copy(name: str) -> bool:
    """Whether it is of an averaged or a teacher's model beside the one that is trained."""
    return bool(_COPY.search(name))


def name_parameters(records: Sequence[TensorRecord], contents: Contents) -> None:
    states: dict[str, list[TensorRecord]] = defaultdict(list)
    for record in records:
        if record.role in _STATE_ROLES:
            states[record.name.rpartition(".")[0]].append(record)
            if named := MEGATRON_STATE.search(record.name) or _NAMED_STATE.search(record.name):
                record.parameter = bare(named["parameter"])
    if contents.flat_groups:
        _name_flat(records, contents.flat_groups, contents.data_parallel_ranks)
    if contents.flat_groups or not states:
        return
    model = [
        record
        for record in records
        if record.role in MODEL_ROLES
        and not is_a_copy(record.name)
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


def _name_flat(records: Sequence[TensorRecord], groups: FlatGroups, ranks: int) -> None:
    """A DeepSpeed slice spans many parameters: name that of its first non-finite value.

    ZeRO stages 1 and 2 lay a group's parameters end to end and give each rank a slice. Stage 3
    gives each rank a slice of every parameter, and lays those end to end.
    """
    slices = [(int(m[1]), m[2], int(m[3]), r) for r in records if (m := _FLAT.search(r.name))]
    lengths = {(rank, group): r.elements for rank, kind, group, r in slices if kind != "state"}
    stage_3 = any(kind == "fp32_flat_groups" for _, kind, _, _ in slices)
    for rank, _, group, record in slices:
        first = record.figures.first_nan if record.figures.nan else record.figures.first_inf
        if first is None or record.elements != lengths.get((rank, group)):
            continue
        if stage_3 and ranks > 0:
            before = [(rank, earlier) for earlier in range(group)]
            sizes = {name: -(-n // ranks) for each in groups.sizes for name, n in each.items()}
        elif not stage_3 and group < len(groups.sizes):
            before, sizes = [(earlier, group) for earlier in range(rank)], groups.sizes[group]
        else:
            continue
        if all(key in lengths for key in before):
            position = first + sum(lengths[key] for key in before)
            ends = zip(sizes, itertools.accumulate(sizes.values()), strict=True)
            record.parameter = next((name for name, end in ends if position < end), None)
