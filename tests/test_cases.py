"""`hunt` on unchanged scripts. benchmarks/accuracy.py runs every case; these cover each kind."""

import pytest
import torch

from tests.scoring import NAMES, command_of, hunt_case, mistakes, truth_of
from tests.support import answer, contents, copy_case, nanhunt

# Each repeats a kind of script and fault that another case has, and costs half a minute.
LEFT_TO_THE_BENCHMARK = {
    "story",
    "duplicate_pair",
    "lightning_manual",
    "nan_targets",
    "ok_classifier",
    "ok_masked_labels",
    "ok_negative_loss",
    "warmup_overshoot",
    "where_branch",
    "rnn_long_sequence",
    "vae_annealed",
    "deep_stack",
}
# These are here for their origin, and their experiments are slow.
REPLAYED_ONLY = {"validation_root", "scale_collapse", "compiled_log", "ema_half"}
REPLAYED_ONLY |= {"lightning_bce_clamp", "masked_row", "lora_angle", "silent_clip"}
JUMPING = {"hf_trainer_empty_answer", "accelerate_accumulation", "lightning_bce_clamp"}
JUMPING |= {"silent_clip", "numpy_log", "ddp_one_rank"}


@pytest.mark.parametrize("name", sorted({*NAMES} - LEFT_TO_THE_BENCHMARK - REPLAYED_ONLY))
def test_case(name, tmp_path):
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


@pytest.mark.parametrize("name", sorted(REPLAYED_ONLY))
def test_replayed_case(name, tmp_path):
    if name == "lightning_bce_clamp" and torch.__version__ >= "2.14":
        pytest.skip("there the gradient stays finite under that NaN loss, so the answer differs")
    nanhunt(copy_case(name, tmp_path), "record", "--", *command_of(name))
    process = nanhunt(tmp_path, "replay", "--json")
    found = answer(process) | {"cause": None}
    assert mistakes(name, process.returncode, found).keys() <= {"cause", "samples"}
    assert found["replay"]["fidelity"] == "exact"
    if name in JUMPING:
        assert found["replay"]["route"] == "jump"
