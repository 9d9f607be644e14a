"""Put the recorder or the player in place, once the script has imported torch."""

from nanhunt.probe.loop import deepspeed
from nanhunt.probe.loop.hooks import Hooks
from nanhunt.probe.loop.loader_hooks import LoaderHooks
from nanhunt.probe.loop.loop import Loop
from nanhunt.probe.loop.optimizer_hooks import OptimizerHooks
from nanhunt.probe.options import ProbeOptions
from nanhunt.probe.player import single_rank
from nanhunt.probe.process import conditions, determinism, exit_hooks, save_hooks
from nanhunt.runs.track import Track

# The probe that a launcher has put into this process.
launched: Hooks | None = None


def attach(track: Track, options: ProbeOptions, fault: Exception | None) -> None:
    """After a `fault` at the start of the process, only a guard is left to work."""
    global launched
    if options.deterministic:
        determinism.install()
    hooks = launched = Hooks(Loop())
    if options.driver is None:
        install_recorder(hooks, track, options, fault)
    elif track.log_file.exists():
        _install_player(hooks, track, options)
    else:
        hooks.stop()
        return
    deepspeed.install(hooks)
    exit_hooks.install(hooks.finish)


def install_recorder(
    hooks: Hooks, track: Track, options: ProbeOptions, fault: Exception | None = None
) -> None:
    from nanhunt.probe.guard.guard import Guard
    from nanhunt.probe.guard.guarded_recorder import GuardedRecorder
    from nanhunt.probe.recorder.recorder import Recorder

    loop = hooks.loop
    loop.listener = recorder = Recorder(loop, track, options)
    if options.guard:
        loop.listener = GuardedRecorder(recorder, Guard(loop, recorder, options))
    recorder.worker_states.install()
    if fault:
        recorder.failed(fault)
    save_hooks.install(hooks.saved, recorder.make_room)
    _install(hooks)


def _install_player(hooks: Hooks, track: Track, options: ProbeOptions) -> None:
    from nanhunt.probe.player.player import Player

    conditions.reinstate(track.process)
    if options.alone:
        single_rank.install(track.process)
    hooks.loop.listener = Player(hooks, track, options)
    save_hooks.install(hooks.saved)
    _install(hooks)


def _install(hooks: Hooks) -> None:
    hooks.install()
    LoaderHooks(hooks).install()
    OptimizerHooks(hooks).install()
