"""A track's log: a line of JSON for each batch."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanhunt.model.codec import from_json, to_json
from nanhunt.model.row import Row
from nanhunt.model.rows import Rows
from nanhunt.runs.jsonfiles import dumps

_AROUND_ALARM, _TAIL = 2**18, 2**20
_SPOTS, _SPOT = 64, 2**14


def read_log(path: Path) -> Rows:
    """A row for each batch. One that is damaged has no figures."""
    rows = Rows()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for row in _parsed(file):
            if len(rows) <= row.batch < size:
                for lost in range(len(rows), row.batch):
                    rows.append(replace(Row.blank(lost, row.time, row.passes), damaged=True))
                rows.append(row)
    return rows


def read_excerpt(path: Path, alarms: list[int]) -> Rows:
    """A bounded number of rows: spots all along, those around the given offsets, and the end."""
    size = path.stat().st_size
    spans = [(size * n // _SPOTS, _SPOT) for n in range(_SPOTS)]
    spans += [(offset - _AROUND_ALARM, 2 * _AROUND_ALARM) for offset in alarms]
    rows: dict[int, Row] = {}
    with path.open("rb") as file:
        for start, length in [*spans, (size - _TAIL, _TAIL)]:
            file.seek(max(start, 0))
            rows |= {row.batch: row for row in _parsed(file.read(length).splitlines())}
    return Rows(rows[batch] for batch in sorted(rows))


def line_of(row: Row) -> bytes:
    return (dumps(to_json(row)) + "\n").encode()


def _parsed(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        with suppress(ValueError):
            if type((row := from_json(Row, json.loads(line))).batch) is int:
                yield row
