"""The patches on a DataLoader's iterator."""

import itertools
from collections import deque
from threading import get_ident
from typing import Any

import torch

from nanhunt.model.frame import EpochPlace
from nanhunt.probe import torch_api
from nanhunt.probe.loop.dataset_indices import plain_indices, sources_of
from nanhunt.probe.loop.hooks import Hooks
from nanhunt.probe.loop.steady import Steady
from nanhunt.probe.machine.fetches import Fetch, Loader
from nanhunt.probe.patching import wrap

_ATTRIBUTE = "_nanhunt"
_numbers = itertools.count()


class _Iteration:
    """What the probe keeps on each iterator."""

    def __init__(self) -> None:
        self.number, self.position = next(_numbers), 0
        # Those that the sampler has given, and whose data has yet to arrive.
        self.indices: deque[Any] = deque(maxlen=4096)
        # The one that this process is making, if it matters.
        self.fetch: Fetch | None = None


class LoaderHooks:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def install(self) -> None:
        wrap(torch_api.LoaderIterator, "__next__", self._next)
        wrap(torch_api.LoaderIterator, torch_api.NEXT_INDEX, self._next_index)
        wrap(torch_api.LoaderIterator, torch_api.RESET, _reset)

    def _next(self, original: Any, iterator: Any) -> Any:
        hooks, iteration, loader = self._hooks, _iteration_of(iterator), None
        listener = hooks.loop.listener
        fetch = Fetch.new(EpochPlace(*torch_api.loader_workers(iterator), iteration.position))
        if not hooks.depth and torch.is_grad_enabled():
            loader = hooks.quick(Steady.before_fetch, iteration.number)
            loader = loader or hooks.tell(hooks.forward.before_fetch, iterator, iteration.number)
        if loader and listener.steers and (supplied := hooks.tell(listener.supply, loader)):
            fetch, value = supplied
        else:
            if loader and not fetch.place.workers:
                iteration.fetch, fetch.before = fetch, {}
            value = self._fetch(original, iterator, iteration, fetch)
        if loader and not hooks.quick(Steady.after_fetch, fetch, value):
            (value,) = hooks.tell(self._fetched, loader, fetch, value) or [value]
        if fetch.end:
            raise StopIteration
        return value

    def _fetched(self, loader: Loader, fetch: Fetch, value: Any) -> list[Any]:
        """The value that the script is to get, in a list since it may be None."""
        value = self._hooks.forward.after_fetch(loader, fetch, value)
        self._hooks.steady.offer(loader, fetch, value)
        return [value]

    def _next_index(self, original: Any, iterator: Any) -> Any:
        hooks, indices, iteration = self._hooks, original(iterator), _iteration_of(iterator)
        iteration.indices.append(indices)
        if (fetch := iteration.fetch) is not None:
            # Only now, since the sampler may have drawn as well.
            fetch.before = hooks.quick(Steady.states_before_fetch)
            if fetch.before is None:
                fetch.before = hooks.tell(hooks.loop.randomness.capture) or {}
        return indices

    def _fetch(self, original: Any, iterator: Any, iteration: _Iteration, fetch: Fetch) -> Any:
        hooks = self._hooks
        iteration.position += 1
        own, was_fetching = get_ident() == hooks.thread, hooks.fetching
        if own:
            if hooks.ops.in_use:
                hooks.ops.switch_off()
            hooks.depth, hooks.fetching = hooks.depth + 1, True
        try:
            return original(iterator)
        except StopIteration:
            fetch.end = True
            return None
        finally:
            iteration.fetch = None
            if own:
                hooks.depth, hooks.fetching = hooks.depth - 1, was_fetching
            if iteration.indices:
                indices = iteration.indices.popleft()
                fetch.indices = plain_indices(indices) if torch_api.in_order(iterator) else None
                fetch.sources = sources_of(torch_api.loader_dataset(iterator), fetch.indices)


def _iteration_of(iterator: Any) -> _Iteration:
    if _ATTRIBUTE not in (attributes := vars(iterator)):
        attributes[_ATTRIBUTE] = _Iteration()
    iteration: _Iteration = attributes[_ATTRIBUTE]
    return iteration


def _reset(original: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    iteration = _iteration_of(iterator)
    iteration.position = 0
    iteration.indices.clear()
    original(iterator, *args, **kwargs)
