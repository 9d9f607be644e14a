"""Reach the tensors inside the lists, dicts and objects that a script passes around."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

# A longer list is a store of samples, and not the parts of one argument.
LONGEST_LIST = 16
_DEEPEST = 6


def fields_of(value: Any) -> dict[str, Any]:
    slots = (s for kind in type(value).__mro__ for s in vars(kind).get("__slots__", ()))
    named = {s: getattr(value, s) for s in slots if not s.startswith("__") and hasattr(value, s)}
    return named | dict(getattr(value, "__dict__", {}))


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """Of an op's arguments or of a module's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < 4:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif hasattr(value, "__dataclass_fields__"):
            value = list(fields_of(value).values())
        if isinstance(value, list | tuple):
            for item in value:
                yield from tensors_in(item, depth + 1)


def data_tensors(value: Any, depth: int = _DEEPEST) -> list[torch.Tensor]:
    """The tensors of a batch of any make."""
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, (str, int, float)):
        return []
    if not isinstance(value, (list, tuple)):
        if isinstance(value, Mapping):
            value = value.values()
        else:
            value = fields_of(value).values() if _is_holder(value) else []
    found = []
    for item in value:
        found += data_tensors(item, depth - 1)
    return found


def replace_tensors(
    value: Any,
    replace: Callable[[torch.Tensor], torch.Tensor],
    *,
    objects: bool,
    depth: int = _DEEPEST,
) -> Any:
    """Sequences are made anew where they change. Dicts and objects change in place."""
    if isinstance(value, torch.Tensor):
        return replace(value)

    def inside(item: Any) -> Any:
        return replace_tensors(item, replace, objects=objects, depth=depth - 1)

    if depth and isinstance(value, list | tuple):
        if len(value) > LONGEST_LIST and not objects:
            return value
        items = [inside(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    elif depth and objects and (isinstance(value, dict) or _is_holder(value)):
        table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key, item in list(table.items()):
            if (new := inside(item)) is not item:
                table[key] = new
    return value


def _is_holder(value: Any) -> bool:
    return not isinstance(value, nn.Module | ModuleType | type | torch.optim.Optimizer)
