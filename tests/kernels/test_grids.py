"""The grids of the IQ types are generated, and the committed file is current."""

import subprocess
import sys
from pathlib import Path

KERNELS = Path(__file__).parents[2] / "kernels_c"


def test_the_grids_are_what_the_script_prints():
    printed = subprocess.run([sys.executable, KERNELS / "scripts/grids.py"], capture_output=True, text=True, check=True)
    assert printed.stdout == (KERNELS / "common/grids.c").read_text()
