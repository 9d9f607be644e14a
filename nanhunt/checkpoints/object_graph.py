"""Walk an unpickled object, naming its tensors and noting steps, scalers and optimizers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nanhunt.checkpoints import limits
from nanhunt.checkpoints.contents import (
    COUNTER_KEYS,
    Contents,
    FlatGroups,
    Hyperparameter,
    LossScale,
    ParameterGroup,
    joined,
)
from nanhunt.checkpoints.inert_pickle import Instance, as_mapping
from nanhunt.checkpoints.pickled_tensors import (
    NotRead,
    NoValues,
    numpy_scalar,
    parts_of,
    whole_storage,
)
from nanhunt.checkpoints.torch_file import Storage
from nanhunt.tensors.lazy import RawTensor
from nanhunt.tensors.sources import Damaged

# A module's state_dict leaves these attribute names out.
_TRANSPARENT = ("_parameters", "_buffers", "_modules")
_PROGRESS_HOLDERS = (
    "state",
    "meta",
    "metadata",
    "trainer",
    "train_state",
    "trainer_state",
    "extra",
)
_HYPERPARAMETERS = ("lr", "initial_lr", "eps", "betas", "momentum", "weight_decay")
_CONTAINERS = (dict, list, tuple, Instance, Storage, RawTensor)
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError)


def collect(root: Any, prefix: str, contents: Contents, unnamed: str = "tensor") -> None:
    before = len(contents.tensors)
    try:
        note_counters(root, contents)
        _Walk(contents, unnamed).visit(root, prefix, 0)
    except _MALFORMED:
        raise Damaged("is corrupt: its pickle describes an invalid tensor") from None
    contents.ordered.update(tensor.name for tensor in contents.tensors[before:])


def number(value: Any) -> float | None:
    """A plain number, a NumPy scalar or a tensor of one element, as a number."""
    if isinstance(value, int | float):
        return value if isinstance(value, float) or abs(value) < 2**63 else None
    if not isinstance(value, Instance):
        return None
    try:
        tensor = numpy_scalar(value) or next(parts_of(value) or iter(()), ("", None))[1]
    except NotRead:
        return None
    if isinstance(tensor, RawTensor) and tensor.elements == 1:
        return float(next(tensor.values())[0].real)
    return None


def note_counters(root: Any, contents: Contents) -> None:
    top = as_mapping(root) or {}
    for holder in (top, *(as_mapping(top.get(key)) or {} for key in _PROGRESS_HOLDERS)):
        for key, value in holder.items():
            if key in COUNTER_KEYS:
                contents.count(key, number(value))


class _Walk:
    def __init__(self, contents: Contents, unnamed: str) -> None:
        self._contents, self._unnamed = contents, unnamed
        # Each container is entered once, which ends cycles. Holding it keeps its id its own.
        self._entered: dict[int, Any] = {}
        self._calls = 0

    def visit(self, value: Any, name: str, depth: int) -> None:
        limits.check(depth, limits.NESTING, "levels of nesting")
        limits.check(len(name), limits.NAME_CHARACTERS, "characters in a name")
        try:
            self._visit(value, name, depth)
        except NotRead as reason:
            self._contents.leave(name or self._unnamed, str(reason))
            if isinstance(reason, NoValues):
                self._contents.without_values.add(name or self._unnamed)

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, Storage):
            value = whole_storage(value)
        if isinstance(value, RawTensor):
            self._contents.add(replace(value, name=name or self._unnamed))
            return
        children: Iterable[tuple[str, Any]] | None = None
        if isinstance(value, Instance) and (children := parts_of(value)):
            self._calls += 1
            limits.check(self._calls, 3 * limits.TENSORS, "tensor constructors")
        elif id(value) in self._entered:
            return
        else:
            self._entered[id(value)] = value
            children = self._children(value, name)
        for label, child in children:
            if type(child) in _CONTAINERS:
                self.visit(child, joined(name, label), depth + 1)

    def _children(self, value: Any, name: str) -> Iterable[tuple[str, Any]]:
        if isinstance(value, dict):
            _note(value, name, self._contents)
            in_module = "_parameters" in value
            for position, (key, child) in enumerate(value.items()):
                label = _label(key, position)
                yield "" if in_module and label in _TRANSPARENT else label, child
        elif isinstance(value, list | tuple):
            for position, child in enumerate(value):
                if type(child) in _CONTAINERS:
                    yield str(position), child
        elif isinstance(value, Instance):
            yield "", value.entries
            yield "", value.items
            yield "", value.fields or value.state
            yield "", value.args[0] if len(value.args) == 1 else value.args


def note_loss_scale(mapping: dict[Any, Any], name: str, contents: Contents) -> None:
    """If the mapping is the state of torch's, Megatron's or DeepSpeed's scaler."""
    if "_growth_tracker" in mapping or "growth_tracker" in mapping:
        scale = number(mapping.get("scale", mapping.get("_scale")))
        if scale is not None:
            contents.loss_scales.append(LossScale(joined(name, "scale"), scale))
    elif (scale := number(mapping.get("cur_scale"))) is not None:
        dynamic = mapping.get("dynamic", mapping.get("dynamic_loss_scale", "min_scale" in mapping))
        if dynamic is True:
            floor = number(mapping.get("min_scale")) or 0.0
            contents.loss_scales.append(LossScale(joined(name, "cur_scale"), scale, floor))


def note_group(group: dict[Any, Any], optimizer: str, label: str, contents: Contents) -> None:
    """Note the parameter group `label` of the optimizer whose state has the name `optimizer`."""
    keys, names = group.get("params"), group.get("param_names")
    keys = keys if isinstance(keys, list) and all(type(k) in (int, str) for k in keys) else []
    named = isinstance(names, list) and [type(name) for name in names] == [str] * len(keys)
    states = [joined(optimizer, f"state.{_label(key, 0)}") for key in keys]
    eps = number(group.get("eps"))
    contents.parameter_groups.append(ParameterGroup(states, names if named else None, eps))
    for key in _HYPERPARAMETERS:
        given = group.get(key)
        for value in map(number, given if isinstance(given, list | tuple) else [given]):
            if value is not None:
                name = joined(optimizer, f"param_groups.{label}.{key}")
                contents.hyperparameters.append(Hyperparameter(name, value))


def _note(mapping: dict[Any, Any], name: str, contents: Contents) -> None:
    note_loss_scale(mapping, name, contents)
    if isinstance(mapping.get("param_groups"), list):
        for position, group in enumerate(map(as_mapping, mapping["param_groups"])):
            if group:
                note_group(group, name, str(position), contents)
    if type(mapping.get("dp_world_size")) is int:
        contents.data_parallel_ranks = mapping["dp_world_size"]
    if isinstance(mapping.get("param_shapes"), list):
        groups = filter(None, map(as_mapping, mapping["param_shapes"]))
        contents.flat_groups = FlatGroups([_sizes(group) for group in groups])


def _label(key: Any, position: int) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, float | bool) or (isinstance(key, int) and abs(key) < 2**64):
        return str(key)
    return str(position)


def _sizes(shapes: dict[Any, Any]) -> dict[str, int]:
    return {
        name: math.prod(limits.whole_numbers(shape.args[0]))
        for name, shape in shapes.items()
        if isinstance(name, str) and isinstance(shape, Instance) and shape.name == "Size"
    }
