"""The command line: one file a verb. Each imports its engine only when it runs."""

import gc
import io
import os
import sys
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from nanhunt import __version__, redaction
from nanhunt.cli.audit import audit
from nanhunt.cli.clean import clean
from nanhunt.cli.debug import debug
from nanhunt.cli.demo import demo
from nanhunt.cli.diff import diff
from nanhunt.cli.hunt import hunt
from nanhunt.cli.record import record
from nanhunt.cli.replay import replay
from nanhunt.cli.report import report
from nanhunt.cli.runs import runs
from nanhunt.cli.timeline import timeline
from nanhunt.cli.verify import verify
from nanhunt.errors import NanhuntError
from nanhunt.sandbox.scratch import remove_abandoned

_BEYOND_THE_GATE = ("jinja2", "markupsafe", "pandas", "plotille", "plotly", "safetensors", "torch")

app = typer.Typer(
    help="Find out when, where and why a PyTorch run went to NaN.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _log_to_stderr(_context: object, _option: object, verbose: bool) -> None:
    if verbose:
        from nanhunt.report.terminal import show_log

        show_log()


class _Verb(TyperCommand):
    """Each takes `--verbose`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        verbose = TyperOption(
            param_decls=["--verbose"],
            is_flag=True,
            expose_value=False,
            callback=_log_to_stderr,
            help="Log what nanhunt does, on stderr.",
        )
        self.params.append(verbose)


for verb in (audit, diff, record, replay, hunt, verify, debug, timeline, report, runs, clean, demo):
    # What follows the first word of `record`'s command is the command's, even without `--`.
    settings = {"allow_interspersed_args": verb is not record}
    app.command(cls=_Verb, context_settings=settings)(verb)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nanhunt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    gc.set_threshold(200_000)  # imports and audits make many objects, and keep them all
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    redaction.remember(sys.argv, os.environ)
    try:
        remove_abandoned()
        app(prog_name="nanhunt")
    except Exception as error:
        from nanhunt.report.strict_json import print_json
        from nanhunt.report.terminal import notice

        # Python's own status for an uncaught error is 1, which here means a finding.
        message = str(error)
        if isinstance(error, ModuleNotFoundError) and error.name in _BEYOND_THE_GATE:
            message = (
                f"this needs {error.name}, which the light install for `audit` and `diff` leaves "
                "out. For all of nanhunt, run `pip install .` in its folder."
            )
        elif not isinstance(error, NanhuntError | OSError):
            if os.environ.get("NANHUNT_DEBUG"):
                raise
            message = f"unexpected {error!r}. Run again with NANHUNT_DEBUG=1 to see where."
        notice(message)
        own_words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
        if "--json" in own_words:
            print_json({"error": message})
        sys.exit(2)
