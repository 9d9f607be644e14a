"""A log as it was written: named columns with gaps, in the order of the file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanhunt.timeline.curves import Flags, Ints


class Unreadable(Exception):
    """The cause and the remedy, in words that follow the file's name."""


@dataclass(frozen=True)
class Column:
    """The rows that have a cell in it, and those cells: numbers, or text still to be parsed."""

    rows: Ints
    cells: NDArray[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: Flags) -> "Column":
        return Column(self.rows[chosen], self.cells[chosen])


@dataclass
class Table:
    format: str
    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    decimal_comma: bool = False
    # Whether the file ends without a line end, so that its last row may be cut short.
    open_ended: bool = False
    last_words: str | None = None


def column_of(rows: Iterable[int], cells: list[Any]) -> Column:
    return Column(np.fromiter(rows, np.int64, len(cells)), np.fromiter(cells, object, len(cells)))


def joined(parts: list[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    rows = np.concatenate([part.rows for part in parts])
    order = np.argsort(rows, kind="stable")
    return Column(rows[order], np.concatenate([part.cells for part in parts])[order])


def from_records(records: Iterable[Mapping[str, Any]]) -> dict[str, Column]:
    """Nested keys are joined with a slash. A null is a gap."""
    gathered: dict[str, tuple[list[int], list[Any]]] = {}

    def add(row: int, record: Mapping[str, Any], prefix: str) -> None:
        for key, cell in record.items():
            if type(cell) is list and cell and not isinstance(cell[0], dict | list):
                # A rate for each param group, or a value that was never unwrapped.
                cell = cell[0] if len(cell) == 1 or "lr" in key else None
            if type(cell) is dict:
                add(row, cell, f"{prefix}{key}/")
            elif cell is not None and type(cell) is not list:
                if (lists := gathered.get(name := prefix + key)) is None:
                    lists = gathered[name] = ([], [])
                lists[0].append(row)
                lists[1].append(cell)

    for row, record in enumerate(records):
        add(row, record, "")
    return {name: column_of(*lists) for name, lists in gathered.items()}
