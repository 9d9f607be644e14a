"""Numbers the trained parameters, for the table of each one's gradient."""

import math
import struct
from collections.abc import Callable
from operator import itemgetter

from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.state.registry import Registry

# Beyond float32's range, but finite.
_LARGEST = 3.4e38


class LayerIndex:
    """It grows when a script unfreezes layers or trains another model. Names keep their place."""

    def __init__(self, registry: Registry, known: list[tuple[str, int]]) -> None:
        self._registry = registry
        self._places = {(name, size): place for place, (name, size) in enumerate(known)}
        self._by_id: dict[int, int | None] = {}
        # The parameters that last had gradients, and which of their figures each cell takes.
        self._ids: list[int] | None = None
        self._cells: Callable[[list[float]], tuple[float, ...]] = tuple
        self._survey()

    @property
    def layers(self) -> list[tuple[str, int]]:
        return list(self._places)

    @property
    def size(self) -> int:
        return len(self._places)

    def table(self, batch: Batch) -> bytes:
        """Float32 pairs of gradient norm and maximum, a pair for each parameter; -1 for none."""
        ids: list[int] = []
        norms: list[float] = []
        peaks: list[float] = []
        for gradients in batch.used_gradients():
            ids += map(id, gradients.parameters)
            own_norms, own_peaks = gradients.columns()
            norms += own_norms
            peaks += own_peaks
        if ids != self._ids or self._optimizers != self._registry.optimizers_made:
            self._learn(ids)
        cells = self._cells([*norms, *peaks, -1.0])
        try:
            return struct.pack(f"<{len(cells)}f", *cells)
        except OverflowError:
            bounded = (_LARGEST if _LARGEST < cell < math.inf else cell for cell in cells)
            return struct.pack(f"<{len(cells)}f", *bounded)

    def _learn(self, ids: list[int]) -> None:
        if self._optimizers != self._registry.optimizers_made or not self._by_id.keys() >= set(ids):
            self._survey()
        self._ids, order = ids, [-1] * (2 * self.size)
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
