"""Match the tensors of two checkpoints of one model, whose names may differ by a prefix."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

# What torch.compile, DDP, FSDP, activation checkpointing and PEFT put into a module's names.
WRAPPER = re.compile(
    r"(?:^|(?<=\.))(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer"
    r"|base_model\.model)\."
)
# Loaders take each of these for the other.
_RENAMED = {
    ".gamma": ".weight",
    ".beta": ".bias",
    "._packed_params._packed_params.1": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_DEEPEST_PREFIX = 4


class Pairing(NamedTuple):
    # For each name of the first side that has one, its name on the second.
    names: dict[str, str]
    # What had to be dropped from the names of each side.
    first_prefix: str
    second_prefix: str


def pair_names(first: Collection[str], second: Collection[str]) -> Pairing:
    """By the two prefixes that match the most names, and of those the shortest."""
    sides = [{_plain(name): name for name in side} for side in (first, second)]
    shortened = [{p: _without(p, side) for p in _prefixes(side)} for side in sides]
    options = [(a, b) for a in shortened[0] for b in shortened[1]]

    def merit(option: tuple[str, str]) -> tuple[int, int]:
        a, b = option
        return len(shortened[0][a].keys() & shortened[1][b].keys()), -len(a + b)

    a, b = max(options, key=merit)
    ours, theirs = shortened[0][a], shortened[1][b]
    names = {name: theirs[short] for short, name in ours.items() if short in theirs}
    # Two names can have one plain form, so an exact match comes first.
    if not (a or b):
        names |= {name: name for name in first if name in second}
    return Pairing(names, a, b)


def _plain(name: str) -> str:
    name = WRAPPER.sub("", name)
    old = next((ending for ending in _RENAMED if name.endswith(ending)), None)
    return name.removesuffix(old) + _RENAMED[old] if old else name


def _prefixes(names: Collection[str]) -> list[str]:
    """None, and those that a good part of the names have. A layer's number is never one."""
    counts: Counter[str] = Counter()
    for name in names:
        words = name.split(".")[:-1][:_DEEPEST_PREFIX]
        for length, word in enumerate(words, 1):
            if word.isdecimal():
                break
            counts[".".join(words[:length]) + "."] += 1
    return ["", *(prefix for prefix, count in counts.items() if 8 * count >= len(names))]


def _without(prefix: str, names: dict[str, str]) -> dict[str, str]:
    """A head may lie outside the prefix that the rest of a model has."""
    outside = {plain: name for plain, name in names.items() if not plain.startswith(prefix)}
    inside = {p.removeprefix(prefix): name for p, name in names.items() if p.startswith(prefix)}
    return outside | inside
