"""What goes into a batch besides the model and a loader's data.

Without a loader, the data is whatever the script brings to meet the model or its outputs. What a
model computed is no data: an experiment must let the changed model compute it again.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from nanhunt.probe import call_sites
from nanhunt.probe.loop.batch import Batch
from nanhunt.probe.loop.input_uses import InputUse, InputUses, Role
from nanhunt.probe.loop.lineage import Ancestry, Lineage
from nanhunt.probe.loop.listener import Arguments, Listener
from nanhunt.probe.loop.op_mode import Op
from nanhunt.probe.state import variables
from nanhunt.probe.values.containers import replace_tensors, tensors_in
from nanhunt.probe.values.tensors import is_plain

_LARGEST_COMPUTED = 2**22
# With a loader, a script that carries nothing in this many batches never will.
_TRIAL_BATCHES = 4


class Inputs:
    def __init__(self, listener: Callable[[], Listener]) -> None:
        self._listener = listener
        self.loaderless = False
        self._lineage, self._uses = (
            Lineage(),
            InputUses(lambda tensor: listener().pack(tensor, None)),
        )
        self._batches = 0
        self._carrying: set[str] = set()
        # The calls without gradients since the last backward pass, and whether each has recurred.
        self._recurs: dict[tuple[str, int], bool] = {}
        # Of the data that has gone into the current training pass.
        self._lengths: set[int] = set()
        self._names: dict[str, str] = {}
        self._ancestors: deque[tuple[weakref.ref[torch.Tensor], ...]] = deque(maxlen=32)

    @property
    def watches_calls(self) -> bool:
        return self.loaderless or self._batches <= _TRIAL_BATCHES or bool(self._carrying)

    def batch_began(self) -> None:
        self._batches += 1
        if self.watches_calls:
            self._lineage.batch_began()

    def pass_ended(self, batch: Batch, loss: torch.Tensor | None = None) -> None:
        if loss is not None and (ancestry := self._lineage.of(loss)):
            self._uses.need(ancestry.sources)
        batch.inputs.append(self._uses.take(len(batch.inputs), with_data=self.loaderless))
        self._lineage.pass_ended()
        self._recurs, self._lengths = {}, set()

    def for_call(
        self, arguments: Arguments, module: int, *, trains: bool, has_weights: bool
    ) -> tuple[Arguments, Ancestry | None]:
        """The arguments to call it with, and what its output will descend from."""
        if not (trains or self.loaderless):
            return arguments, None
        site = call_sites.lasting_name(call_sites.here())
        if not trains and self._is_rollout(site, module):
            return arguments, None
        ancestries = [Ancestry(True, self._lineage.moment)] if has_weights else []
        if not (has_weights or any(map(self._lineage.of, tensors_in(arguments)))):
            return arguments, None

        def take(slot: int | str, value: Any) -> Any:
            place = f"{site}:{slot}"
            if trains and has_weights and (role := self._carried_role(place, value)):
                return self._take_state(place, role, value)
            if not self.loaderless:
                return value
            name = slot if isinstance(slot, str) else "input" if has_weights else "target"
            return self._take_all(place, name, value, ancestries, trains=trains, objects=True)

        args = tuple(take(slot, value) for slot, value in enumerate(arguments[0]))
        kwargs = {slot: take(slot, value) for slot, value in arguments[1].items()}
        return (args, kwargs), self._joined(ancestries, trains=trains)

    def call_returned(self, output: Any, ancestry: Ancestry) -> None:
        if self.loaderless:
            self._lineage.note(output, ancestry)
        else:
            self._lineage.note_memory(output)

    def for_op(self, op: Op, *, grad_enabled: bool) -> tuple[Arguments, Ancestry | None]:
        known = [self._lineage.of(tensor) for tensor in op.tensors]
        if not (self._works_on_batch(op) or any(known[: 1 if op.selects else None])):
            return op.arguments, None
        ancestries = [ancestry for ancestry in known if ancestry]
        graphs = (d for t, d in zip(op.tensors, known, strict=True) if d and t.requires_grad)
        # After its backward pass, an output serves only the script's metrics.
        trains = grad_enabled and op.extends_graph and any(map(self._lineage.is_current, graphs))
        if trains:
            ancestries.append(Ancestry(True, self._lineage.moment))
        unseen = (d is None or (trains and self._lineage.predates_batch(d)) for d in known)
        if not (op.has_numbers or (self.loaderless and any(unseen))):
            return op.arguments, self._joined(ancestries, trains=trains)
        site = call_sites.lasting_name(call_sites.here())

        def take(slot: int | str, value: Any) -> Any:
            place = f"{site}:{op.name}:{slot}"
            if isinstance(value, float):
                value = self._listener().given(InputUse(place, "number", value, trains))
                ancestries.append(Ancestry(False, sources=self._uses.add_number(place, value)))
            elif self.loaderless and not (op.written and slot in (0, "out")):
                return self._take_all(place, "target", value, ancestries, trains=trains)
            return value

        args = tuple(take(slot, value) for slot, value in enumerate(op.arguments[0]))
        kwargs = {slot: take(slot, value) for slot, value in op.arguments[1].items()}
        return (args, kwargs), self._joined(ancestries, trains=trains)

    def op_returned(self, op: Op, result: Any, ancestry: Ancestry | None) -> None:
        if ancestry is not None:
            written = self._lineage.of(op.written[0]) if op.written else None
            if written and written.is_weight:
                # The rate of an update by hand.
                self._uses.need_numbers(ancestry.sources)
            else:
                self._lineage.note(result, ancestry)
        elif isinstance(result, torch.Tensor) and op.tensors and op.tensors[0] is not result:
            parents = self._ancestors_of(op.tensors[0])[:3]
            self._ancestors.append(tuple(map(weakref.ref, [result, *parents])))

    def _is_rollout(self, site: str, module: int) -> bool:
        """Rollouts and evaluations call a model again and again. What they collect is data."""
        key = (site, module)
        if self._recurs.get(key) is False and not self._lengths:
            self._uses.clear()
            self._lineage.forget()
        self._recurs[key] = key in self._recurs
        return self._recurs[key]

    def _works_on_batch(self, op: Op) -> bool:
        """Such as normalising the advantages: a fault there is the op's, and not the data's."""
        return op.is_arithmetic and all(
            tensor.is_floating_point() and tensor.dim() and len(tensor) in self._lengths
            for tensor in op.tensors
        )

    def _carried_role(self, place: str, value: Any) -> Role | None:
        tensors = list(tensors_in(value))
        if any(tensor.requires_grad for tensor in tensors):
            return None
        if any(map(self._lineage.is_carried, tensors)) and not isinstance(value, dict):
            self._carrying.add(place)
            return "carried"
        return "reset" if place in self._carrying and tensors else None

    def _take_state(self, place: str, role: Role, value: Any) -> Any:
        key = self._uses.key_for(place)
        value = self._listener().given(InputUse(key, role, value, True))
        self._uses.need(self._uses.add_state(key, role, value))
        return value

    def _take_all(
        self,
        place: str,
        name: str,
        value: Any,
        ancestries: list[Ancestry],
        *,
        trains: bool,
        objects: bool = False,
    ) -> Any:
        positions = itertools.count()

        def take(tensor: torch.Tensor) -> torch.Tensor:
            at, ancestry = f"{place}.{next(positions)}", self._lineage.of(tensor)
            if ancestry is None:
                tensor, bit = self._take_datum(at, name, tensor, trains=trains)
                ancestries.append(Ancestry(False, sources=bit))
                return tensor
            ancestries.append(ancestry)
            if trains and not tensor.requires_grad and self._lineage.predates_batch(ancestry):
                return self._take_computed(at, tensor)
            return tensor

        return replace_tensors(value, take, objects=objects)

    def _take_computed(self, place: str, tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor) or tensor.nbytes > _LARGEST_COMPUTED:
            return tensor
        role: Role = "carried" if self._lineage.is_carried(tensor) else "computed"
        used: torch.Tensor = self._take_state(place, role, tensor)
        return used

    def _take_datum(
        self, place: str, name: str, own: torch.Tensor, *, trains: bool
    ) -> tuple[torch.Tensor, int]:
        if not is_plain(own) or own.is_meta:
            return own, 0
        key = self._uses.key_for(place)
        used = self._listener().given(InputUse(key, "data", own, trains))
        if trains and own.dim():
            self._lengths.add(len(own))
        if place not in self._names:
            self._names[place] = variables.name_of(self._ancestors_of(own)) or name
        return used, self._uses.add_data(key, self._names[place], own, used)

    def _ancestors_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Itself first. `returns[picked]` has no name, but what it was taken from has."""
        line = next((line for line in reversed(self._ancestors) if line[0]() is tensor), ())
        return [tensor, *(each for reference in line[1:] if (each := reference()) is not None)]

    def _joined(self, ancestries: list[Ancestry], *, trains: bool) -> Ancestry:
        joined = Ancestry(False)
        for ancestry in ancestries:
            joined = joined.joined(ancestry)
        if trains:
            self._uses.need(joined.sources)
        return joined
