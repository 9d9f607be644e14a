"""Interventions in the data."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from nanhunt.model.frame import Source
from nanhunt.model.interventions.base import Breadth, Innocent, Intervention, NoPlacebo
from nanhunt.units import count


@dataclass(frozen=True)
class BatchEdit(Intervention):
    """An intervention that is made in the recorded batches, before the script gets them."""

    breadth = Breadth.FAULTY_VALUES
    changes_forward = False


@dataclass(frozen=True)
class SkipBatches(BatchEdit):
    batches: tuple[int, ...]

    @property
    def label(self) -> str:
        return ", ".join(f"skip batch {batch}" for batch in self.batches)

    def placebo(self, innocent: Innocent) -> Intervention | NoPlacebo:
        return skipping_innocent_batch(innocent)


@dataclass(frozen=True)
class SkipShortBatches(SkipBatches):
    label = "drop the short batch"
    advice = "pass drop_last=True to the loader"


@dataclass(frozen=True)
class SkipInnocentBatch(SkipBatches):
    @property
    def label(self) -> str:
        return f"skip innocent batch {self.batches[0]} instead"


def skipping_innocent_batch(innocent: Innocent) -> Intervention | NoPlacebo:
    if innocent.batch is None:
        return NoPlacebo("no innocent batch comes before the onset")
    return SkipInnocentBatch((innocent.batch,))


@dataclass(frozen=True)
class Drop(BatchEdit):
    """Take some samples out of the batches."""

    # The samples, as the user knows them.
    name: str
    # Take out each batch that holds one.
    whole_batch: bool

    @abstractmethod
    def positions_in(self, batch: int | None, sources: Sequence[Source]) -> set[int]:
        """The positions to take out of a batch that holds those samples."""

    @property
    def label(self) -> str:
        return f"drop the batch with {self.name}" if self.whole_batch else f"drop {self.name}"

    def placebo(self, innocent: Innocent) -> Intervention | NoPlacebo:
        if self.whole_batch or not innocent.samples:
            return skipping_innocent_batch(innocent)
        name = f"{count(len(innocent.samples), 'innocent sample')} instead"
        return DropPositions(name, False, innocent.samples)


@dataclass(frozen=True)
class DropSamples(Drop):
    """Take samples of the dataset out, wherever they occur."""

    samples: tuple[Source, ...]

    @property
    def advice(self) -> str:
        return f"repair or filter {self.name} of the dataset"

    def positions_in(self, batch: int | None, sources: Sequence[Source]) -> set[int]:
        return {position for position, source in enumerate(sources) if source in self.samples}


@dataclass(frozen=True)
class DropPositions(Drop):
    """Take samples out by batch and position, as data without indices needs."""

    places: tuple[tuple[int, int], ...]
    advice = "repair or filter the data"

    def positions_in(self, batch: int | None, sources: Sequence[Source]) -> set[int]:
        return {position for number, position in self.places if number == batch}


@dataclass(frozen=True)
class CleanData(Intervention):
    breadth = Breadth.FAULTY_VALUES
    changes_forward = True
    label = "zero the data's NaN and Inf"
    advice = "find where the data gets them, or pass it through torch.nan_to_num"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("sound data has nothing to clean")


@dataclass(frozen=True)
class LimitData(Intervention):
    """Scale each tensor of the data down, until none of its values exceeds the limit."""

    limit: float
    changes_forward = True

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("it acts on every batch")


@dataclass(frozen=True)
class UndoDataGrowth(LimitData):
    """Keep the data at the size that it had before it began to grow."""

    breadth = Breadth.FAULTY_VALUES
    advice = "find what changes the data as it is read, such as normalising a cache in place"

    @property
    def label(self) -> str:
        return f"scale the inputs back to {self.limit:g}"


@dataclass(frozen=True)
class RescaleData(LimitData):
    breadth = Breadth.ALL_DATA
    advice = "standardise the data"

    @property
    def label(self) -> str:
        return f"scale the data down to {self.limit:g}"


@dataclass(frozen=True)
class MapTargets(Intervention):
    """Map the targets of binary cross-entropy from their range to that of the loss."""

    low: float
    high: float
    breadth = Breadth.FAULTY_VALUES
    changes_forward = True
    changes_loss = True
    label = "map the targets to 0 to 1"
    advice = "bring the targets between 0 and 1"

    def placebo(self, innocent: Innocent) -> NoPlacebo:
        return NoPlacebo("it acts on every target")
