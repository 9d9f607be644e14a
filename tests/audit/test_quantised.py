"""Quantised weights, as the real quantisers write them and with their scales spoiled."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nanhunt import NanhuntError, audit_checkpoints, diff_checkpoints
from tests.audit.helpers import found, save

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("quantisers")]


def plain_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 128)).bfloat16()
    for layer in model:
        nn.init.normal_(layer.weight, std=0.02)
    return model


def by_compressed_tensors(preset, shrink=1):
    """`shrink` makes the first layer's scale too small before its codes are made."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = plain_model(), q.preset_name_to_scheme(preset, ["Linear"])
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"all": scheme}))
    for layer, factor in zip(model, (1 / shrink, 1), strict=True):
        weight, overall = layer.weight.data.float() * factor, None
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        groups = weight.reshape(rows, len(weight) // rows, columns, -1)
        if hasattr(layer, "weight_global_scale"):
            overall = generate_gparam(weight.min().reshape(1), weight.max().reshape(1))
            layer.weight_global_scale.data.copy_(overall)
        ends = groups.amin((1, 3)), groups.amax((1, 3))
        figures = calculate_qparams(*ends, scheme.weights, global_scale=overall)
        for name, value in zip(("weight_scale", "weight_zero_point"), figures, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(value.reshape(layer.weight_scale.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.01)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}


def by_torchao(kind):
    from torchao import quantization as q

    configs = {
        "float8": q.Float8WeightOnlyConfig,
        "int8": q.Int8WeightOnlyConfig,
        "int4": lambda: q.IntxWeightOnlyConfig(torch.int4, granularity=q.PerGroup(32)),
    }
    q.quantize_(model := plain_model(), configs[kind]())
    return model.state_dict()


# With the relative error that each has on normal weights.
PRESETS = {"FP8": 0.03, "FP8_BLOCK": 0.03, "MXFP8": 0.03, "W8A8": 0.01, "W8A16": 0.01}
PRESETS |= {"W4A16": 0.13, "W4A16_ASYM": 0.12, "NVFP4A16": 0.11, "MXFP4A16": 0.13}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base") / "model.pt", plain_model().state_dict())


def written(state, folder):
    save_file(state, folder / "model.safetensors")
    return folder / "model.safetensors"


def assert_sound(path, base, error):
    assert audit_checkpoints(path, baseline=base).findings == []
    assert diff_checkpoints(base, path, tolerance=error).ok
    assert not diff_checkpoints(base, path, tolerance=error / 3).ok


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_passes_and_is_decoded(base, tmp_path, preset):
    assert_sound(written(by_compressed_tensors(preset), tmp_path), base, PRESETS[preset])


@pytest.mark.parametrize(("kind", "error"), [("float8", 0.03), ("int8", 0.01), ("int4", 0.12)])
def test_torchao_passes_until_a_scale_is_zero(base, tmp_path, kind, error):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    state = by_torchao(kind)
    assert_sound(save(tmp_path / "a.pt", state), base, error)
    assert_sound(written(flatten_tensor_state_dict(state)[0], tmp_path), base, error)
    state["0.weight"].scale[:8] = 0
    assert found(save(tmp_path / "a.pt", state)) == [("quantisation", "error", "0.weight.qdata")]


def test_torchs_own_dynamic_quantisation_passes(base, tmp_path):
    model = torch.ao.quantization.quantize_dynamic(copy.deepcopy(plain_model()).float())
    assert audit_checkpoints(save(tmp_path / "a.pt", model.state_dict()), baseline=base).ok


def errors_in(state, folder):
    return {(rule, name[0]) for rule, severity, name in found(written(state, folder))}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_scale_so_small_that_the_codes_saturate(tmp_path, preset):
    assert errors_in(by_compressed_tensors(preset, shrink=30), tmp_path) == {("quantisation", "0")}


SPOILERS = {
    "zero": torch.zeros_like,
    "one": torch.ones_like,
    "never written": lambda scale: torch.full_like(scale, 1e-38),
    "the dtype's least": lambda scale: torch.full_like(scale, -65504, dtype=torch.float16),
    "missing": None,
}


@pytest.mark.parametrize("preset", ["FP8", "W8A8", "W4A16"])
@pytest.mark.parametrize("how", SPOILERS)
def test_a_scale_that_is_unset_or_zero(tmp_path, preset, how):
    state = by_compressed_tensors(preset)
    scale = state.pop("0.weight_scale")
    if SPOILERS[how]:
        state["0.weight_scale"] = SPOILERS[how](scale)
    assert ("quantisation", "0") in errors_in(state, tmp_path)


def test_an_activations_scale_that_was_not_calibrated(tmp_path):
    state = by_compressed_tensors("FP8") | {"1.input_scale": torch.zeros(1)}
    assert errors_in(state, tmp_path) == {("quantisation", "1")}


def test_pruned_rows_may_have_a_scale_of_zero(tmp_path):
    state = by_compressed_tensors("W8A8")
    state["0.weight_scale"][:40] = state["0.weight"][:40] = 0
    assert errors_in(state, tmp_path) == set()


def test_codes_that_cannot_be_decoded_are_judged_by_their_scales(base, tmp_path):
    packed = by_compressed_tensors("W4A16")
    state = {f"{n}.qweight": packed[f"{n}.weight_packed"].T.contiguous() for n in "01"}
    state |= {f"{n}.scales": packed[f"{n}.weight_scale"].T.half().contiguous() for n in "01"}
    state |= {f"{n}.bias": packed[f"{n}.bias"] for n in "01"}
    result = audit_checkpoints(written(state, tmp_path), baseline=base)
    assert result.findings == [] and "by name only" in result.notes[0]
    with pytest.raises(NanhuntError, match="cannot decode"):
        diff_checkpoints(base, written(state, tmp_path), tolerance=1)
    state["1.scales"][0, :5] = 0
    assert errors_in(state, tmp_path) == {("quantisation", "1")}
