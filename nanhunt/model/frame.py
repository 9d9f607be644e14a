"""A stored batch: what a replay needs in order to feed it to the script again."""

import builtins
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanhunt.model.codec import Sparse

# A value of the script's, as `probe.values.packing` stores it.
Tree = Any
# By the name of each random generator.
RngStates = dict[str, Tree]
# The numeric entries of one param group.
Hyperparameters = dict[str, Any]


class Source(NamedTuple):
    """A sample's place in a dataset that the user made."""

    index: int  # type: ignore[assignment]
    # Which part of each ConcatDataset on the way there.
    parts: tuple[int, ...] = ()


@dataclass(frozen=True)
class EpochPlace:
    """Where in which epoch a fetch lies: enough to make it again."""

    workers: int
    seed: int
    position: int


@dataclass(eq=False)
class StoredFetch(Sparse):
    """One `next()` on a loader: data, or the end of an epoch."""

    loader: int
    end: bool
    data: Tree
    indices: list[int] | None
    # Of the states before it, those that it changed. None if a worker did the fetching.
    before: RngStates | None
    after: RngStates
    place: EpochPlace
    # None where the indices are the user's own.
    sources: list[Source] | None = None
    # In an experiment: the samples to collate afresh, in place of `data`.
    recollate: list[int] | None = None


@dataclass
class Frame:
    batch: int
    fetches: list[StoredFetch]
    # Without a loader: the random states that led to it, and those at its first call.
    lead_in: RngStates | None
    start: RngStates | None
    # Without a loader: each pass's data, by name.
    calls: list[Tree]
    # By the number of each optimizer.
    settings: dict[int, list[Hyperparameters]]
    # For each pass, by the key of each use: its role, and its value or its place in `calls`.
    given: list[dict[str, Any]]
    layers: bytes = field(default=b"", repr=False)

    @property
    def data_fetches(self) -> list[StoredFetch]:
        return [fetch for fetch in self.fetches if not fetch.end]

    @property
    def trees(self) -> list[Tree]:
        return [fetch.data for fetch in self.fetches] + self.calls


def key_by_form(dtype: str, shape: list[int]) -> str:
    """For a use whose place in the script is not known. Its number among such uses follows."""
    return f"{dtype}{shape[1:]}"


@dataclass
class TensorPrint(Sparse):
    """A tensor by its hash and size, or by its values if it is tiny."""

    dtype: str
    shape: list[int]
    # Whether a checkpoint may lack it.
    optional: bool
    hash: str = ""
    bytes: int = 0
    data: builtins.bytes = b""


@dataclass
class Fingerprint:
    """The state by hashes, so that a checkpoint with the same tensors can stand in for it."""

    tensors: dict[str, TensorPrint]
    # What is no tensor.
    rest: Tree
