"""See the script save and load checkpoints. torch and safetensors do that in native code."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from nanhunt.boot.import_hooks import after_import
from nanhunt.probe.patching import wrap
from nanhunt.probe.process import file_notes
from nanhunt.runs import room

_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")


def install(
    saved: Callable[[str, int | None, Any], object], make_room: Callable[[], bool] = bool
) -> None:
    """Call `saved(path, step, content)` after each save. Retry one that room can be made for."""

    def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        content = args[0] if args else kwargs.get("obj")
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if path := _path(target):
            file_notes.native_access(path, writing=True)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            by_name = isinstance(target, str | os.PathLike)
            if not (by_name and _lacked_room(error, path) and make_room()):
                raise
            result = original(*args, **kwargs)
        steps = (content.get(key) for key in _STEP_KEYS if isinstance(content, Mapping))
        saved(path, next((step for step in steps if type(step) is int), None), content)
        return result

    def load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if path := _path(args[0] if args else kwargs.get("filename")):
            file_notes.native_access(path, writing=False)
        return original(*args, **kwargs)

    def on_safetensors(module: Any) -> None:
        wrap(module, "save_file", save)
        wrap(module, "load_file", load)

    wrap(torch, "save", save)
    after_import("safetensors.torch", on_safetensors)


def _lacked_room(error: Exception, path: str) -> bool:
    """torch's error does not say why a write failed, but the file that it leaves keeps it so."""
    reasons = map(os.strerror, room.FULL)
    return any(reason in str(error) for reason in reasons) or room.is_full(Path(path).parent)


def _path(target: Any) -> str:
    """Empty for a buffer in memory, as Lightning uses."""
    if not isinstance(target, str | os.PathLike):
        target = getattr(target, "name", None)
    return os.path.abspath(target) if isinstance(target, str | os.PathLike) else ""
