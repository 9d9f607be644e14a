"""Numbers the trained parameters, for the table of each one's gradient."""

import math
import struct
from collections.abc import Callable
from operator import itemgetter

from nanhunt.probe.loop.batch import Gradients, columns_of
from nanhunt.probe.state.registry import Registry

# Beyond float32's range, but finite.
_LARGEST = 3.4e38


class LayerIndex:
    """It grows when a script unfreezes layers or trains another model. Names keep their place."""

    def __init__(self, registry: Registry, known: list[tuple[str, int]]) -> None:
        self._registry = registry
        self._places = {(name, size): place for place, (name, size) in enumerate(known)}
        self._by_id: dict[int, int | None] = {}
        # The groups that last had gradients, and which of their figures each cell takes.
        self._groups: list[int] | None = None
        self._cells: Callable[[list[float]], tuple[float, ...]] = tuple
        self._survey()

    @property
    def layers(self) -> list[tuple[str, int]]:
        return list(self._places)

    @property
    def size(self) -> int:
        return len(self._places)

    def table(self, measured: list[Gradients]) -> bytes:
        """Float32 pairs of gradient norm and maximum, a pair for each parameter; -1 for none."""
        norms, peaks = columns_of(measured)
        groups = [gradients.group for gradients in measured]
        if groups != self._groups or self._optimizers != self._registry.optimizers_made:
            self._groups = groups
            self._learn([id(each) for gradients in measured for each in gradients.parameters])
        cells = self._cells([*norms, *peaks, -1.0])
        try:
            return struct.pack(f"<{len(cells)}f", *cells)
        except OverflowError:
            bounded = (_LARGEST if _LARGEST < cell < math.inf else cell for cell in cells)
            return struct.pack(f"<{len(cells)}f", *bounded)

    def _learn(self, ids: list[int]) -> None:
        if self._optimizers != self._registry.optimizers_made or not self._by_id.keys() >= set(ids):
            self._survey()
        order = [-1] * (2 * self.size)
        for position, key in enumerate(ids):
            if (place := self._by_id.setdefault(key, None)) is not None:
                order[2 * place : 2 * place + 2] = position, len(ids) + position
        self._cells = itemgetter(*order) if order else lambda _: ()

    def _survey(self) -> None:
        self._optimizers = self._registry.optimizers_made
        trained = set(map(id, self._registry.trained))
        self._by_id = {
            id(held.tensor): self._places.setdefault(
                (held.label, held.tensor.numel()), len(self._places)
            )
            for held in self._registry.tensors()
            if id(held.tensor) in trained
        }
