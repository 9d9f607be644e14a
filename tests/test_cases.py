"""`hunt` on unchanged scripts. The quick tests cover each kind; `make test-all` has every case."""

import pytest
import torch

from tests.scoring import NAMES, command_of, hunt_case, mistakes, truth_of
from tests.support import answer, contents, copy_case, nanhunt

# These are in the quick tests for their origin, and their experiments are slow.
REPLAYED = {"batchnorm_stats", "ddp_one_rank", "hf_trainer_empty_answer", "lightning_bce_clamp"}
REPLAYED |= {"log_scale_init", "masked_row", "silent_clip"}
HUNTED = {"adam_half_eps", "finite_blowup", "fp16_overflow", "hand_batches", "linear_recurrence"}
HUNTED |= {"lr_too_high", "no_zero_grad", "numpy_log", "one_off_glitch", "wide_init"}
HUNTED |= {"ok_causal_mask", "ok_scaler_skips", "ok_spike_recovers"}
JUMPING = {"hf_trainer_empty_answer", "accelerate_accumulation", "lightning_bce_clamp"}
JUMPING |= {"silent_clip", "numpy_log", "ddp_one_rank"}


def skip_if_answer_differs(name):
    if name == "lightning_bce_clamp" and torch.__version__ >= "2.14":
        pytest.skip("there the gradient stays finite under that NaN loss, so the answer differs")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in HUNTED)) for name in NAMES]
)
def test_case(name, tmp_path):
    skip_if_answer_differs(name)
    folder, status, found = hunt_case(name, tmp_path)
    assert mistakes(name, status, found) == {}
    assert sorted(contents(folder)) == sorted([f"{name}.py", "digits.csv"])
    truth = truth_of(name)
    if truth["verdict"] != "not_reproduced":
        assert found["replay"]["fidelity"] == "exact"
    if name in JUMPING:
        assert found["replay"]["route"] == "jump"
    if truth.get("cause") == ["unstable_update"]:
        assert found["cause"]["samples"] is None
    if found["cause"] and found["cause"]["evidence"] == "tested":
        assert found["fixes"][0]["survived"]
        assert found["fixes"][0]["batches"] >= 100
        assert found["cause"]["controls"][0]["survived"] is False


@pytest.mark.parametrize("name", sorted(REPLAYED))
def test_replayed_case(name, tmp_path):
    skip_if_answer_differs(name)
    nanhunt(copy_case(name, tmp_path), "record", "--", *command_of(name))
    process = nanhunt(tmp_path, "replay", "--json")
    found = answer(process) | {"cause": None}
    assert mistakes(name, process.returncode, found).keys() <= {"cause", "samples"}
    assert found["replay"]["fidelity"] == "exact"
    if name in JUMPING:
        assert found["replay"]["route"] == "jump"
