"""The difference between two checkpoints, for the terminal and as JSON."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from nanhunt.audit.difference import DiffResult, TensorDifference
from nanhunt.audit.parameters import layer_of
from nanhunt.audit.roles import leaf
from nanhunt.report.audit.text import shortened
from nanhunt.report.terminal import Page
from nanhunt.units import count, number

_MOST_LAYERS, _MOST_OTHERS = 12, 5
_FIGURES = (">changed", ">largest", ">relative", "note")


def diff_json(result: DiffResult) -> dict[str, Any]:
    return {
        "ok": result.ok,
        "identical": result.identical,
        "tolerance": result.tolerance,
        "a": str(result.a),
        "b": str(result.b),
        "same": result.same,
        "differences": [asdict(difference) for difference in result.differences],
    }


def print_diff(result: DiffResult) -> None:
    page = Page()
    page.say(_headline(result), "bold green" if result.ok else "bold")
    layers, others = defaultdict(list), defaultdict(list)
    for each in result.beyond:
        if each.in_model:
            layers[layer_of(each.tensor)].append(each)
        else:
            name = f"{leaf(each.tensor)} of {each.parameter}" if each.parameter else each.tensor
            others[name].append(each)
    if result.beyond and not layers:
        page.say("The model's own weights are not among them.")
    _print_table(page, "layer", layers, _MOST_LAYERS)
    _print_table(page, "optimizer and other state", others, _MOST_OTHERS)


def _headline(result: DiffResult) -> str:
    total = count(result.same + len(result.differences), "tensor")
    if result.identical:
        return f"Identical: {total}, {'bit for bit' if result.tolerance is None else 'in value'}."
    if result.ok:
        worst = max(result.differences, key=_weight)
        return (
            f"Passed. All of {total} are within {number(result.tolerance)}. The largest relative "
            f"difference is {number(worst.relative)}, in {shortened(worst.tensor)}."
        )
    verb = "differs" if len(result.beyond) == 1 else "differ"
    by = "" if result.tolerance is None else f" by more than {number(result.tolerance)}"
    return f"{len(result.beyond):,} of {total} {verb}{by} from {result.a} to {result.b}."


def _print_table(
    page: Page, title: str, groups: dict[str, list[TensorDifference]], most: int
) -> None:
    """A row for each group, with the figures of its tensor that differs most."""
    if not groups:
        return
    worst = sorted(groups, key=lambda name: max(map(_weight, groups[name])), reverse=True)[:most]
    page.say()
    page.table([title, *_FIGURES], (_row(name, groups[name]) for name in worst))
    if len(groups) > most:
        page.say(f"and {len(groups) - most:,} more; --json lists them all", "dim", 2)


def _weight(difference: TensorDifference) -> tuple[bool, bool, float]:
    compared = difference.change not in ("only_a", "only_b")
    relative = math.inf if difference.relative is None else difference.relative
    return bool(difference.non_finite), compared, relative


def _row(name: str, group: list[TensorDifference]) -> list[str]:
    finite = [each for each in group if each.changed != each.non_finite]
    counted = [each.changed for each in group if each.changed is not None]
    notes = list(dict.fromkeys(filter(None, (_note(each, name) for each in group))))
    if non_finite := sum(each.non_finite or 0 for each in group):
        notes.append(f"{non_finite:,} NaN or Inf")
    return [
        shortened(name),
        f"{sum(counted):,}" if counted else "-",
        number(max((each.max_abs or 0.0 for each in finite), default=None)),
        number(max((each.relative or 0.0 for each in finite), default=None)),
        ", ".join(notes),
    ]


def _note(difference: TensorDifference, row: str) -> str:
    part = f"{leaf(difference.tensor)} " if difference.in_model and row != difference.tensor else ""
    return {
        "only_a": f"{part}only in A",
        "only_b": f"{part}only in B",
        "shape": f"{part}{difference.a} to {difference.b}",
        "dtype": " to ".join(str(side).split("[")[0] for side in (difference.a, difference.b)),
        "values": "" if difference.changed else "equal in value, not in bits",
    }[difference.change]
