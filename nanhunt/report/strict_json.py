"""The Contract's JSON: one strict object, with non-finite numbers as strings."""

import json
from collections.abc import Mapping
from typing import Any

from nanhunt.runs.jsonfiles import spell_non_finite

SCHEMA = 1


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(spell_non_finite({"schema": SCHEMA, **document}), indent=2, allow_nan=False))
