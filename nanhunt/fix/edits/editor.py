"""Finds the editor of an intervention by its type."""

from collections.abc import Iterator
from functools import singledispatch

from nanhunt.fix.project import Draft, Project
from nanhunt.model.interventions.base import Combination, Control, Intervention, SourceEdit
from nanhunt.model.interventions.data import (
    CleanData,
    DropPositions,
    LimitData,
    MapTargets,
    SkipBatches,
)
from nanhunt.model.interventions.ops import ZeroOp, ZLoss
from nanhunt.model.interventions.updates import ReplaceInvalidRate, ResetOptimizer
from nanhunt.model.interventions.weights import CleanTensor

# Every other type of intervention has an editor.
WITHOUT_EDITOR: dict[type, str] = {
    Control: "It is no fix.",
    SourceEdit: "It is an edit already.",
    Combination: "Only `replay` runs one, and that writes no patch.",
    SkipBatches: "A batch's number means nothing once the script has changed.",
    DropPositions: "A position in a batch means nothing once the script has changed.",
    CleanData: "The repair lies where the data is made, which no trace shows.",
    LimitData: "The repair lies where the data is made, which no trace shows.",
    MapTargets: "The repair lies where the targets are made, which no trace shows.",
    CleanTensor: "Only the user knows which values it should have.",
    ZeroOp: "No line of Python can zero an op's gradient too.",
    ZLoss: "The logits have no name that is known at the line of the loss.",
    ReplaceInvalidRate: "Only the user knows where the schedule should end.",
    ResetOptimizer: "The repair lies in what wrote to the state.",
}


@singledispatch
def editor(change: Intervention, project: Project) -> Iterator[Draft]:
    """Yield edits that would make the change in the user's files, the smallest first."""
    yield from ()
