import json

import pytest

from tests.support import answer, contents, nanhunt, run

pytestmark = pytest.mark.xdist_group("story")


def assert_refused(process, *phrases):
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    for phrase in phrases:
        assert phrase in process.stderr


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["replay", "--seed", "7"], "The seeds there are: 42"),
        (["replay", "yesterday"], "no run yesterday"),
        (["replay", "--from-batch", "56"], "batches 0 to 55"),
        (["replay", "--to-batch", "-1"], "batches 0 to 55"),
        (["replay", "--skip-batch", "99"], "batches 0 to 55"),
        (["replay", "--from-batch", "9", "--to-batch", "3"], "lies after"),
        (["replay", "--device", "abacus"], "cpu, cuda"),
        (["replay", "--checkpoints", "nowhere"], "nowhere"),
        (["replay", "--set", "lr=fast"], "lr=0.01"),
        (["hunt", "--max-time", "soon"], "90s"),
        (["hunt", "--export", "ckpts"], "would overwrite"),
        (["hunt", "--seeds", "1-3", "--", "python", "story.py"], "{seed}"),
        (["hunt", "--", "story.py"], "python train.py"),
        (["record", "--", "no-such-program"], "no-such-program"),
        (["record", "--budget", "lots", "--", "python"], "500MB"),
        (["clean", "ckpts"], "no run ckpts"),
    ],
)
def test_mistyped_arguments(story, words, phrase):
    before = contents(story)
    assert_refused(nanhunt(story, *words), phrase)
    assert contents(story) == before


def test_nothing_recorded_gives_the_recipe_and_still_one_json_object(tmp_path):
    process = nanhunt(tmp_path, "replay", "--json")
    assert_refused(process, "hunt --checkpoints DIR --")
    assert "nothing is recorded" in answer(process)["error"]


def test_a_command_that_never_trains(tmp_path):
    command = ["python", "-c", "print('hello'); raise SystemExit(7)"]
    recorded = nanhunt(tmp_path, "record", "--", *command)
    assert (recorded.returncode, recorded.stdout) == (7, "hello\n")
    assert_refused(nanhunt(tmp_path, "hunt", "--", *command), "status 7")
    assert_refused(nanhunt(tmp_path, "hunt", "--", "python", "-c", "pass"), "never trained")
    assert answer(nanhunt(tmp_path, "runs", "--json"))["runs"] == []


def test_a_newer_format_is_refused_and_still_listed(store_copy):
    (manifest,) = store_copy.glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert_refused(nanhunt(store_copy.parent, "replay"), "Upgrade nanhunt")
    assert "format 99" in answer(nanhunt(store_copy.parent, "runs", "--json"))["runs"][0]["error"]


def test_a_log_that_was_cut_off_is_read(store_copy):
    (log,) = store_copy.glob("*/tracks/*/log.jsonl")
    whole = log.read_bytes()
    log.write_bytes(whole[:-30])
    assert answer(nanhunt(store_copy.parent, "runs", "--json"))["runs"][0]["batches"] == 55


def test_clean_removes_only_runs(store_copy, tmp_path):
    (store_copy / "notes").mkdir()
    (store_copy / "notes/manifest.json").write_text("{}")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (listed,) = answer(nanhunt(elsewhere, "runs", "--json", NANHUNT_DIR=str(store_copy)))["runs"]
    assert (listed["seed"], listed["batches"], listed["verdict"]) == (42, 56, "non_finite")
    assert answer(nanhunt(tmp_path, "clean", "--json"))["removed"] == [listed["run"]]
    assert sorted(path.name for path in store_copy.iterdir()) == [".gitignore", "notes"]


@pytest.mark.parametrize("words", [["--help"], ["audit", "ckpts"], ["runs"]])
def test_quick_commands_import_neither_torch_nor_pandas(story, words):
    process = run(story, "python", "-X", "importtime", "-m", "nanhunt", *words)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas"}
