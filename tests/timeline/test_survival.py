"""What counts as having survived."""

from dataclasses import replace

import numpy as np
import pytest

from nanhunt.model.row import Row
from nanhunt.timeline.survival import Survival

LEARNING = np.geomspace(2.3, 0.3, 60)


def rows_of(losses, norm=1.0):
    return [replace(Row.blank(n), loss=float(v), grad_norm=norm) for n, v in enumerate(losses)]


@pytest.mark.parametrize(
    ("level", "survived"), [(0.1, True), (0.45, True), (1.5, False), (2.3, False), (3e22, False)]
)
def test_a_run_must_keep_what_it_had_learned(level, survived):
    survival = Survival(rows_of(LEARNING), 60, adversarial=False)
    assert survival.still_learns(rows_of([level] * 100)) == survived


@pytest.mark.parametrize(("end", "survived"), [(1.0, True), (2.3, False)])
def test_a_run_that_broke_at_once_must_begin_to_learn(end, survived):
    survival = Survival(rows_of([2.3, 1e9]), 1, adversarial=False)
    assert survival.still_learns(rows_of(np.linspace(2.3, end, 100))) == survived


@pytest.mark.parametrize(("norm", "survived"), [(2.0, True), (1e3, False)])
def test_where_the_loss_is_no_measure_the_gradients_decide(norm, survived):
    survival = Survival(rows_of(LEARNING), 60, adversarial=True)
    assert survival.still_learns(rows_of([5.0] * 100, norm)) == survived


def test_weights_that_have_blown_up_end_an_experiment_whatever_the_loss():
    recorded = [replace(row, param_norm=4.0) for row in rows_of([3.6, 3.7])]
    survival = Survival(recorded, 1, adversarial=False)
    fates = [survival.death([replace(recorded[0], param_norm=norm)]) for norm in (400.0, 4e5)]
    assert fates == [None, "the weights blew up by 0"]
