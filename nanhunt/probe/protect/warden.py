"""Runs a command under write protection, and ends all of it when nanhunt lets go.

    python -m nanhunt.probe.protect.warden PLAN LIFELINE COMMAND...

LIFELINE is a pipe whose other end nanhunt holds, so it closes even if nanhunt is killed.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanhunt.probe.protect import kernel
from nanhunt.probe.protect.overlay import is_under, marker

Plan = dict[str, Any]
CANNOT_START = 127


def _can_cover(plan: Plan) -> bool:
    """Tried in a child, since a half-made namespace cannot be left again."""
    if sys.platform != "linux" or os.environ.get("NANHUNT_NO_MOUNT"):
        return False
    if (child := os.fork()) == 0:
        try:
            kernel.enter_private_mounts()
            _cover(plan, "trial")
            for folder in plan["protected"]:
                os.rmdir(_make_unique(folder))
            os._exit(0)
        except OSError:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _make_unique(folder: str) -> str:
    os.mkdir(path := f"{folder}/.nanhunt-trial-{os.getpid()}")
    return path


def _cover(plan: Plan, label: str) -> None:
    for number, folder in enumerate(plan["protected"]):
        if is_under(plan["scratch"], folder):
            raise OSError("the scratch folder lies inside a protected one")
        inside = [path for path in plan["own"] if is_under(path, folder)]
        kernel.cover(folder, f"{plan['scratch']}/{label}{number}", inside)


def _arrange_view(plan: Plan, covered: list[str]) -> None:
    """Hide what the recorded run made, and bring back what it started from."""
    for path in [*plan["hidden"], *plan["restored"]]:
        original = plan["restored"].get(path)
        if any(is_under(path, folder) and path != folder for folder in covered):
            # Under the overlay mount, this changes only the view.
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            elif os.path.lexists(path):
                os.unlink(path)
            place = path
        else:
            Path(marker(plan["scratch"], path)).touch()
            place = f"{plan['scratch']}/upper{path}"
        if original:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            (shutil.copytree if os.path.isdir(original) else shutil.copy2)(original, place)


def _stand_in_for(temporary: str, plan: Plan) -> None:
    """Landlock cannot open a folder but for one part of it, so the script gets a look-alike."""
    for name in plan["temporary"][temporary]:
        with suppress(OSError):
            os.symlink(f"{temporary}/{name}", f"{plan['private_temporary']}/{name}")
    os.environ["TMPDIR"] = plan["private_temporary"]


def protect(plan_file: Path) -> None:
    plan = json.loads(plan_file.read_text())
    covered = []
    if _can_cover(plan):
        kernel.enter_private_mounts()
        _cover(plan, "mount")
        covered, plan["protected"] = plan["protected"], []
    _arrange_view(plan, covered)
    os.chdir(plan["directory"])
    if kernel.landlock_version():
        exposed = [w for w in plan["writable"] if any(is_under(p, w) for p in plan["protected"])]
        plan["writable"] = [folder for folder in plan["writable"] if folder not in exposed]
        if plan["default_temporary"] in exposed:
            _stand_in_for(plan["default_temporary"], plan)
    plan["writable"] += covered
    plan_file.write_text(json.dumps(plan))
    if kernel.landlock_version():
        kernel.allow_changes_only_in(plan["writable"])


def _end_all(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    # Processes that left the group, as torchrun's do, become ours when their parents die.
    while children := [
        int(pid)
        for task in Path("/proc/self/task").glob("*/children")
        for pid in task.read_text().split()
    ]:
        for child in children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def main() -> int:
    plan_file, lifeline, *command = sys.argv[1:]
    # Until now the probe's variables were held back, so that it stays out of this process.
    os.environ.update(json.loads(Path(plan_file).read_text())["environment"])
    kernel.adopt_orphans()
    try:
        protect(Path(plan_file))
        process = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        print(f"nanhunt: cannot run {command[0]} write-protected: {error}", file=sys.stderr)
        return CANNOT_START

    def hold() -> None:
        os.read(int(lifeline), 1)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    threading.Thread(target=hold, daemon=True).start()
    status = process.wait()
    _end_all(process.pid)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
