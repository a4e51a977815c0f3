"""Adding an op takes no edit outside parity/ops, because only init's optional table of C names lists the ops."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

from parity.ops import OPS

PACKAGE = Path(__file__).parents[1] / "parity"
ALLOWED = ("ops", "nodes", "api.py", "kernels.py", "fixtures_maker", "init/op_names.py")
# These read a checkpoint's settings, some of which are spelled like an op: a pooling of "mean", a gate of "sigmoid".
ALLOWED += ("jobs/verify/keys.py", "jobs/verify/original.py")
OP_MODULES = tuple(".".join(kind.__module__.split(".")[:3]) + "." for kind in OPS.values())


def ops_named(source, package):
    for node in ast.walk(ast.parse(source)):
        imported = []
        if isinstance(node, ast.Constant) and node.value in OPS:
            yield node.lineno, node.value
        elif isinstance(node, ast.Import):
            imported = [it.name for it in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported = [f"{module}.{it.name}" for it in node.names]
        yield from ((node.lineno, name) for name in imported if f"{name}.".startswith(OP_MODULES))


def test_nothing_outside_ops_names_an_op():
    paths = [path for path in PACKAGE.rglob("*.py") if not any(path.is_relative_to(PACKAGE / name) for name in ALLOWED)]
    assert paths
    assert [
        f"{path}:{line}: {name}"
        for path in paths
        for line, name in ops_named(path.read_text(), ".".join(path.parent.relative_to(PACKAGE.parent).parts))
    ] == []


@pytest.mark.parametrize(
    "source",
    [
        "op.name == 'rope'",
        "import parity.ops.rope",
        "from parity.ops import rope",
        "from parity.ops.matmul.orders import sums",
        "from ..ops.rope import Rope",
    ],
)
def test_the_scan_sees(source):
    assert list(ops_named(source, "parity.judge"))
