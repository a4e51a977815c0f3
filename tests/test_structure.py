"""Limits that keep the code readable: no class grows too large, and no import cycle hides."""

import ast
import inspect
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
MAX_MEMBERS = 30
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "parity").rglob("*.py")
}


def members(cls):
    """The fields, constants and methods that our code gives a class, with the inherited and the private ones."""
    names = set()
    for base in cls.__mro__:
        if base.__module__ in MODULES:
            names |= {*vars(base), *inspect.get_annotations(base)}
    return {name for name in names if not name.startswith(("__", "_abc_"))}


def test_no_class_has_too_many_members():
    counts = {}
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                counts[f"{module}.{node.name}"] = len(members(getattr(import_module(module), node.name)))
    assert counts["parity.ops.rms_norm.RmsNorm"] >= counts["parity.ops.base.op.Op"] > 10
    assert {name: count for name, count in counts.items() if count > MAX_MEMBERS} == {}


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too. A CycleError names the modules of a cycle."""
    graph = grimp.build_graph("parity", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("parity.errors") < order.index("parity.api")
