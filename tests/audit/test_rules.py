"""What each rule finds, and what it must let pass."""

import pytest
import torch
from torch import nn

from nanhunt import audit_checkpoints
from tests.audit.helpers import INF, NAN, found, save, save_series, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def causal(fill):
    return torch.full((8, 8), fill).triu(1)


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


HEALTHY = {
    "attn.bias": causal(-INF),
    "block.xyz": causal(-INF).half(),
    "attn.attn_bias": causal(-INF).tril(3),
    "block.blocked": causal(-1e9),
    "block.lowest": causal(torch.finfo(torch.float32).min),
    "block.half": causal(-65504.0).half(),
    "block.ones": causal(-INF) + 1,
    "block.slopes": causal(-INF) - torch.arange(8.0) / 4,
    "attn.masked_bias": torch.tensor(-1e9),
    "attn.neg": torch.tensor(-INF),
    "head.banned": spoiled(torch.zeros(100), -INF),
    "noise_constraint.upper_bound": torch.tensor(INF),
    "actor.action_low": torch.tensor([-INF, -1.0]),
    "observer.min_val": torch.tensor(INF),
    "observer.max_val": torch.full((3,), -INF),
    "callbacks.EarlyStopping.best_score": torch.tensor(INF),
    "best_loss": torch.tensor(INF),
    "optimizer.state.0.step": torch.tensor(3e7),
    "ema.n_averaged": torch.tensor(1e7),
    "scaler.scale": torch.tensor(2.0**24),
    "bn.running_var": torch.tensor([5740.0, 3e7]),
    "rotary.positions": torch.arange(200_000.0),
    "targets.centre": torch.tensor([2.1e5, 3.4e6]),
    "shared.weight": torch.tensor([[792.0, -3.0]]),
    "fp8.weight": torch.tensor([[57344.0, 1.0]]).to(torch.float8_e5m2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_values_that_only_look_bad_pass_until_they_hold_nan(tmp_path, name):
    save_series(tmp_path, [weights(step) | {name: HEALTHY[name]} for step in range(3)])
    assert found(tmp_path) == []
    broken = save(tmp_path / "x.pt", weights() | {name: spoiled(HEALTHY[name], NAN)})
    assert ("nan", "error", name) in found(broken)


@pytest.mark.parametrize(
    ("name", "tensor", "rule"),
    [
        ("a.weight", spoiled(weights()["a.weight"], -INF), "inf"),
        ("a.weight", torch.full((8, 4), -INF), "inf"),
        ("a.weight", spoiled(torch.zeros(8, 4), -INF), "inf"),
        ("norm.gain", spoiled(torch.ones(8), -INF), "inf"),
        ("mask_head.weight", spoiled(weights()["a.weight"], -INF), "inf"),
        ("attn.mask", causal(INF), "inf"),
        ("bn.running_var", spoiled(torch.ones(8), INF), "inf"),
        ("observer.max_val", torch.tensor(INF), "inf"),
        ("metric.weight", spoiled(torch.ones(8), INF), "inf"),
        ("optimizer.state.0.exp_avg", spoiled(torch.zeros(8), -INF), "inf"),
        ("a.weight", spoiled(weights()["a.weight"], -1e9), "magnitude"),
        ("ema.a.weight", torch.full((8, 4), 1e5), "magnitude"),
        ("w", torch.tensor([1e5, 2.0]), "magnitude"),
        ("bn.running_var", torch.tensor([1e20, 2.0]), "magnitude"),
        ("optimizer.state.0.momentum_buffer", torch.tensor([1e12]), "magnitude"),
    ],
)
def test_values_that_are_bad_fail(tmp_path, name, tensor, rule):
    assert found(save(tmp_path / "a.pt", weights() | {name: tensor})) == [(rule, "error", name)]


def test_real_observers_schedulers_and_rng_state_pass(tmp_path):
    model, optimizer = trained()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "fake": torch.ao.quantization.FakeQuantize().state_dict(),
        "histogram": torch.ao.quantization.HistogramObserver().state_dict(),
        "rng": torch.get_rng_state(),
    }
    assert found(save(tmp_path / "a.pt", state)) == []


@pytest.mark.parametrize(
    "name",
    [
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adafactor",
        "ASGD",
        "Rprop",
    ],
)
def test_each_optimizer_passes_from_its_first_step(tmp_path, name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    runs = [trained(getattr(torch.optim, name), steps, **options) for steps in (0, 1, 2, 10, 50)]
    save_series(tmp_path, [{"model": m.state_dict(), "opt": o.state_dict()} for m, o in runs])
    assert found(tmp_path) == []


def test_nan_is_counted_placed_and_named_after_its_parameter(tmp_path):
    model, optimizer = trained()
    optimizer.state[model[2].bias]["exp_avg"][3:5] = NAN  # four more tensors have its shape
    optimizer.state[model[3].weight]["exp_avg_sq"][1, 6] = INF
    save(tmp_path / "a.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert [finding.message for finding in audit_checkpoints(tmp_path).findings] == [
        "optimizer.state.5.exp_avg (of 2.bias) holds 2 NaN in 8 values, the first at [3]",
        "optimizer.state.6.exp_avg_sq (of 3.weight) holds 1 Inf in 16 values, the first at [1, 6]",
    ]


@pytest.mark.parametrize(("named", "expected"), [(False, None), (True, "1.weight")])
def test_an_ambiguous_parameter_keeps_its_index(tmp_path, named, expected):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    optimizer = torch.optim.Adam([("1.weight", model[1].weight) if named else model[1].weight])
    model[1].weight.grad = torch.full((4, 4), NAN)
    state = {"model": {name: tensor.clone() for name, tensor in model.state_dict().items()}}
    optimizer.step()
    save(tmp_path / "a.pt", state | {"optimizer": optimizer.state_dict()})
    assert {finding.parameter for finding in audit_checkpoints(tmp_path).findings} == {expected}


def test_headroom(tmp_path):
    def judge(size, dtype=torch.float32, **options):
        state = weights(**{"bn.running_var": torch.tensor([size], dtype=dtype)}, mask=causal(-1e9))
        return [finding[:2] for finding in found(save(tmp_path / "a.pt", state), **options)]

    assert judge(7e4) == judge(5740, target_dtype="float16") == []
    assert judge(7e4, target_dtype="float16") == [("headroom", "error")]
    assert judge(4e4, target_dtype="fp16") == judge(4e4, torch.half) == [("headroom", "warning")]


@pytest.mark.parametrize(
    ("first", "second", "broken"),
    [(0.1, -1e-3, True), (0.1, 0, True), (1e-25, 0, False), (0, 0, False)],
)
def test_second_moments(tmp_path, first, second, broken):
    model, optimizer = trained()
    state = optimizer.state[model[0].weight]
    state["exp_avg"][0, 0], state["exp_avg_sq"][0, 0] = first, second
    expected = [("optimizer-state", "error", "state.0.exp_avg_sq")] * broken
    assert found(save(tmp_path / "optimizer.pt", optimizer.state_dict())) == expected


@pytest.mark.parametrize(
    ("scale", "severities"), [(65536.0, []), (1.0, []), (0.25, ["warning"]), (2.0**-20, ["error"])]
)
def test_loss_scale(tmp_path, scale, severities):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale).state_dict()
    path = save(tmp_path / "a.pt", weights(amp=scaler))
    assert found(path) == [("loss-scale", severity, "amp.scale") for severity in severities]


def scaled(name, factors):
    base = weights()["b.weight"]
    return [weights(step) | {name: base * factor} for step, factor in enumerate(factors)]


def statuses(path):
    return "".join(one.status[0] for one in audit_checkpoints(path).checkpoints)


@pytest.mark.parametrize(
    ("name", "factors", "expected"),
    [
        ("b.weight", [1, 1, 1, 50, 1, 1], "ooowoo"),
        ("b.weight", [1, 1, 20, 20, 20, 20], "oowwoo"),  # a new level, in the end
        ("opt.state.0.exp_avg", [1, 1, 1e5, 1e5, 1e5, 1e5], "oowwww"),
        ("b.weight", [1, 1, 1, 1], "oooo"),  # frozen
        ("b.weight", [1, 2, 6, 20, 60], "ooooo"),
        ("b.weight", [1, 1, 0, 0], "ooee"),
        ("b.lora_B.weight", [0, 1e-6, 1e-3, 0.5], "oooo"),
        ("opt.state.0.momentum_buffer", [0, 1e-6, 1e-3, 1, 2], "ooooo"),
        ("opt.state.0.momentum_buffer", [1, 1, 0.01, 1, 40], "oooow"),
        ("opt.state.0.exp_avg_sq", [0, 0, 0], "ooo"),
    ],
)
def test_growth_and_collapse(tmp_path, name, factors, expected):
    assert statuses(save_series(tmp_path, scaled(name, factors))) == expected


def test_the_first_bad_checkpoint_begins_the_warnings_that_lead_into_an_error(tmp_path):
    save_series(tmp_path, scaled("b.weight", [1, 1, 50, 1, 1, 50, 500]))
    result = audit_checkpoints(tmp_path)
    assert (result.ok, result.first_bad) == (True, None)
    assert not audit_checkpoints(tmp_path, fail_on="warning").ok
    save_series(tmp_path, scaled("b.weight", [1, 1, 50, 1, 1, 50, 500, NAN]))
    result = audit_checkpoints(tmp_path)
    assert (result.last_healthy.name, result.first_bad.name) == ("step_4.pt", "step_5.pt")


def test_weights_that_stop_changing(tmp_path):
    assert statuses(save_series(tmp_path / "a", map(weights, [0, 1, 1, 1]))) == "oowe"
    assert statuses(save_series(tmp_path / "b", map(weights, [0, 0, 0, 1]))) == "owwo"
    save(save_series(tmp_path / "c", map(weights, [0, 1])) / "final.pt", weights(1))
    assert statuses(tmp_path / "c") == "ooo"


def test_a_model_of_zeros(tmp_path):
    path = save(tmp_path / "a.pt", {name: tensor * 0 for name, tensor in weights().items()})
    assert found(path) == [("collapsed", "error", None)]


def test_tensors_that_disappear_or_change_shape(tmp_path):
    later = weights(1) | {"c.weight": torch.ones(3, 8)}
    del later["a.bias"]
    assert found(save_series(tmp_path, [weights(), later])) == [
        ("missing-tensor", "error", "a.bias"),
        ("shape-change", "error", "c.weight"),
    ]


def test_four_bit_codes_kept_in_a_float_tensor(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(2).view(torch.bfloat16)
    state = {"fc.weight": codes, "fc.weight.absmax": torch.ones(2)}
    assert ("nan", "error", "fc.weight") in found(save(tmp_path / "a.pt", state))
    state["fc.weight.quant_state.bitsandbytes__nf4"] = torch.zeros(9, dtype=torch.uint8)
    assert found(save(tmp_path / "a.pt", state)) == []
    state["fc.weight.absmax"][0] = NAN
    assert found(save(tmp_path / "a.pt", state)) == [("nan", "error", "fc.weight.absmax")]
