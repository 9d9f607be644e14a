"""The packages that only some formats need."""

import importlib
from typing import Any

from nanhunt.tensors.sources import Unreadable


class MissingExtra(Unreadable):
    """The file may well be a checkpoint, so it never passes for a bystander."""


def require(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise MissingExtra(
            f"needs nanhunt's `{extra}` extra to be read. Run `pip install {package}`"
        ) from None
