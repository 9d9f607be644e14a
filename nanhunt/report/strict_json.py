"""The Contract's JSON: one strict object, with non-finite numbers as strings."""

import json
import math
from collections.abc import Mapping
from typing import Any

SCHEMA = 1


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(_strict({"schema": SCHEMA, **document}), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value
