"""Read one checkpoint's values and turn it into records."""

from collections.abc import Iterator, Sequence

import numpy as np

from nanhunt.audit.masks import is_mask
from nanhunt.audit.parameters import name_parameters
from nanhunt.audit.portions import Portion, join_portions, problem_from, read_portion
from nanhunt.audit.records import Scanned, TensorRecord
from nanhunt.audit.roles import MODEL_ROLES, leaf, packed_in_floats, role_of
from nanhunt.checkpoints import Checkpoint
from nanhunt.checkpoints.contents import Contents
from nanhunt.checkpoints.reading import open_checkpoint
from nanhunt.tensors.jobs import Plan, plan
from nanhunt.tensors.lazy import in_step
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
    packed = packed_in_floats(contents.tensors)
    for tensor, result in zip(contents.tensors, results, strict=True):
        try:
            if isinstance(result, Unreadable):
                raise result
            role = "integer" if tensor.name in packed else role_of(tensor)
            record = TensorRecord(
                tensor.name, tensor.dtype, tensor.shape, tensor.elements, *result, role
            )
            record.is_mask = role in MODEL_ROLES and is_mask(tensor, record.figures)
            scanned.tensors.append(record)
        except (Unreadable, OSError) as error:
            scanned.problems.append(problem_from(error, tensor.name))
    name_parameters(scanned.tensors, contents)
    try:
        _count_starved(scanned.tensors, contents)
    except (Unreadable, OSError) as error:  # a running job may rotate its checkpoints away
        problem = problem_from(error)
        scanned.problems.append(problem._replace(message=f"it {problem.message}"))
    scanned.updates = max(_update_counts(scanned.tensors), default=None)
    return scanned


def outline(checkpoint: Checkpoint, contents: Contents) -> Scanned:
    """What the headers alone say."""
    epoch = contents.counters.get("epoch")
    return Scanned(
        checkpoint.path, contents.step, epoch, [], contents.problems, contents.loss_scales
    )


def _update_counts(records: list[TensorRecord]) -> Iterator[int]:
    for record in records:
        if record.role == "optimizer" and record.elements == 1 and leaf(record.name) == "step":
            yield int(record.figures.maximum or 0)


def _count_starved(records: list[TensorRecord], contents: Contents) -> None:
    """Adam divides the first moment by the second's root plus eps, and that should stay near 1.

    A zero second moment is harmless under a first moment that is smaller than eps.
    """
    suspects = [r for r in records if r.name.endswith("exp_avg_sq") and r.role == "second_moment"]
    suspects = [r for r in suspects if r.figures.minimum == 0]
    if not suspects:
        return
    sound = {record.name for record in records}
    tensors = {tensor.name: tensor for tensor in contents.tensors if tensor.name in sound}
    eps = {key: group.eps for group in contents.parameter_groups for key in group.states}
    for record in suspects:
        first, second = tensors.get(record.name.removesuffix("_sq")), tensors[record.name]
        if first and first.shape == second.shape and first.dtype.kind == "float":
            own_eps = eps.get(record.name.rpartition(".")[0])
            harmless = 10 * (_DEFAULT_EPS if own_eps is None else own_eps)
            record.starved = sum(
                int(np.count_nonzero((squares == 0) & (np.abs(means) > harmless)))
                for means, squares in in_step(first, second)
            )
