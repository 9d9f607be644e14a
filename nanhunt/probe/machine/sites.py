"""Places in the script, and whether its loop has gone round between two of them."""

from functools import lru_cache
from typing import NamedTuple


class Place(NamedTuple):
    """Where one frame stands."""

    function: int
    line: int
    # The first line of each loop of that function around it.
    loops: tuple[int, ...]


# For each frame outside torch and the probe, outermost first.
Site = tuple[Place, ...]


@lru_cache(maxsize=4096)
def is_later_in_turn(earlier: Site, later: Site) -> bool:
    """Whether the script can have got from one to the other within one turn of its loop."""
    pairs = enumerate(zip(earlier, later, strict=False))
    depth = next((depth for depth, (first, second) in pairs if first != second), None)
    if depth is None:
        return False
    if earlier[depth].function == later[depth].function and later[depth].line < earlier[depth].line:
        return False
    around_earlier, around_later = _loops_around(earlier[depth:]), _loops_around(later[depth:])
    shared = {loop for loop in around_earlier & around_later if loop[0] == 0}
    if around_earlier == shared:
        return True
    # It has left a loop: an inner one if the turn goes on, or else that of an earlier stage.
    return around_later == shared and bool(shared or _loops_around(earlier[:depth]))


def _loops_around(site: Site) -> set[tuple[int, int, int]]:
    """Each as the depth of its frame, its function and its first line."""
    return {
        (depth, place.function, line) for depth, place in enumerate(site) for line in place.loops
    }
