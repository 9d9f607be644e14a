"""The search, against a scripted lab."""

from dataclasses import replace

import pytest

from nanhunt.hunt.search import Search
from nanhunt.model.interventions.data import Drop, DropSamples
from nanhunt.model.interventions.ops import SafeOp, WiderDtype, ZeroOp
from nanhunt.model.interventions.updates import ClearGradients, ClipGradients, ScaleRate
from nanhunt.model.terms import BirthKind
from nanhunt.model.trace import Fault
from nanhunt.replay.driver import PlayerFault
from nanhunt.replay.session import OutOfTime
from tests.hunt.scripted_lab import ONSET, SIZE, ScriptedLab, case, origin

LOG = origin("aten.log.default", BirthKind.INVALID)
CALMING = (ScaleRate, ClipGradients)


def only(*kinds):
    return lambda change: isinstance(change, kinds)


def search(case, saves, **options):
    return Search(ScriptedLab(case, saves, **options)).run()


def test_wrong_samples_are_singled_out_although_clipping_saves_the_run_too():
    found = search(case(origin(), build_up=5, huge=[2, 5]), only(DropSamples, *CALMING))
    assert (found.kind, found.evidence) == ("bad_sample", "tested")
    assert (found.positions, found.samples) == ([2, 5], [ONSET * SIZE + 2, ONSET * SIZE + 5])
    assert found.best.change.label == "drop samples 322, 325"
    assert found.controls[1].change.label == "drop 2 innocent samples instead"


def test_samples_are_only_suspected_if_dropping_innocent_ones_helps_as_much():
    found = search(case(origin(), build_up=5, huge=[2]), only(Drop))
    assert (found.kind, found.evidence) == ("bad_sample", "suspected")


def test_the_report_says_what_stood_in_for_a_placebo():
    stale = case(origin(), build_up=5, mistakes=["stale_gradients"])
    (remark,) = (o for o in search(stale, only(ClearGradients)).observations if "placebo" in o)
    assert "since it acts on every update" in remark and "skip innocent batch 36" in remark


def test_nothing_is_tested_unless_the_unchanged_run_fails_again():
    lab = ScriptedLab(case(LOG), lambda change: True)
    found = Search(lab).run()
    assert (found.evidence, found.best, lab.tried) == ("suspected", None, ["change nothing"])


def test_a_script_that_ends_soon_after_the_failure_proves_nothing():
    assert search(case(LOG), only(SafeOp), length=10).evidence == "suspected"


def test_with_no_cure_the_cause_is_unknown():
    found = search(case(origin(), build_up=5), only())
    assert (found.kind, found.best, found.complete) == ("unknown", None, True)


@pytest.mark.parametrize("batch", [30, 40, 43])
def test_the_point_of_no_return(batch):
    broken = case(origin(), build_up=5, update_ratio=0.5)
    assert search(broken, only(*CALMING), no_return=batch).point_of_no_return == batch


@pytest.mark.parametrize("error", [OutOfTime(), PlayerFault(Fault("KeyError: 3", "Traceback"))])
def test_what_was_established_outlives_an_interruption(error):
    def saves(change):
        if isinstance(change, ClipGradients):
            raise error
        return isinstance(change, SafeOp)

    found = search(case(LOG), saves)
    assert (found.kind, found.evidence, found.complete) == ("singular_op", "tested", False)
    assert found.fault == getattr(error, "fault", None)


@pytest.mark.parametrize(("second", "faults"), [(replace(LOG, line=9, batch=90), 1), (LOG, 0)])
def test_only_a_fault_elsewhere_leaves_the_first_fix_standing(second, faults):
    class TwoFaults(ScriptedLab):
        def run(self, change, **options):
            outcome = super().run(change, **options)
            fails_later = isinstance(change, SafeOp) and not outcome.survived
            return replace(outcome, later_failure=90 if fails_later else None)

        def trace(self, change, batch, bypassed):
            return second

    lab = TwoFaults(case(LOG), lambda change: isinstance(change, SafeOp) and bool(lab.bypassed))
    found = Search(lab).run()
    assert (len(found.later_faults), found.evidence == "tested") == (faults, bool(faults))


def test_a_lower_rate_that_saves_a_sudden_failure_is_no_cause():
    assert search(case(origin()), only(*CALMING)).kind == "unknown"


def test_a_quick_hunt_stops_at_the_first_proven_fix():
    lab = ScriptedLab(case(LOG), only(SafeOp, *CALMING))
    assert Search(lab, quick=True).run().evidence == "tested"
    assert lab.tried[1:] == ["use the safe form of log", "nudge the sound results of log instead"]


def test_zeros_stand_in_for_a_safe_form_only_if_that_could_not_be_tried():
    found = search(case(LOG), lambda c: None if isinstance(c, SafeOp) else isinstance(c, ZeroOp))
    assert (found.evidence, type(found.best.change)) == ("tested", ZeroOp)
    assert search(case(LOG), only(ZeroOp)).best is None


def test_the_search_goes_on_after_an_experiment_has_run_out_of_memory():
    def saves(change):
        return None if isinstance(change, WiderDtype) else isinstance(change, (SafeOp, ScaleRate))

    found = search(case(replace(LOG, dtype="float16")), saves)
    assert (found.kind, found.evidence, found.complete) == ("singular_op", "tested", True)
    # A lower rate proves nothing while a narrower change is still open.
    found = search(case(origin(dtype="float16"), build_up=5), saves)
    assert (found.kind, found.evidence) == ("unstable_update", "suspected")


@pytest.mark.parametrize(
    ("long_run", "answer"),
    [(OutOfTime, ("precision", "tested")), (False, ("unknown", "suspected"))],
)
def test_a_failure_in_batch_0_is_settled_by_that_batch_until_training_refutes_it(long_run, answer):
    class OneBatch(ScriptedLab):
        def run(self, change, **options):
            if isinstance(change, WiderDtype) and long_run:
                raise long_run
            return replace(super().run(change, **options), survived=False)

    found = Search(OneBatch(case(origin(dtype="float16"), onset=0), only(WiderDtype))).run()
    assert (found.kind, found.evidence) == answer


def test_a_hunt_knows_that_it_left_fixes_out_for_time():
    lab = ScriptedLab(case(LOG), only(SafeOp))
    lab.can_spare_one = False
    assert Search(lab).run().short_of_time
    assert not search(case(LOG), only(SafeOp)).short_of_time
