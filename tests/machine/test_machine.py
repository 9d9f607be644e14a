"""Loops of many shapes. These tests need no torch, and run on every supported Python."""

import random
import subprocess
import sys
from contextlib import nullcontext, suppress

import pytest

from nanhunt.probe import call_sites
from nanhunt.probe.machine.events import LoopPhase, Purpose
from nanhunt.probe.machine.sites import is_later_in_turn
from tests.machine.script import Script
from tests.support import FIXTURES


class Exit(Exception):
    pass


def test_a_turn_goes_on_down_a_loop_and_ends_when_it_goes_round():
    seen = {}
    for _ in range(2):
        seen["first"] = call_sites.here()
        for _ in range(2):
            seen["inner"] = call_sites.here()
        seen["last"] = call_sites.here()
    seen["after"] = call_sites.here()
    later = {(a, b) for a in seen for b in seen if is_later_in_turn(seen[a], seen[b])}
    assert {("first", "inner"), ("first", "last"), ("inner", "last")} <= later
    assert not later & {("last", "first"), ("inner", "first"), ("first", "first")}


def test_only_for_and_while_are_loops():
    with nullcontext():
        try:
            outside = call_sites.here()
        finally:
            pass
    while True:

        def defined_inside():
            return call_sites.here()

        inside, called = call_sites.here(), defined_inside()
        break
    assert [len(site[-1].loops) for site in (outside, inside, called)] == [0, 1, 0]


def test_the_loops_of_a_command_line_are_known():
    code = "from nanhunt.probe.call_sites import here\nfor _ in [0]:\n  print(here()[-1].loops)"
    words = [sys.executable, "-c", code, "argument"]
    assert subprocess.check_output(words, cwd=FIXTURES.parent, text=True) == "(2,)\n"


def test_with_and_try_do_not_cut_a_turn_in_two():
    script = Script(optimizers=2)
    for turn in range(5):
        with nullcontext():
            script.call(1, gradients=False)
            script.call(0)
            script.backward(("critic", turn))
        script.step(0)
        try:
            with suppress(KeyError):
                script.call(1)
                script.call(0)
            script.backward(("maker", turn))
        except KeyError:
            continue
        script.step(1)
    assert script.exit() == [[("critic", turn), ("maker", turn)] for turn in range(5)]
    assert {turn.model for turn in script.turns} == {0}


@pytest.mark.parametrize("seed", range(300))
def test_each_turn_is_one_batch_wherever_the_script_validates_or_ends(seed):
    rng = random.Random(seed)
    optimizers, passes = rng.choice([(1, 1), (1, 3), (2, 1)])
    script, has_loader, clears_first = Script(optimizers), rng.random() < 0.6, rng.random() < 0.5
    truth, moments = [], iter(range(rng.randint(25, 250), -1, -1))

    def moment():
        if not next(moments):
            raise Exit
        if rng.random() < 0.2:
            # With gradients off, the hooks pass its loader by.
            for _ in script.loader([-1, -2], "eval") if rng.random() < 0.3 else range(2):
                purpose = script.call(rng.randrange(optimizers), training=False, gradients=False)
                assert purpose is not Purpose.TRAINING

    with suppress(Exit):
        for epoch in range(100):
            items = [(epoch, n) for n in range(4 * passes)]
            for position, item in enumerate(script.loader(items) if has_loader else items):
                moment()
                if position % passes == 0:
                    truth.append([])
                for number in range(optimizers):
                    if clears_first and position % passes == 0:
                        script.zero_grad()
                    script.call(number)
                    moment()
                    script.backward(item)
                    truth[-1].append(item)
                    moment()
                    if position % passes == passes - 1:
                        script.step(number)
                        moment()
                        if not clears_first:
                            script.zero_grad()
    batches = script.exit()
    assert [batch for batch in batches if batch] == [batch for batch in truth if batch]
    assert not any(turn.partial for turn in script.turns[:-1])
    for batch, turn in zip(batches if has_loader else [], script.turns[:-1], strict=False):
        assert [fetch.data for fetch in turn.fetches if not fetch.end] == sorted(set(batch))


def test_the_phases_of_two_models():
    script, phases = Script(), []

    def then(*_):
        phases.append(script.machine.phase.value)

    then()
    for _ in script.loader([1]):
        then(script.call())
        then(script.backward(1))
        then(script.step())
    then()
    then(script.machine.on_optimizer_made())
    then(script.call())
    script.backward(2)
    script.step()
    then(script.call(training=False, gradients=False))
    then(script.exit())
    assert phases == [
        *("set-up", "forward", "gradients", "at rest", "ready"),
        *("set-up", "forward", "evaluation", "ended"),
    ]


def test_a_step_inside_backward_leaves_the_pass_running():
    machine = (script := Script(optimizers=2)).machine
    script.call()
    machine.on_gradients()
    machine.on_backward(None)
    script.step(0)
    assert machine.phase is LoopPhase.BACKWARD
    machine.on_backward_end()
    assert machine.phase is LoopPhase.AT_REST


@pytest.mark.parametrize("has_loader", [False, True])
def test_each_model_of_a_sweep_has_its_number(has_loader):
    script = Script(optimizers=3)
    for module, afresh in [(0, False), (1, False), (1, True), (2, False), (0, False)]:
        for item in script.loader([1, 2]) if has_loader else [1, 2]:
            # An earlier model may be its teacher.
            script.call(0, training=False, gradients=False)
            script.call(module)
            script.backward(item)
            script.step(module, afresh=afresh and item == 1)
    assert script.exit() == [[1], [2]] * 5
    assert [turn.model for turn in script.turns[::2]] == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("as_recorded_today", [True, False])
def test_an_ensemble_makes_one_batch_but_for_a_recording_that_cut_it(as_recorded_today):
    script = Script(optimizers=3)
    script.machine.on_recall([], as_recorded_today)
    for item in script.loader([1, 2]):
        for member in range(3):
            script.call(member)
            script.backward(item)
            script.step(member)
    assert script.exit() == ([[1] * 3, [2] * 3] if as_recorded_today else [[1]] * 3 + [[2]] * 3)
