"""Each turn of a loop is one batch, whoever makes the update."""

import json

import pytest

from nanhunt.runs.store import find_run
from tests.support import answer, copy_case, nanhunt, run, script_of

STYLES = ["through_data", "accumulated_by_hand", "with_returned_gradients", "bare_tensors"]
STYLES += ["delayed_actor", "optimizer_made_late", "after_a_trial_pass"]
STYLES += ["one_optimizer_after_another", "new_dataset_each_epoch", "dies_in_forward"]
STYLES += ["by_hand_after_a_call_that_builds"]
together = pytest.mark.xdist_group("turns")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    process = run(folder, "python", script_of("turns"))
    assert process.returncode == 0 and "recording stopped" not in process.stderr, process.stderr
    runs = {
        style: (find_run(folder / ".nanhunt", name).tracks, losses)
        for style, (name, losses) in json.loads(process.stdout).items()
    }
    return runs, process.stderr


@together
@pytest.mark.parametrize("style", STYLES)
def test_each_turn_is_logged_with_its_loss(recorded, style):
    (track,), losses = recorded[0][style]
    expected = [loss and pytest.approx(loss, rel=1e-5) for loss in losses]
    assert [row.loss for row in track.rows] == expected
    assert len(losses) == 12


@together
def test_each_optimizer_has_figures_of_its_own(recorded):
    (track,), _ = recorded[0]["delayed_actor"]
    assert [len(row.optimizers) for row in track.rows] == [1, 1, 2] * 4
    shares = track.rows[5].optimizers.values()
    assert sum(share.loss for share in shares) == pytest.approx(track.rows[5].loss)
    assert sum(s.grad_norm**2 for s in shares) == pytest.approx(track.rows[5].grad_norm ** 2)


@together
def test_a_script_that_never_updates_is_told_once_as_it_runs(recorded):
    runs, said = recorded
    assert runs["never_updates"][0] == []
    assert said.count("nothing is recorded so far: after 8 backward passes") == 1


def test_a_jump_with_a_carried_state_an_update_by_hand_and_batches_that_are_objects(tmp_path):
    copy_case("odd_batches", tmp_path)
    found = answer(nanhunt(tmp_path, "hunt", "--json", "--", "python", "odd_batches.py"))
    assert (found["replay"]["route"], found["replay"]["fidelity"]) == ("jump", "exact")
    assert found["replay"]["restart_batch"] > 0
    assert (found["origin"]["phase"], found["origin"]["fields"]) == ("input", ["readings"])
    cause = found["cause"]
    assert (cause["kind"], cause["evidence"]) == ("bad_sample", "tested")
    assert cause["source_samples"] == [77] != cause["samples"]
    assert "sample 77 in datasets[1]" in found["fixes"][0]["change"]


RESETS_EACH_EPOCH = """
import torch
torch.manual_seed(0)
cell = torch.nn.GRU(3, 6)
optimizer = torch.optim.SGD(cell.parameters(), 0.1)
stream = torch.randn(7, 5, 2, 3)
for epoch in range(9):
    hidden = cell.weight_hh_l0.new_zeros(1, 2, 6)
    for x in stream:
        optimizer.zero_grad()
        output, hidden = cell(x, hidden.detach())
        (output[..., :3] - x).square().mean().backward()
        optimizer.step()
"""


COMPUTES_LONG_AHEAD = """
import torch
torch.manual_seed(0)
critic = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(critic.parameters(), 0.01)
for rollout in range(9):
    states, returns = torch.randn(800, 3), torch.zeros(800)
    with torch.no_grad():
        total = critic(states[-1])[0]
        for t in reversed(range(800)):
            returns[t] = total = states[t, 0] + 0.5 * total
    for picked in torch.randperm(800).split(160):
        optimizer.zero_grad()
        (critic(states[picked])[:, 0] - returns[picked]).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("script", [RESETS_EACH_EPOCH, COMPUTES_LONG_AHEAD], ids=["reset", "ahead"])
@pytest.mark.long
def test_a_jump_holds_where_the_scripts_own_epochs_end_at_other_batches(tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    nanhunt(tmp_path, "record", "--", "python", "train.py")
    found = answer(nanhunt(tmp_path, "replay", "--json"))
    assert (found["replay"]["route"], found["replay"]["fidelity"]) == ("jump", "exact")
