"""`nanhunt audit` and `nanhunt diff` as real processes."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pandas
import pytest
import torch
from safetensors.torch import save_file

from nanhunt import audit_checkpoints, diff_checkpoints
from tests.audit.helpers import NAN, save, save_series, weights
from tests.support import FIXTURES, answer, contents, copy_case, nanhunt, run

AWKWARD = "=1+1 [red]<b>&|`x`\n::error::forged\x1b[2J\ud800"


def test_the_story(story):
    process = nanhunt(story, "audit", "ckpts/", "--json")
    report = answer(process)
    assert (process.returncode, report["schema"], report["ok"]) == (1, 1, False)
    assert (report["last_healthy"], report["first_bad"]) == ("ckpts/step_36.pt", "ckpts/step_40.pt")
    assert [one["step"] for one in report["checkpoints"]] == list(range(0, 56, 4))
    assert [one["status"] for one in report["checkpoints"]] == ["ok"] * 10 + ["warning"] + [
        "error"
    ] * 3
    rules = {(finding["checkpoint"], finding["rule"]) for finding in report["findings"]}
    assert ("ckpts/step_48.pt", "nan") in rules and ("ckpts/step_44.pt", "nan") not in rules
    assert nanhunt(story, "audit", "ckpts/step_44.pt").returncode == 1
    assert nanhunt(story, "audit", "ckpts/step_36.pt").returncode == 0
    library = audit_checkpoints(story / "ckpts")
    assert [one.hash for one in library.checkpoints] == [o["hash"] for o in report["checkpoints"]]
    assert [f.message for f in library.findings] == [f["message"] for f in report["findings"]]


def test_the_storys_report(story):
    text = nanhunt(story, "audit", "ckpts").stdout
    assert text.startswith("Failed. The first bad checkpoint is ckpts/step_40.pt.")
    assert "the momentum grew 83 times" in text and "Moved first: body.2" in text
    assert "\n    nanhunt hunt --checkpoints ckpts -- COMMAND\n" in text
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text


def test_a_healthy_seed_raises_no_warning(tmp_path):
    run(copy_case("story", tmp_path), sys.executable, "story.py", "--seed", "41")
    process = nanhunt(tmp_path, "audit", "ckpts", "--fail-on", "warning")
    assert (process.returncode, process.stdout) == (
        0,
        "Passed. Nothing is wrong in 14 checkpoints (224 tensors).\n",
    )


def test_neither_torch_nor_pandas_is_imported(story):
    log = run(story, sys.executable, "-X", "importtime", "-m", "nanhunt", "audit", "ckpts").stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "numpy" in imported and not {"torch", "pandas"} & imported


def test_workers_in_other_processes_give_the_same_figures(tmp_path):
    torch.manual_seed(0)
    state = {
        f"w{n}": torch.randn(2_500_000).to(torch.bfloat16 if n else torch.float32) for n in range(4)
    }
    state["w0"][2_400_000] = NAN
    save(tmp_path / "a.pt", state)
    nanhunt(tmp_path, "audit", tmp_path / "a.pt", "--table", "t.parquet")
    written = pandas.read_parquet(tmp_path / "t.parquet")
    pandas.testing.assert_frame_equal(
        written, audit_checkpoints(tmp_path / "a.pt").table(), rtol=1e-5
    )


def test_ten_thousand_bad_tensors_make_one_screen(tmp_path):
    for step, value in enumerate([1.0, NAN]):
        state = {f"layers.{n}.weight": torch.full((2,), value) for n in range(10_000)}
        save_file(state, tmp_path / f"step_{step}.safetensors")
    text = nanhunt(tmp_path, "audit", ".").stdout
    assert len(text.splitlines()) <= 24 and "of 10,000 findings" in text


def test_names_stay_text_in_every_output(tmp_path):
    save(tmp_path / "my $run/a,b.pt", {AWKWARD: torch.tensor([NAN, 3.0])})
    save(tmp_path / "my $run/fine.pt", weights())
    flags = ["--junit", "out/j.xml", "--table", "t.csv", "--write-manifest", "m.json"]
    process = nanhunt(
        tmp_path, "audit", "my $run", *flags, GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY="s.md"
    )
    annotation, pause, *report, resume = process.stdout.splitlines()
    assert annotation.startswith("::error file=my $run/a%2Cb.pt,title=nanhunt nan::")
    assert "%0A::error::forged" in annotation and "\x1b" not in process.stdout
    assert resume == f"::{pause.removeprefix('::stop-commands::')}::"
    assert "    nanhunt diff SOURCE 'my $run/a,b.pt'" in report
    row = (tmp_path / "s.md").read_text().splitlines()[6]
    assert row.count("|") == 6 and not set("<`[") & set(row)
    suite = ElementTree.parse(tmp_path / "out/j.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "[red]<b>&" in suite.find("testcase/failure").get("message")
    first = pandas.read_csv(tmp_path / "t.csv").iloc[0]
    assert first["tensor"].startswith("'=1+1") and (first["nan"], first["abs_max"]) == (1, 3)
    again = nanhunt(tmp_path, "audit", "my $run", "--json", *flags, GITHUB_ACTIONS="true")
    assert answer(again)["findings"][0]["tensor"] == AWKWARD and "::error" in again.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nowhere", "nowhere does not exist"),
        ("empty", "no checkpoints in empty"),
        ("notes.csv", "notes.csv: the file is not a safetensors"),
        ("a.pt --junit a.pt", "a.pt is a checkpoint's name"),
        ("a.pt --write-manifest weights", "weights exists"),
        ("a.pt --table link.csv", "would overwrite link.csv"),
        ("a.pt --table notes.csv", "notes.csv exists"),
        ("a.pt --table t.xlsx", ".csv or .parquet"),
        ("a.pt --junit notes.csv/j.xml", "not a writable folder"),
        ("a.pt --junit x --write-manifest x", "a file each"),
        ("a.pt --fail-on never", "error or warning"),
        ("a.pt --ignore nans", "one of nan, inf"),
        ("a.pt --threshold growth=fast", "a number above 1"),
        ("a.pt --target-dtype int8", "not a floating-point dtype"),
        ("a.pt --manifest notes.csv", "not valid JSON at line 1"),
        ("a.pt --config notes.csv", "not valid TOML"),
    ],
)
def test_bad_input_gets_one_message_and_harms_nothing(tmp_path, words, cause):
    shutil.copy(save(tmp_path / "a.pt", weights()), tmp_path / "weights")
    (tmp_path / "link.csv").symlink_to("a.pt")
    (tmp_path / "notes.csv").write_text("mine\n")
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    process = nanhunt(tmp_path, "audit", *words.split())
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert cause in process.stderr
    assert contents(tmp_path) == before


CONFIG = """
[tool.nanhunt]
fail-on = "warning"
ignore = ["nan:cache.*"]

[tool.nanhunt.thresholds]
"magnitude:table.*" = 1e7
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_from_pyproject_and_flags(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text(CONFIG, encoding, newline="\r\n")
    sizes = {"cache.keys": NAN, "table.weight": 1e6, "head.weight": 2e4}
    folder = tmp_path / "inner"
    save(folder / "a.pt", {"model": {name: torch.tensor([size]) for name, size in sizes.items()}})
    report = answer(nanhunt(folder, "audit", "a.pt", "--json"))
    assert (report["ok"], report["ignored"]) == (False, 1)
    assert [finding["tensor"] for finding in report["findings"]] == ["model.head.weight"]
    if encoding == "utf-8":
        for flags in ("--fail-on error", "--threshold magnitude=1e6", "--ignore magnitude"):
            assert nanhunt(folder, "audit", "a.pt", *flags.split()).returncode == 0


def test_a_manifest_pins_hashes_wherever_the_folder_goes(tmp_path):
    save_series(tmp_path / "here", map(weights, range(3)))
    assert nanhunt(tmp_path, "audit", "here", "--write-manifest", "pins.json").returncode == 0
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert nanhunt(tmp_path, "audit", "there", "--manifest", "pins.json").returncode == 0
    save(there / "step_1.pt", weights(1) | {"a.bias": weights(7)["a.bias"]})
    (there / "step_2.pt").rename(there / "step_3.pt")
    report = answer(nanhunt(tmp_path, "audit", "there", "--manifest", "pins.json", "--json"))
    assert [(f["checkpoint"], f["severity"], f["tensor"]) for f in report["findings"]] == [
        ("there/step_1.pt", "error", "a.bias"),
        ("there/step_3.pt", "warning", None),
        ("there/step_2.pt", "error", None),
    ]


def test_a_manifest_of_format_1_still_verifies(tmp_path):
    manifest = FIXTURES / "audit-manifest/format-1.json"
    state = {"fc.weight": torch.arange(600_000.0).view(1000, 600) / 2**20, "n": torch.tensor(3)}
    path = save(tmp_path / "model.pt", state)
    result, document = audit_checkpoints(path, manifest=manifest), json.loads(manifest.read_text())
    assert result.findings == []
    assert result.checkpoints[0].hash == document["checkpoints"]["model.pt"]["hash"]
    (tmp_path / "newer.json").write_text(json.dumps(document | {"nanhunt_manifest": 2}))
    assert "newer nanhunt" in nanhunt(tmp_path, "audit", path, "--manifest", "newer.json").stderr


@pytest.mark.parametrize("onset", [0, 3, 77, 125, 128])
def test_bisection_agrees_with_a_full_audit_and_reads_few(tmp_path, onset):
    factors = [*[1] * onset, 40, 400, *[NAN] * 128][:128]
    base = weights()["b.weight"]
    save_series(tmp_path, [weights(n) | {"b.weight": base * f} for n, f in enumerate(factors)])
    quick, full = audit_checkpoints(tmp_path, bisect=True), audit_checkpoints(tmp_path)
    assert (quick.ok, quick.last_healthy, quick.first_bad) == (
        full.ok,
        full.last_healthy,
        full.first_bad,
    )
    assert len(quick.checkpoints) == 128 - quick.skipped <= 15


def test_bisection_sees_a_long_finite_blow_up(tmp_path):
    sizes = [*[1.0] * 20, *[1e5] * 90, *[NAN] * 18]
    save_series(tmp_path, [weights(n, exp_avg=torch.tensor([s])) for n, s in enumerate(sizes)])
    result = audit_checkpoints(tmp_path, bisect=True)
    assert (result.last_healthy.name, result.first_bad.name) == ("step_19.pt", "step_20.pt")
    assert len(result.checkpoints) <= 21


def test_diff_across_formats(tmp_path):
    state = weights(count=torch.tensor([2**62]))
    save(tmp_path / "a.pt", {"model": state})
    save_file(state, tmp_path / "same.safetensors")
    assert nanhunt(tmp_path, "diff", "a.pt", "same.safetensors").returncode == 0

    other = {name: tensor.clone() for name, tensor in state.items() if name != "a.bias"}
    other["a.weight"][0, :3] += torch.tensor([3, -4, NAN])
    other |= {"b.weight": state["b.weight"].half(), "c.weight": torch.ones(1), "new": torch.ones(1)}
    other["count"] += 1
    save_file(other, tmp_path / "b.safetensors")
    process = nanhunt(tmp_path, "diff", "a.pt", "b.safetensors", "--json")
    rows = {row["tensor"]: row for row in answer(process)["differences"]}
    assert process.returncode == 1
    assert {name: row["change"] for name, row in rows.items()} == {
        **{"a.weight": "values", "b.weight": "dtype", "c.weight": "shape", "count": "values"},
        **{"a.bias": "only_a", "new": "only_b"},
    }
    figures = [rows["a.weight"][key] for key in ("changed", "non_finite", "max_abs", "relative")]
    assert figures == pytest.approx([3, 1, 4, 5 / state["a.weight"].norm().item()])
    assert rows["count"]["max_abs"] == 1
    rounding = (state["b.weight"] - other["b.weight"]).norm().item()
    assert rows["b.weight"]["l2"] == pytest.approx(rounding)
    text = nanhunt(tmp_path, "diff", "a.pt", "b.safetensors").stdout
    assert text.startswith("6 of 6 tensors differ") and "float32 to float16" in text


def test_diff_needs_one_sound_checkpoint_a_side(tmp_path, story):
    assert diff_checkpoints(story / "ckpts/step_48.pt", story / "ckpts/step_48.pt").identical
    (tmp_path / "cut.pt").write_bytes((story / "ckpts/step_0.pt").read_bytes()[:999])
    for other, cause in (("ckpts", "holds 14 checkpoints"), (tmp_path / "cut.pt", "truncated")):
        process = nanhunt(story, "diff", "ckpts/step_0.pt", other)
        assert process.returncode == 2 and cause in process.stderr
