"""A replay starts the script many times, and a fifth of each start goes on collecting garbage."""

import gc

_USUAL = gc.get_threshold()
_RARELY = (50_001, *_USUAL[1:])


def begin() -> None:
    gc.set_threshold(*_RARELY)


def end(*, collect: bool) -> None:
    """When training begins: from then on, garbage may hold large tensors."""
    if gc.get_threshold() == _RARELY:
        gc.set_threshold(*_USUAL)
        if collect:
            gc.collect()
