"""Terminal output in which users' text stays text: no markup, control characters or secrets."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nanhunt.model.terms import Verdict
from nanhunt.redaction import redact

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST = 100
_PIPED_PROGRESS_SECONDS = 15


def printable(text: str) -> str:
    """Without secrets, and with control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), redact(text))


def style_of(verdict: Verdict) -> str:
    colour = "red" if verdict.is_broken else "green" if verdict == Verdict.HEALTHY else "yellow"
    return f"bold {colour}"


def console(*, stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    screen.width = min(screen.width, _WIDEST) if screen.is_terminal else 80
    return screen


class Page:
    """A report on stdout, written top to bottom."""

    def __init__(self) -> None:
        self._screen = console()

    def say(self, text: str = "", style: str = "", indent: int = 0) -> None:
        """A wrapped paragraph."""
        for line in Text(printable(text)).wrap(self._screen, self._screen.width - indent):
            self.verbatim(line.plain.rstrip(), style, indent)

    def heading(self, text: str) -> None:
        self.say()
        self.say(text, "bold")

    def verbatim(self, text: str, style: str = "", indent: int = 2) -> None:
        """A line that is never wrapped, so that it can be copied."""
        line = " " * indent + printable(text) if text else ""
        self._screen.print(Text(line, style), soft_wrap=True)

    def table(
        self, columns: Sequence[str], rows: Iterable[Sequence[str]], styles: Sequence[str] = ()
    ) -> None:
        """Columns whose title starts with `>` are aligned right. `styles` go by row."""
        table = Table(box=None, pad_edge=False, header_style="dim")
        for title in columns:
            right = title.startswith(">")
            table.add_column(
                title.removeprefix(">"),
                justify="right" if right else "left",
                no_wrap=right,
                overflow="fold",
            )
        for position, row in enumerate(rows):
            style = styles[position] if styles else ""
            table.add_row(
                *(Text(printable(cell).replace("\n", "\\n")) for cell in row), style=style
            )
        options = self._screen.options.update_width(self._screen.width - 2)
        for segments in self._screen.render_lines(table, options, pad=False):
            line = Text.assemble("  ", *((each.text, each.style or "") for each in segments))
            line.rstrip()
            self._screen.print(line, soft_wrap=True)


def notice(text: str) -> None:
    console(stderr=True).print(Text(f"nanhunt: {printable(text)}"), soft_wrap=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(f"[{record.relativeCreated / 1000:.1f} s] {record.getMessage()}")


def show_log() -> None:
    logger = logging.getLogger("nanhunt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Notices())


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what is going on: a live line, or a rare one in a pipe."""
    if sys.stderr.isatty():
        with console(stderr=True).status("") as status:
            yield lambda text: status.update(Text(printable(text), no_wrap=True))
        return
    shown = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PIPED_PROGRESS_SECONDS:
            shown = time.monotonic()
            notice(text)

    yield show
