from typing import Annotated

import typer

from nanhunt.cli.options import (
    AllowConnect,
    AllowNetwork,
    AllowWrite,
    Checkpoints,
    Html,
    Json,
    MaxTime,
    deadline,
    sandbox_for,
)


def replay(
    run: Annotated[
        str | None, typer.Argument(help="A run's name or folder. Default: the latest.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The latest run with this seed.")
    ] = None,
    from_batch: Annotated[
        int | None, typer.Option(metavar="N", help="Start here; 0 replays from the seed.")
    ] = None,
    to_batch: Annotated[
        int | None, typer.Option(metavar="N", help="Stop after this batch.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N.")] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="Replay this rank alone, in one process.")
    ] = None,
    checkpoints: Checkpoints = None,
    max_time: MaxTime = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Experiment with lr, clip, momentum, ..."),
    ] = None,
    skip_batch: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Experiment without this batch.")
    ] = None,
    allow_write: AllowWrite = None,
    allow_connect: AllowConnect = None,
    allow_network: AllowNetwork = False,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Replay a recorded run: find the onset, and the op that first went non-finite."""
    from nanhunt.hunt.own_experiment import parse_change, try_own
    from nanhunt.replay.engine import Replay
    from nanhunt.replay.request import Request
    from nanhunt.report import outputs
    from nanhunt.report.diagnosis.document import replay_document
    from nanhunt.report.diagnosis.hunt import outcome_document, print_experiment
    from nanhunt.report.diagnosis.replay import print_replay
    from nanhunt.report.strict_json import print_json
    from nanhunt.report.terminal import notice, progress
    from nanhunt.runs.store import find_run, store_folder

    outputs.check({outputs.HTML: html})
    request = Request(
        from_batch,
        to_batch,
        device,
        checkpoints,
        deadline(max_time),
        rank=rank,
        skip=tuple(skip_batch or ()),
    )
    change = parse_change(settings or [], skip_batch or [])
    recorded, outcome = find_run(store_folder(), run, seed), None
    with (
        sandbox_for(allow_write, allow_network, allow_connect) as sandbox,
        progress() as show,
    ):
        replayer = Replay(recorded, request, sandbox, show, notice)
        found = replayer.diagnose()
        if change.label:
            outcome = try_own(found, replayer.restarts, request, change, sandbox, show)
    found.held_back = sandbox.held_back
    if html:
        from nanhunt.report.diagnosis.page import diagnosis_page

        outputs.write(html, diagnosis_page(found, own=[outcome] if outcome else []))
    if as_json:
        experiment = outcome and outcome_document(found, outcome)
        print_json(replay_document(found) | {"experiment": experiment})
    elif outcome:
        print_experiment(found, outcome)
    else:
        print_replay(found)
    raise typer.Exit(found.exit_status)
