"""The state machine that turns a script's events into batches.

A batch ends at the first sign of the next one, so an EMA update, a scheduler step or a
validation pass that follows the update still belongs to it. Each method named `on_...` is an
event, and nothing else changes the state.
"""

from collections.abc import Callable

from nanhunt.probe.machine.events import Callee, LoopPhase, Observer, Purpose, Step, Turn
from nanhunt.probe.machine.fetches import Epoch, Fetch, Fetches, Loader
from nanhunt.probe.machine.models import Models
from nanhunt.probe.machine.sites import Site
from nanhunt.probe.machine.turns import Progress, Turns

_RESTING = (LoopPhase.AT_REST, LoopPhase.EVALUATION, LoopPhase.SET_UP)


class LoopMachine:
    def __init__(self, observer: Observer, locate: Callable[[], Site]) -> None:
        """`locate` says where the script is. That walks the stack, so it is asked only at need."""
        self._observer, self._locate = observer, locate
        self._phase = LoopPhase.SET_UP
        self._turn: Progress | None = None
        self._turns, self._fetches, self._models = Turns(locate), Fetches(), Models()
        # Inside an optimizer's step, and whether the latest one had a closure.
        self._in_step = self._by_closure = False
        # Inside a backward pass: the phase that follows it. An optimizer may step in there.
        self._after_backward: LoopPhase | None = None
        self._passes = 0
        self._first_pass: int | None = None
        self._ever_updated = self._trains_in_eval_mode = False
        # The number of the last fetch that an evaluation ahead of the batch has not used.
        self._evaluated: int | None = None
        self._first_fetches: list[Fetch] = []

    @property
    def phase(self) -> LoopPhase:
        return self._phase

    @property
    def loaders(self) -> list[Loader]:
        return self._fetches.loaders

    @property
    def training_loaders(self) -> list[Loader]:
        return self._fetches.training

    @property
    def first_pass(self) -> int | None:
        """How many passes came before batch 0, if that began with no optimizer."""
        return self._first_pass

    @property
    def turns_begun(self) -> int:
        return 0 if self._turn is None else self._turn.number + 1

    @property
    def is_unproven(self) -> bool:
        """Whether batch 0 began with no optimizer, and no update has shown that it trains."""
        return self._first_pass is not None and not self._ever_updated

    @property
    def has_finished_turn(self) -> bool:
        """Whether the script has made this batch's update, or given it up."""
        return self._turn is not None and bool(self._turn.stepped or self._turn.cleared)

    @property
    def has_fetched_ahead(self) -> bool:
        return self._turn is not None and self._fetches.is_ahead_of(self._turn.fetched_until)

    @property
    def has_several_fetches(self) -> bool:
        return self._fetches.count_waiting() > 1

    def loader_of(self, iterator: int) -> Loader | None:
        return self._fetches.loader_of(iterator)

    def is_training(self, callee: Callee, training_mode: bool, with_gradients: bool) -> bool:
        if not with_gradients:
            return False
        if self._turn is None and not self._turns.optimizers:
            return callee.part is not None
        if training_mode or not callee.has_weights:
            return True
        return self._trains_in_eval_mode or not self._ever_updated

    def has_gone_round(self, callee: Callee | None) -> bool:
        """Whether a pass that begins here lies in another turn of the script's loop."""
        turn = self._turn
        return turn is not None and not self._in_step and self._turns.has_gone_round(turn, callee)

    def needs_pass(self) -> bool:
        """Whether gradients that turn up now belong to no backward pass that was seen."""
        turn = self._turn
        if turn is None or not turn.backwards:
            return True
        return not self._in_step and self._turns.is_over(turn)

    def on_recall(self, loaders: list[tuple[list[str], int]], joins_ensembles: bool) -> None:
        """In a replay: each training loader's uses and lookahead, and how turns were cut."""
        self._fetches.recalled, self._turns.joins_ensembles = loaders, joins_ensembles

    def on_optimizers(self, count: int, has_stand_in: bool) -> None:
        """The optimizers that are alive have changed."""
        self._turns.optimizers, self._turns.has_stand_in = count, has_stand_in

    def on_optimizer_made(self) -> None:
        if self._turn is not None and self.is_unproven and not self._turn.backwards:
            self._start_over(self._turn)
        elif self._is_idle():
            self._phase = LoopPhase.SET_UP

    def on_epoch(self, epoch: Epoch) -> Loader:
        return self._fetches.begin_epoch(epoch)

    def on_epoch_end(self, iterator: int) -> None:
        """The script has let go of that iterator."""
        self._fetches.end_epoch(iterator)

    def on_fetch(self, loader: Loader) -> None:
        if self._phase is LoopPhase.GRADIENTS:
            self._phase = LoopPhase.FORWARD
        if self._evaluated is not None and not loader.lookahead:
            loader.waiting = [f for f in loader.waiting if f.end or f.order <= self._evaluated]
        self._evaluated = None
        if loader.number is None or (turn := self._turn) is None:
            return
        if not turn.backwards and self._is_abandoned(turn, loader):
            turn.cleared = True
        if turn.stepped or turn.cleared:
            self._advance(turn)
        elif self._phase in _RESTING:
            self._phase = LoopPhase.READY

    def on_fetched(self, loader: Loader, fetch: Fetch) -> None:
        self._fetches.add(loader, fetch)

    def on_repeats(self, loader: Loader, count: int, fetch: Fetch) -> None:
        """So many turns went as the one before them, beginning with the open one.

        That had only fetched, and so has the one that follows them.
        """
        turn = self._turn
        assert turn is not None
        used, loader.waiting = loader.waiting, []
        for each in used:
            each.loader = loader.number or 0
        self._observer.closed(Turn(used, self._models.end_turn(), False, False))
        turn.number, turn.fetched_until = turn.number + count - 1, self._fetches.count
        self._open(turn)
        self._fetches.add(loader, fetch)

    def on_call(self, callee: Callee, training_mode: bool, with_gradients: bool) -> Purpose:
        trains = self.is_training(callee, training_mode, with_gradients)
        turn = self._begin_pass(callee) if trains and callee.has_weights else self._turn
        if turn is None:
            return Purpose.OTHER
        called = turn.first_callee is not None
        if trains and (callee.has_weights or called):
            self._train(turn, callee, training_mode)
            return Purpose.TRAINING
        if not callee.has_weights:
            return Purpose.OTHER
        if not (called or turn.backwards):
            self._evaluated = turn.fetched_until
        if self._is_idle():
            self._phase = LoopPhase.EVALUATION
        between_updates = self._phase is LoopPhase.EVALUATION or not called
        return Purpose.EVALUATION if between_updates and self._ever_updated else Purpose.OTHER

    def on_arguments(self, storages: frozenset[int]) -> None:
        """Of a training call, while several fetches wait."""
        self._fetches.reached_model(storages)

    def on_parameter_used(self) -> None:
        """Outside any module."""
        if self._turn is not None:
            self._turn.computed = True

    def on_gradients(self) -> Site:
        """A backward pass is about to begin, or the script has set gradients by hand."""
        turn = self._begin_pass(None)
        self._phase = LoopPhase.FORWARD
        turn.backward_site = site = self._locate()
        turn.awaits_backward = False
        self._fetches.adopt(first_batch=not self._ever_updated)
        turn.fetched_until = self._fetches.count
        if turn.number == 0 and turn.first_callee is None and not self._fetches.count_waiting():
            self._set_source(turn, loaderless=True, at_start=False)
        return site

    def on_backward(self, stand_in: int | None) -> bool:
        """Whether the turn's earlier passes served something else, such as an adversarial example.

        `stand_in`: the optimizer that stands for an update by hand, if one is to follow.
        """
        turn = self._turn
        assert turn is not None
        self._phase, self._after_backward = LoopPhase.BACKWARD, LoopPhase.GRADIENTS
        discards = turn.cleared and not turn.stepped
        if discards:
            turn.cleared, turn.backwards = False, 0
        if stand_in is not None:
            # One stand-in makes all the updates by hand that a turn may have.
            turn.stepped.discard(stand_in)
        return discards

    def on_backward_end(self) -> None:
        self._phase, self._after_backward = self._after_backward or LoopPhase.GRADIENTS, None
        if self._turn is not None:
            self._turn.backwards += 1

    def on_backward_error(self) -> None:
        self._phase, self._after_backward = LoopPhase.FORWARD, None

    def on_zero_grad(self) -> bool:
        """Whether that has thrown away gradients which no update had used."""
        turn = self._turn
        if turn is None or not turn.backwards or turn.stepped or self._in_step:
            return False
        turn.cleared, self._phase = True, LoopPhase.CLEARED
        if self._fetches.is_ahead_of(turn.fetched_until):
            self._advance(turn)
        return True

    def on_step(self, optimizer: int, has_closure: bool) -> None:
        self._by_closure = has_closure
        if has_closure:
            # All its passes are still to come, so it may begin a turn.
            if (turn := self._turn) is not None and self._closure_begins_turn(turn, optimizer):
                self._advance(turn)
            if self._turn is None:
                self._open(None)
        self._in_step, self._phase = True, LoopPhase.UPDATE

    def on_closure(self) -> None:
        self._phase = LoopPhase.FORWARD

    def on_closure_end(self) -> None:
        self._phase = LoopPhase.UPDATE

    def on_stepped(self, step: Step) -> None:
        """Also where the update was skipped, raised an error, or came with no `on_step`."""
        if self._turn is None:
            return
        self._turn.stepped.add(step.optimizer)
        self._ever_updated, self._phase = True, LoopPhase.AT_REST
        if step.afresh:
            self._models.forget(step.part)
        self._models.parts.add(step.part)
        if step.follows is not None:
            self._models.parts.add(step.follows)

    def on_step_end(self) -> None:
        self._in_step, turn = False, self._turn
        if self._after_backward is not None:
            self._phase, self._after_backward = LoopPhase.BACKWARD, LoopPhase.AT_REST
        else:
            self._phase = LoopPhase.SET_UP if turn is None else LoopPhase.AT_REST

    def on_turn_may_end(self) -> None:
        """With no module, loader or closure, nothing shows where the next forward pass begins."""
        turn = self._turn
        if turn is None or turn.first_callee is not None or self._fetches.training:
            return
        finished = len(turn.stepped) >= self._turns.optimizers
        if finished and turn.backwards and not self._by_closure:
            self._advance(turn)
            assert self._turn is not None
            self._begin_forward(self._turn)

    def on_exit(self, died: bool) -> None:
        if (turn := self._turn) is not None and self._is_a_batch(turn, died):
            if not turn.backwards:
                self._fetches.adopt(first_batch=turn.number == 0)
                turn.fetched_until = self._fetches.count
            self._close(turn, last=True)
        self._turn, self._phase = None, LoopPhase.ENDED

    def _is_idle(self) -> bool:
        """Whether no batch is under way. The end of an epoch opens one that has no data yet."""
        if self._phase is not LoopPhase.READY:
            return self._phase in _RESTING
        loaders = self._fetches.training
        return bool(loaders) and not any(loader.held for loader in loaders)

    def _is_abandoned(self, turn: Progress, loader: Loader) -> bool:
        """Whether the script has left a batch after its forward pass, to fetch the next."""
        if turn.first_callee is None or turn.loaderless or not loader.held:
            return False
        # A loop may also run several fetches through the model before one backward pass.
        return self._ever_updated and loader.per_batch == 1

    def _is_false_start(self, turn: Progress) -> bool:
        if not (self.is_unproven and turn.backwards):
            return False
        return self._has_torch_optimizer() or turn.cleared

    def _has_torch_optimizer(self) -> bool:
        return self._turns.optimizers > self._turns.has_stand_in

    def _closure_begins_turn(self, turn: Progress, optimizer: int) -> bool:
        if optimizer in turn.stepped or self._is_false_start(turn):
            return True
        return bool(turn.stepped) and self._turns.is_over(turn)

    def _is_a_batch(self, turn: Progress, died: bool) -> bool:
        """Of what the script did last: it may have been an evaluation, or nothing."""
        if self.is_unproven:
            return died
        fed = any(loader.held for loader in self._fetches.training)
        called = turn.first_callee is not None
        if died and (fed or called or turn.computed):
            return True
        return bool(turn.backwards) or (called and (fed or self._turns.began_as_usual(turn)))

    def _begin_pass(self, callee: Callee | None) -> Progress:
        """A forward or a backward pass begins. It may be the first of a new batch."""
        turn = self._turn
        # A backward pass belongs to the turn of the forward pass that awaits it.
        if turn is None or self._in_step or (callee is None and turn.awaits_backward):
            pass
        elif not self._ever_updated and self._is_false_start(turn):
            if self._has_torch_optimizer() or self._turns.has_gone_round(turn, callee):
                self._start_over(turn)
        elif (turn.stepped or (turn.cleared and callee)) and self._turns.is_over(turn, callee):
            self._advance(turn)
        turn = self._turn or self._open(None)
        self._passes += 1
        return turn

    def _train(self, turn: Progress, callee: Callee, training_mode: bool) -> None:
        self._evaluated = None
        turn.fetched_until = self._fetches.count
        if callee.has_weights and not (training_mode or self._ever_updated):
            self._trains_in_eval_mode = True
        if callee.part is not None:
            self._models.parts.add(callee.part)
            turn.awaits_backward = bool(turn.stepped) and self._turns.joins_ensembles
        if turn.first_callee is None:
            turn.first_callee, turn.call_site = callee, self._locate()
            self._begin_forward(turn)
        elif turn.loaderless and self._fetches.count_waiting():
            self._set_source(turn, loaderless=False, at_start=False)
        self._phase = LoopPhase.FORWARD

    def _begin_forward(self, turn: Progress) -> None:
        self._set_source(turn, loaderless=not self._fetches.count_waiting(), at_start=True)

    def _set_source(self, turn: Progress, *, loaderless: bool, at_start: bool) -> None:
        turn.loaderless = loaderless
        self._observer.found_source(loaderless=loaderless, at_start=at_start)

    def _advance(self, turn: Progress) -> None:
        if not self._ever_updated and self._is_false_start(turn):
            self._start_over(turn)
        else:
            self._close(turn, last=False)
            self._open(turn)

    def _start_over(self, turn: Progress) -> None:
        self._fetches.start_over(turn.fetched_until if turn.backwards else 0)
        self._turn, self._first_pass, self._phase = None, None, LoopPhase.SET_UP
        self._trains_in_eval_mode, self._models = False, Models()
        self._observer.discarded()

    def _open(self, before: Progress | None) -> Progress:
        if before is None:
            self._turn = turn = Progress(0, 0)
            self._first_pass = None if self._turns.optimizers else self._passes
        else:
            self._turn = turn = Progress(before.number + 1, before.fetched_until)
        self._phase = LoopPhase.READY
        self._observer.opened(turn.number, first=before is None)
        return turn

    def _close(self, turn: Progress, *, last: bool) -> None:
        if self._first_fetches and not last:
            self._fetches.count_lookahead(self._first_fetches, turn.fetched_until)
        fetches = self._fetches.take(turn.fetched_until)
        self._first_fetches = fetches if turn.number == 0 else []
        self._turns.closed(turn)
        partial = not (turn.stepped or turn.cleared)
        self._observer.closed(Turn(fetches, self._models.end_turn(), partial, last))
