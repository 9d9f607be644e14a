"""Checkpoints of every format, for showing that another way to read them changes nothing."""

import json
import warnings

import h5py
import numpy as np
import torch
import torch.distributed.checkpoint
from safetensors.torch import save_file

from tests.audit.helpers import INF, NAN, save, trained, weights


def write_zoo(folder):
    for step in range(1, 5):
        model, optimizer = trained(steps=step)
        state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if step == 4:
            state["model"]["0.weight"][3, 1] = NAN
        save(folder / f"series/step_{step}.pt", state)
    (folder / "series/step_5.pt").write_bytes((folder / "series/step_1.pt").read_bytes()[:3000])

    tied = torch.randn(5_000_000)
    tied[4_999_000] = INF
    large = {"embed.weight": tied, "head.weight": tied, "turned.weight": torch.randn(700, 900).T}
    large["mask"] = torch.full((64, 64), -INF).triu(1)
    large |= {f"layers.{n}.bias": torch.randn(300).half() for n in range(300)}
    flipped = bytearray(save(folder / "large.pt", large).read_bytes())
    flipped[flipped.index(tied[100:104].numpy().tobytes())] ^= 1
    (folder / "large.pt").write_bytes(flipped)

    save(folder / "old #1 ü.pth", weights(), _use_new_zipfile_serialization=False)
    np.savez_compressed(folder / "arrays.npz", w=np.arange(2e5) / 1e6, b=np.float16([1, NAN]))
    with h5py.File(folder / "net.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones((300, 200), "f4")
        file.create_dataset("layers/dense/vars/1", data=np.ones(200), compression="gzip")
    with warnings.catch_warnings(action="ignore"):
        torch.distributed.checkpoint.save(weights(), checkpoint_id=folder / "dcp", no_dist=True)

    (sharded := folder / "checkpoint-7").mkdir()
    names = {f"w{n}": f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
    for name in ("w1", "w2"):
        save_file({name: torch.randn(300, 300).bfloat16()}, sharded / names[name])
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    (sharded / "trainer_state.json").write_text('{"global_step": 7}')
