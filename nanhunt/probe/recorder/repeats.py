"""The rows and frames of the fast path's turns, made by filling in those of an earlier batch.

The files get the very bytes that the general path would write.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nanhunt.model.codec import to_json
from nanhunt.model.row import Row
from nanhunt.probe.loop.batch import MOST_LOGGED_SAMPLES, Repeat, rate_of, sum_of
from nanhunt.probe.values.readings import largest_outputs
from nanhunt.runs.frames import FrameSeries, Template, compact
from nanhunt.runs.jsonfiles import dumps
from nanhunt.runs.log import line_of
from nanhunt.runs.shards import is_clipped

_NUMBERS = ("batch", "time", "loss", "grad_norm", "grad_max", "output_max")
_TEXTS = ("inputs", "labels")


def rows_of(repeats: list[Repeat], like: Row) -> Iterator[tuple[Row, bytes]]:
    """Each one's row and its line. It is one row all along, which changes."""
    row, settings, template = replace(Row.blank(0), clip=like.clip, model=like.model), None, ""
    outputs = largest_outputs([repeat.outputs for repeat in repeats])
    for repeat, output in zip(repeats, outputs, strict=True):
        assert repeat.gradients is not None and repeat.loss is not None
        row.batch, row.time = repeat.number, round(repeat.seconds, 4)
        row.inputs, row.labels = repeat.layout.hashes_of(repeat.contents)
        indices = repeat.fetch.indices
        row.samples = indices if indices and len(indices) <= MOST_LOGGED_SAMPLES else None
        loss = row.loss = sum_of([repeat.loss]) or 0.0
        norm, largest = row.grad_norm, row.grad_max = repeat.gradients.sizes
        row.output_max = output
        clipped = row.clip is not None and is_clipped(row.clip, norm, largest)
        if repeat.settings != settings or clipped != row.clipped:
            settings, row.lr, row.clipped = repeat.settings, rate_of(repeat.settings or []), clipped
            template = ""
        elif not template:
            template = _template_of(row)
        if template and row.samples and output is not None and math.isfinite(loss + norm + output):
            yield row, (template % vars(row)).replace(" ", "").encode()
        else:
            yield row, line_of(row)


def _template_of(row: Row) -> str:
    document = to_json(row) | {name: f"<{name}>" for name in (*_NUMBERS, "samples")}
    document |= {name: f"%({name})s" for name in _TEXTS if document[name]}
    text = dumps(document)
    for name in (*_NUMBERS, "samples"):
        text = text.replace(f'"<{name}>"', f"%({name})r")
    return text + "\n"


class RepeatedFrames:
    """Those of one file."""

    def __init__(self, series: FrameSeries) -> None:
        self._series = series
        self._template: Template | None = None
        self._like: object = None
        self._settings: tuple[Any, bytes] = (None, b"")

    def parts_of(self, repeat: Repeat, layers: bytes) -> list[bytes]:
        fetch, place = repeat.fetch, repeat.fetch.place
        like = (repeat.layout, place.workers, place.seed, len(layers), fetch.after)
        if like != self._like or fetch.before or fetch.sources:
            # The next one may be filled in, once this one has stored the random states.
            self._like, self._template = like, None
            return self._series.parts_of(to_json(repeat.frame(layers)))
        self._template = self._template or self._template_for(repeat, layers)
        if repeat.settings != self._settings[0]:
            self._settings = (repeat.settings, compact({0: repeat.settings}))
        indices = b"null" if fetch.indices is None else (b"%r" % fetch.indices).replace(b" ", b"")
        holes = (b"%d" % repeat.number, indices, b"%d" % place.position, self._settings[1])
        return self._series.filled(self._template, holes, [*repeat.contents, layers])

    def _template_for(self, repeat: Repeat, layers: bytes) -> Template:
        document = to_json(repeat.frame(layers))
        (fetch,) = document["fetches"]
        document["batch"] = document["settings"] = Template.HOLE
        fetch["indices"] = fetch["place"]["position"] = Template.HOLE
        return self._series.template_of(document)
