"""The types that cross a process or a file come back as they were."""

import io
import json
import math
from dataclasses import replace

import pytest

from nanhunt.model.codec import from_json, to_json
from nanhunt.model.frame import Source
from nanhunt.model.interventions.base import Combination
from nanhunt.model.interventions.data import DropSamples
from nanhunt.model.interventions.ops import OpSite, ZeroOp
from nanhunt.model.interventions.updates import ScaleRate
from nanhunt.model.messages import Command, SavedState, Segment
from nanhunt.model.row import Row, Share
from nanhunt.runs import frames
from nanhunt.runs.log import line_of
from tests.hunt.scripted_lab import case, origin


def test_a_command_with_every_kind_of_field():
    members = (ScaleRate(0.0, since=2), DropSamples("one", False, (Source(3, (1,)),)))
    changes = [ZeroOp(OpSite.of(origin())), Combination("both", members)]
    segment = Segment(
        3, SavedState("stash", 3, "x"), interventions=changes, guarded={4: ("skip", [0])}
    )
    segment.edited = {"track": {3: case(origin()).frame(3)}}
    back = from_json(
        Command, frames.decode(io.BytesIO(frames.encode(to_json(Command(segment)))).read)
    )
    assert repr(back.segment) == repr(segment)


def test_a_row_is_strict_json_and_ignores_keys_of_later_releases():
    row = replace(Row.blank(1), loss=math.nan, optimizers={"actor": Share(-math.inf, None)})
    stored = json.loads(line_of(row), parse_constant=pytest.fail)
    assert repr(from_json(Row, stored | {"new": 1})) == repr(row)
    assert "guard" not in stored and stored["grad_norm"] is None


@pytest.mark.parametrize("document", [[], {}, {"batch": 1}, to_json(Row.blank(0)) | {"loss": "x"}])
def test_what_does_not_fit_is_a_value_error(document):
    with pytest.raises(ValueError):
        from_json(Row, document)
