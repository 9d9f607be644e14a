"""What the script gave to one forward pass, and how the batch stores it."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from nanhunt.model.frame import Tree
from nanhunt.probe import torch_api
from nanhunt.probe.values import packing

# data: the script's own tensors. computed: what a model made of them ahead of the batch, such as
# a target. carried: what a model made in an earlier batch. reset: what stands in its place when
# the script starts afresh. number: a Python float, such as the weight of a term.
Role = Literal["data", "computed", "carried", "reset", "number"]

_MOST_DATA = 128
_MOST_SIGHTINGS = 640
# Each use takes a bit of the integers that track its descendants, so their number is bounded.
_MOST_EVER = 2**17
_LARGE_CONSTANT = 2**20


class InputUse(NamedTuple):
    # The same for the same use in each pass, and in each launch.
    key: str
    role: Role
    value: Any
    # Whether it goes into a training pass, or into something that may turn out to be one's input.
    trains: bool


class PassInputs(NamedTuple):
    """What one pass was given."""

    # By the key of each use: its role, and its value or the pass and name that hold it.
    uses: dict[str, Any]
    # The script's own tensors by name. None where a loader gave the data.
    data: Tree


@dataclass(eq=False)
class _Datum:
    name: str
    tree: Tree
    own: weakref.ref[torch.Tensor]
    version: int
    # The pass that holds it, and its name there.
    place: tuple[int, str] | None = None

    def is_still(self, tensor: torch.Tensor | None) -> bool:
        return (
            tensor is not None
            and self.own() is tensor
            and torch_api.version(tensor) == self.version
        )


class InputUses:
    """Those since the last backward pass. Only what reaches the loss is stored."""

    def __init__(self, pack: Callable[[torch.Tensor], Tree]) -> None:
        self._pack = pack
        self._stored: dict[int, _Datum] = {}
        self._stored_before: dict[int, _Datum] = {}
        self.clear()

    def clear(self) -> None:
        self._uses: Counter[str] = Counter()
        # By the position of their bit.
        self._kept: dict[int, tuple[str, Role, Any]] = {}
        self._count = self._crowded_at = 0
        self._data: dict[int, _Datum] = {}
        self._numbers: dict[str, int] = {}
        self._varying: set[str] = set()
        self._needed = 0

    def key_for(self, place: str) -> str:
        self._uses[place] += 1
        return place if self._uses[place] == 1 else f"{place}#{self._uses[place]}"

    def need(self, sources: int) -> None:
        self._needed |= sources

    def need_numbers(self, sources: int) -> None:
        self._needed |= sources & sum(self._numbers.values())

    def add_data(self, key: str, name: str, own: torch.Tensor, used: torch.Tensor) -> int:
        """Like the other two, it returns the use's bit."""
        datum = self._data.get(id(own))
        if datum is None or not datum.is_still(own):
            if not self._make_room():
                return 0
            tree = None if self._is_large_constant(own) else self._pack(used)
            datum = self._data[id(own)] = _Datum(
                name, tree, weakref.ref(own), torch_api.version(own)
            )
        return self._add(key, "data", datum)

    def add_state(self, key: str, role: Role, value: Any) -> int:
        return self._add(key, role, packing.pack(value))

    def add_number(self, key: str, value: float) -> int:
        if (bit := self._numbers.get(key)) is None:
            bit = self._numbers[key] = self._add(key, "number", value)
        elif (kept := self._kept.get(bit.bit_length() - 1)) is None or kept[2] != value:
            self._varying.add(key)
        return bit

    def take(self, number: int, *, with_data: bool) -> PassInputs:
        """Those of the batch's pass of that number."""
        if not number:
            self._stored, self._stored_before = {}, self._stored
        needed = [each for n, each in self._kept.items() if self._needed >> n & 1]
        given: dict[str, Any] = {}
        data: dict[str, Tree] = {}
        for key, role, kept in needed:
            if role != "data":
                if key not in self._varying:
                    given[key] = [role, kept]
            elif with_data and (place := self._place(kept, number, data)):
                given[key] = [role, list(place)]
        self.clear()
        tree = packing.pack({}) | {"pairs": [list(pair) for pair in data.items()]}
        return PassInputs(given, tree if with_data else None)

    def _add(self, key: str, role: Role, kept: Any) -> int:
        if len(self._kept) >= _MOST_SIGHTINGS and not self._make_room():
            return 0
        self._kept[self._count] = (key, role, kept)
        self._count += 1
        return 1 << self._count - 1

    def _make_room(self) -> bool:
        """A long computation ahead of the batch, such as of advantages, must not crowd it out."""
        # Making room takes a walk over them all, so it waits until that can free some.
        if self._is_full() and self._count < _MOST_EVER and self._count > self._crowded_at:
            self._crowded_at = self._count
            for n in list(self._kept)[: len(self._kept) // 2]:
                if not self._needed >> n & 1:
                    del self._kept[n]
            left = {id(kept) for _, _, kept in self._kept.values()}
            self._data = {key: datum for key, datum in self._data.items() if id(datum) in left}
        return not self._is_full()

    def _is_full(self) -> bool:
        return len(self._data) >= _MOST_DATA or len(self._kept) >= _MOST_SIGHTINGS

    def _place(self, datum: _Datum, number: int, data: dict[str, Tree]) -> tuple[int, str] | None:
        """A tensor that is used twice is stored once, so that an edit reaches both uses."""
        own = datum.own()
        if (earlier := self._stored.get(id(own))) and earlier.is_still(own):
            return earlier.place
        if datum.place is None and datum.tree is not None:
            name = f"{datum.name}{len(data)}" if datum.name in data else datum.name
            data[name], datum.place, datum.tree = datum.tree, (number, name), None
        self._stored[id(own)] = datum
        return datum.place

    def _is_large_constant(self, tensor: torch.Tensor) -> bool:
        """The script has it in every launch, as it has the data of full-batch training."""
        earlier = self._stored.get(id(tensor)) or self._stored_before.get(id(tensor))
        return earlier is not None and earlier.is_still(tensor) and tensor.nbytes > _LARGE_CONSTANT
