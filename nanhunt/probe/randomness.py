"""The states of all the random generators that the script draws from."""

import random
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from nanhunt.probe.packing import Tree, pack, tensor_from, unpack

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
States = dict[str, Tree]


class Randomness:
    def __init__(self) -> None:
        self._generators: dict[str, Any] = {
            "torch": torch.default_generator,
            "python": random,
            "numpy": np.random,
        }
        self._last_python: dict[str, tuple[Any, Tree]] = {}

    def adopt(self, generators: dict[str, Any], devices: Iterable[torch.device]) -> None:
        self._generators |= generators
        # Numbered in order, since a replay may get other GPUs than the recording had.
        for number, index in enumerate(sorted(d.index for d in devices if d.type == "cuda")):
            self._generators[f"cuda:{number}"] = torch.cuda.default_generators[index]

    def capture(self) -> States:
        return {name: self._state(name, source) for name, source in self._generators.items()}

    def restore(self, states: States) -> None:
        for name, state in states.items():
            source = self._generators.get(name)
            if isinstance(source, torch.Generator):
                source.set_state(tensor_from(state, "uint8", [len(state)]))
            elif isinstance(source, np.random.Generator):
                source.bit_generator.state = unpack(state)
            elif source is np.random or isinstance(source, np.random.RandomState):
                kind, key, position, has_gauss, gauss = state
                source.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
            elif source is not None:
                source.setstate((state[0], tuple(array("I", state[1])), state[2]))

    def _state(self, name: str, source: Any) -> Tree:
        if isinstance(source, torch.Generator):
            return source.get_state().numpy().tobytes()
        if isinstance(source, np.random.Generator):
            return pack(source.bit_generator.state)
        if source is np.random or isinstance(source, np.random.RandomState):
            kind, key, *rest = source.get_state()
            return [kind, key.tobytes(), *rest]  # type: ignore[union-attr]
        state = source.getstate()
        last = self._last_python.get(name)
        if last is None or last[0] != state:
            packed = [state[0], array("I", state[1]).tobytes(), state[2]]
            last = self._last_python[name] = (state, packed)
        return last[1]
