"""When a replayed batch matches the log, and where a replay starts."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nanhunt.model.frame import Frame
from nanhunt.model.recording import Ending
from nanhunt.model.row import Row, Spoiled
from nanhunt.model.trace import op_stem
from nanhunt.replay.comparison import difference, is_identical
from nanhunt.replay.restart_points import RestartPoints
from nanhunt.timeline.endings import is_same_death

ROW = replace(Row.blank(7), inputs="a", labels="b", loss=2.0, grad_norm=3.0, lr=0.1, param_norm=9.0)


@pytest.mark.parametrize(
    ("changes", "before_onset", "after_onset"),
    [
        ({"loss": 2.01}, None, None),
        ({"loss": 2.2}, "loss", None),
        ({"loss": 200.0}, "loss", "loss"),
        ({"loss": -2.0}, "loss", "loss"),
        ({"grad_norm": math.nan}, "grad_norm", "grad_norm"),
        ({"grad_norm": None}, "grad_norm", "grad_norm"),
        ({"labels": "other"}, "labels", "labels"),
        ({"spoiled": Spoiled("key", "weight", "parameter")}, "state", "state"),
        ({"param_norm": None}, None, None),
    ],
)
def test_the_first_quantity_out_of_tolerance(changes, before_onset, after_onset):
    found = [difference(ROW, replace(ROW, **changes), onset) for onset in (8, 7)]
    assert [each and each.quantity for each in found] == [before_onset, after_onset]


def test_identical_means_every_bit_and_takes_nan_for_nan():
    lost = replace(ROW, loss=math.nan)
    assert is_identical(lost, replace(lost, time=5.0))
    assert not is_identical(ROW, replace(ROW, loss=math.nextafter(2.0, 3)))
    assert not is_identical(ROW, replace(ROW, skipped=True))


def track(snapshots, kept, data=None):
    def batch(number):
        return Frame(number, [], None, None, [data], {}, [])

    return SimpleNamespace(snapshots=snapshots, kept=set(kept), fingerprints={}, batch=batch)


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        ([track([0, 16, 32, 48], range(60))], 32),
        ([track([0, 40], range(60))], 40),
        ([track([0, 16], range(20, 60))], None),
        ([track([0, 32], [*range(44), *range(45, 60)])], None),
        ([track([0, 16, 32], range(60)), track([0, 16], range(60))], 16),
        ([track([0, 32], range(60), {"opaque": "tensor"})], None),
    ],
)
def test_a_jump_starts_at_the_latest_snapshot_whose_batches_are_all_kept(
    tracks, expected, tmp_path
):
    found = RestartPoints(tracks, tmp_path, None).before(40, through=46)
    assert (found and found.batch) == expected


def test_only_the_same_exception_with_the_same_words_is_the_recorded_death():
    recorded = Ending("ValueError", "loss is too high: 1200.5")
    assert is_same_death(recorded, Ending("ValueError", "loss is too high: 7e9"))
    assert not is_same_death(recorded, Ending("ValueError", "shapes do not match"))
    assert not is_same_death(Ending(), Ending())


def test_an_op_is_known_in_place_and_over_lists():
    assert {op_stem(f"aten.{op}.List") for op in ("div", "div_", "_foreach_div_")} == {"div"}
