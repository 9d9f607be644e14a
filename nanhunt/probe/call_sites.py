"""Where in the script a call is made."""

import ast
import linecache
import sys
import warnings
from functools import cache, lru_cache
from types import CodeType, FrameType

import xxhash

from nanhunt.probe.machine.sites import Place, Site
from nanhunt.probe.user_code import is_machinery

# Code objects hash slowly, so places hold their ids, which this keeps unique.
_codes: dict[int, CodeType] = {}
# By the id of the code and the frame's instruction, since asking for its line is slow.
# None for a frame of torch or of the probe.
_places: dict[tuple[int, int], Place | None] = {}


def here() -> Site:
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        key = (id(frame.f_code), frame.f_lasti)
        if key not in _places:
            _places[key] = _place_of(frame)
        if place := _places[key]:
            found.append(place)
        frame = frame.f_back
    found.reverse()
    return tuple(found)


@lru_cache(maxsize=4096)
def lasting_name(site: Site) -> str:
    """The same in every launch, and after edits to other lines: it comes from the source text."""
    lines = (
        linecache.getline(_codes[place.function].co_filename, place.line).strip() or str(place.line)
        for place in site
    )
    return xxhash.xxh32_hexdigest("\n".join(lines).encode(errors="replace"))


def _place_of(frame: FrameType) -> Place | None:
    code, line = frame.f_code, frame.f_lineno
    _codes[id(code)] = code
    if is_machinery(code.co_filename):
        return None
    around = (lines.start for lines in _loops_in(code.co_filename) if line in lines)
    # A function may be defined inside a loop.
    own = tuple(start for start in around if start >= code.co_firstlineno)
    return Place(id(code), line, own)


@cache
def _loops_in(filename: str) -> list[range]:
    """The lines of each loop. They come from the source, since bytecode changes with Python."""
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        source = sys.orig_argv[-len(sys.argv)]
    else:
        source = "".join(linecache.getlines(filename))
    try:
        # The script has had its warnings about this source already.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError:
        return []
    loops = (n for n in ast.walk(tree) if isinstance(n, ast.For | ast.AsyncFor | ast.While))
    return [range(loop.lineno, (loop.body[-1].end_lineno or loop.lineno) + 1) for loop in loops]
