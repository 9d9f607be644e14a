"""Content as the bytes of a page that needs nothing else to open."""

import re
from importlib.resources import files

import jinja2
from markupsafe import Markup

from nanhunt import __version__
from nanhunt.redaction import redact_document
from nanhunt.report.html.content import Content
from nanhunt.report.terminal import printable


def render(content: Content) -> bytes:
    from plotly.offline import get_plotlyjs

    own = files(__package__)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["redacted"] = redact_document
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["quoted"] = re.compile("`([^`]+)`").split
    page = environment.from_string((own / "page.html").read_text("utf-8")).render(
        content=content,
        version=__version__,
        style=Markup((own / "page.css").read_text("utf-8")),
        plotly=Markup(get_plotlyjs() if content.plots else ""),
        script=Markup((own / "charts.js").read_text("utf-8")),
    )
    return page.encode(errors="backslashreplace")
