"""Uses parity as a program written against release 0.1.0 does."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import BytesIO, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

DATA = Path(__file__).with_name("data")
ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"


def run_module(module, *arguments):
    """`python -m MODULE`, in this process to save its start. Gives the exit status and all that it printed."""
    spec = find_spec(module)
    if spec.submodule_search_locations:
        spec = find_spec(f"{module}.__main__")
    # runpy cannot use the loader with which pytest imports a plugin's package.
    code = compile(Path(spec.origin).read_text(), spec.origin, "exec")
    printed, status = TextIOWrapper(BytesIO(), "utf-8", write_through=True), 0
    with patch.object(sys, "argv", [module, *map(str, arguments)]), redirect_stdout(printed), redirect_stderr(printed):
        try:
            exec(code, {"__name__": "__main__", "__package__": spec.parent, "__file__": spec.origin})
        except SystemExit as ended:
            status = ended.code or 0
    return status, printed.buffer.getvalue().decode()


def json_of(*arguments, status=0):
    with TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        got, printed = run_module("parity", *arguments, "--json", path)
        assert got == status, printed
        return json.loads(path.read_text())


def released(name):
    return json.loads((DATA / f"{name}.json").read_text())
