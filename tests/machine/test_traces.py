"""The machine cuts the stored events of every case and stack where it should."""

import gzip

import pytest

from tests.machine.traces import Reader
from tests.support import CASES, FIXTURES, STACKS

NAMES = sorted(answer.stem for folder in (CASES, STACKS) for answer in folder.glob("*.json"))


@pytest.mark.parametrize("name", NAMES)
def test_every_boundary(name):
    turns = Reader(name).play()
    log = gzip.decompress((FIXTURES / "logs" / "recorded" / f"{name}.csv.gz").read_bytes())
    assert len(turns) == len(log.splitlines()) - 1
    assert {turn.model for turn in turns} == {0}
