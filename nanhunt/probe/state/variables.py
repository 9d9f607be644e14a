"""What the script's variables hold, and what it calls the things that the probe has found."""

import inspect
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch

from nanhunt.probe.state.rng import GENERATORS
from nanhunt.probe.user_code import is_machinery, is_users, stack

_SEARCH_DEPTH = 3
_FRAMES_WITH_NAMES = 6
_MOST_ITEMS = 16


@dataclass
class Variables:
    generators: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)


def locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 a function's frame keeps that dict, and with it every tensor in it.
    unshared = type(snapshot) is dict and sys.getrefcount(snapshot) <= 3
    if unshared and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        snapshot.clear()
    return found


def survey(state: list[torch.Tensor], trained: list[torch.Tensor]) -> Variables:
    """Find private generators and copies of the weights."""
    found, seen = Variables(), set()
    addresses = {id(tensor.untyped_storage()) for tensor in state if tensor.layout == torch.strided}
    shapes = {tuple(tensor.shape) for tensor in trained}

    def shadows_weights(items: list[Any]) -> bool:
        tensors = [t for t in items if isinstance(t, torch.Tensor) and t.layout == torch.strided]
        return (
            0 < len(trained) <= len(tensors) == len(items)
            and shapes <= {tuple(tensor.shape) for tensor in tensors}
            and any(id(tensor.untyped_storage()) not in addresses for tensor in tensors)
        )

    def visit(name: str, value: Any, depth: int) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        kind = type(value)
        if issubclass(kind, GENERATORS):
            if kind is not random.SystemRandom and value is not torch.default_generator:
                found.generators[_unused(name, found.generators)] = value
        elif issubclass(kind, dict | list):
            few = len(value) <= 2 * len(state)
            if few and shadows_weights(list(value.values() if isinstance(value, dict) else value)):
                found.copies[_unused(name, found.copies)] = value
        elif depth < _SEARCH_DEPTH:
            for attribute, item in _attributes(value).items():
                visit(f"{name}.{attribute}", item, depth + 1)

    for name, value in _users_variables():
        visit(name, value, 0)
    return found


def _users_variables() -> Iterator[tuple[str, Any]]:
    for frame in stack():
        if is_users(frame.f_code.co_filename):
            variables = frame.f_globals | locals_of(frame)
            yield from (pair for pair in variables.items() if not pair[0].startswith("__"))


def name_of(candidates: list[Any]) -> str | None:
    """Of the first of these that the calling code has in a variable, a field or a short list."""
    frames = (frame for frame in stack() if not is_machinery(frame.f_code.co_filename))
    names: dict[int, str] = {}
    for frame in itertools.islice(frames, _FRAMES_WITH_NAMES):
        variables = locals_of(frame)
        members = (pair for name, value in variables.items() for pair in _members(name, value))
        for name, value in itertools.chain(variables.items(), members):
            if name != "self" and not name.startswith("_"):
                names.setdefault(id(value), name)
    return next((names[id(each)] for each in candidates if id(each) in names), None)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from zip(value._fields, value, strict=False)
    elif kind in (list, tuple):
        yield from ((f"{name}[{n}]", item) for n, item in enumerate(value[:_MOST_ITEMS]))
    else:
        items = itertools.islice(value.items(), _MOST_ITEMS) if kind is dict else None
        yield from ((k, v) for k, v in items or _attributes(value).items() if isinstance(k, str))


def _attributes(value: Any) -> dict[str, Any]:
    if issubclass(type(value), type | ModuleType | torch.Tensor):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _unused(name: str, taken: dict[str, Any]) -> str:
    while name in taken or name in ("torch", "python", "numpy"):
        name += "'"
    return name
