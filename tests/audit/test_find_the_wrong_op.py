"""Runs the commands of docs/find-the-wrong-op.md, as they stand on the page."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "find-the-wrong-op.md").read_text()


def lines_of(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)).splitlines()


def words(line):
    """Its figures depend on the machine."""
    return re.sub(r"-?\d+\.\d+(e-\d+)?|\de-\d+", "", line).split()


@pytest.mark.skipif(not find_spec("transformers"), reason="needs the transformers extra")
def test_the_page_shows_what_is_printed(conda_llama, tmp_path):
    for folder in ("fixtures", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["COLUMNS"] = "1000"  # so that no line is wrapped
    commands = [it.replace(" audit ", f" audit --llama {shlex.quote(str(conda_llama))} ") for it in lines_of("sh")]
    runs = [
        subprocess.run(it, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True) for it in commands
    ]
    assert [it.returncode for it in runs] == [0, 1], [it.stderr for it in runs]
    printed = [words(line) for line in runs[-1].stdout.splitlines()]
    shown = [line for line in lines_of("text") if line[:1].isalpha()]
    assert len(shown) > 3
    assert [line for line in shown if words(line) not in printed] == [], runs[-1].stdout
