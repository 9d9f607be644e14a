"""On an accelerator: a simulated one, or the one that NANHUNT_TEST_DEVICE names, such as cuda."""

import os
import re
import sys

import pytest
import torch

from nanhunt.runs.store import find_run
from tests.scoring import mistakes
from tests.support import FIXTURES, answer, copy_case, run

DEVICE, DEVICES = os.environ.get("NANHUNT_TEST_DEVICE", "sim"), FIXTURES / "devices"
long, slow = pytest.mark.long, pytest.mark.slow
pytestmark = [
    pytest.mark.skipif(
        DEVICE == "cuda" and not torch.cuda.is_available(), reason="torch sees no CUDA device"
    ),
    pytest.mark.skipif(
        DEVICE == "sim" and not hasattr(torch._C, "_acc"),
        reason="this torch cannot simulate a device in Python",
    ),
]


def python(folder, *words, device=DEVICE):
    """nanhunt need not be installed, so that these tests run wherever torch does."""
    path = os.pathsep.join([str(FIXTURES.parent), str(DEVICES)])
    return run(folder, sys.executable, *words, PYTHONPATH=path, NANHUNT_TEST_DEVICE=device)


def nanhunt(folder, *words, **options):
    return python(folder, "-m", "nanhunt", *words, **options)


def edited(name, folder, helper):
    """The case with a helper imported and its model moved, and every line where it was."""
    script = copy_case(name, folder) / f"{name}.py"
    text = script.read_text().replace("\nimport torch\n", f"\nimport torch, {helper}\n")
    if helper == "moving":
        text = re.sub(r"(?m)^(optimizer|opt) = ", r"model.to(moving.DEVICE); \g<0>", text)
        text = text.replace('"cpu"', "moving.DEVICE")
    script.write_text(text)
    return [sys.executable, script.name]


CASES = ["story", "lr_too_high", "where_branch", "bf16_variance", "adam_half_eps", "no_zero_grad"]
CASES += ["linear_recurrence", "wide_init", "logit_offset", "mask_of_255"]
# The simulated device has no autocast.
CASES += ["fp16_overflow"] * (DEVICE != "sim")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=long if n == "story" else slow) for n in CASES]
)
def test_case(name, tmp_path):
    process = nanhunt(
        tmp_path, "hunt", "--json", "--quick", "--", *edited(name, tmp_path, "moving")
    )
    found = answer(process)
    assert find_run(tmp_path / ".nanhunt").tracks[0].process.device.startswith(DEVICE)
    # Other kernels move a chaotic failure to another batch, and perhaps to another layer.
    moved = {"onset", "batch", "module", "op", "line", "phase"} if DEVICE != "sim" else set()
    assert mistakes(name, process.returncode, found).keys() <= moved
    assert found["origin"]["op"] and found["cause"]["evidence"] == "tested"


VARIANTS = [
    "in_backward",
    "reentrant",
    "opaque",
    "sdpa",
    "bfloat16",
    "float16",
    "fused",
    "flex",
    "compile",
]


MARKS = {"in_backward": [], "bfloat16": slow, "flex": slow, "compile": slow}


@pytest.mark.parametrize("variant", [pytest.param(v, marks=MARKS.get(v, long)) for v in VARIANTS])
def test_kernel(variant, tmp_path):
    # The simulated device has no kernels of its own for the later ones.
    device = "cpu" if DEVICE == "sim" and variant not in VARIANTS[:3] else DEVICE
    script = DEVICES / "kernels.py"
    nanhunt(
        tmp_path, "record", "--deterministic", "--", sys.executable, script, variant, device=device
    )
    found = answer(nanhunt(tmp_path, "replay", "--json", device=device))
    origin = found["origin"]
    assert (found["batches"], origin["batch"], origin["op"]) == (60, 40, "aten.log.default")
    assert origin["source"].endswith("# the origin") and found["cascade"][0]["grad_norm"] > 0
    assert found["replay"]["route"] == "jump" and found["replay"]["fidelity"] != "differs"


NO_WAITS = """
import torch, moving
from torch.utils.data import DataLoader
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 8)).to(moving.DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step, x in enumerate(DataLoader(torch.randn(1600, 8), 16)):
    if moving.DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error" if 2 <= step < 99 else "default")
    elif step == 2:
        moving.simulated.waits = 0
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    optimizer.step()
print(moving.simulated.waits if moving.DEVICE == "sim" else 0)
print([p.cpu().tolist() for p in model.parameters()])
"""


def test_recording_never_makes_the_host_wait_and_changes_no_bit(tmp_path):
    (tmp_path / "train.py").write_text(NO_WAITS)
    recorded = nanhunt(tmp_path, "record", "--", sys.executable, "train.py")
    assert recorded.stdout == python(tmp_path, "train.py").stdout
    assert recorded.stdout.startswith("0\n")
    track = find_run(tmp_path / ".nanhunt").tracks[0]
    assert (len(track.rows), max(track.snapshots)) == (100, 96)


@pytest.mark.parametrize(
    "name", [pytest.param("story", marks=long), pytest.param("lr_too_high", marks=slow)]
)
def test_noise(name, tmp_path):
    process = nanhunt(tmp_path, "hunt", "--json", "--quick", "--", *edited(name, tmp_path, "noise"))
    found = answer(process)
    assert not mistakes(name, process.returncode, found).keys() & {"cause", "samples", "status"}
    assert found["origin"]["op"] and found["replay"]["fidelity"] == "close"
    assert found["fixes"][0]["trials"] == {"tried": 3, "failed": 0}
    assert "not repeatable" in str(found["notes"]) and "hardware" not in str(found["notes"])


@slow
def test_noise_does_not_excuse_a_jump_that_never_fails(tmp_path):
    """The jump passes over the script's own resume, which is what breaks the run."""
    nanhunt(tmp_path, "record", "--", *edited("ratings_resume", tmp_path, "noise"))
    found = answer(nanhunt(tmp_path, "replay", "--json"))
    assert (found["replay"]["route"], found["onset"]["batch"]) == ("seed", 70)


@slow
def test_noise_leaves_a_glitch_unreproduced_and_blames_no_hardware(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = edited("one_off_glitch", work := tmp_path / "work", "noise")
    report = " ".join(nanhunt(work, "hunt", "--", *command).stdout.split())
    assert "replays clean" in report and "0 of 4 replays failed" in report
    assert "hardware" not in report


def test_an_op_with_no_deterministic_form_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nweight = torch.ones(2, requires_grad=True)\n"
        "sgd = torch.optim.SGD([weight])\n"
        "torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))\n"
        "weight.sum().backward()\nsgd.step()\n"
    )
    process = nanhunt(tmp_path, "record", "--deterministic", "--", sys.executable, "train.py")
    assert "put_ does not have a deterministic" in process.stderr
    assert find_run(tmp_path / ".nanhunt").tracks[0].process.unrepeatable == ["put_"]
