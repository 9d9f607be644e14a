"""What is worked out about a loop from its datasets and its log."""

import math
import random
from dataclasses import replace

import pytest
from torch.utils.data import ConcatDataset, Subset

from nanhunt.model.row import Row, Share
from nanhunt.probe.loop.dataset_indices import sources_of
from nanhunt.replay.optimizers import greatest_leap
from nanhunt.replay.turn_pattern import turn_pattern


@pytest.mark.parametrize("seed", range(20))
def test_a_source_leads_to_the_row_that_the_loader_gets(seed):
    rng = random.Random(seed)

    def dataset(parts, depth):
        if not depth:
            return [(row, parts) for row in range(rng.randint(2, 9))]
        if rng.random() < 0.5:
            return ConcatDataset([dataset((*parts, n), depth - 1) for n in range(3)])
        inner = dataset(parts, depth - 1)
        return Subset(inner, rng.choices(range(len(inner)), k=7))

    outer = dataset((), 3)
    indices = list(range(len(outer)))
    assert sources_of(outer, indices) == [outer[index] for index in indices]


def rows_of(critic, actor, period=2):
    def row(batch):
        shares = {"critic": Share(critic(batch), 1.0)}
        if batch % period == period - 1:
            shares["actor"] = Share(actor(batch), 1.0)
        return replace(Row.blank(batch), passes=len(shares), optimizers=shares)

    return [row(batch) for batch in range(60)]


@pytest.mark.parametrize("period", [1, 2, 5])
def test_a_jump_lands_on_a_turn_of_the_same_kind(period):
    assert turn_pattern(rows_of(math.sqrt, math.cos, period), 43) == (period, 43 % period)


def test_the_optimizer_whose_own_loss_leapt_is_named():
    rows = rows_of(lambda batch: 100.0 + batch, lambda batch: 0.1 if batch < 40 else 9.0)
    leap = greatest_leap(rows, 40)
    assert (leap.optimizer, leap.quantity, leap.batch) == ("actor", "loss", 41)
    assert greatest_leap(rows, 20) is None
