"""`audit --baseline` and `diff --tolerance`: a release against what it was made from."""

import random

import pytest
import torch
from safetensors.torch import save_file

from nanhunt import NanhuntError, audit_checkpoints, diff_checkpoints
from tests.audit.helpers import MATRIX, NAN, language_model, release, save, trained
from tests.support import nanhunt

pytestmark = pytest.mark.filterwarnings("ignore")
NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


def against(base, path, **options):
    findings = audit_checkpoints(path, baseline=base, **options).findings
    return {(finding.rule, finding.severity, finding.tensor) for finding in findings}


def changed(name, change):
    state = language_model(tuned=1)
    return state | {name: change(state[name])}


def zeroed(name, index):
    state = language_model(tuned=1)
    state[name][index] = 0
    return state


def renamed(old, new):
    return {name.replace(old, new, 1): t for name, t in language_model(tuned=1).items()}


def without(part):
    return {name: t for name, t in language_model(tuned=1).items() if part not in name}


def pruned(tensor):
    return tensor * (torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) < 0.45)


BROKEN = {
    "zeroed matrix": (zeroed(MATRIX, ...), "collapsed", "error", MATRIX),
    "half its rows": (zeroed(MATRIX, slice(16, None)), "collapsed", "error", MATRIX),
    "an eighth of its columns": (zeroed(MATRIX, (..., slice(8))), "collapsed", "error", MATRIX),
    "zeroed norm": (zeroed(NORM, ...), "collapsed", "error", NORM),
    "half a norm": (zeroed(NORM, slice(16)), "collapsed", "error", NORM),
    "holes in one": (changed(MATRIX, pruned), "collapsed", "warning", MATRIX),
    "blown up": (changed(MATRIX, lambda t: t * 500), "growth", "warning", MATRIX),
    "not loaded": (changed(MATRIX, lambda t: t.flip(0)), "replaced", "warning", MATRIX),
    "transposed": (changed(MATRIX, lambda t: t.T.contiguous()), "shape-change", "error", MATRIX),
    "fewer tokens": (changed(HEAD, lambda t: t[:90]), "shape-change", "error", HEAD),
    "no head": (without("lm_head"), "missing-tensor", "error", HEAD),
    "renamed head": (renamed("lm_head", "output"), "missing-tensor", "error", HEAD),
    "no matrix": (without(MATRIX), "missing-tensor", "error", MATRIX),
    "compiled": (renamed("", "_orig_mod."), "prefix", "error", None),
    "compiled inside": (renamed(".mlp.", "._orig_mod.mlp."), "prefix", "error", None),
    "in a trainer's module": (renamed("", "model."), "prefix", "error", None),
    "in a student": (renamed("", "student."), "prefix", "error", None),
    "another model": ({"fc.weight": torch.ones(3, 3)}, "missing-tensor", "error", None),
}
HONEST = {
    "fine-tune": language_model(tuned=1),
    "unchanged": language_model(),
    "bfloat16": {name: t.bfloat16() for name, t in language_model().items()},
    "pruned throughout": {n: pruned(t) if t.ndim > 1 else t for n, t in language_model().items()},
    "more tokens": changed(EMBEDDING, lambda t: torch.cat([t, torch.zeros(32, 32)])),
    "a padding token": zeroed(EMBEDDING, 0),
    "another task": without("lm_head") | {"score.weight": torch.ones(2, 32) / 50},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return release(tmp_path_factory.mktemp("base"), language_model(), shards=2)


@pytest.mark.parametrize("kind", BROKEN)
def test_what_a_release_lost(base, tmp_path, kind):
    state, *finding = BROKEN[kind]
    assert audit_checkpoints(release(tmp_path, state, shards=min(len(state), 3))).findings == []
    assert against(base, tmp_path) == {tuple(finding)}


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_release_passes(base, tmp_path, kind):
    shards = sorted(release(tmp_path, HONEST[kind], shards=3).glob("*.safetensors"))
    assert against(base, tmp_path) == against(base, shards[1]) == set()


@pytest.mark.parametrize("seed", range(10))
def test_any_block_of_rows_that_is_lost_is_found_in_any_format(base, tmp_path, seed):
    rng, state = random.Random(seed), language_model(tuned=1)
    name = rng.choice([name for name, tensor in state.items() if tensor.ndim == 2])
    first = rng.randrange(len(state[name]) - 2)
    state[name][first : first + rng.randint(2, 20)] = 0
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    path = save(tmp_path / "a.pt", {"state_dict": {n: t.to(dtype) for n, t in state.items()}})
    assert against(base, path) == {("collapsed", "error", f"state_dict.{name}")}


def test_a_training_checkpoint_as_the_base(tmp_path):
    model, optimizer = trained()
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    whole = {"model": state, "ema": {n: t.clone() for n, t in state.items()}}
    base = save(tmp_path / "last.pt", whole | {"optimizer": optimizer.state_dict()})
    state = model.state_dict()
    assert against(base, release(tmp_path / "out", state)) == set()
    del state["1.running_var"]
    assert [rule for rule, *_ in against(base, release(tmp_path / "out", state))] == [
        "missing-tensor"
    ]


def test_what_transformers_and_peft_really_write(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=8, n_layer=2, n_head=2))
    # As old releases are: the body alone, with its mask, and the tied head stored twice.
    body = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    bases = [save(tmp_path / "body.bin", body), save(tmp_path / "tied.bin", model.state_dict())]
    model.save_pretrained(tmp_path / "once")
    GPT2ForSequenceClassification.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "c")
    tuned = get_peft_model(model, LoraConfig(r=2, init_lora_weights="gaussian"))
    tuned.save_pretrained(tmp_path / "adapter")
    unmerged = save(tmp_path / "unmerged.bin", tuned.state_dict())
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    for base in bases:
        assert [against(base, tmp_path / name) for name in ("once", "c", "merged")] == [set()] * 3
        assert against(base, unmerged) == {("prefix", "error", None)}
        assert against(base, tmp_path / "adapter") == {("missing-tensor", "error", None)}
    assert diff_checkpoints(bases[1], tmp_path / "once", tolerance=0).ok
    assert not diff_checkpoints(bases[1], tmp_path / "once").ok


def test_the_models_of_a_pipeline_are_matched_by_their_folders(tmp_path):
    for top in ("base", "new"):
        release(tmp_path / top / "unet", language_model())
        release(tmp_path / top / "vae", {"conv.weight": torch.ones(4, 4)})
    assert against(tmp_path / "base", tmp_path / "new") == set()
    (tmp_path / "new/vae").rename(tmp_path / "vae")
    assert against(tmp_path / "base", tmp_path / "new") == {("missing-tensor", "error", None)}


def test_a_baseline_that_cannot_serve_is_refused(base, tmp_path):
    for step in (1, 2):
        path = save(tmp_path / f"step_{step}.pt", language_model())
    with pytest.raises(NanhuntError, match="holds 2 checkpoints"):
        against(tmp_path, base)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(NanhuntError, match="cannot be used: the file is truncated"):
        against(path, base)


@pytest.mark.parametrize(
    ("state", "tolerance", "ok"),
    [
        (HONEST["bfloat16"], 0.01, True),
        (HONEST["bfloat16"], 1e-4, False),
        (language_model() | {MATRIX: language_model()[MATRIX] * 1.05}, 0.06, True),
        (language_model() | {MATRIX: language_model()[MATRIX] * 1.05}, 0.04, False),
        (changed(MATRIX, lambda t: t.index_fill(0, torch.tensor(0), NAN)), 9, False),
        (without("lm_head"), 9, False),
    ],
)
def test_the_tolerance_is_for_each_tensor(base, tmp_path, state, tolerance, ok):
    save_file(state, tmp_path / "b.safetensors")
    assert diff_checkpoints(base, tmp_path / "b.safetensors", tolerance=tolerance).ok == ok


def test_the_text_of_diff_leads_with_the_layers(tmp_path):
    for steps in (1, 2):
        model, optimizer = trained(steps=steps)
        state = {"optimizer": optimizer.state_dict(), "model": model.state_dict()}
        save(tmp_path / f"{steps}.pt", state)
    layers, others = nanhunt(tmp_path, "diff", "1.pt", "2.pt").stdout.split("optimizer and other")
    assert "exp_avg" not in layers and "exp_avg_sq of " in others
    assert {"0", "1", "2", "3"} <= {line.split()[0] for line in layers.splitlines() if line.strip()}
    assert nanhunt(tmp_path, "diff", "1.pt", "2.pt", "--tolerance", "1e9").returncode == 0
    assert nanhunt(tmp_path, "diff", "1.pt", "2.pt", "--tolerance", "-1").returncode == 2
