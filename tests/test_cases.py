"""`hunt` on unchanged scripts. benchmarks/accuracy.py runs every case; these cover each kind."""

import pytest

from tests.scoring import NAMES, hunt_case, mistakes, truth_of
from tests.support import contents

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
}
ROUTES = {
    "vae_annealed": "seed",
    "ema_half": "seed",
    "hf_trainer_empty_answer": "jump",
    "silent_clip": "jump",
}
ROUTES |= dict.fromkeys(["accelerate_accumulation", "lightning_bce_clamp", "numpy_log"], "jump")


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LEFT_TO_THE_BENCHMARK])
def test_case(name, tmp_path):
    folder, status, found = hunt_case(name, tmp_path)
    assert mistakes(name, status, found) == {}
    assert sorted(contents(folder)) == sorted([f"{name}.py", "digits.csv"])
    truth = truth_of(name)
    if truth["verdict"] != "not_reproduced":
        assert found["replay"]["fidelity"] == "exact"
    if name in ROUTES:
        assert found["replay"]["route"] == ROUTES[name]
    if truth.get("cause") == ["unstable_update"]:
        assert found["cause"]["samples"] is None
    if found["cause"] and found["cause"]["evidence"] == "tested":
        assert found["fixes"][0]["survived"]
        assert found["fixes"][0]["batches"] >= 100
        assert found["cause"]["controls"][0]["survived"] is False
