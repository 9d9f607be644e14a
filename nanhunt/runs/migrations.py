"""All that reads the run folders of older formats. Each function gives a document today's form.

Version 0.1.0 wrote format 1 in two shapes. The earlier one lacks the manifest's `folder`, the
process's `loaders` and the frames' `given`. Keys that were merely added have defaults.
"""

import os
from collections import Counter

from nanhunt.model.codec import Json
from nanhunt.model.frame import key_by_form

_STORE = ".nanhunt"


def manifest(document: Json, name: str) -> Json:
    """`name`: that of the run."""
    if document["format"] > 1:
        return document
    return {"folder": os.path.join(document["directory"], _STORE, name)} | document


def process(document: Json, format: int) -> Json:
    if format > 1:
        return document
    # A replay must cut and hash the batches as the recording did.
    return document | {
        "sampled_above": None,
        "joins_ensembles": False,
        "has_call_hashes": "loaders" in document,
    }


def frame(document: Json, format: int) -> Json:
    if format > 1 or document.get("given") is not None:
        return document
    passes = enumerate(document.get("calls", []))
    return document | {"given": [_uses_in_order(number, call) for number, call in passes]}


def _uses_in_order(number: int, call: Json) -> Json:
    """The pass has its inputs and targets in the order of use, but not where they were used."""
    uses, seen = {}, Counter[str]()
    for name, tree in call["pairs"]:
        form = key_by_form(tree.get("dtype", ""), tree.get("shape", []))
        uses[f"{form}#{seen[form]}"] = ["data", [number, name]]
        seen[form] += 1
    return uses
