"""Small models and series, and the oracle that every figure is held against."""

import json
import math
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nanhunt import audit_checkpoints
from nanhunt.checkpoints import find_checkpoints, raw_tensors

NAN, INF = math.nan, math.inf


def weights(seed=0, **extra):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a.weight": (8, 4), "a.bias": (8,), "b.weight": (8, 8), "c.weight": (2, 8)}
    return {
        name: torch.randn(shape, generator=generator) * 0.1 for name, shape in shapes.items()
    } | extra


MATRIX = "model.layers.1.mlp.down_proj.weight"


def language_model(tuned=0, width=32):
    """The state of a tiny one, after so many rounds of training."""
    shapes = {"model.embed_tokens.weight": (96, width)}
    for layer in (f"model.layers.{n}" for n in range(3)):
        shapes[f"{layer}.input_layernorm.weight"] = (width,)
        shapes[f"{layer}.mlp.up_proj.weight"] = (2 * width, width)
        shapes[f"{layer}.mlp.down_proj.weight"] = (width, 2 * width)
    shapes |= {"model.norm.weight": (width,), "lm_head.weight": (96, width)}
    state = {name: torch.full(shape, float(len(shape) == 1)) for name, shape in shapes.items()}
    for seed in range(tuned + 1):
        generator = torch.Generator().manual_seed(seed)
        for tensor in state.values():
            tensor += torch.randn(tensor.shape, generator=generator) * (0.001 if seed else 0.02)
    return state


def release(folder, state, shards=1):
    """A folder as `save_pretrained` writes it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    files = {key: names[n * shards // len(state)] for n, key in enumerate(state)}
    for name in names:
        save_file({key: state[key] for key in state if files[key] == name}, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def save(path, value, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def save_series(folder, states):
    for step, state in enumerate(states):
        save(folder / f"step_{step}.pt", state)
    return folder


def trained(optimizer=torch.optim.Adam, steps=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2))
    optimizer = optimizer(model.parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def at_url(folder):
    """A copy of `folder` in fsspec's in-memory store."""
    url = f"memory://copies{folder.as_posix()}"
    files = (path for path in folder.rglob("*") if path.is_file())
    copies = {f"{url}/{file.relative_to(folder).as_posix()}": file.read_bytes() for file in files}
    fsspec.filesystem("memory").pipe(copies)
    return url


def found(path, **options):
    """The audit's findings as (rule, severity, tensor)."""
    return [(f.rule, f.severity, f.tensor) for f in audit_checkpoints(path, **options).findings]


def order(path, **options):
    return [one.path.name for one in audit_checkpoints(path, **options).checkpoints]


def rows(path):
    return {row["tensor"]: row for row in audit_checkpoints(path).table().to_dict("records")}


def assert_reads(path, expected):
    """nanhunt finds exactly these tensors in `path`, with torch's bytes and torch's figures."""
    table = rows(path)
    (checkpoint,) = find_checkpoints([Path(path)])
    raw = {tensor.name: tensor for tensor in raw_tensors(checkpoint)}
    assert set(table) == set(expected)
    for name, tensor in expected.items():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        row, flat = (
            table[name],
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1),
        )
        assert row["dtype"] == str(tensor.dtype).removeprefix("torch."), name
        assert row["shape"] == str(list(tensor.shape)), name
        assert raw[name].read() == flat.view(torch.uint8).numpy().tobytes(), name
        wide = flat.to(torch.complex128 if flat.is_complex() else torch.float64)
        assert row["nan"] == wide.isnan().sum(), name
        assert row["inf"] == (wide.isinf() & ~wide.isnan()).sum(), name
        sizes = wide[wide.isfinite()].abs()
        if not sizes.numel():
            assert math.isnan(row["abs_max"]) and math.isnan(row["l2"]), name
            continue
        top = sizes.max().item()
        assert row["abs_max"] == pytest.approx(top, rel=1e-14, abs=0), name
        norm = top and top * (sizes / top).norm().item()
        assert row["l2"] == pytest.approx(norm, rel=2e-5, abs=1e-320), name
