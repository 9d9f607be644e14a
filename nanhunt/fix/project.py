"""The user's own files and command, and an edit of them that is yet to be tried."""

import ast
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nanhunt.fix.source import Edit, SourceFile, calls, name_of
from nanhunt.hunt.case import Case
from nanhunt.model.recording import Process
from nanhunt.model.trace import Line, Origin, PathStep
from nanhunt.paths import is_under
from nanhunt.replay.diagnosis import Diagnosis

CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".sh")


@dataclass(frozen=True)
class Draft:
    edits: Sequence[Edit] = ()
    command: Sequence[str] = ()
    # Where it does something else than the experiment that suggested it.
    label: str = ""


@dataclass
class Project:
    """Only files under the run's directory, so no installed library is ever edited."""

    case: Case
    process: Process
    command: list[str]
    directory: str

    @classmethod
    def of(cls, found: Diagnosis) -> "Project":
        manifest = found.run.manifest
        directory = os.path.realpath(manifest.directory)
        return cls(Case.of(found), found.track.process, manifest.command or [], directory)

    @cached_property
    def sources(self) -> list[SourceFile]:
        return self._read(list(self.process.sources))

    @cached_property
    def configurations(self) -> list[SourceFile]:
        """Those that the command or the source names."""
        words = [word.rpartition("=")[2] for word in self.command]
        words += (str(node.value) for source in self.sources for node in source.nodes(ast.Constant))
        return self._read([word for word in words if word.endswith(CONFIGURATIONS)])

    def at(self, place: Line | Origin | PathStep | None) -> Iterator[tuple[SourceFile, int]]:
        """Nothing, if the place is not in the user's files."""
        if place and place.file and place.line:
            path = os.path.realpath(os.path.join(self.directory, place.file))
            yield from ((source, place.line) for source in self.sources if source.path == path)

    def line(self, event: str) -> Iterator[tuple[SourceFile, int]]:
        return self.at(self.process.lines.get(event))

    def calls(self, *names: str) -> Iterator[tuple[SourceFile, ast.Call]]:
        return ((source, call) for source in self.sources for call in calls(source, *names))

    def steps(self) -> Iterator[tuple[SourceFile, ast.stmt, ast.Call]]:
        """The statement that updates the weights, with its call of `step`."""
        for source, line in self.line("step"):
            if statement := source.statement(line):
                yield from ((source, statement, call) for call in calls(source, "step", line=line))

    def model(self) -> Iterator[tuple[SourceFile, ast.stmt, str]]:
        """The statement that makes the optimizer, with the model whose parameters it gets."""
        for source, line in self.line("optimizer"):
            for call in source.nodes(ast.Call, line=line):
                is_method = isinstance(call.func, ast.Attribute) and name_of(call) == "parameters"
                if is_method and (statement := source.statement(line)):
                    yield source, statement, source.code(call.func.value)  # type: ignore[attr-defined]

    def _read(self, names: list[str]) -> list[SourceFile]:
        paths = dict.fromkeys(os.path.realpath(os.path.join(self.directory, n)) for n in names)
        own = (path for path in paths if is_under(path, self.directory) and os.path.isfile(path))
        return [SourceFile(path, Path(path).read_bytes()) for path in own]
