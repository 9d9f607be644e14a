"""Recording changes nothing, and keeps the evidence however the run ends."""

import signal

import pytest

from nanhunt.runs.store import find_run
from tests.support import answer, copy_case, nanhunt, run

# Prints a hash of every live weight and of the random state, after the script has run.
FINGERPRINT = """
import gc, hashlib, runpy, sys, torch
kept = runpy.run_path(sys.argv[1], run_name="__main__")
weights = (p.detach().float().numpy() for p in gc.get_objects() if type(p) is torch.nn.Parameter)
hashes = sorted(hashlib.sha256(each.tobytes()).hexdigest() for each in weights)
print("RESULT", len(hashes), hashes, torch.rand(3).tolist())
"""
# The cases with their faults taken out, since one NaN looks like another.
CURES = {
    "hf_trainer_empty_answer": ("prompt_lengths[377] = 21", ""),
    "lightning_manual": ('points[700, 1] = float("inf")', ""),
    "accelerate_accumulation": ("targets[333] = 1e6", ""),
    "compiled_log": ("readings[900, 2] = -0.3", ""),
}

LOOP = """
import os, signal, sys, torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
data = torch.randn({batches} * 4, 4)
{before}
for step, x in enumerate(DataLoader(data, 4)):
    optimizer.zero_grad()
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    {after}
print("finished", loss.item())
"""


def record_loop(folder, *options, batches=40, before="", after=""):
    (folder / "train.py").write_text(LOOP.format(batches=batches, before=before, after=after))
    return nanhunt(folder, "record", *options, "--", "python", "train.py")


def track_in(folder):
    return find_run(folder / ".nanhunt").tracks[0]


@pytest.mark.parametrize("name", CURES)
@pytest.mark.long
def test_training_is_bit_identical_under_each_framework(name, tmp_path):
    outputs = []
    for prefix in ([], ["nanhunt", "record", "--"]):
        folder = copy_case(name, tmp_path / str(len(prefix)))
        script = folder / f"{name}.py"
        assert CURES[name][0] in script.read_text()
        script.write_text(script.read_text().replace(*CURES[name]))
        process = run(folder, *prefix, "python", "-c", FINGERPRINT, script.name)
        assert process.returncode == 0, process.stderr
        outputs.append([line for line in process.stdout.splitlines() if "runtime" not in line])
    # For the compiled script that includes its counts of graphs and of graph breaks.
    assert outputs[0] == outputs[1]
    assert int(outputs[0][-1].split()[1]) >= 2
    rows = track_in(folder).rows
    assert len(rows) == 80
    assert all(row.grad_norm > 0 and not row.skipped for row in rows)


@pytest.mark.parametrize(
    ("ending", "status", "logged"),
    [
        ("os._exit(3)", 3, 31),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, 30),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, 30),
        ("signal.default_int_handler(2, None)", -signal.SIGINT, 31),
    ],
)
def test_abrupt_endings_pass_on_and_leave_a_readable_log(tmp_path, ending, status, logged):
    process = record_loop(tmp_path, before="data[81] = 1e30", after=f"step == 30 and {ending}")
    assert process.returncode == status
    (listed,) = answer(nanhunt(tmp_path, "runs", "--json"))["runs"]
    assert (listed["batches"], listed["verdict"]) == (logged, "non_finite")


@pytest.mark.long
def test_a_scripts_own_error_is_shown_as_its_own_and_is_no_verdict(tmp_path):
    recorded = record_loop(tmp_path, after="step == 20 and model(x[:, :3])")
    plain = run(tmp_path, "python", "train.py")
    assert (recorded.returncode, plain.returncode) == (1, 1)
    assert recorded.stderr.splitlines()[:-1] == plain.stderr.splitlines()
    replayed = nanhunt(tmp_path, "replay")
    assert replayed.returncode == 2
    assert "no numeric fault" in replayed.stderr


def test_a_float64_script_that_dies_of_its_own_anomaly_check_replays_faithfully(tmp_path):
    before = "torch.set_default_dtype(torch.float64); model.double(); data = data.double(); "
    record_loop(tmp_path, before=before + "data[81] = 1e200; torch.set_anomaly_enabled(True)")
    found = answer(nanhunt(tmp_path, "replay", "--json"))
    assert (found["origin"]["batch"], found["origin"]["dtype"]) == (20, "float64")
    assert found["replay"]["fidelity"] == "exact"


def test_training_on_a_second_thread_stops_the_recording_and_not_the_training(tmp_path):
    before = "import threading; other = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())"
    after = "step == 9 and [thread := threading.Thread(target=other.step), thread.start(), "
    process = record_loop(tmp_path, before=before, after=after + "thread.join()]")
    assert (process.returncode, process.stdout.split()[0]) == (0, "finished")
    assert process.stderr.count("only the thread that made the first optimizer") == 1


def test_a_full_disk_stops_the_recording_and_not_the_training(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    # The log alone outgrows that, however late the batches themselves are written.
    process = record_loop(tmp_path, batches=1000, before=limit)
    assert (process.returncode, process.stdout.split()[0]) == (0, "finished")
    assert process.stderr.count("recording stopped") == 1
    assert 0 < len(track_in(tmp_path).rows) < 1000
    replayed = nanhunt(tmp_path, "replay", "--json")
    assert (replayed.returncode, answer(replayed)["verdict"]) == (2, "inconclusive")


@pytest.mark.slow
def test_thousands_of_nan_batches_evict_nothing_and_the_budget_holds(tmp_path):
    record_loop(tmp_path, "--budget", "6MB", batches=5000, before="data[4 * 1500] = 1e30")
    track = track_in(tmp_path)
    assert find_run(tmp_path / ".nanhunt").size - track.log_file.stat().st_size < 6.1 * 2**20
    assert 500 not in track.kept
    with (tmp_path / "train.py").open("a") as script:
        script.write("# edited\n")
    found = answer(nanhunt(tmp_path, "replay", "--json"))
    assert (found["origin"]["batch"], found["batches"]) == (1500, 5000)
    assert (found["replay"]["route"], found["replay"]["fidelity"]) == ("jump", "exact")
    assert any("source has changed" in note for note in found["notes"])


def test_seed_and_deterministic_reach_the_script_and_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.chained = True")
    script = """
import random, numpy, torch
print(chained, random.random(), numpy.random.rand(), torch.initial_seed())
print(torch.are_deterministic_algorithms_enabled(), end=" ")
print(torch.utils.deterministic.fill_uninitialized_memory)
"""
    words = ["record", "--seed", "5", "--deterministic", "--", "python", "-c", script]
    process = nanhunt(tmp_path, *words, PYTHONPATH=str(tmp_path / "site"))
    assert process.stdout == "True 0.6229016948897019 0.22199317108973948 5\nTrue False\n"


def test_mistakes_in_the_loop_are_reported_for_a_healthy_run(tmp_path):
    clip = "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    record_loop(tmp_path, after=clip)
    found = answer(nanhunt(tmp_path, "hunt", "--json"))
    assert (found["verdict"], found["onset"], found["cause"]) == ("healthy", None, None)
    assert [mistake["name"] for mistake in found["mistakes"]] == ["clip_before_backward"]


@pytest.mark.slow
def test_silent_harm_after_the_last_sampled_batch_is_found_where_it_began(tmp_path):
    before = "model.register_buffer('running_mean', torch.ones(())); data[4 * 100, 0] = 7"
    after = "model.running_mean.add_((x[0, 0] - 7).abs().log())"
    record_loop(tmp_path, batches=110, before=before, after=after)
    found = answer(nanhunt(tmp_path, "replay", "--json"))
    assert (found["verdict"], found["onset"]["batch"]) == ("non_finite", 100)
    origin = [found["origin"][key] for key in ("batch", "phase", "op")]
    assert origin == [100, "between", "aten.log.default"]


def test_the_state_is_hashed_for_a_checkpoint_and_not_for_a_pickled_tensor(tmp_path):
    after = (
        "torch.save(model.state_dict(), 'last.pt') if step == 7 else pickle.dumps(loss.detach())"
    )
    record_loop(tmp_path, before="import pickle", after=after)
    assert list(track_in(tmp_path).fingerprints) == [8]


def test_sigkill_costs_a_quick_loop_no_batch_that_raised_an_alarm(tmp_path):
    kill = "step == 402 and os.kill(os.getpid(), signal.SIGKILL)"
    record_loop(tmp_path, batches=500, before="data[4 * 400] = 1e30", after=kill)
    track = track_in(tmp_path)
    assert [row.batch for row in track.rows if row.is_broken] == [400, 401]
    assert track.keeps(max(track.snapshots), 401)
