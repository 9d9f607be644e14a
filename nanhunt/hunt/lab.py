"""All that the search may ask of training. A test can answer from a script."""

from collections.abc import Collection
from typing import Protocol

from nanhunt.hunt.case import Case
from nanhunt.hunt.experiments import Outcome
from nanhunt.model.drift import Gauges
from nanhunt.model.frame import Frame
from nanhunt.model.interventions.base import Intervention
from nanhunt.model.row import ReplayedRow
from nanhunt.model.trace import Origin


class Lab(Protocol):
    case: Case

    @property
    def first_batch(self) -> int | None:
        """That of the state which experiments start from. None if they start from the seed."""

    @property
    def can_try_batches(self) -> bool:
        """Whether the state at the onset is at hand."""

    @property
    def can_spare_one(self) -> bool:
        """Whether there is time for an experiment that cannot change the cause."""

    @property
    def is_too_slow(self) -> bool:
        """Whether each experiment would be a long rerun, for which no time was granted."""

    @property
    def launches(self) -> int: ...

    @property
    def seconds_each(self) -> float:
        """About how long an experiment takes that trains to the horizon."""

    def reproduce(self) -> Outcome:
        """Run without a change. That is the control of every experiment."""

    def run(
        self,
        change: Intervention,
        *,
        since: int | None = None,
        bypassed: Collection[int] = (),
        must_fail: bool = False,
    ) -> Outcome:
        """Apply the change from batch `since`, and train to the horizon.

        The `bypassed` batches get a healthy one's data, since a later fault lies there.
        """

    def run_to_failure(self, change: Intervention) -> Outcome:
        """Apply the change, and train only as far as the batch that failed."""

    def trace(self, change: Intervention, batch: int, bypassed: Collection[int]) -> Origin | None:
        """The origin of the failure that the run has in that batch, with the change."""

    def gauge(self) -> list[Gauges]:
        """What may drift, measured on one healthy batch at several of the run's states."""

    def try_batch(
        self,
        frame: Frame,
        *,
        early: bool = False,
        traced: bool = False,
        change: Intervention | None = None,
    ) -> ReplayedRow | None:
        """One batch, on the state at the onset or on the first one. None if the script dies."""

    def method(self) -> list[str]:
        """How the experiments were run, for the report."""
