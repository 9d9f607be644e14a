"""Which model a turn trains, in a process that trains several, as a sweep does."""


class Models:
    """Parts that are called or updated in one turn make one model, as a GAN's two networks do."""

    def __init__(self) -> None:
        # The parts of the open turn.
        self.parts: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._count = 0
        self._latest: tuple[set[int], int] = (set(), 0)

    def forget(self, part: int) -> None:
        """Its model is trained again from the start, and so counts as another."""
        number = self._numbers.get(part)
        self._numbers = {each: n for each, n in self._numbers.items() if n != number}
        self._latest = (set(), self._latest[1])

    def end_turn(self) -> int:
        """The number of the model that it trained."""
        parts, self.parts = self.parts, set()
        if parts and parts != self._latest[0]:
            known = (self._numbers[part] for part in parts if part in self._numbers)
            number = min(known, default=self._count)
            self._count = max(self._count, number + 1)
            self._numbers |= dict.fromkeys(parts, number)
            self._latest = (parts, number)
        return self._latest[1]
