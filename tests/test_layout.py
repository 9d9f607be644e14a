"""Imports point one way, as docs/architecture.md lists the packages."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from nanhunt.model.terms import CauseKind

PACKAGE = Path(__file__).parent.parent / "nanhunt"
TOP_DOWN = (
    *(
        "__main__",
        "__init__",
        "cli",
        "demo",
        "watching",
        "report",
        "fix",
        "hunt",
        "replay",
        "record",
    ),
    *("probe", "audit", "timeline", "logs", "runs", "checkpoints", "tensors", "sandbox", "boot"),
    *("model", "redaction", "paths", "atomic", "text", "units", "errors"),
)
# The reproducer is copied out and run by itself; the others import torch only when asked to.
TORCH_OUTSIDE_THE_PROBE = {"hunt/reproducer.py", "runs/tensor_files.py", "audit/torchrun_ranks.py"}


def imports(also_for_types=True):
    for path in sorted(PACKAGE.rglob("*.py")):
        file = path.relative_to(PACKAGE)
        tree = ast.parse(path.read_text())
        if not also_for_types:
            tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield file, file.parts[0].removesuffix(".py"), (prefix + alias.name).split(".")


def test_imports_point_down():
    upward = [
        (str(file), name[1])
        for file, owner, name in imports()
        if name[0] == "nanhunt"
        and name[1:] != ["__version__"]
        and TOP_DOWN.index(name[1]) < TOP_DOWN.index(owner)
    ]
    assert upward == []


def test_only_the_probe_and_the_demo_import_torch():
    users = {
        str(f)
        for f, owner, name in imports()
        if name[0] == "torch" and owner not in ("probe", "demo")
    }
    assert users == TORCH_OUTSIDE_THE_PROBE


def test_no_module_imports_itself_in_a_circle():
    files = {".".join(("nanhunt", *file.with_suffix("").parts)): file for file, _, _ in imports()}
    needs = {module: set() for module in files}
    for file, _, name in imports(also_for_types=False):
        module = ".".join(("nanhunt", *file.with_suffix("").parts))
        needs[module] |= {".".join(name), ".".join(name[:-1])} & files.keys()
    assert len(list(TopologicalSorter(needs).static_order())) > 200


def test_the_search_names_no_cause():
    source = (PACKAGE / "hunt" / "search.py").read_text()
    assert [kind for kind in CauseKind if f'"{kind}"' in source or kind.name in source] == []
