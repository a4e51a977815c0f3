"""The machinery of `make ggml-catch-rate`, on a small file in place of llama.cpp."""

import os
import subprocess
from pathlib import Path

import pytest

import bench.ggml_mutants
from bench.ggml_mutants import mutants
from bench.ggml_mutants.build import KEEP_COMPILED_LINES
from bench.ggml_mutants.code_paths import CodePath
from bench.ggml_mutants.rules import places_in
from bench.ggml_mutants.source import compiled_lines, functions_of
from bench.ggml_mutants.switches import with_switches

SOURCE = b"""\
#include <assert.h>
#include <stdio.h>
static int offset(int i1, int i2) {
    assert(i1 < 100);
    #ifdef ANOTHER_CPU
    return i1 - i2;
    #else
    if (i1 < 5) goto done;
    i1 = i1*7 + i2*13;
    #endif
done:
    return i1;
}
int main(void) { printf("%d %d %d", offset(4, 3), offset(5, 2), offset(9, 11)); }
"""


@pytest.fixture
def function(tmp_path):
    (tmp_path / "op.c").write_bytes(SOURCE)
    preprocessed = subprocess.check_output(["gcc", *KEEP_COMPILED_LINES, tmp_path / "op.c"], text=True)
    return next(functions_of("op.c", compiled_lines(preprocessed, tmp_path.resolve())["op.c"]))


def compiled(path, source):
    switch = Path(bench.ggml_mutants.__file__).with_name("switch.h")
    subprocess.run(["gcc", "-include", switch, "-x", "c", "-", "-o", path], input=source, check=True)
    return path


def output(program, mutant=""):
    return subprocess.check_output([program], env={**os.environ, "WITH_MUTANT": mutant})


def test_assertions_and_lines_that_are_not_compiled_have_no_places(function):
    assert {place.row + 1 for place in places_in(function)} == {8, 9, 12}


def test_each_switch_does_what_its_edit_alone_does(function, tmp_path, monkeypatch):
    monkeypatch.setattr(mutants, "SET_SIZE", 3)
    drawn = mutants.draw([CodePath(op, "", [function]) for op in "XYZ"], seed=0, rejected=set())
    program = compiled(tmp_path / "all", with_switches("op.c", SOURCE, drawn))

    assert len({(mutant.line, mutant.column) for mutant in drawn}) == 6
    assert output(program) == b"4 61 206"
    for mutant in drawn:
        lines = SOURCE.decode().split("\n")
        line = lines[mutant.line - 1]
        lines[mutant.line - 1] = line[: mutant.column - 1] + line[mutant.column - 1 :].replace(
            mutant.old, mutant.new, 1
        )
        assert output(program, mutant.name) == output(compiled(tmp_path / "one", "\n".join(lines).encode()))
    assert len({output(program, mutant.name) for mutant in drawn}) > 3
