"""Divert the writes of this process and its children, by the best means that the system has."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from nanhunt.paths import is_under, is_under_any, outermost
from nanhunt.sandbox import caches, linux, overlays
from nanhunt.sandbox.copies import Copies, files_under
from nanhunt.sandbox.leftovers import Leftovers
from nanhunt.sandbox.plan import SHARED_MEMORY, Plan, Rules, mount_namespace
from nanhunt.sandbox.python.copy_on_write import CopyOnWrite


class Protection:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._copies = plan, Copies(plan)
        # What the command keeps there itself must not reach the next launch.
        own = [*plan.hidden, *plan.restored, *plan.writable]
        self._caches = {
            variable: folder
            for variable, folder in caches.cache_folders(plan.environment).items()
            if not any(is_under(path, folder) or is_under(folder, path) for path in own)
            and not is_under(plan.directory, folder)
        }
        self._uppers, own_files_only = (
            overlays.mount_all(plan, outermost(self._caches.values()), self._copies)
            if plan.means.mounts
            else ({}, False)
        )
        # Where any process may write, since that is allowed or an overlay diverts it.
        self.changeable = [*plan.writable, *self._uppers]
        rules = self._rules(own_files_only)
        self._files = CopyOnWrite(rules)
        self._copies.put_back("/", self._python_twin)
        moved = self._stand_ins()
        self.environment = plan.environment | rules.environment() | moved
        self.environment["PYTHONDONTWRITEBYTECODE"] = "1"
        # A second lock behind the gate. It is left out where the user has accepted any write.
        if linux.landlock_version() and (plan.means.gate or plan.means.mounts):
            places = [*self.changeable, SHARED_MEMORY]
            linux.allow_changes_only_in(places, writes_in=["/dev", "/proc"])
        self._arrange_view()
        temporary = moved.get("TMPDIR", tempfile.gettempdir())
        self._leftovers = Leftovers(plan, temporary)
        if "TMPDIR" in moved or not is_under_any(os.path.realpath(temporary), plan.writable):
            self._leftovers.put_back()
        self._arranged = set(self._changes())

    def limits(self) -> list[str]:
        """What this system cannot make work, in sentences."""
        means, directory = self._plan.means, self._plan.directory
        if self._is_covered(directory) or not (means.gate or means.mounts):
            return []
        return [
            f"no overlay can be mounted on {directory}, so there shell commands and native code "
            "are refused their writes. If the script needs one of those, give --allow-write PATH."
        ]

    def finish(self) -> int:
        """Keep what the next launch can use. Return the number of files that were changed."""
        self._leftovers.keep()
        for folder, upper in self._layers().items():
            self._copies.keep(folder, upper)
        self._copies.keep("/", self._files.upper)
        return len(set(self._changes()) - self._arranged)

    def _rules(self, own_files_only: bool) -> Rules:
        plan = self._plan
        return Rules(
            plan.folder,
            plan.writable,
            list(self._uppers),
            own_files_only,
            [] if self._is_covered(SHARED_MEMORY) else _entries_of(SHARED_MEMORY),
            plan.network,
            plan.addresses,
            plan.means.gate is not None,
            mount_namespace() if plan.means.mounts and not plan.means.gate else None,
            tuple(p for p in plan.restored if p.endswith(".py") and not self._is_covered(p)),
        )

    def _python_twin(self, folder: str) -> str:
        os.makedirs(twin := self._files.upper + folder, exist_ok=True)
        return twin

    def _is_covered(self, path: str) -> bool:
        return is_under_any(os.path.realpath(path), self.changeable)

    def _stand_ins(self) -> dict[str, str]:
        """Folders that take new files from native code, where no overlay does."""
        moved = {}
        for variable, folder in self._caches.items():
            if not self._is_covered(folder):
                moved[variable] = target = f"{self._plan.scratch}/{variable}"
                # A build writes over its old files, and would follow links to them.
                if not os.path.exists(target) and variable != "TORCH_EXTENSIONS_DIR":
                    caches.mirror(folder, target)
        if not self._is_covered(temporary := tempfile.gettempdir()):
            launch = os.path.basename(self._plan.folder)
            moved["TMPDIR"] = f"{self._plan.short_scratch}/{launch}/t"
            caches.mirror(temporary, f"{self._plan.folder}/t", most=0)
        return moved

    def _arrange_view(self) -> None:
        plan = self._plan
        for path in [*plan.hidden, *plan.restored]:
            if not is_under_any(os.path.dirname(path), self._uppers):
                self._files.hide(path)
        for path, source in plan.restored.items():
            covered = is_under_any(os.path.dirname(path), self._uppers)
            place = path if covered else self._files.upper + path
            # A file of the user's that went missing must not stop the rest.
            with suppress(FileNotFoundError):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                (shutil.copytree if os.path.isdir(source) else shutil.copy2)(source, place)

    def _layers(self) -> dict[str, str]:
        """Each folder on disk that an overlay covers, with the folder that holds its changes."""
        return {folder: upper for folder, upper in self._uppers.items() if folder != SHARED_MEMORY}

    def _changes(self) -> Iterator[tuple[str, int]]:
        for upper in [*self._layers().values(), self._files.layer]:
            for path in files_under(upper):
                yield path, os.lstat(path).st_ctime_ns


def _entries_of(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
