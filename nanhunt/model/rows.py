"""A whole log in memory, in less room than its text takes."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import overload

from nanhunt.model.row import Row

_values_of = attrgetter(*(each.name for each in fields(Row)))


class Rows(Sequence[Row]):
    """Each access makes the row anew, so a row that is changed must be assigned again.

    A row's objects take eight times the room of its line. Packed, they never leave this process.
    """

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._packed: list[bytes | Row] = list(map(_pack, rows))

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Row]:
        return map(_unpack, self._packed)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: int | slice) -> "Row | Rows":
        if not isinstance(index, slice):
            return _unpack(self._packed[index])
        part = Rows()
        part._packed = self._packed[index]
        return part

    def __setitem__(self, index: int, row: Row) -> None:
        self._packed[index] = _pack(row)

    def append(self, row: Row) -> None:
        self._packed.append(_pack(row))


def _pack(row: Row) -> bytes | Row:
    """One of a subclass, such as a replay's, stays as it is."""
    return pickle.dumps(_values_of(row)) if type(row) is Row else row


def _unpack(packed: bytes | Row) -> Row:
    return Row(*pickle.loads(packed)) if isinstance(packed, bytes) else packed
