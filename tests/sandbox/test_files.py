"""A protected command sees its own writes, and the user's files stay byte for byte."""

import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from nanhunt.sandbox.mount_table import Mount, folders_to_cover
from tests.sandbox.systems import WITH_MOUNTS, WITHOUT_MOUNTS, on
from tests.support import contents, environment, run

RANDOM_CHANGES = """
import os, pathlib, random, shutil, sys
rng = random.Random(int(sys.argv[1]))
def name():
    return "/".join(rng.choices("abc", k=rng.randint(1, 3)))
def write(mode):
    with open(name(), mode) as file:
        file.write(str(rng.random()))
actions = [
    lambda: write("w"), lambda: write("a"), lambda: write("x"), lambda: write("r+"),
    lambda: os.makedirs(name(), exist_ok=True), lambda: os.mkdir(name()),
    lambda: os.remove(name()), lambda: os.rmdir(name()), lambda: shutil.rmtree(name()),
    lambda: os.replace(name(), name()), lambda: shutil.copy(name(), name()),
    lambda: pathlib.Path(name()).touch(), lambda: os.truncate(name(), 2),
    lambda: pathlib.Path(name()).write_text("p"),
]
for turn in range(250):
    try:
        rng.choice(actions)()
        print(turn, "done")
    except OSError:
        print(turn, "refused")
    paths = sorted(p for top in "abc" for p in [pathlib.Path(top), *pathlib.Path(top).rglob("*")])
    print([(str(p), p.read_text() if p.is_file() else p.is_dir()) for p in paths])
"""


def plant(folder, seed):
    rng = random.Random(seed)
    for top in "abc":
        for middle in "ab":
            (folder / top / middle).mkdir(parents=True)
            (folder / top / middle / rng.choice("abc")).write_text(str(rng.random()))
    (folder / "changes.py").write_text(RANDOM_CHANGES)
    return folder


def own_lines(said):
    return [line for line in said.splitlines() if not line.startswith("nanhunt: ")]


@on(["user", "container", "no-ptrace"])
@pytest.mark.parametrize("seed", range(2))
def test_random_file_changes_look_real_and_are_not(account, seed):
    real = plant(account.root / "real", seed)
    before = contents(plant(account.project, seed))
    expected = run(real, "python", "changes.py", seed).stdout
    seen = account.protected("python", "changes.py", seed)
    assert contents(real) != before == contents(account.project)
    assert own_lines(seen) == expected.splitlines()


MAKE_FILES = """
import sqlite3, sys, h5py, numpy as np
for folder in sys.argv[1:]:
    with h5py.File(f"{folder}/metrics.h5", "a") as file:
        file[str(len(file))] = 1
    with sqlite3.connect(f"file:{folder}/runs.db?mode=rwc", uri=True) as database:
        database.execute("create table if not exists runs (n)")
        database.execute("insert into runs values (1)")
    with open(f"{folder}/table.bin", "ab") as file:
        file.write(bytes(1))
    table = np.memmap(f"{folder}/table.bin", mode="r+")
    table += 1
    table.flush()
    rows = sqlite3.connect(f"{folder}/runs.db").execute("select count(*) from runs").fetchone()[0]
    print(len(h5py.File(f"{folder}/metrics.h5")), rows, np.memmap(f"{folder}/table.bin")[0])
"""


@pytest.fixture
def places(account):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        folders = [account.project, account.home / ".cache/mine", account.tmp / "job", Path(shared)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "results.txt").write_text("a week's work")
        yield folders


@on([*WITH_MOUNTS, "container", "no-ptrace"])
def test_libraries_and_memory_maps_write_anywhere_and_change_nothing(account, places):
    run(account.project, "python", "-c", MAKE_FILES, *places)
    before = list(map(contents, places))
    said = account.protected("python", "-c", MAKE_FILES, *places)
    assert own_lines(said) == ["2 2 2"] * 4
    assert list(map(contents, places)) == before


SHELL = """
for folder; do
    cd "$folder"; echo more >> results.txt; chmod 600 results.txt; mv results.txt old.txt
    cat old.txt; rm -f *
done; echo finished
"""


@on(WITH_MOUNTS)
def test_a_shell_works_anywhere_and_changes_nothing(account, places):
    def state():
        return [(contents(p), (p / "results.txt").stat().st_mode) for p in places]

    before, said = state(), account.protected("sh", "-c", SHELL, "sh", *places)
    assert said.splitlines() == ["a week's workmore"] * 4 + ["finished"]
    assert state() == before


SHELL_ON_ONE_FILE = """
for folder; do
    cd "$folder"; mkdir -p "$folder" && rm -f missing && echo as usual
    echo more >> results.txt; chmod 600 results.txt; touch results.txt; truncate -s 1 results.txt
    ln results.txt "$TMPDIR/link" && echo more >> "$TMPDIR/link"
    python -I -c "import os; os.fchmod(os.open('results.txt', os.O_RDONLY), 0)"
    python -I -c "import os; os.setxattr('results.txt', 'user.note', b'')"
    mv results.txt old.txt; rm -f results.txt
done 2>/dev/null
"""


@on(WITHOUT_MOUNTS)
def test_without_mounts_a_shell_changes_no_content_permission_or_time(account, places):
    def state():
        return [(contents(p), (p / "results.txt").stat().st_ctime_ns) for p in places]

    before, done = state(), account.sandboxed("sh", "-c", SHELL_ON_ONE_FILE, "sh", *places)
    assert done.lines == ["as usual"] * 4
    assert state() == before
    assert {f"{place}/results.txt" for place in places} <= done.refused("write").keys()


@on(["container"])
def test_without_mounts_the_user_is_told_first_and_last(account):
    first, *_, last = account.nanhunt("hunt", "--", "sh", "-c", ": > log").stderr.splitlines()
    assert "are refused their writes" in first
    assert f"refused it a write to {account.project}/log" in last and "--allow-write" in last


@on(["user", "container"])
def test_native_code_can_fill_the_temporary_folder_and_a_cache(account):
    (cached := account.home / ".cache/huggingface/hub/old").parent.mkdir(parents=True)
    cached.write_text("old\n")
    script = """
        hub="${HF_HOME:-$HOME/.cache/huggingface}/hub"
        echo new > "$hub/new"; echo temporary > "$TMPDIR/x"; cat "$hub/old" "$hub/new" "$TMPDIR/x"
    """
    before = account.files()
    assert own_lines(account.protected("sh", "-c", script)) == ["old", "new", "temporary"]
    assert account.files() == before


@on([*WITH_MOUNTS, "container", "no-ptrace"])
def test_allow_write_opens_one_place(account):
    (account.project / "logs").mkdir()
    script = "open('logs/a', 'w').write('x'); open('b', 'w').write('x')"
    account.protected("python", "-c", script, options=["--allow-write", "logs"])
    assert contents(account.project) == {"logs": None, "logs/a": b"x"}


def test_allow_write_needs_a_place_that_exists(account):
    assert "nowhere does not exist" in account.protected("true", options=["--allow-write=nowhere"])


@on(["user"])
@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files to any group")
def test_a_folder_that_a_team_shares(account):
    os.chown(account.project, -1, 4242)
    account.project.chmod(0o2775)
    (account.project / "out").mkdir()
    (account.project / "out/train.log").write_text("old\n")
    (account.project / "out/large.log").write_text("." * 10**6)
    large = "open('out/large.log', 'a').write('!'); print(len(open('out/large.log').read()))"
    script = f'echo new >> out/train.log; mkdir out/more; cat out/train.log; python -c "{large}"'
    before = account.files()
    assert own_lines(account.protected("sh", "-ec", script)) == ["old", "new", "1000001"]
    assert account.files() == before


def test_overlays_go_around_other_mounts_and_keep_off_unused_and_unknown_ones(tmp_path):
    for name in ("disk/code", "disk/data", "disk/frozen", "nfs", "idle", "gpfs"):
        (tmp_path / name).mkdir(parents=True)
    kinds = {"disk/data": ("xfs", True), "disk/frozen": ("xfs", False)}
    kinds |= {"nfs": ("nfs4", True), "idle": ("nfs4", True), "gpfs": ("gpfs", True)}
    mounts = {str(tmp_path / name): Mount(*kind) for name, kind in kinds.items()}
    covered = folders_to_cover(mounts, [str(tmp_path / "nfs"), str(tmp_path / "gpfs")])
    inside = [os.path.relpath(f, tmp_path) for f in covered if f.startswith(f"{tmp_path}/")]
    assert inside == ["disk/code", "disk/data", "nfs"]
    assert not {"/", "/dev", "/proc", "/usr"} & set(covered)


DETACHED = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(100)"


def start_and_signal(account, number):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {DETACHED!r}])"
    with subprocess.Popen(
        ["nanhunt", "hunt", "--", "python", "-c", parent],
        cwd=account.project,
        env=environment(**account.env),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        grandchild = Path("/proc", next(filter(str.isdecimal, map(str.strip, process.stderr))))
        # A command that runs meanwhile must leave the scratch folder alone.
        account.nanhunt("runs")
        assert grandchild.exists() and len(os.listdir(account.tmp)) == 1
        os.kill(process.pid, number)
    deadline = time.monotonic() + 30
    while grandchild.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not grandchild.exists()


needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")


@needs_proc
def test_sigterm_leaves_no_process_and_no_scratch_folder(account):
    start_and_signal(account, signal.SIGTERM)
    assert os.listdir(account.tmp) == []


@needs_proc
def test_what_sigkill_leaves_is_removed_by_the_next_command(account):
    start_and_signal(account, signal.SIGKILL)
    assert len(os.listdir(account.tmp)) == 1
    (account.tmp / "nanhunt-notes").mkdir()
    account.nanhunt("runs")
    assert os.listdir(account.tmp) == ["nanhunt-notes"]
