"""What the loop tells the recorder or the player."""

from typing import Any

import torch
from torch.optim import Optimizer

from nanhunt.probe.batch import Batch
from nanhunt.probe.fetches import Fetch, Loader

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener:
    """The recorder and the player. Only the player steers."""

    steers = False

    def opened(self, batch: Batch) -> None:
        raise NotImplementedError

    def closed(self, batch: Batch, *, last: bool) -> None:
        raise NotImplementedError

    def failed(self, error: Exception) -> None:
        raise NotImplementedError

    def exited(self, ending: dict[str, Any]) -> None:
        pass

    def supply(self, loader: Loader) -> tuple[Fetch, Any] | None:
        return None

    def fetched(self, loader: Loader, fetch: Fetch, value: Any) -> Any:
        return value

    def before_first_call(self) -> None:
        pass

    def given(self, batch: Batch, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def between_batches(self) -> None:
        pass

    def before_backward(self, batch: Batch, loss: torch.Tensor) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_closure(self, number: int, optimizer: Optimizer) -> None:
        pass

    def before_update(self, batch: Batch, number: int, optimizer: Optimizer) -> None:
        pass

    def after_update(self, optimizer: Optimizer) -> None:
        pass
