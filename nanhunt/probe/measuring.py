"""The figures that are taken of the training state at each stage of a batch."""

from nanhunt.probe import internals
from nanhunt.probe.batch import Batch, Gradients, StateReading, group_settings, weight_sample
from nanhunt.probe.census import Census, parameters_of
from nanhunt.probe.gauges import Reading


def at_start(batch: Batch, census: Census) -> None:
    if batch.thorough:
        batch.weights_before = weight_sample(census.trained)


def before_first_backward(batch: Batch, census: Census) -> None:
    trained = census.trained
    batch.version = internals.version(trained[-1]) if trained else None
    left = next((p.grad for p in reversed(trained) if p.grad is not None), None)
    if left is not None and len(census.optimizers) == 1:
        batch.carried = Reading([left], largest=False)


def after_backward(batch: Batch, census: Census) -> None:
    for number, optimizer in enumerate(census.optimizers):
        if number not in batch.stepped:
            having = [p for p in parameters_of(optimizer) if p.grad is not None]
            gradients = [p.grad for p in having if p.grad is not None]
            reading = Reading(gradients, copies=census.copies_of(gradients))
            batch.gradients[number] = Gradients(having, reading, batch.scale)


def weights_have_changed(batch: Batch, census: Census) -> bool:
    trained = census.trained
    return bool(trained) and batch.version not in (None, internals.version(trained[-1]))


def at_end(batch: Batch, census: Census, *, whole_state: bool) -> None:
    for number, optimizer in enumerate(census.optimizers):
        if str(number) not in batch.settings:
            batch.settings[str(number)] = group_settings(optimizer)
    if census.optimizers and whole_state:
        batch.state = StateReading(census)
    before, batch.weights_before = batch.weights_before, None
    after = None if before is None else weight_sample(census.trained)
    if before is not None and after is not None and after.shape == before.shape:
        batch.update = Reading([after.sub_(before), before], largest=False)
