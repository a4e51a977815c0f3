"""Runs the commands of docs/tutorial.md, as they stand on the page."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
COMMAND = re.compile(r".*<<'END'\n(?s:.*?)^END$|.+", re.MULTILINE)
VERDICTS = {
    "exact": {"dequantize_q4_0", "dequantize_q4k", "dot_q8_0", "matmul_q4_0"},
    "rounding": {"dot_q8_0_unrolled", "gemv_q4_0", "quantize_q8k"},
    "approximate": {"gemv_q4_0_f32"},
    "wrong": {"dot_q4_0", "dot_q4_1", "unpack_q5_0"},
    "crashed": {"gemm_q8_0"},
}


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The folder afterwards, and all that was printed. A command must succeed unless its comment says otherwise."""
    folder, printed = tmp_path_factory.mktemp("tutorial"), ""
    shutil.copy(ROOT / "examples" / "tiny.c", folder)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in COMMAND.findall(blocks("sh")):
        done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        statuses = {"exits 1": (1,), "crashes": (-11, 139)}.get(command.partition("   # ")[2], (0,))
        assert done.returncode in statuses, (command, done.stdout, done.stderr)
        assert "Traceback" not in done.stderr
        printed += done.stdout
    return folder, printed


def test_each_kernel_gets_its_verdict_and_a_cause(followed):
    results = json.loads((followed[0] / "report.json").read_text())["results"]
    assert {verdict: {it["kernel"] for it in results if it["verdict"] == verdict} for verdict in VERDICTS} == VERDICTS
    assert [it["kernel"] for it in results if it["verdict"] != "exact" and not it["cause"]] == []
    assert "3 passed" in followed[1]


def test_the_page_shows_what_is_printed(followed):
    """By the start of each line; the figures after it depend on the machine."""
    starts = {tuple(line.split()[:2]) for line in followed[1].splitlines()}
    shown = [tuple(line.split()[:2]) for line in blocks("text").splitlines() if line.lstrip()[:1].isalpha()]
    assert len(shown) > 12
    assert [start for start in shown if start not in starts] == []
