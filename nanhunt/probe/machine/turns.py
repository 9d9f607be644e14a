"""When one turn of the training loop is over, for a script whose loader does not show it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nanhunt.probe.machine.events import Callee
from nanhunt.probe.machine.sites import Site, is_later_in_turn


@dataclass(slots=True)
class Progress:
    """How far the open turn has come."""

    number: int
    # The number of the last fetch before its latest forward or backward pass.
    fetched_until: int
    # Of its first forward pass, and of its latest backward pass.
    first_callee: Callee | None = None
    call_site: Site | None = None
    backward_site: Site | None = None
    # Whether a model has been called since an update in this turn, with no backward pass yet.
    awaits_backward: bool = False
    # Whether a parameter was used outside any module.
    computed: bool = False
    loaderless: bool = False
    backwards: int = 0
    cleared: bool = False
    stepped: set[int] = field(default_factory=set)


class Turns:
    def __init__(self, locate: Callable[[], Site]) -> None:
        self._locate = locate
        # How many optimizers are alive, and whether one of them stands in for updates by hand.
        self.optimizers, self.has_stand_in = 0, False
        self.joins_ensembles = True
        # The backward passes that have led to an update. Others serve something else.
        self._training_passes: set[Site] = set()
        self._last_call: Site | None = None
        # By the part that began a turn: the optimizers that stepped in the first such turn.
        self._ensembles: dict[int | None, set[int]] = {}

    def closed(self, turn: Progress) -> None:
        self._last_call = turn.call_site
        if turn.first_callee and turn.stepped and self.joins_ensembles:
            self._ensembles.setdefault(turn.first_callee.part, turn.stepped)
        if turn.stepped and turn.backward_site is not None:
            self._training_passes.add(turn.backward_site)

    def is_over(self, turn: Progress, callee: Callee | None = None) -> bool:
        """Asked as the script begins a forward or a backward pass."""
        if turn.stepped and self.optimizers == 1 and not self.has_stand_in:
            return True
        skipped = turn.cleared and turn.backward_site in self._training_passes
        return bool(turn.stepped or skipped) and self.has_gone_round(turn, callee)

    def has_gone_round(self, turn: Progress, callee: Callee | None = None) -> bool:
        if turn.backward_site is None:
            return len(turn.stepped) >= self.optimizers
        if (site := self._locate()) == turn.call_site:
            # The members of an ensemble pass through the same lines in one turn.
            return callee is None or not self._awaits_update(turn, callee)
        return not is_later_in_turn(turn.backward_site, site)

    def began_as_usual(self, turn: Progress) -> bool:
        """A forward pass elsewhere, after the last update, is an evaluation."""
        return turn.number == 0 or turn.call_site == self._last_call

    def _awaits_update(self, turn: Progress, callee: Callee) -> bool:
        """A model that the first turn of this one did without is the next of a sweep."""
        first = turn.first_callee
        if first is None or callee.module == first.module or not callee.trainers:
            return False
        members = self._ensembles.get(first.part)
        is_member = members is None or not members.isdisjoint(callee.trainers)
        return is_member and turn.stepped.isdisjoint(callee.trainers)
