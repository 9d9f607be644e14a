"""Try edits of the user's files until one cures the run."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nanhunt.fix import edits
from nanhunt.fix.edits import data
from nanhunt.fix.project import Draft, Project
from nanhunt.fix.source import Edit
from nanhunt.fix.verify import Verification, Verifier
from nanhunt.hunt import remedies
from nanhunt.hunt.experiments import Outcome, Patch
from nanhunt.hunt.findings import Findings
from nanhunt.model.interventions.base import SourceEdit
from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.replay.recorded_source import changed_sources
from nanhunt.replay.session import LONG_RERUN_SECONDS, Session
from nanhunt.units import count, duration

logger = logging.getLogger(__name__)
_MOST_DRAFTS, _MOST_OF_A_FIX = 10, 5
# A script that ends within so many seconds is run whole.
_WHOLE_RUN_SECONDS = 30


class PatchSearch:
    def __init__(self, found: Diagnosis, findings: Findings, session: Session) -> None:
        self._found, self._findings, self._session = found, findings, session
        self._sandbox, self._project = session.sandbox, Project.of(found)
        self._verifier = Verifier(found, session)

    def run(self) -> str | None:
        """Put the first verified patch on its fix, which then leads. Otherwise say why not."""
        if changed := changed_sources(self._found.track):
            name = os.path.relpath(changed[0])
            return f"{name} has changed since the recording; `nanhunt verify` tries that."
        if self._session.is_over:
            return "The hunt was stopped before one could be tried."
        tried = 0
        for fix, draft in islice(self._drafts(), _MOST_DRAFTS):
            began, label = time.monotonic(), draft.label or fix.change.label
            self._session.announce(f"trying a patch: {label}.")
            files, diff = self._written(draft)
            tried, result = tried + 1, self._verified(draft, files)
            self._found.cost.seconds += time.monotonic() - began
            logger.info("the patch %s", result.remark or result.verdict)
            if result.survived and not result.learns_less:
                self._adopt(fix, draft, diff, result)
                return None
            if result.interrupted:
                return result.remark
        if tried:
            return (
                f"{count(tried, 'edit')} of the source ran from the start, and none cured the run."
            )
        return "No fix could be written as an edit of your own files."

    def _drafts(self) -> Iterator[tuple[Outcome, Draft]]:
        fixes = [fix for fix in self._findings.fixes if fix.survived is not False]
        # From batch 0 on, this may do what it could not do late in the run.
        if not self._project.case.built_up:
            fixes += [Outcome(change, 0) for change in remedies.safe_form(self._found.origin)]
        seen, later = set(), self._for_later_faults()
        for fix in fixes:
            drafts = filter(self._changes_something, edits.drafts(fix.change, self._project))
            for draft in islice(drafts, _MOST_OF_A_FIX):
                if (key := (*draft.edits, *draft.command)) not in seen:
                    seen.add(key)
                    yield fix, replace(draft, edits=[*draft.edits, *later])

    def _changes_something(self, draft: Draft) -> bool:
        return bool(draft.command or self._written(draft)[1])

    def _for_later_faults(self) -> list[Edit]:
        found: list[Edit] = []
        for origin in (fault.origin for fault in self._findings.later_faults):
            drafts = (
                *data.leaving_out(self._project, origin.dataset_samples),
                *(
                    d
                    for safe in remedies.safe_form(origin)
                    for d in edits.drafts(safe, self._project)
                ),
            )
            found += next((draft.edits for draft in drafts if draft.edits), [])
        return found

    def _written(self, draft: Draft) -> tuple[dict[str, str], bytes]:
        """For each edited file, the one in scratch that holds its new text. And their diff."""
        project, diff = self._project, b""
        files: dict[str, str] = {}
        for source in (*project.sources, *project.configurations):
            if (content := source.edited(draft.edits)) != source.content:
                (copy := self._sandbox.folder / f"patched-{len(files)}").write_bytes(content)
                shutil.copymode(source.path, copy)
                files[source.path] = str(copy)
                diff += source.diff(os.path.relpath(source.path, project.directory), content)
        return files, diff

    def _verified(self, draft: Draft, files: dict[str, str]) -> Verification:
        case = self._project.case
        if (seconds := case.rows[case.failure].time) > LONG_RERUN_SECONDS:
            if result := None if draft.command else self._verifier.by_jump(files):
                return result
            if not self._session.affords(seconds):
                remark = f"Trying it from batch 0 takes over {duration(seconds)}: give --max-time."
                return Verification(None, remark=remark, interrupted=True)
        with self._sandbox.standing_in(files):
            return self._verifier.by_seed(draft.command, _WHOLE_RUN_SECONDS, explain=False)

    def _adopt(self, fix: Outcome, draft: Draft, diff: bytes, result: Verification) -> None:
        fixes, onset = self._findings.fixes, self._project.case.onset
        if draft.label or not fix.survived:
            change = SourceEdit(draft.label, fix.change.line) if draft.label else fix.change
            batches = max(result.batches - 1 - onset, 0)
            fix = Outcome(change, result.first, True, batches)
            fix.loss, fix.trials = result.loss, result.trials
        fix.patch = Patch(diff, list(draft.command) or None, result.first, result.batches - 1)
        fixes[:] = [fix, *(other for other in fixes if other.change != fix.change)]
