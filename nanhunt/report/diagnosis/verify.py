"""What became of a recorded failure after an edit."""

from dataclasses import asdict

from nanhunt.fix.verify import Verification
from nanhunt.model.codec import Json
from nanhunt.model.terms import Route
from nanhunt.redaction import command_line
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.report.diagnosis import held_back, replay, sentences
from nanhunt.report.diagnosis.document import onset_document, origin_document
from nanhunt.report.terminal import Page
from nanhunt.units import number

_HEADLINES = {
    True: ("The run now survives its failure.", "bold green"),
    False: ("The run still fails.", "bold red"),
    None: ("The edit could not be verified.", "bold yellow"),
}
_SAMENESS = {True: "That is the same fault as before.", False: "That is another fault than before."}


def verify_document(failure: Diagnosis, result: Verification) -> Json:
    found = result.found
    broke = found is not None and found.failing is not None
    return {
        "survived": result.survived,
        "batches": result.batches - result.first,
        "loss": result.loss,
        "route": result.route,
        "from_batch": result.first,
        "verdict": result.verdict,
        "onset": found and onset_document(found),
        "origin": origin_document(found, found.origin) if found and broke else None,
        "same_fault": result.same_fault,
        "trials": result.trials and asdict(result.trials),
        "run": failure.run.name,
        "held_back": held_back.document(failure.held_back),
        "notes": list(filter(None, [result.remark, *result.notes])),
    }


def print_verification(failure: Diagnosis, result: Verification, command: list[str]) -> None:
    page = Page()
    page.say(*_HEADLINES[result.survived])
    if result.found:
        for sentence in (sentences.headline(result.found), *sentences.story(result.found)):
            page.say(sentence)
    if result.same_fault is not None:
        page.say(_SAMENESS[result.same_fault])
    for line in result.remark.splitlines():
        page.say(line)
    page.say(f"As recorded: {sentences.headline(failure)}")
    if result.batches and not result.found:
        start = "the seed" if result.route == Route.SEED else f"the state at batch {result.first}"
        loss = number(result.loss)
        page.say(f"It ran from {start} to batch {result.batches - 1}, at a loss of {loss}.")
    for note in (*result.notes, *held_back.sentences(failure.held_back)):
        page.say(note)
    words = command_line(command or failure.run.manifest.command or [])
    if result.survived:
        replay.print_next(page, "To train for real:", f"nanhunt record -- {words}")
    elif result.found:
        replay.print_next(page, "To find the cause of what is left:", f"nanhunt hunt -- {words}")
