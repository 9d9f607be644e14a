"""Scratch folders that do not outlive their owner for long, however it ends."""

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_PREFIX = "nanhunt-"
# It gets this name once it is locked, so that a sweep never finds it free too early.
_LOCK = "nanhunt-scratch.lock"
# A socket's path has 107 bytes, of which a launch takes 18, and multiprocessing another 32.
_SHORT, _SHORT_PLACES = 40, ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def scratch_folder(place: str | None = None) -> Iterator[Path]:
    """A new folder in `place`, or else in TMPDIR."""
    with _unwinding_at_signals():
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place)).resolve()
        with open(folder / "lock", "w") as lock:
            try:
                with suppress(OSError):
                    _lock(lock)
                    os.rename(lock.name, folder / _LOCK)
                yield folder
            finally:
                remove(folder)


@contextmanager
def short_way_to(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it whose path leaves room for the name of a socket."""
    places = [place for place in _SHORT_PLACES if os.access(place, os.W_OK | os.X_OK)]
    if len(os.fsencode(folder)) <= _SHORT or not places:
        yield folder
        return
    remove_abandoned(places[0])
    with scratch_folder(places[0]) as holder:
        (holder / "s").symlink_to(folder)
        yield holder / "s"


def remove_abandoned(place: str | None = None) -> None:
    """Remove this user's scratch folders in `place`, or else in TMPDIR, whose owner was killed."""
    for path in Path(place or tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError, ImportError), path.open("r+") as lock:
            _lock(lock)
            if path.parent.lstat().st_uid == os.getuid() and not path.parent.is_symlink():
                remove(path.parent)


def remove(folder: Path) -> None:
    # An overlay mount leaves folders that not even their owner may enter.
    for top, folders, _ in os.walk(folder):
        for name in folders:
            if not os.path.islink(path := os.path.join(top, name)):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _lock(file: IO[str]) -> None:
    # Only now: an audit looks for abandoned folders too, and runs on Windows, which lacks this.
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _unwinding_at_signals() -> Iterator[None]:
    def unwind(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    # One that is ignored, as under nohup, stays so.
    deadly = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in deadly:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in deadly:
            signal.signal(number, signal.SIG_DFL)
