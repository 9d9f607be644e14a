"""The safe form of an op, on its own line."""

import ast
from collections.abc import Iterator

from nanhunt.fix.edits.editor import editor
from nanhunt.fix.project import Draft, Project
from nanhunt.fix.source import Edit, SourceFile, calls, name_of
from nanhunt.model.interventions.ops import NormaliseAttention, SafeOp
from nanhunt.model.safe_forms import names_of
from nanhunt.model.trace import Line

_MODULES = {"torch", "F", "functional", "linalg", "special", "np", "numpy"}


@editor.register
def write_safe_form(change: SafeOp, project: Project) -> Iterator[Draft]:
    site, form = change.site, change.form
    option, _, value = form.code.partition("=")
    # NumPy has another name for it.
    code = form.code if site.op.startswith("aten") else form.code.replace("clamp", "clip")
    for source, line in project.at(Line(site.file, site.line)):
        made = list(calls(source, *names_of(site.name), line=line))
        if site.name == "log":
            edits = [edit for call in made for edit in _as_log_softmax(source, call)]
            yield Draft(edits, label="use log_softmax")
        if form.target == "option":
            yield Draft([source.setting(call, option, value) for call in made])
            continue
        targets: list[ast.expr] = list(made)
        if form.target != "result":
            targets = [_divisor(call) if site.name == "div" else _operand(call) for call in made]
            targets += _operator_operands(source, line, site.name)
        yield Draft([edit for target in targets for edit in _written(source, target, code)])
    if form.target == "option":
        # A loss that is a module gets its options where it is made.
        places = project.calls(*(name for name in names_of(site.name) if name[0].isupper()))
        yield Draft([source.setting(call, option, value) for source, call in places])


def _written(source: SourceFile, target: ast.expr, code: str) -> list[Edit]:
    if code.startswith("{x}."):
        return source.calling(target, code.removeprefix("{x}."))
    return [source.replacing(target, code.format(x=source.bracketed(target)))]


def _divisor(call: ast.Call) -> ast.expr:
    return call.args[-1] if call.args else call


@editor.register
def normalise_attention(change: NormaliseAttention, project: Project) -> Iterator[Draft]:
    for source in project.sources:
        pairs = [call.args[:2] for call in calls(source, "scaled_dot_product_attention")]
        for product in source.nodes(ast.BinOp):
            if isinstance(product.op, ast.MatMult) and name_of(product.right) in (
                "transpose",
                "mT",
            ):
                pairs.append([product.left, _operand(product.right)])
        names = [node for pair in pairs for node in pair if isinstance(node, ast.Name)]
        edits = [source.replacing(n, f"torch.layer_norm({n.id}, {n.id}.shape[-1:])") for n in names]
        yield Draft(edits and edits + source.importing_torch())


def _operand(node: ast.expr) -> ast.expr:
    """The `x` of `x.log()`, of `torch.log(x)` and of `x.mT`."""
    called = node.func if isinstance(node, ast.Call) else node
    if isinstance(called, ast.Attribute) and name_of(called.value) not in _MODULES:
        return called.value
    return node.args[0] if isinstance(node, ast.Call) and node.args else node


def _operator_operands(source: SourceFile, line: int, op: str) -> list[ast.expr]:
    found = []
    for node in source.nodes(ast.BinOp, ast.AugAssign, line=line):
        match node:
            case (
                ast.BinOp(op=ast.Div(), right=divisor) | ast.AugAssign(op=ast.Div(), value=divisor)
            ):
                if op in ("div", "reciprocal"):
                    found.append(divisor)
            case ast.BinOp(op=ast.Pow(), left=base) if op == "pow":
                found.append(base)
    return [n for n in found if not isinstance(n, ast.Constant) and name_of(n) != "len"]


def _as_log_softmax(source: SourceFile, log: ast.Call) -> list[Edit]:
    if not (isinstance(inner := _operand(log), ast.Call) and name_of(inner) == "softmax"):
        return []
    function, whole = source.code(inner.func), source.code(inner)
    renamed = function.removesuffix("softmax") + "log_softmax"
    return [source.replacing(log, renamed + whole.removeprefix(function))]
