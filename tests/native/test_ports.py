"""Users' libraries for i8mm, SVE, RISC-V and WebAssembly, in their real instructions."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.errors import ParityError
from parity.native import targets
from parity.native.process import Crash, OutOfAddresses, Worker
from parity.native.targets import HOST_ARCH, Unavailable, all_rows, build_labels, compiler_packages, in_wasmtime
from parity.subjects.lineup import find_lineup
from tests.native.test_conventions import FAULTY, MANIFEST, SOUND
from tests.native.test_conventions import SOURCE as CONVENTIONS

HERE = Path(__file__).parent
DOT = '{ w = "Q8_0", x = "Q8_0", args = "w, x, k" }'
FLAGS = {
    "neon-i8mm": "-march=armv8.2-a+i8mm",
    "sve": "-march=armv8.2-a+sve",
    "rv64gcv": "-march=rv64gcv",
    "wasm": "-msimd128",
}
AS_MODULE = ("--target=wasm32-wasi", "-mexec-model=reactor", "-Wl,--export-all")


@pytest.fixture(scope="module")
def build_for(build_library, tmp_path_factory):
    def build_module(source, *flags):
        pytest.importorskip("wasmtime")
        folder = tmp_path_factory.mktemp("module")
        command = ["clang", *AS_MODULE, "-O1", "-ffp-contract=off", f"-I{HERE}", "-o", folder / "mine.wasm", "-xc"]
        if not shutil.which("clang") or subprocess.run([*command, "-"], input=b"#include <math.h>\n").returncode:
            pytest.skip(f"needs {', '.join(compiler_packages('wasm32'))}")
        text = source.read_text() if isinstance(source, Path) else source
        subprocess.run([*command, "-", *flags], input=text, text=True, check=True)
        return folder / "mine.wasm"

    def build(label, source, *flags):
        if label == "wasm":
            return build_module(source, FLAGS[label], *flags)
        row = all_rows()[build_labels(label)[0]]
        try:
            compiler = row.runtime().compiler
        except Unavailable as why:
            pytest.skip(str(why))
        return build_library(source, FLAGS[label], *flags, compiler=compiler)

    return build


def check(tmp_path, entries, library, **options):
    (tmp_path / "kernels.toml").write_text("\n".join(["[matmul]", *entries]))
    return parity.check(kernels=tmp_path / "kernels.toml", lib=library, **{"select": "one-block or blocks-3"} | options)


@pytest.mark.parametrize(
    ("label", "faulty"),
    [
        ("neon-i8mm", {"neon-i8mm": "wrong"}),
        ("sve", {"sve-128": "exact", "sve-256": "wrong"}),
        ("rv64gcv", {"rv64gcv-128": "wrong", "rv64gcv-256": "exact"}),
        ("wasm", {"wasm": "wrong"}),
    ],
)
def test_a_planted_fault_is_convicted_and_its_twin_passes(build_for, tmp_path, label, faulty):
    library = build_for(label, HERE / "ports.c")
    report = check(tmp_path, [f"{name} = {DOT}" for name in ("sound", "faulty")], f"{label}={library}")
    assert {it.build: it.verdict for it in report.results if it.kernel == "faulty"} == faulty
    assert {it.build: it.verdict for it in report.results if it.kernel == "sound"} == dict.fromkeys(faulty, "exact")
    if HOST_ARCH == "x86_64":
        assert {it.ran for it in report.results} == {"wasmtime" if label == "wasm" else "qemu"}


@pytest.mark.parametrize(
    ("label", "verdicts"),
    [("sve", {"libmine-128": "exact", "libmine-256": "wrong"}), ("neon-i8mm", {"libmine": "wrong"})],
)
def test_sve_code_runs_at_both_lengths_without_a_label(build_for, tmp_path, label, verdicts):
    report = check(tmp_path, [f"faulty = {DOT}"], build_for(label, HERE / "ports.c"))
    assert {it.build: it.verdict for it in report.results} == verdicts


@pytest.mark.parametrize("label", ["rv64gcv", "wasm"])
def test_a_read_past_the_end_is_caught_without_a_label(build_for, tmp_path, label):
    report = check(tmp_path, [f"reads_on = {DOT}"], build_for(label, HERE / "ports.c"), select="one-block")
    builds = ["mine"] if label == "wasm" else ["libmine-128", "libmine-256"]
    assert [(it.build, it.cause) for it in report.results] == [(build, "read-past-end") for build in builds]


@pytest.mark.parametrize("label", ["rv64gcv", "wasm"])
def test_one_manifest_serves_every_target(build_for, label):
    library, (build, *_) = build_for(label, CONVENTIONS), build_labels(label)
    select = f"not ({' or '.join(FAULTY)}) and (one-block or blocks-1 or blocks-2)"
    report = parity.check(kernels=MANIFEST, lib=f"{label}={library}", isa=build, select=select)
    assert {it.kernel: it.verdict for it in report.results} == dict.fromkeys(SOUND, "exact")
    assert report.builds[0].name == 'mine "1"'
    unraced = {it.kernel for it in report.results if any("races" in warning for warning in it.warnings)}
    assert unraced == ({"row_range", "threaded", "decode_rows"} if label == "wasm" else set())


def test_a_label_stands_for_its_lengths_and_ours_run_only_when_named():
    ours = find_lineup()
    assert ours.known(["rv64gcv", "wasm"], "--isa") == ["rv64gcv-128", "rv64gcv-256", "wasm"]
    assert ours.known(["all"], "--isa") == ours.labels == list(targets.isas())
    with pytest.raises(ParityError, match="no build 'sve'"):
        ours.known(["sve"], "--isa")


@pytest.mark.parametrize(
    ("label", "absent", "line"),
    [("rv64gcv", "shutil.which", "apt-get install gcc-riscv64-linux-gnu"), ("wasm", "find_spec", "install wasmtime")],
)
def test_a_missing_tool_is_a_skip_with_its_install_line(build_for, monkeypatch, label, absent, line):
    lineup = find_lineup(libraries=[build_for(label, HERE / "ports.c")])
    monkeypatch.setattr(f"parity.native.targets.{absent}", lambda _: None)
    for build in lineup.builds():
        assert build.ran is None
        assert line in f"{build.why_skipped} {build.install_line}"


RISC_V_CALLS = r"""
#include <fenv.h>
#include <stdint.h>
#define SPOIL(name, how) __asm__(".text\n.globl spoil_" #name "\nspoil_" #name ": " how "\nret");
SPOIL(s0, "not s0, s0") SPOIL(s11, "li s11, 0") SPOIL(fs0, "fneg.d fs0, fs0") SPOIL(fs11, "fmv.d.x fs11, zero")
void round_up(void) { fesetround(FE_UPWARD); }
#define FOUR(n) int64_t n##0, int64_t n##1, int64_t n##2, int64_t n##3
float last(float a, FOUR(b), FOUR(c), FOUR(d), double e) { return a + d3 * e; }
"""


def test_calls_on_risc_v_are_watched(build_for):
    library = build_for("rv64gcv", RISC_V_CALLS)
    with Worker(all_rows()["rv64gcv-128"].runtime()) as worker:
        handle = worker.open(library)
        for register in ("s0", "s11", "fs0", "fs11"):
            worker.call(worker.symbol(f"spoil_{register}", handle))
            assert worker.broken_convention == f"changed the callee-saved register {register}"
        worker.call(worker.symbol("round_up", handle))
        assert worker.float_mode == "another rounding direction"
        assert worker.call_many(worker.symbol("last", handle), f"ff{'q' * 12}d", [0.5, *range(12), 2.0]) == 22.5
        assert (worker.float_mode, worker.broken_convention) == (None, None)


WASM_CALLS = """
#include <stdio.h>
#include <stdlib.h>
static int base;
__attribute__((constructor)) static void start(void) { base = getenv("UNSET") ? 0 : 100; }
float mixed(int a, float b, long long c, double d) { return base + a + b * c + d; }
int negative(void) { return -2; }
int on_the_heap(int size) { volatile char *p = calloc(size, 1); return ++p[size - 1]; }
void gives_up(void) { fputs("no more\\n", stderr); abort(); }
void leaves(void) { exit(3); }
void hangs(void) { for (volatile int on = 1; on;) {} }
"""


@pytest.fixture(scope="module")
def module(build_for):
    return build_for("wasm", WASM_CALLS, "-Wl,--max-memory=131072")


def test_calls_into_a_module_whose_memory_cannot_grow(module):
    with Worker(in_wasmtime(module)) as worker:
        handle, a, c = worker.open(module), np.arange(3)[:, None], np.arange(20_000)
        assert (worker.call_many(worker.symbol("mixed", handle), "fifqd", [a, 0.5, c, 1.0]) == 101 + a + c / 2).all()
        assert worker.call(worker.symbol("negative", handle), returns="i") == -2
        kept = worker.put("kept", b"kept")
        assert worker.call(worker.symbol("on_the_heap", handle), 1 << 20) == 1
        with pytest.raises(OutOfAddresses):
            worker.region("huge", 1 << 31)
        assert worker.read(kept, 4) == b"kept"


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [("gives_up", "SIGABRT", "no more"), ("leaves", "exit", r"exit\(3\)"), ("hangs", "timeout", "within 1 s")],
)
def test_a_module_that_does_not_return(module, name, kind, words):
    with Worker(in_wasmtime(module)) as worker, pytest.raises(Crash, match=words) as caught:
        worker.call_many(worker.symbol(name, worker.open(module)), "q", [], seconds=1)
    assert caught.value.kind == kind


def test_a_module_that_cannot_be_loaded_says_why(build_for, module, tmp_path):
    needy = build_for("wasm", "float from_js(void); float sound(void) { return from_js(); }", "-Wl,--allow-undefined")
    with pytest.raises(ParityError, match=r"only its host defines: env\.from_js"):
        check(tmp_path, [f"sound = {DOT}"], needy)
    (tmp_path / "cut.wasm").write_bytes(module.read_bytes()[:100])
    with pytest.raises(ParityError, match="cut short"):
        check(tmp_path, [f"sound = {DOT}"], tmp_path / "cut.wasm")


def test_a_struct_is_not_passed_to_a_module(build_for, tmp_path):
    entry = 'sound = { w = "Q8_0", x = "Q8_0", args = "&{w, x, k:i32}" }'
    report = check(tmp_path, [entry], build_for("wasm", HERE / "ports.c"))
    assert [(it.verdict, "takes a struct" in it.detail) for it in report.results] == [("skipped", True)]
    assert not report.ok
