"""What makes the command start quickly must leave no trace in what it runs."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import gc, os, sys
from parity.cli import main
try:
    main()
finally:
    unused = {"parity.cli.bench", "parity.report.html", "parity.report.junit"}
    print(gc.isenabled(), os.environ.get("OPENBLAS_NUM_THREADS"), sorted(unused & set(sys.modules)))
"""


@pytest.mark.parametrize("threads", [None, "2"])
def test_a_command_imports_no_other_and_restores_the_settings(threads):
    settings = {**os.environ, "OPENBLAS_NUM_THREADS": threads}
    environment = {name: value for name, value in settings.items() if value is not None}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, "check", "--help"], env=environment, text=True)
    assert printed.startswith("Usage: parity check")
    assert printed.splitlines()[-1] == f"True {threads} []"
