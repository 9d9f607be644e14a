"""A dispatch mode that can be left for the backward pass, where two of three ops run."""

from contextlib import ExitStack
from typing import Any

from nanhunt.probe import torch_api


class Suspendable:
    def __init__(self, mode: Any, undo: ExitStack) -> None:
        """Enter the mode, until `undo` is closed."""
        self._mode, self._entered = mode, undo.enter_context(ExitStack())
        self._is_suspended = True
        self.resume()

    def suspend(self) -> None:
        # Modes form a stack, so one that lies under another has to stay.
        if torch_api.innermost_dispatch_mode() is self._mode:
            self._entered.close()
            self._is_suspended = True

    def resume(self) -> None:
        if self._is_suspended:
            self._entered.enter_context(self._mode)
            self._is_suspended = False
