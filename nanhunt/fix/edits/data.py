"""Leave the guilty samples out of the dataset."""

import ast
from collections.abc import Iterable, Iterator

from nanhunt.fix.edits.editor import editor
from nanhunt.fix.project import Draft, Project
from nanhunt.fix.source import Edit, SourceFile, keyword, name_of
from nanhunt.model.frame import Source as Sample
from nanhunt.model.interventions.data import DropSamples


@editor.register
def leave_out_samples(change: DropSamples, project: Project) -> Iterator[Draft]:
    return leaving_out(project, change.samples)


def leaving_out(project: Project, samples: Iterable[Sample]) -> Iterator[Draft]:
    """A draft for each dataset that the script hands to a loader or a trainer."""
    if not (indices := sorted(_indices_in_loader(project, set(samples)))):
        return
    for source in project.sources:
        for call in source.nodes(ast.Call):
            dataset = keyword(call, "train_dataset")
            if name_of(call).endswith("DataLoader"):
                dataset = call.args[0] if call.args else keyword(call, "dataset")
            if dataset:
                yield Draft(_subset(source, dataset, indices) + source.importing_torch())


def _indices_in_loader(project: Project, samples: set[Sample]) -> set[int]:
    case, found = project.case, set()
    for batch in case.kept:
        if case.onset <= batch <= case.horizon:
            for fetch in case.frame(batch).data_fetches:
                indices = fetch.indices or []
                sources = fetch.sources or map(Sample, indices)
                found |= {n for n, each in zip(indices, sources, strict=False) if each in samples}
    return found


def _subset(source: SourceFile, dataset: ast.expr, indices: list[int]) -> list[Edit]:
    """The script's own name keeps the whole dataset, since a loop may come here again."""
    name, kept, lines = source.code(dataset), _unused(source, "kept"), []
    # A sampler must see the shorter dataset too.
    samplers = (each for each in source.nodes(ast.Call) if name_of(each).endswith("Sampler"))
    uses = [dataset, *(a for each in samplers for a in each.args[:1] if source.code(a) == name)]
    if not isinstance(dataset, ast.Name | ast.Attribute):
        name = _unused(source, "dataset")
        lines.append(f"{name} = {source.code(dataset)}")
    test = f"i != {indices[0]}" if len(indices) == 1 else f"i not in {tuple(indices)}"
    lines.append(
        f"{kept} = torch.utils.data.Subset({name}, [i for i in range(len({name})) if {test}])"
    )
    first = source.statement(min(use.lineno for use in uses))
    assert first is not None
    return [source.before(first, *lines), *(source.replacing(use, kept) for use in uses)]


def _unused(source: SourceFile, name: str) -> str:
    while name in {each.id for each in source.nodes(ast.Name)}:
        name += "_"
    return name
