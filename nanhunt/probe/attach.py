"""Put the recorder or the player in place, once the script has imported torch."""

from typing import Any

from nanhunt.probe import conditions, endings, saving
from nanhunt.probe.hooks import Hooks
from nanhunt.probe.loop import Loop
from nanhunt.probe.orders import Orders
from nanhunt.runs.track import Track


def attach(track: Track, orders: Orders) -> None:
    if orders.deterministic:
        conditions.make_deterministic()
    loop = Loop()
    hooks = Hooks(loop)
    if orders.director is None:
        from nanhunt.probe.recorder import Recorder

        loop.listener = listener = Recorder(loop, track, orders)
        saving.install(lambda path, step: hooks.tell(listener.saved, path, step))
    elif track.log_file.exists():
        from nanhunt.probe.player import Player

        conditions.reinstate(track.process)
        loop.listener = player = Player(hooks, track, orders)
        saving.install(lambda path, _: hooks.tell(player.saved, path))
    else:
        return
    hooks.install()

    def finish(ending: dict[str, Any]) -> None:
        hooks.tell(loop.finish, ending)
        hooks.stop()

    endings.install(finish)
