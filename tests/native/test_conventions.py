"""Every way of calling a kernel that a manifest can state, through real C."""

import shutil
from pathlib import Path

import pytest

import parity
from parity.jobs.check.checker import Checker
from parity.jobs.check.run import run_check
from parity.jobs.request import Request
from parity.native.targets import HOST_ARCH

SOURCE = Path(__file__).with_name("conventions.c")
MANIFEST = SOURCE.with_suffix(".toml")
DOT = '{ w = "Q8_0", x = "Q8_0", args = "w, x, k" }'
FAULTY = {
    "ignores_stride": ("wrong", ""),
    "ignores_bias": ("wrong", ""),
    "drops_remainder": ("wrong", ""),
    "overflows_scratch": ("crashed", "scratch"),
    "overflows_packed": ("crashed", "past the end of packed"),
}
SOUND = (
    *("after_init", "returned", "returned_double", "widths", "literals", "gemv", "gemv_without_bias", "bias_required"),
    *("one_row", "byte_strides", "block_strides", "row_range", "threaded", "with_scratch", "prepacked"),
    *("unpack_a", "unpack_b", "decode_rows", "to_bf16"),
)


@pytest.fixture(scope="module")
def library(build_library):
    return build_library(SOURCE)


@pytest.fixture(scope="module")
def report(library):
    return parity.check(kernels=MANIFEST, lib=library, select="shapes or bias or blocks or real")


def check(tmp_path, text, **options):
    (tmp_path / "kernels.toml").write_text(text)
    return parity.check(kernels=tmp_path / "kernels.toml", **{"select": "one-block"} | options)


def test_each_convention_is_exact(report):
    verdicts = {it.kernel: it.verdict for it in report.results if it.kernel not in FAULTY}
    assert verdicts == dict.fromkeys(SOUND, "exact")
    assert report.builds[0].name == 'mine "1"'


def test_strides_bias_splits_and_workspaces_are_put_to_use(report):
    results = {it.kernel: it for it in report.results}
    for kernel, (verdict, words) in FAULTY.items():
        assert (kernel, results[kernel].verdict) == (kernel, verdict)
        assert words in results[kernel].detail


def test_the_conventions_of_another_architecture(build_library):
    arch = "aarch64" if HOST_ARCH == "x86_64" else "x86_64"
    if not shutil.which(f"qemu-{arch}"):
        pytest.skip(f"needs qemu-{arch}")
    library = build_library(SOURCE, compiler=f"{arch}-linux-gnu-gcc")
    select = "one-block and (init or double or widths or literals or _strides or with_scratch)"
    results = parity.check(kernels=MANIFEST, lib=library, select=select).results
    assert [(it.ran, it.verdict) for it in results] == [("qemu", "exact")] * 7


def test_several_builds(tmp_path, library, build_library):
    shutil.copy(library, tmp_path / "plain one.so")
    builds = f'plain = "plain one.so"\nextra = "{build_library(SOURCE, "-DEXTRA")}"'
    report = check(tmp_path, f"[builds]\n{builds}\n[matmul]\nonly_in_one = {DOT}", select="")
    assert [(it.build, it.verdict, it.cause) for it in report.results] == [
        ("plain", "skipped", "symbol-absent"),
        ("extra", "exact", None),
    ]


def test_undefined_symbols_are_listed_at_once(tmp_path, build_library):
    source = """
        #include <stdio.h>
        extern float table[]; float first(void), second(void); __attribute__((weak)) void optional(void);
        float f(void) { if (optional) puts("!"); return first() + second() + table[1]; }"""
    with pytest.raises(parity.ParityError, match=r"nothing defines: first, second, table\."):
        check(tmp_path, f"[matmul]\nf = {DOT}", lib=build_library(source))


def test_a_failed_init_is_never_skipped(tmp_path, library):
    (tmp_path / "kernels.toml").write_text(f'init = "strat"\n[matmul]\nafter_init = {DOT}')
    with Checker(Request.of(kernels=tmp_path / "kernels.toml", lib=library)) as checker:
        for _ in range(2):  # the pytest plugin goes on to the next test with the same checker
            with pytest.raises(parity.ParityError, match=r"init function 'strat'\. Did you mean 'start'"):
                run_check(checker)


@pytest.mark.parametrize(
    ("top", "line", "message"),
    [
        ('init = "returned(32, null, null)"', DOT, "Loading and initializing .* SIGSEGV"),
        (
            "",
            '{ w = "Q8_0", x = "Q8_0", args = "w, x, k, scratch", scratch = "packed_bytes(-1, k)" }',
            "packed_bytes returned -34",
        ),
    ],
)
def test_a_helper_that_fails(tmp_path, library, top, line, message):
    with pytest.raises(parity.ParityError, match=message):
        check(tmp_path, f"{top}\n[matmul]\nafter_init = {line}", lib=library)
