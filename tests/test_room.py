"""A default budget leaves the script the room that it needs, also under a quota."""

import os
import random
import shutil
from pathlib import Path

import pytest

from nanhunt.probe.recorder.headroom import Headroom
from nanhunt.probe.recorder.retention import Retention, Stored
from nanhunt.runs import room
from tests.support import run

MIB = 2**20


@pytest.mark.parametrize("seed", range(20))
def test_there_is_always_room_for_the_next_save(seed, monkeypatch):
    rng = random.Random(seed)
    quota, save, saved = rng.randint(50, 500) * MIB, rng.randint(1, 20) * MIB, 0
    headroom = Headroom(Path(), 1, lambda: save)
    retention = Retention(2**38, affordable=headroom.affordable)

    def has_room(_, size):
        on_disk = sum(each.size for each in retention.files if each.first < batch)
        return saved + on_disk + size <= quota

    monkeypatch.setattr(room, "has_room", has_room)
    most_held = 0
    for batch in range(400):
        retention.admit(Stored("batches", Path("none"), batch, batch, rng.randint(0, MIB)))
        most_held = max(most_held, retention.held)
        if batch % 10 == 9 and saved + save <= quota:
            assert saved + retention.held + save <= quota
            saved += save
            headroom.look_again()
    assert 0 < most_held <= quota / 3


def test_the_budget_is_small_on_a_shared_disk_whose_quota_cannot_be_tried(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**62))
    monkeypatch.setattr(room, "_try_to_allocate", lambda *_: None)
    assert room.default_budget(tmp_path) == 2**38
    monkeypatch.setattr(room.mount_table, "is_local", lambda _: False)
    assert room.default_budget(tmp_path) == 4 * 2**30


# It is told of a huge disk, as a user with a quota on a shared one is.
UNDER_A_QUOTA = """
import shutil
usage = shutil.disk_usage
shutil.disk_usage = lambda path: usage(path)._replace(free=2**45)
"""
KEEPS_CHECKPOINTS = """
import sys, torch
if sys.argv[1] == "unseen":
    sys.modules["nanhunt.runs.room"].has_room = lambda *_: True
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(200):
    optimizer.zero_grad()
    model(torch.randn(32, 512)).square().mean().backward()
    optimizer.step()
    if step % 10 == 9:
        torch.save({"model": model.state_dict(), "more": torch.ones(2**18)}, f"{step}.pt")
print("saved all")
"""


@pytest.mark.long
@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a small disk")
@pytest.mark.parametrize("quota", ["found by trial", "unseen"])
def test_checkpoints_that_fit_without_nanhunt_fit_with_it(tmp_path, quota):
    (tmp_path / "sitecustomize.py").write_text(UNDER_A_QUOTA)
    (tmp_path / "train.py").write_text(KEEPS_CHECKPOINTS)
    disk = (
        "mkdir disk; mkfs.ext4 -q -m 0 image 56M; mount -o loop image disk; cd disk; echo mounted"
    )
    words = ["nanhunt", "record", "--", "python", "../train.py", quota]
    shell = ["unshare", "--mount", "sh", "-ec", f'{disk}; exec "$@"', "sh"]
    process = run(tmp_path, *shell, *words, PYTHONPATH=str(tmp_path))
    if "mounted" not in process.stdout:
        pytest.skip("cannot mount a small disk here")
    assert "saved all" in process.stdout, process.stderr
    assert ("were removed" in process.stderr) == (quota == "unseen")
