"""Folders as frameworks write them, and the order of a series."""

import argparse
import collections
import os
import pickle
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from nanhunt import audit_checkpoints
from tests.audit.helpers import (
    NAN,
    assert_reads,
    at_url,
    found,
    order,
    rows,
    save,
    trained,
    weights,
)
from tests.support import run

pytestmark = pytest.mark.filterwarnings("ignore")


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train_with_trainer(model, folder):
    from transformers import Trainer, TrainingArguments

    tokens = torch.randint(30, (32, 8))
    arguments = TrainingArguments(
        folder, max_steps=12, save_steps=4, learning_rate=1e-2, warmup_steps=6, report_to=[],
        use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()


def summary(path):
    return [(one.path.name, one.step, one.status) for one in audit_checkpoints(path).checkpoints]


def messages(path):
    return [finding.message for finding in audit_checkpoints(path).findings]


def test_hf_trainer(tmp_path):
    out = tmp_path / "out"
    train_with_trainer(tiny_gpt(), out)
    healthy = [(f"checkpoint-{step}", step, "ok") for step in (4, 8, 12)]
    assert summary(out) == [*healthy, ("out", None, "ok")]

    optimizer = torch.load(out / "checkpoint-8/optimizer.pt")
    optimizer["state"][0]["exp_avg"][0, 0] = NAN
    torch.save(optimizer, out / "checkpoint-8/optimizer.pt")
    (out / "checkpoint-12/trainer_state.json").unlink()
    (out / "checkpoint-16").mkdir()
    result = audit_checkpoints(out)
    assert (result.last_healthy.name, result.first_bad.name) == ("checkpoint-4", "checkpoint-8")
    assert [(f.checkpoint.name, f.rule, f.parameter) for f in result.findings] == [
        ("checkpoint-8", "nan", "transformer.wte.weight"),
        ("checkpoint-12", "damage", None),
        ("checkpoint-16", "damage", None),
    ]


def test_peft(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_gpt(), LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "checkpoint-0")
    train_with_trainer(model, tmp_path)
    assert found(tmp_path) == []
    assert order(tmp_path)[:4] == [f"checkpoint-{step}" for step in (0, 4, 8, 12)]


def test_shards_are_one_checkpoint(tmp_path):
    model = tiny_gpt()
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "cut", max_shard_size=2000)
    cut, whole = audit_checkpoints(tmp_path).checkpoints
    assert (cut.hash, cut.status) == (whole.hash, "ok")
    index = tmp_path / "cut/model.safetensors.index.json"
    assert audit_checkpoints(index).checkpoints[0].hash == whole.hash

    lost = sorted((tmp_path / "cut").glob("*.safetensors"))[1]
    lost.unlink()
    (message,) = messages(tmp_path)
    assert message.startswith(f"the shard {lost.name} is missing, with transformer.")
    index.unlink()
    assert messages(tmp_path) == [f"the shard {lost.name} is missing"]


def test_accelerate(tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, iteration=9)
    accelerator = Accelerator(cpu=True, project_config=project)
    model, optimizer = trained()
    model, _, optimizer = accelerator.prepare(model, nn.Linear(2, 2), optimizer)
    for _ in range(3):
        optimizer.step()
        accelerator.save_state()
    assert summary(tmp_path) == [(f"checkpoint_{n}", None, "ok") for n in (9, 10, 11)]
    names = rows(tmp_path / "checkpoints/checkpoint_9")
    assert {"0.weight", "model_1.weight", "optimizer.state.0.exp_avg"} <= set(names)


def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss"}

    saver = ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True, every_n_train_steps=4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False,
        callbacks=[saver, EarlyStopping("loss")],
    )  # fmt: skip
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(6, 4)))
    assert [entry[1:] for entry in summary(tmp_path)] == [(n, "ok") for n in (4, 8, 12, 12)]
    assert any(row["inf"] for row in rows(tmp_path / "last.ckpt").values())


def test_timm_layout(tmp_path):
    for epoch in (9, 10, 11):
        state = {"epoch": epoch, "args": argparse.Namespace(lr=0.1), "state_dict": weights(epoch)}
        state["state_dict_ema"] = weights(epoch, x=torch.tensor([NAN if epoch == 11 else 1.0]))
        save(tmp_path / f"checkpoint-{epoch}.pth.tar", state)
    os.link(tmp_path / "checkpoint-9.pth.tar", tmp_path / "model_best.pth.tar")
    os.link(tmp_path / "checkpoint-11.pth.tar", tmp_path / "last.pth.tar")
    assert [(name.removesuffix(".pth.tar"), status) for name, _, status in summary(tmp_path)] == [
        *(("checkpoint-9", "ok"), ("model_best", "ok"), ("checkpoint-10", "ok")),
        *(("checkpoint-11", "error"), ("last", "error")),
    ]


def test_deepspeed_layout(tmp_path):
    shapes = collections.OrderedDict((name, t.shape) for name, t in weights().items())
    for step in (5, 10):
        folder = tmp_path / f"global_step{step}"
        model = {"module": weights(step), "param_shapes": [shapes], "dp_world_size": 2}
        save(folder / "mp_rank_00_model_states.pt", model | {"global_steps": step})
        flat = torch.cat([tensor.flatten() for tensor in weights(step).values()])
        flat[70] = NAN if step == 10 else 0
        for rank, part in enumerate(flat.chunk(2)):
            scaler = argparse.Namespace(
                cur_scale=1 if step == 10 else 4096, min_scale=1, dynamic=True
            )
            state = {"single_partition_of_fp32_groups": [part.clone()], "loss_scaler": scaler}
            name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            save(folder / name, {"optimizer_state_dict": state})
    (tmp_path / "latest").write_text("global_step10")
    assert summary(tmp_path) == [("global_step5", 5, "ok"), ("global_step10", 10, "error")]
    findings = {(f.rule, f.parameter) for f in audit_checkpoints(tmp_path).findings}
    assert findings == {("nan", "b.weight"), ("loss-scale", None)}
    (tmp_path / "global_step5" / name).unlink()
    assert messages(tmp_path / "global_step5") == [f"the shard {name} is missing"]


def test_deepspeed_stage_3_layout(tmp_path):
    shapes = {name: tensor.shape for name, tensor in weights().items()}
    for rank in range(2):
        halves = {name: tensor.flatten().chunk(2)[rank] for name, tensor in weights().items()}
        halves["a.bias"][0] = NAN if rank else 0
        files = {
            "model": {
                "module": {"a.weight": torch.zeros(0)},
                "param_shapes": [shapes],
                "dp_world_size": 2,
            },
            "optim": {
                "optimizer_state_dict": {"fp32_flat_groups": [torch.cat([*halves.values()])]}
            },
        }
        for kind, state in files.items():
            save(tmp_path / f"tag/zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt", state)
    assert [finding.parameter for finding in audit_checkpoints(tmp_path).findings] == ["a.bias"]


def test_megatron_layout(tmp_path):
    for step in (900, 1000):
        for rank in range(3):
            state = {"iteration": step, "model": weights(step + rank)}
            state["model"]["a.bias"][0] = NAN if (step, rank) == (1000, 1) else 0
            save(tmp_path / f"iter_{step:07}/mp_rank_{rank:02}/model_optim_rng.pt", state)
    assert summary(tmp_path) == [("iter_0000900", 900, "ok"), ("iter_0001000", 1000, "error")]
    assert found(tmp_path) == [("nan", "error", "mp_rank_01.model_optim_rng.model.a.bias")]
    shutil.rmtree(tmp_path / "iter_0000900/mp_rank_01")
    assert found(tmp_path / "iter_0000900") == [("damage", "error", None)]
    save(tmp_path / "iter_0001100/common.pt", {"iteration": 1100})  # as far as the save got
    assert summary(tmp_path)[-1] == ("iter_0001100", 1100, "error")


SHARDED_SAVE = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), torch.load("whole.pt")
for axis, name in enumerate(["a.weight", "b.weight"]):
    state[name] = distribute_tensor(state[name], mesh, [Shard(axis)])
dcp.save(state | {"step": 7}, checkpoint_id="sharded")
torch.save(state, f"rank{rank}.pt")
dist.barrier()
os._exit(0) if rank else os.wait()
"""


def test_a_distributed_checkpoint_from_two_ranks(tmp_path):
    state = weights(**{"b.weight": torch.arange(35.0).view(5, 7)})
    state["b.weight"][3, 5] = NAN
    save(tmp_path / "whole.pt", state)
    process = run(tmp_path, sys.executable, "-c", SHARDED_SAVE, GLOO_SOCKET_IFNAME="lo")
    assert (tmp_path / "rank1.pt").exists(), process.stderr
    folder = tmp_path / "sharded"
    assert_reads(folder, state)
    assert summary(folder) == [("sharded", 7, "error")]
    assert messages(folder) == ["b.weight holds 1 NaN in 35 values, the first at [3, 5]"]
    assert messages(at_url(folder)) == messages(folder)
    local = {"a.weight": state["a.weight"][4:], "b.weight": state["b.weight"][:, 4:]}
    assert_reads(tmp_path / "rank1.pt", state | local)

    (folder / "__1_0.distcp").unlink()
    assert "a.weight is missing its shard __1_0.distcp" in messages(folder)
    (folder / ".metadata").unlink()
    assert messages(folder) == ["the save did not finish: .metadata is missing"]


def test_optimizer_state_in_a_distributed_checkpoint(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = trained()
    optimizer.state[model[2].bias]["exp_avg"][0] = NAN
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optim": optimizer_state}, checkpoint_id=tmp_path / "step-3")
    assert summary(tmp_path) == [("step-3", 3, "error")]
    assert [finding.parameter for finding in audit_checkpoints(tmp_path).findings] == ["2.bias"]
    as_megatron = {"optimizer.state.exp_avg.decoder.fc.weight": torch.tensor([NAN])}
    dcp.save(as_megatron, checkpoint_id=tmp_path / "iter_0000001")
    (finding,) = audit_checkpoints(tmp_path / "iter_0000001").findings
    assert finding.parameter == "decoder.fc.weight"


@pytest.mark.parametrize(
    "files",
    [
        {"step_2.pt": None, "step_10.pt": None, "final.pt": None},
        {"c.pt": 1, "b.pt": 2, "a.pt": 3},
        {"ckpt_9.pt": 1, "best.pt": 2, "ckpt_1.pt": 3, "last.pt": 4},
        {
            "loss=0.9-epoch=2.ckpt": None,
            "loss=0.1-epoch=10.ckpt": None,
            "loss=nan-epoch=11.ckpt": None,
        },
        {"f3a1.pt": 1, "09bc.pt": 2},
        {"model_5.bin": None, "model_20.bin": None},
    ],
)
def test_one_series_in_training_order(tmp_path, files):
    for seed, (name, step) in enumerate(files.items()):
        save(tmp_path / name, {"model": weights(seed), "step": step})
    checkpoints = audit_checkpoints(tmp_path).checkpoints
    assert [(one.path, one.series) for one in checkpoints] == [(tmp_path / n, 0) for n in files]


def test_a_folder_for_each_step(tmp_path):
    model, optimizer = trained()
    for step in (2, 10):
        save(tmp_path / f"step_{step}/model.pt", trained(steps=step)[0].state_dict())
    save(tmp_path / "step_2/optimizer.pt", optimizer.state_dict())
    assert summary(tmp_path) == [("step_2", 2, "ok"), ("step_10", 10, "warning")]
    assert messages(tmp_path) == ["the optimizer's state was in step_2 and is gone"]
    assert set(rows(tmp_path / "step_10")) == set(model.state_dict())


def test_a_step_in_safetensors_metadata_outranks_the_name(tmp_path):
    for number, step in ((1, 200), (2, 100)):
        save_file(weights(number), tmp_path / f"m{number}.safetensors", {"step": str(step)})
    assert order(tmp_path) == ["m2.safetensors", "m1.safetensors"]


@pytest.mark.parametrize(
    "names",
    [
        ("gen_1.pt", "disc_2.pt"),
        ("run1/model.pt", "run2/model.pt"),
        ("a/step_1.pt", "b/step_2.pt"),
        ("seed_1.pt", "seed_2.pt"),
        ("student.pt", "teacher.pt"),
        ("llama-7b.pt", "llama-13b.pt"),
    ],
)
def test_unrelated_runs_of_one_architecture_are_not_compared(tmp_path, names):
    save(tmp_path / names[0], weights())
    save(tmp_path / names[1], {name: tensor * 500 for name, tensor in weights().items()})
    result = audit_checkpoints(tmp_path)
    assert (result.findings, [one.series for one in result.checkpoints]) == ([], [0, 1])


def test_other_architectures_under_like_names_are_not_compared(tmp_path):
    save(tmp_path / "model_1.pt", weights())
    save(tmp_path / "model_2.pt", trained()[0].state_dict())
    save(tmp_path / "net18.pt", weights() | {f"deeper.{n}.weight": torch.ones(2) for n in range(4)})
    save(tmp_path / "net34.pt", weights(1))
    assert found(tmp_path) == []


def test_what_lies_beside_checkpoints(tmp_path):
    save(tmp_path / "step_1.pt", weights())
    save(tmp_path / "settings.pt", {"lr": 0.1})
    (tmp_path / "train.bin").write_bytes(bytes(range(256)))
    (tmp_path / "._step_1.pt").write_bytes(b"\0\5\x16\7")
    (tmp_path / "latest.pt").symlink_to("step_1.pt")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "scores.pkl").write_bytes(pickle.dumps(torch.tensor([NAN]).numpy()))
    os.mkfifo(tmp_path / "pipe.pt")
    shutil.make_archive(tmp_path / "code", "zip", tmp_path, "train.bin")
    assert (order(tmp_path), found(tmp_path)) == (["step_1.pt"], [])
    (tmp_path / "export.tflite").write_bytes(b"TFL3")
    assert found(tmp_path) == [("unread", "warning", None)]


def test_a_model_in_the_hubs_cache_is_one_checkpoint(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/df1b05").mkdir(parents=True)
    save_file(weights(), blobs / "bd944e")
    (snapshot / "model.safetensors").symlink_to("../../blobs/bd944e")
    (snapshot / "config.json").write_text("{}")
    assert order(tmp_path) == ["df1b05"]


def test_the_ranks_of_the_hugging_face_writer_need_not_each_have_every_file(tmp_path):
    state = {"a.weight": torch.ones(4, 4), "b.weight": torch.ones(4, 4)}
    files = {"a.weight": 1, "b.weight": 2}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    (second,) = tmp_path.rglob("shard-00001-model-00002-of-00002.safetensors")
    second = second.rename(second.with_name(second.name.replace("shard-00001", "shard-00002")))
    assert audit_checkpoints(tmp_path).ok
    second.unlink()
    assert "model-00002-of-00002" in audit_checkpoints(tmp_path).findings[0].message


@pytest.mark.parametrize(("spoiled", "ok"), [(slice(100, 128), True), (slice(99, 100), False)])
def test_megatrons_uninitialised_padding_is_no_nan(tmp_path, spoiled, ok):
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    bucket = torch.ones(192)
    bucket[spoiled] = NAN
    shards = LocalShardsWrapper(list(bucket.split([100, 28, 64])), [(0,), (100,), (128,)])
    key = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg"
    dcp.save({key: shards}, checkpoint_id=tmp_path)
    assert audit_checkpoints(tmp_path).ok == ok


@pytest.mark.parametrize(("part", "config"), [("french", "adapter_config"), ("unet", "config")])
def test_a_model_in_a_subfolder_belongs_to_its_checkpoint(tmp_path, part, config):
    folder = tmp_path / "checkpoint-5"
    save(folder / "optimizer.pt", {"step": 5})
    (folder / part).mkdir()
    save_file(weights(), folder / part / "adapter_model.safetensors")
    (folder / part / f"{config}.json").write_text("{}")
    assert [(one.path, one.status) for one in audit_checkpoints(tmp_path).checkpoints] == [
        (folder, "ok")
    ]
