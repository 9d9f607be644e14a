"""Which frames are the user's own, and what their variables hold."""

import os
import random
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import torch

from nanhunt.probe.randomness import GENERATORS

PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_OURS = os.path.dirname(os.path.dirname(PROBE_FOLDER)) + os.sep
# The example is a user's script, also when it is run where it lies.
_DEMO = f"{_OURS}demo{os.sep}"
_NOT_THE_USERS = (_OURS, sysconfig.get_path("stdlib") + os.sep, "<")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STEP_NAMES = ("global_step", "iter_num", "iteration", "step")
_SEARCH_DEPTH = 3
_ENGINES = {
    "deepspeed.runtime": "DeepSpeed",
    "torch.distributed.pipelining": "pipeline parallelism",
    "megatron.core": "Megatron",
}


@cache
def is_users(filename: str) -> bool:
    if filename.startswith(_DEMO):
        return True
    installed = "site-packages" in filename or "dist-packages" in filename
    launcher = os.path.dirname(filename) == os.path.dirname(sys.executable)
    return not (installed or launcher or filename.startswith(_NOT_THE_USERS))


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def call_site() -> int:
    """Equal for two calls exactly when the script made them from the same place."""
    return hash(tuple((id(frame.f_code), frame.f_lasti) for frame in stack()))


def users_line() -> tuple[str | None, int | None]:
    """The innermost frame of the user's code; for an installed program, outside torch."""
    fallback: tuple[str | None, int | None] = (None, None)
    for frame in stack():
        filename = frame.f_code.co_filename
        if is_users(filename):
            return filename, frame.f_lineno
        library = "-packages" in filename and not filename.startswith((_TORCH, _OURS))
        if library and fallback[0] is None:
            fallback = (filename, frame.f_lineno)
    return fallback


def foreign_engine() -> str | None:
    modules = [str(frame.f_globals.get("__name__")) for frame in stack()]
    calling = (name for key, name in _ENGINES.items() if any(m.startswith(key) for m in modules))
    return next(calling, None)


def source_files() -> list[str]:
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is ModuleType)
    paths = {os.path.abspath(f) for f in files if isinstance(f, str) and is_users(f)}
    # torch generates modules in the temporary folder.
    temporary, own = tempfile.gettempdir() + os.sep, (os.getcwd(), os.path.abspath(sys.path[0]))
    return sorted(path for path in paths if path.startswith(own) or not path.startswith(temporary))


@dataclass
class Variables:
    generators: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)
    counter: tuple[str, int] | None = None


def survey_variables(state: list[torch.Tensor], trained: list[torch.Tensor]) -> Variables:
    """Find private generators, copies of the weights and the script's own step counter."""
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
        elif depth < _SEARCH_DEPTH and not issubclass(kind, type | ModuleType | torch.Tensor):
            for attribute, item in _attributes(value):
                visit(f"{name}.{attribute}", item, depth + 1)

    for frame in stack():
        if is_users(frame.f_code.co_filename):
            variables = frame.f_globals | dict(frame.f_locals)
            for name, value in variables.items():
                if not name.startswith("__"):
                    visit(name, value, 0)
            counters = ((n, variables[n]) for n in _STEP_NAMES if type(variables.get(n)) is int)
            found.counter = found.counter or next(counters, None)
        elif frame.f_code.co_filename.endswith("trainer.py"):
            trainer = frame.f_locals.get("self")
            for holder in (getattr(trainer, "state", None), trainer):
                if type(step := getattr(holder, "global_step", None)) is int:
                    found.counter = ("global_step", step)
    return found


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        return []


def _unused(name: str, taken: dict[str, Any]) -> str:
    while name in taken or name in ("torch", "python", "numpy"):
        name += "'"
    return name
