"""A checkpoint's tensors as the model sees them: a quantised weight is one, under its own name."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nanhunt.audit.quantised.decoding import Decoder
from nanhunt.audit.quantised.layouts import COMPANIONS, Packing, find_quantised
from nanhunt.audit.records import Scanned, TensorRecord
from nanhunt.audit.roles import leaf
from nanhunt.checkpoints import Checkpoint
from nanhunt.checkpoints.reading import open_checkpoint
from nanhunt.tensors.dtypes import Array
from nanhunt.tensors.lazy import RawTensor, Shape


@dataclass(frozen=True)
class Weight:
    name: str
    # Of its codes, if it is quantised.
    record: TensorRecord
    stored: RawTensor | Decoder

    @property
    def is_quantised(self) -> bool:
        return isinstance(self.stored, Decoder)

    @property
    def has_shape(self) -> bool:
        """An opaque packing hides it."""
        return not isinstance(self.stored, Decoder) or self.stored.packing != Packing.OPAQUE

    @property
    def has_values(self) -> bool:
        return not isinstance(self.stored, Decoder) or self.stored.has_values

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Iterator[Array]:
        return self.stored.values()


def weights_of(checkpoint: Checkpoint, scanned: Scanned, *, dequantise: bool) -> dict[str, Weight]:
    records = {record.name: record for record in scanned.tensors}
    tensors = {t.name: t for t in open_checkpoint(checkpoint).tensors if t.name in records}
    quantised = {each.codes.name: each for each in (find_quantised(tensors) if dequantise else ())}
    parts = {part.name for each in quantised.values() for part in each.parts}
    weights = {}
    for name, tensor in tensors.items():
        if each := quantised.get(name):
            weights[each.name] = Weight(each.name, records[name], Decoder(each))
        elif name not in parts and not (quantised and leaf(name) in (*COMPANIONS, "weight_format")):
            weights[name] = Weight(name, records[name], tensor)
    return weights


def twins_among(weights: dict[str, Weight], kept: set[str]) -> set[str]:
    """The weights outside `kept` that are tied to one inside: a writer may store those once."""
    # Layers that all start as ones or zeros are equal without being tied.
    varied = [w for w in weights.values() if w.record.figures.minimum != w.record.figures.maximum]
    hashes = {weight.record.hash for weight in varied if weight.name in kept}
    return {w.name for w in varied if w.name not in kept and w.record.hash in hashes}
