"""Start the user's command write-protected, with the probe inside it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nanhunt.errors import NanhuntError
from nanhunt.probe.orders import Orders
from nanhunt.replay import protection
from nanhunt.runs.run import Run


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="nanhunt-")).resolve()
    try:
        yield folder
    finally:
        _remove(folder)


def _remove(folder: Path) -> None:
    # An overlay mount leaves folders that not even their owner may enter.
    for top, folders, _ in os.walk(folder):
        for name in folders:
            if not os.path.islink(path := os.path.join(top, name)):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def require_program(command: Sequence[str], directory: str) -> None:
    if not os.path.isdir(directory):
        raise NanhuntError(
            f"the run was recorded in {directory}, which is not there. Put the project back at "
            "that path, or record again where it is now."
        )
    program = os.path.join(directory, command[0]) if os.sep in command[0] else command[0]
    if not shutil.which(program):
        raise NanhuntError(
            f"cannot run `{shlex.join(command)}`: {command[0]} is not an executable program "
            "here. Give the whole command, as in `-- python train.py`, in its usual environment."
        )


class Launch:
    """One protected start of a run's command. No process of it outlives `close`."""

    def __init__(
        self,
        run: Run,
        orders: Orders,
        view: protection.View,
        session: Path,
        *,
        output: IO[bytes] | int,
        environment: dict[str, str],
        command: list[str] | None = None,
    ) -> None:
        command, directory = command or run.manifest["command"], run.manifest["directory"]
        require_program(command, directory)
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="launch-", dir=session))
        (scratch / "claims").mkdir()
        plan_file = scratch / "plan.json"
        orders = orders._replace(claims=str(scratch / "claims"), protection=str(plan_file))
        own = [] if orders.director else [run.folder]
        added = environment | protection.TRACKERS_OFF | orders.environment()
        added |= {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db"}
        plan = protection.plan(view, directory, scratch, session, own)
        plan_file.write_text(json.dumps(plan | {"environment": added}))
        lifeline, self._lifeline = os.pipe()
        warden = [sys.executable, "-P", "-m", "nanhunt.probe.protect.warden"]
        self.process = subprocess.Popen(
            [*warden, str(plan_file), str(lifeline), *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        os.close(lifeline)

    def close(self) -> None:
        os.close(self._lifeline)
        self.process.wait()
        _remove(self._scratch)
