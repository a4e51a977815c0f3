"""Which changed source lines no case ran, on two small C++ libraries that are split as ggml's are."""

import os
import pickle
import subprocess
from contextlib import closing

import pytest

from parity.jobs.changed_lines import ChangeCoverage, ChangedLines
from parity.native.process import Crash
from parity.subjects.library import Build, Library

# A line with `1 /* label */` has a 2 there in the changed tree.
SOURCES = {
    "base.c": """
int table;
void fill(void) {
    table = 1; /* init */
}
int unused(int n) {
    return n + 1; /* uncalled */
}
""",
    "macros.h": "#define STEP 1 /* macro */\n",
    "cpu/quants.h": """
extern volatile int sink;
template <int N> static inline void note(int n) {
    if (n == N)
        sink = n * 3 + 1; /* inlined */
    if (n == N + 5)
        sink = n * n + 1; /* inlined, never */
}
""",
    "cpu/ops.cpp": """
#include <cstdlib>
#include <thread>
#include "../macros.h"
#include "quants.h"
volatile int sink;
// 1 /* comment */
extern "C" void work(int n) {
    note<10>(n);
    note<20>(n);
    if (n == 30) {
        sink = STEP + 1; /* before a crash */
        abort();
    }
#ifdef ANOTHER_ISA
    sink = 1; /* left out */
#endif
}
extern "C" void on_threads(int n) {
    std::thread threads[4];
    for (auto &thread : threads) thread = std::thread(work, n);
    for (auto &thread : threads) thread.join();
}
""",
}


def build(tree, value):
    for name, text in SOURCES.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text.replace("1; /*", f"{value}; /*").replace("1 /*", f"{value} /*"))
    flags = ["-O2", "-g", "-shared", "-fPIC"]
    subprocess.run(
        ["cc", *flags, "base.c", "-o", "libggml-base.so", "-Wl,-soname,libggml-base.so"], cwd=tree, check=True
    )
    link = ["-Wl,--no-as-needed", "-L.", "-lggml-base", "-pthread"]
    subprocess.run(["c++", *flags, "cpu/ops.cpp", "-o", "libggml-cpu.so", *link], cwd=tree, check=True)
    return tree / "libggml-cpu.so"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return [build(tmp_path_factory.mktemp("tree"), value) for value in (1, 2)]


def labels(files):
    return {
        SOURCES[file.file].splitlines()[number - 1].partition("/* ")[2].removesuffix(" */")
        for file in files
        for first, last in file.lines
        for number in range(first, last + 1)
    }


def call(path, watches, function, argument=0):
    """Calls in a new worker, with a copy of the watches such as another process would get."""
    with closing(Library(Build("cpu", path, ran="native"))) as library:
        library.line_watches = pickle.loads(pickle.dumps(watches))
        library.worker.call(library.address(function), argument)


def test_the_lines_of_all_workers_and_threads_are_merged(builds):
    with ChangeCoverage(*builds) as coverage:
        call(builds[1], coverage.watches, "fill")
        assert labels(coverage.result().ran) == {"init"}
        call(builds[1], coverage.watches, "on_threads", 20)
        with pytest.raises(Crash):
            call(builds[1], coverage.watches, "work", 30)
        lines = coverage.result()
    assert labels(lines.ran) == {"init", "inlined", "before a crash"}
    assert labels(lines.never_ran) == {"uncalled", "inlined, never"}
    assert labels(lines.without_code) == {"macro", "left out"}


def result_of(base, changed):
    with ChangeCoverage(base, changed) as coverage:
        return coverage.result()


def test_nothing_is_claimed_where_it_cannot_be_known(builds, tmp_path):
    base, changed = builds
    assert result_of(base, changed).why_unknown  # no worker was watched
    assert result_of(changed, changed).why_unknown  # one source tree
    same = build(tmp_path, 1)
    assert result_of(base, same) == ChangedLines()
    source = tmp_path / "base.c"
    source.write_text(SOURCES["base.c"] + "// edited after the build\n")
    os.utime(source, (0, same.stat().st_mtime + 10))
    assert result_of(base, same).why_unknown
    source.unlink()
    assert result_of(base, same).why_unknown
    subprocess.run(["strip", "--strip-debug", same], check=True)
    assert result_of(same, changed).why_unknown
