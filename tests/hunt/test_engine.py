"""Which run a hunt is of, and what is left of one that is cut short."""

import json
import signal
import subprocess

import pytest

from nanhunt.hunt.engine import is_enough
from nanhunt.hunt.findings import Findings
from nanhunt.replay.request import Request
from nanhunt.replay.session import Session
from tests.support import environment, nanhunt

SCRIPT = """import os, time, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.rand(48, 4)
data[40, 0] = 0
for x in torch.utils.data.DataLoader(data, 4):
    optimizer.zero_grad()
    (model(x) - x[:, :1].log()).square().mean().backward()
    optimizer.step()
    time.sleep(0.05)
"""


def test_a_hunt_of_an_edited_script_is_of_the_recorded_one_and_reports_at_sigterm(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    nanhunt(tmp_path, "record", "--", "python", "train.py")
    script.write_text("# Cured.\n" + SCRIPT.replace(".log()", ".add(1).log()"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = ["nanhunt", "hunt", "--json"]
    with subprocess.Popen(words, cwd=tmp_path, env=environment(), **pipes) as hunt:
        said = next(line for line in hunt.stderr if "the origin" in line)
        hunt.send_signal(signal.SIGTERM)
        found = json.loads(hunt.communicate()[0])
    assert "aten.log.default" in said and "train.py:9" in said
    assert (hunt.returncode, found["verdict"]) == (1, "non_finite")
    assert found["replay"]["fidelity"] == "exact"
    assert found["origin"]["source"] == SCRIPT.splitlines()[8].strip()
    assert found["cause"]["evidence"] == "suspected"
    assert any("as it was recorded" in note for note in found["notes"])


@pytest.mark.parametrize(
    ("kept", "asked", "deadline", "enough"),
    [
        (Findings(), Request(), 1.0, True),
        (Findings(short_of_time=True), Request(), None, True),
        (Findings(short_of_time=True), Request(), 1.0, False),
        (Findings(quick=True), Request(), None, False),
        (Findings(quick=True), Request(quick=True), 1.0, True),
    ],
)
def test_a_kept_hunt_is_not_reused_when_more_is_asked(kept, asked, deadline, enough):
    assert is_enough(kept, asked, Session(None, deadline=deadline)) == enough
