"""Read one checkpoint's values and turn it into records."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nanhunt.audit.emptiness import without_weights
from nanhunt.audit.exemptions import exemption_of
from nanhunt.audit.parameters import bare, name_parameters
from nanhunt.audit.portions import Portion, join_portions, problem_from, read_portion
from nanhunt.audit.quantised.layouts import find_quantised
from nanhunt.audit.quantised.measuring import measure_codes
from nanhunt.audit.records import Scanned, TensorRecord
from nanhunt.audit.roles import leaf, role_of
from nanhunt.checkpoints import Checkpoint
from nanhunt.checkpoints.contents import Contents
from nanhunt.checkpoints.reading import open_checkpoint
from nanhunt.tensors.jobs import Plan, plan
from nanhunt.tensors.lazy import RawTensor, in_step
from nanhunt.tensors.scan import Advance
from nanhunt.tensors.sources import Unreadable

_DEFAULT_EPS = 1e-8


def scan_checkpoint(
    checkpoint: Checkpoint, verify: bool = False, advance: Advance = lambda size: None
) -> Scanned:
    contents = open_checkpoint(checkpoint, verify=verify)
    jobs = plan(contents.tensors)
    everything = read_portion(checkpoint, contents, jobs, advance=advance)
    return to_records(checkpoint, contents, jobs, [everything])


def to_records(
    checkpoint: Checkpoint, contents: Contents, jobs: Plan, portions: Sequence[Portion]
) -> Scanned:
    results, wrong_checksums = join_portions(checkpoint, contents, jobs, portions)
    scanned = outline(checkpoint, contents)
    scanned.problems += wrong_checksums
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    for position, (tensor, result) in enumerate(zip(contents.tensors, results, strict=True)):
        if isinstance(result, Unreadable):
            scanned.problems.append(problem_from(result, tensor.name))
            del tensors[tensor.name]
            continue
        role = role_of(tensor, tensors)
        if role == "weight" and tensor.name in contents.constants:
            role = "buffer"
        record = TensorRecord(
            tensor.name, tensor.dtype, tensor.shape, tensor.elements, *result, role
        )
        record.weight_set = contents.weight_sets.get(position)
        scanned.tensors.append(record)
    name_parameters(scanned.tensors, contents)
    try:
        _look_closer(scanned.tensors, tensors, contents)
    except (Unreadable, OSError) as error:  # a running job may rotate its checkpoints away
        problem = problem_from(error)
        scanned.problems.append(problem._replace(message=f"it {problem.message}"))
    scanned.problems = without_weights(scanned, contents)
    scanned.updates = max(_update_counts(scanned.tensors), default=None)
    return scanned


def outline(checkpoint: Checkpoint, contents: Contents) -> Scanned:
    """What the headers alone say."""
    return Scanned(
        checkpoint.path,
        contents.step,
        contents.counters.get("epoch"),
        problems=contents.problems,
        loss_scales=contents.loss_scales,
        hyperparameters=contents.hyperparameters,
        has_external_data=bool(contents.external_files),
    )


def _look_closer(
    records: list[TensorRecord], tensors: Mapping[str, RawTensor], contents: Contents
) -> None:
    """Read again the few tensors whose figures leave a question open."""
    if quantised := find_quantised(tensors):
        by_name = {record.name: record for record in records}
        for weight in quantised:
            codes, scale = by_name[weight.codes.name], by_name[weight.scale.name]
            codes.codes = measure_codes(weight, codes.figures, scale.figures)
            # bitsandbytes can keep its codes in a float tensor, whose values then mean nothing.
            codes.role = "integer" if codes.dtype.itemsize > 1 else codes.role
            scale.role = "statistic" if scale.dtype.inexact else scale.role
    trained = {record.parameter for record in records} - {None}
    for record in records:
        if not (trained and bare(record.name) in trained):
            is_constant = record.name in contents.constants
            record.exemption = exemption_of(record, tensors[record.name], is_constant=is_constant)
        elif record.role in ("statistic", "bookkeeping"):
            record.role = "buffer"
    _count_starved(records, tensors, contents)


def _update_counts(records: list[TensorRecord]) -> Iterator[int]:
    for record in records:
        if record.role == "optimizer" and record.elements == 1 and leaf(record.name) == "step":
            yield int(record.figures.maximum or 0)


def _count_starved(
    records: list[TensorRecord], tensors: Mapping[str, RawTensor], contents: Contents
) -> None:
    """Adam divides the first moment by the second's root plus eps, and that should stay near 1.

    A zero second moment is harmless under a first moment that is smaller than eps.
    """
    suspects = [r for r in records if r.name.endswith("exp_avg_sq") and r.role == "second_moment"]
    eps = {key: group.eps for group in contents.parameter_groups for key in group.states}
    for record in (each for each in suspects if each.figures.minimum == 0):
        first, second = tensors.get(record.name.removesuffix("_sq")), tensors[record.name]
        if first and first.shape == second.shape and first.dtype.kind == "float":
            own_eps = eps.get(record.name.rpartition(".")[0])
            harmless = 10 * (_DEFAULT_EPS if own_eps is None else own_eps)
            record.starved = sum(
                int(np.count_nonzero((squares == 0) & (np.abs(means) > harmless)))
                for means, squares in in_step(first, second)
            )
