"""The rate or another setting of the optimizer, at the place where its value is written."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from nanhunt.fix.edits.editor import editor
from nanhunt.fix.project import CONFIGURATIONS, Draft, Project
from nanhunt.fix.source import Edit, SourceFile, calls, keyword, name_of, number_in
from nanhunt.model.interventions.updates import CapRate, LowerRate, ScaleRate, SetHyperparameter

# An experiment begins near the onset. From batch 0 on, the rate may have to be lower still.
_FURTHER = (1, 0.3, 0.1)
_RATES = ("lr", "learning_rate", "max_lr")
_NUMBER = r"\d*\.?\d+(?:[eE][-+]?\d+)?"
_DEEPEST = 3
Rule = Callable[[float], float]


@editor.register
def scale_rate(change: ScaleRate, project: Project) -> Iterator[Draft]:
    return _lowering_the_rate(project, change, change.factor)


@editor.register
def cap_rate(change: CapRate, project: Project) -> Iterator[Draft]:
    for source in project.sources:
        schedulers = (call for call in source.nodes(ast.Call) if name_of(call).endswith("LR"))
        for gamma in filter(None, (keyword(call, "gamma") for call in schedulers)):
            for draft in _where_written(project, source, gamma, lambda value: min(value, 1)):
                yield replace(draft, label="let the scheduler no longer raise the rate")
    if peak := _peak_rate(project):
        yield from _lowering_the_rate(project, change, change.limit / peak)


def _lowering_the_rate(project: Project, change: LowerRate, factor: float) -> Iterator[Draft]:
    for further in _FURTHER:
        scale = factor * further
        is_as_tested = isinstance(change, ScaleRate) and further == 1
        label = "" if is_as_tested else f"lower the rate to {scale:.2g} times"
        for draft in _scaling_the_rate(project, scale, _peak_rate(project), change.only):
            yield replace(draft, label=label)


def _peak_rate(project: Project) -> float:
    return max((row.lr for row in project.case.rows if row.lr), default=0)


@editor.register
def set_hyperparameter(change: SetHyperparameter, project: Project) -> Iterator[Draft]:
    name, value = change.name, change.value
    for source, line in project.line("optimizer"):
        for call in source.nodes(ast.Call, line=line):
            if given := keyword(call, name):
                yield from _where_written(project, source, given, lambda _: value)
            if keyword(call, "lr") or any(name_of(each) == "parameters" for each in call.args):
                yield Draft([source.setting(call, name, _shown(value))])


def _scaling_the_rate(
    project: Project, factor: float, peak: float, only: str | None
) -> Iterator[Draft]:
    def rule(value: float) -> float:
        return value * factor

    uses = [
        (source, each.value)
        for source in project.sources
        for each in source.nodes(ast.keyword)
        if each.arg in _RATES and (not only or _is_assigned_to(source, each.lineno, only))
    ]
    for source, line in [] if uses else project.line("optimizer"):
        made = (call for call in source.nodes(ast.Call, line=line) if len(call.args) > 1)
        uses += [(source, call.args[1]) for call in made]
    found = [
        draft for source, node in uses for draft in _where_written(project, source, node, rule)
    ]
    # A schedule that was written by hand names its own peak, and may ignore the optimizer's rate.
    peaks = [
        Draft([source.replacing(node, _shown(rule(value)))])
        for source in ([] if only else project.sources)
        for node in _feeding_the_schedule(source)
        if (value := number_in(node)) and math.isclose(value, peak, rel_tol=0.01)
    ]
    is_overridden = any(d.command or d.edits[0].path.endswith(CONFIGURATIONS) for d in found)
    found = found if is_overridden else [*peaks, *found]
    yield from found
    for source, node in [] if found else uses:
        yield Draft([source.replacing(node, f"{_shown(factor)} * ({source.code(node)})")])


def _feeding_the_schedule(source: SourceFile) -> list[ast.expr]:
    """The values of all names from which the script computes what it writes to `group["lr"]`."""
    writes = (each for each in source.nodes(ast.Assign) if name_of(each.targets[0]) == "lr")
    pending: list[ast.AST] = [each.value for each in writes]
    functions = {each.name: each for each in source.nodes(ast.FunctionDef)}
    names: set[str] = set()
    values: list[ast.expr] = []
    while pending:
        used = {node.id for node in ast.walk(pending.pop()) if isinstance(node, ast.Name)}
        for name in sorted(used - names):
            names.add(name)
            bound = list(_bound(source, name))
            values += bound
            pending += [*bound, functions[name]] if name in functions else bound
    return values


def _is_assigned_to(source: SourceFile, line: int, name: str) -> bool:
    statement = source.statement(line)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return name.rpartition(".")[2] in map(name_of, targets)


def _where_written(
    project: Project, source: SourceFile, node: ast.expr, rule: Rule, depth: int = 0
) -> list[Draft]:
    """Follow a name to its number. The command overrides a file, and a file the source."""
    if (value := number_in(node)) is not None:
        return [Draft([source.replacing(node, _shown(rule(value)))])]
    if not (name := name_of(node)) or isinstance(node, ast.Call) or depth == _DEEPEST:
        return []
    own = [source] if isinstance(node, ast.Name) and any(_bound(source, name)) else project.sources
    return (
        _in_command(project, name, rule)
        or _in_configurations(project, name, rule)
        or [
            draft
            for other in own
            for bound in _bound(other, name)
            for draft in _where_written(project, other, bound, rule, depth + 1)
        ]
    )


def _in_command(project: Project, name: str, rule: Rule) -> list[Draft]:
    """Also inside one word, as for `bash -c`."""
    pattern = rf"((?<![^\0\s.])(?:--)?{_spellings(name)}[=\0 ])({_NUMBER})(?![^\0\s])"
    before = "\0".join(project.command)
    after = re.sub(pattern, lambda found: found[1] + _shown(rule(float(found[2]))), before)
    return [] if after == before else [Draft(command=after.split("\0"))]


def _in_configurations(project: Project, name: str, rule: Rule) -> list[Draft]:
    pattern = rf"""(?<!\w){_spellings(name)}["']?(?:\s*[:=]\s*| )({_NUMBER})(?![\w.])"""
    return [
        Draft([Edit(source.path, *found.span(1), _shown(rule(float(found[1])), plain=True))])
        for source in project.configurations
        for found in re.finditer(pattern, source.text)
    ]


def _spellings(name: str) -> str:
    return "[-_]".join(map(re.escape, name.split("_")))


def _bound(source: SourceFile, name: str) -> Iterator[ast.expr]:
    """What the name gets from an assignment, a dict, a parameter's default or an option's."""
    for node in ast.walk(source.tree):
        pairs: list[tuple[str, ast.expr | None]] = []
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                pairs = list(zip(map(name_of, names), values, strict=False))
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=value)
            ):
                pairs = [(name_of(target), value)]
            case ast.Dict(keys=keys, values=values):
                words = (str(key.value) if isinstance(key, ast.Constant) else "" for key in keys)
                pairs = list(zip(words, values, strict=True))
            case ast.arguments(args=names_, defaults=values):
                pairs = list(zip((a.arg for a in names_[::-1]), values[::-1], strict=False))
        yield from (value for word, value in pairs if word == name and value)
    for call in calls(source, "add_argument", "option"):
        flags = (str(each.value) for each in call.args if isinstance(each, ast.Constant))
        if name in (flag.lstrip("-").replace("-", "_") for flag in flags):
            yield from filter(None, [keyword(call, "default")])


def _shown(value: float, *, plain: bool = False) -> str:
    """`plain`: with a point, without which YAML takes 1e-05 for a string."""
    text = repr(float(f"{value:.2g}"))
    return text.replace("e", ".0e") if plain and "." not in text else text
