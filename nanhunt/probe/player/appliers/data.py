"""Applies interventions in the data."""

from typing import Any

import torch

from nanhunt.model.interventions.data import CleanData, LimitData, MapTargets
from nanhunt.model.row import ReplayedRow
from nanhunt.probe.player.appliers.base import Applier, Function


class CleaningData(Applier[CleanData]):
    adjusts_data = True

    def adjust(self, data: torch.Tensor) -> torch.Tensor:
        return data.nan_to_num(0.0, 0.0, 0.0) if data.is_floating_point() else data


class LimitingData(Applier[LimitData]):
    adjusts_data = True

    def adjust(self, data: torch.Tensor) -> torch.Tensor:
        if not (data.is_floating_point() and data.numel()):
            return data
        limit = self.change.limit
        return data * (limit / data.abs().max().clamp(min=limit))


class MappingTargets(Applier[MapTargets]):
    sees_calls = needs_eager = True
    _applied = False

    def call(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith("binary_cross_entropy"):
            low, high, self._applied = self.change.low, self.change.high, True
            args = (args[0], ((args[1] - low) / (high - low)).clamp(0, 1), *args[2:])
        return function(*args, **kwargs)

    def end_batch(self, row: ReplayedRow) -> None:
        row.unapplied = not self._applied
