"""Repeats what a run that is not repeatable bit for bit cannot settle in one try."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

TRIALS = 3


@dataclass(frozen=True)
class Trials:
    tried: int = 0
    failed: int = 0

    @classmethod
    def of(cls, failures: Iterable[bool]) -> "Trials":
        results = list(failures)
        return cls(len(results), sum(results))


class Result(Protocol):
    # None if it could not be tried.
    survived: bool | None
    trials: Trials | None


Try = TypeVar("Try")
Judged = TypeVar("Judged", bound=Result)


def repeat(
    once: Callable[[], Try], tries: list[Try], until: Callable[[list[Try]], bool], most: int
) -> list[Try]:
    """Add to the tries so far, until they settle the question or there are enough."""
    while len(tries) < most and not until(tries):
        tries.append(once())
    return tries


def run_trials(once: Callable[[], Judged], *, noisy: bool, must_fail: bool = False) -> Judged:
    """Under noise a fix must survive every trial, and a control must fail in most."""
    first = once()
    if not noisy or first.survived is None:
        return first
    tries = repeat(once, [first], lambda done: not (must_fail or done[-1].survived), TRIALS)
    failures = [each for each in tries if each.survived is False]
    if len(failures) > (len(tries) // 2 if must_fail else 0):
        chosen = failures[0]
    elif must_fail:
        chosen = next(each for each in tries if each.survived is not False)
    else:
        chosen = tries[-1]
    chosen.trials = Trials(len(tries), len(failures))
    return chosen
