"""No output holds a password or a token, and no other user can read a run folder."""

import json
import os
import random
import stat
import string

import pytest

from nanhunt import redaction
from nanhunt.fix.source import SourceFile
from nanhunt.redaction import command_line, redact, remember
from nanhunt.runs.privacy import restrict_to_source
from tests.support import nanhunt, run

TOKEN = "hf_" + "NotARealToken" * 3


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


WAYS_TO_GIVE_ONE = [
    ["--token", "{}"],
    ["--hub_token={}"],
    ["--wandb-key", "{}"],
    ["--apiKey", "{}"],
    ["--db-password", "{}"],
    ["logger.wandb.api_key={}"],
    ["+secret='{}'"],
    ["env", "AWS_SECRET_ACCESS_KEY={}", "PGPASSWORD={}"],
    ["--database", "postgresql://me:{}@db:5432/runs"],
    ["--cache=redis://:{}@cache/0"],
    ["--dsn", "host=db user=me password={} dbname=runs"],
    ["--data", "https://store.test/a.tar?X-Amz-Signature={}&part=1"],
    ["--header", "Authorization: Bearer {}"],
    ["--header", "X-Api-Key: {}"],
    ["--config", '{{"auth": {{"access_token": "{}"}}, "lr": 0.1}}'],
    ["--notify", "https://hooks.slack.com/services/T0/B0/{}"],
    ["sh", "-c", "HF_TOKEN={} python train.py --password '{}'"],
]


@pytest.mark.parametrize("words", WAYS_TO_GIVE_ONE, ids=" ".join)
def test_a_secret_is_masked_in_its_command_and_wherever_it_turns_up_again(words):
    rng = random.Random(" ".join(words))
    for _ in range(20):
        secret = "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(16, 40)))
        command = ["python", "train.py", *(w.format(secret, secret) for w in words), "--lr", "0.1"]
        shown = command_line(command)
        assert secret not in shown and "REDACTED" in shown and shown.endswith("--lr 0.1")
        remember(command)
        assert redact(f"ValueError: {secret} was refused") == "ValueError: REDACTED was refused"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("--user postgres --password postgres", "--user postgres --password REDACTED"),
        ("mysql://root:root@db/runs", "mysql://root:REDACTED@db/runs"),
        ("pg://me:p@ss/w#rd@db/runs", "pg://me:REDACTED@db/runs"),
        (f"--anything {TOKEN}", "--anything REDACTED"),
    ],
)
def test_weak_and_odd_passwords(command, shown):
    remember(command.split())
    assert command_line(command.split()) == shown
    assert redact("postgres is the root cause") == "postgres is the root cause"


@pytest.mark.parametrize(
    "command",
    [
        "--max_tokens 512 --tokenizer gpt2 --token-budget 100000000000000",
        "--eos_token end_of_text --pad-token 0 --text_key input_ids --sort-key val/top1_accuracy",
        "--use_auth_token True --no-auth --lr 3e-4 --key=loss",
        "--data http://localhost:8000/a@b --revision 5f1a9c0e7b3d4a6f8c2e1b0d9a7c5e3f1b2d4a6c",
        "git@example.test:me/model.git --compass north --passes 3 --ssh-key /etc/passwd",
    ],
)
def test_ordinary_options_are_shown(command):
    assert command_line(command.split()) == command


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('login(key="0a1b2c3d4e5f6a7b")', 'login(key="REDACTED")'),
        ("os.environ['DB_PASSWORD'] = 'hunter'", "os.environ['DB_PASSWORD'] = 'REDACTED'"),
        (" api_key: 0a1b2c3d4e5f", " api_key: REDACTED"),
        ("out = model(x, token=token, key=cache[0])", None),
        ('tokenizer.pad_token = "<|endoftext|>"', None),
        ('rows.sort(key="attention_mask")', None),
        ("`blocks.11.attention.key` overflowed in task-0123456789-0123456789-abc", None),
    ],
)
def test_lines_of_source(line, shown):
    assert redact(line) == (shown or line)


def test_a_secret_of_the_environment_is_masked_too():
    remember([], {"WANDB_API_KEY": "0a1b2c3d4e5f6a7b", "PWD": os.getcwd(), "LANG": "en_US.UTF-8"})
    assert redact(f"0a1b2c3d4e5f6a7b {os.getcwd()}") == f"REDACTED {os.getcwd()}"


TRAIN = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(30):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4) * (1e30 if step == 20 else 1)).square().mean()
    login = dict(password="InTheSource1")
    assert loss.isfinite(), f"the loss is nan, with {sys.argv}"
    loss.backward()
    optimizer.step()
"""


@pytest.mark.long
def test_no_output_of_a_run_holds_its_secrets_and_its_folder_is_the_groups(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "train.py").chmod(0o600)
    command = ["python", "train.py", "--key", "0a1b2c3d4e5f6a7b", "pg://me:Pa55word@db/runs", TOKEN]
    record = ["nanhunt", "record", "--json", "--", *command]
    said = run(tmp_path, "sh", "-c", 'umask 002 && exec "$@"', "sh", *record).stdout
    for words in ("runs", "runs --json", "replay --verbose --html replay.html", "timeline --json"):
        process = nanhunt(tmp_path, *words.split())
        said += process.stdout + process.stderr
    said += (tmp_path / "replay.html").read_text()
    secrets = ["0a1b2c3d4e5f6a7b", "Pa55word", TOKEN, "InTheSource1"]
    assert [secret for secret in secrets if secret in said] == []
    assert "pg://me:REDACTED@db/runs" in said and "password=&#34;REDACTED" in said

    (folder,) = tmp_path.glob(".nanhunt/2*")
    assert json.loads((folder / "manifest.json").read_text())["command"] == command
    assert mode(folder) == 0o770
    assert {mode(path) for path in folder.glob("sources/*")} == {0o600}
    assert {mode(path) & 0o770 for path in folder.glob("tracks/*/*/*")} == {0o660}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o750, 0o666, 0o660)],
)
def test_a_copy_is_never_more_readable_than_its_source(tmp_path, folder, file, expected):
    source, copy = tmp_path / "project/train.py", tmp_path / "copy"
    source.parent.mkdir()
    for path, rights in ((source, file), (copy, 0o664), (source.parent, folder)):
        path.touch()
        path.chmod(rights)
    restrict_to_source(copy, source)
    assert mode(copy) == expected


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files to any group")
def test_another_group_does_not_get_the_rights_of_the_sources(tmp_path):
    source, copy = tmp_path / "last.pt", tmp_path / "copy"
    for path in (source, copy):
        path.touch()
        path.chmod(0o640)
    os.chown(copy, -1, 4242)
    restrict_to_source(copy, source)
    assert mode(copy) == 0o600


def test_a_patch_leaves_out_a_nearby_line_with_a_secret(tmp_path):
    text = f'login("{TOKEN}")\nmodel = Net()\nrate = 10\ntrain()\n'
    (path := tmp_path / "train.py").write_text(text)
    diff = SourceFile(str(path), text.encode()).diff(
        "train.py", text.replace("= 10", "= 1").encode()
    )
    (tmp_path / "fix.diff").write_bytes(diff)
    assert TOKEN.encode() not in diff
    assert run(tmp_path, "git", "apply", "fix.diff").returncode == 0
