"""What cannot be held back does not run, and odd systems hold back all the same."""

import json
import os
import shutil
import socketserver
import subprocess
import sys

import pytest

from nanhunt.record.launch import isolating_flag
from nanhunt.sandbox import survey
from tests.sandbox.systems import on
from tests.support import answer, contents

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can set this up")


@pytest.mark.parametrize(
    ("account", "flags", "exposes_files"),
    [("nothing", "--allow-write / --allow-network", True), ("no-gate", "--allow-network", False)],
    indirect=["account"],
)
def test_without_protection_nothing_starts_until_the_user_accepts(account, flags, exposes_files):
    script = ["python", "-c", "open('by-python', 'w'); print('it ran')"]
    process = account.nanhunt("hunt", "--json", "--", *script)
    error = answer(process)["error"]
    assert process.returncode == 2 and "it ran" not in process.stderr
    assert error.endswith(f"give {flags}") and ("your files" in error) == exposes_files
    assert account.protected(*script, options=flags.split()).splitlines() == ["it ran"]
    assert contents(account.project) == {}


@on(["nothing"])
@pytest.mark.slow
def test_the_demo_runs_without_protection(account):
    assert answer(account.nanhunt("demo", "--json"))["cause"]["evidence"] == "tested"


class Daemon(socketserver.StreamRequestHandler):
    """It runs a task with the environment that it is sent, as slurmd does."""

    def handle(self):
        task = subprocess.run(**json.loads(self.rfile.readline()), capture_output=True)
        self.wfile.write(b"%d %s" % (task.returncode, task.stderr))


LAUNCHER = """
import json, os, socket, sys
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])
task = {"args": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd()}
daemon.sendall(json.dumps(task).encode() + b"\\n")
print(daemon.makefile().read())
"""


@pytest.mark.parametrize(
    ("account", "options", "said"),
    [
        ("own", [], "start nanhunt inside the job"),
        ("own", ["--allow-network"], "2 nanhunt: this process is outside the sandbox"),
        ("container", ["--allow-network"], "2 nanhunt: this process is outside the sandbox"),
        ("no-gate", ["--allow-network"], "2 nanhunt: this process is outside the sandbox"),
    ],
    indirect=["account"],
)
def test_a_launcher_with_a_daemon_runs_no_script(account, serve, options, said):
    daemon = serve(socketserver.UnixStreamServer, Daemon)
    (account.project / "last.pt").write_text("a week's work")
    task = [sys.executable, "-c", "import os; os.remove('last.pt')"]
    command = ["python", "-c", LAUNCHER, daemon.address, *task]
    assert said in account.nanhunt("hunt", *options, "--", *command).stderr
    assert (account.project / "last.pt").exists()


def test_an_isolated_python_is_not_started(account):
    process = account.nanhunt("hunt", "--", "python", "-uE", "-c", "print('it' + ' ran')")
    assert process.returncode == 2
    assert "Leave out -E" in process.stderr and "it ran" not in process.stderr


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("python -I train.py", "-I"),
        ("env A=1 /opt/bin/python3.12 -u -W ignore -X dev -sS train.py", "-S"),
        ("srun python -Werror -E -m train", "-E"),
        ("python train.py -E", None),
        ("python -m train -I", None),
        ("python -c -S", None),
        ("python -X -E train.py", None),
        ("torchrun -E train.py", None),
    ],
)
def test_which_commands_keep_nanhunt_out(command, flag):
    assert isolating_flag(command.split()) == flag


@on(["container"])
def test_a_container_launcher_is_told_to_hold_nanhunt_instead(account):
    mount = "import ctypes; exit(ctypes.CDLL(None).mount(b'none', b'.', b'tmpfs', 0, None))"
    said = account.nanhunt("hunt", "--", "python", "-c", mount).stderr
    assert "refused it a mount on" in said and "start nanhunt inside" in said


@on(["container"])
def test_a_long_tmpdir_leaves_room_for_a_socket(account):
    (folder := account.tmp / ("x" * 70)).mkdir()
    script = (
        "from multiprocessing.connection import *; own = Listener(); Client(own.address); print(1)"
    )
    assert account.sandboxed("python", "-c", script, TMPDIR=str(folder)).lines == ["1"]


REMAKES_AND_CACHES = """
    rmdir out && mkdir out && echo remade
    mkdir -p ~/.triton/cache; cat ~/.triton/cache/kernel 2>/dev/null
    echo compiled > ~/.triton/cache/kernel
    stat -f -c %T .
"""


@needs_root
@on(["own"])
@pytest.mark.parametrize("kind", ["ramfs", "overlay"])
def test_a_tmpdir_that_cannot_hold_an_overlays_changes(account, kind):
    for name in ("project/out", "lower", "upper", "work"):
        (account.root / name).mkdir()
    layers = ",".join(f"{name}dir={account.root / name}" for name in ("lower", "upper", "work"))
    mount = (
        f'mount -t {kind} -o {layers if kind == "overlay" else "rw"} none "$TMPDIR" && exec "$@"'
    )
    account.prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    lines = account.sandboxed("sh", "-c", REMAKES_AND_CACHES, launches=2).lines
    assert lines == ["remade", "overlayfs", "remade", "compiled", "overlayfs"]
    assert not (account.home / ".triton").exists()


@needs_root
@on(["own"])
def test_shared_memory_works_where_it_gets_no_overlay(account):
    script = "import multiprocessing as m; m.Queue(); open('/dev/shm/own', 'w'); print('made')"
    # A kernel without overlays: one that is stacked too deep refuses them too.
    stack = """
        cd "$TMPDIR"; mkdir a b c d e f g
        mount -t overlay -o lowerdir=a,upperdir=b,workdir=c none d
        mount -t overlay -o lowerdir=d,upperdir=e,workdir=f none /dev/shm
        echo theirs > /dev/shm/theirs; cd "$OLDPWD"; "$@" > "$TMPDIR/said"
        cat /dev/shm/*; cat "$TMPDIR/said"
    """
    account.prefix = ["unshare", "--mount", "sh", "-ec", stack, "sh"]
    done = account.sandboxed("sh", "-c", f'rm -f /dev/shm/theirs 2>&-; python -c "{script}"')
    assert done.lines == ["theirs", "made"]
    assert done.refused("write") == {"/dev/shm/theirs": 1}


@needs_root
@on(["own"])
@pytest.mark.skipif(not shutil.which("setpriv"), reason="needs setpriv")
def test_root_in_a_container_reads_other_users_files(account):
    (volume := account.project / "volume").mkdir(0o750)
    (volume / "data").write_text("rows\n")
    os.chown(volume, 1000, 1000)
    account.prefix = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-all"]
    done = account.sandboxed("sh", "-c", "echo more >> volume/data; cat volume/data")
    assert (done.lines, (volume / "data").read_text()) == (["rows", "more"], "rows\n")


@pytest.mark.parametrize(
    ("present", "calls"),
    [([], 0), (["/proc/driver/nvidia"], 1), (["/proc/driver/nvidia", "/dev/nvidia-uvm"], 0)],
)
def test_cuda_is_started_outside_if_its_device_is_missing(monkeypatch, present, calls):
    class Driver:
        def cuInit(self, flags):
            started.append(flags)

    started = []
    with monkeypatch.context() as patch:
        patch.setattr(survey.os.path, "exists", present.__contains__)
        patch.setattr(survey.ctypes, "CDLL", lambda _: Driver())
        survey._load_gpu_driver()
    assert len(started) == calls


@on(["own", "container"])
@pytest.mark.parametrize("change", [0, 1])
def test_a_large_file_that_is_only_opened_for_update_is_copied_once(account, change):
    (account.project / "table.bin").write_bytes(bytes(2**21))
    script = f"""
import json, os, subprocess, numpy as np
folder = json.load(open(os.environ["NANHUNT_SANDBOX"]))["folder"]
copied_before = subprocess.run(["find", folder, "-name", "table.bin"], capture_output=True).stdout
table = np.memmap("table.bin")
print(len(copied_before.split()), table[0])
if {change}:
    table[0] = 1
"""
    done = account.sandboxed("python", "-c", script, launches=2)
    assert done.lines == ["0 0", f"{1 - change} 0"]
    assert done.held_back["writes"] == 2 * change
