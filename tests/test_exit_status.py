"""Status 0 means that everything that was asked about was checked and is right. 1 is a fault, and 2 the rest."""

import subprocess
import sys
from dataclasses import replace
from xml.etree.ElementTree import fromstring

import pytest
from typer.testing import CliRunner

import parity
from parity.cli import app, main
from parity.formats import Q8_0
from parity.jobs import compare
from parity.jobs.base_cache import Checked
from parity.jobs.check.matrix import Matrix
from parity.jobs.request import Request
from parity.judge.result import BuildStatus, Report, Result
from parity.locate import ROOT
from parity.ops.base import Fault, Outcome, Reference
from parity.reference.drift import diff_dumps
from parity.reference.dump import EMBEDDED_DUMP, read_dump
from parity.reference.llama import find_llama
from parity.report.junit import report_junit
from parity.subjects.ggml import GgmlSubject
from tests.cli import run_parity

SMALL_DUMP = ROOT / "tests" / "reference" / "dump-format-1.gguf"
SOURCE = """
void vec_add(float *out, const float *x, const float *y, int k) { for (int i = 0; i < k; i++) out[i] = x[i] + y[i]; }
void vec_mul(float *out, const float *x, const float *y, int k) { for (int i = 0; i < k; i++) out[i] = 99 + y[i]; }
void dequantize_q8_0(const void *x, float *out, int k) {}
"""
ADD = '[add]\nvec_add = { args = "out, x, y, k" }\n'
TINY_BENCH = ("--shapes", "16x64", "--tokens", "1", "--rounds", "1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds libmine.so, and libother.so, which has no kernel."""
    folder = tmp_path_factory.mktemp("libraries")
    for name, source in (("mine", SOURCE), ("other", "int answer(void) { return 42; }")):
        (folder / f"{name}.c").write_text(source)
        subprocess.run(["cc", "-g", "-shared", "-fPIC", f"{name}.c", "-o", f"lib{name}.so"], cwd=folder, check=True)
    return folder


@pytest.fixture
def manifest(folder, tmp_path):
    def write(kernels=ADD, **builds):
        lines = (f'{label} = "{folder / name}"\n' for label, name in {"mine": "libmine.so", **builds}.items())
        (tmp_path / "k.toml").write_text(f"[builds]\n{''.join(lines)}{kernels}")
        return tmp_path / "k.toml"

    return write


@pytest.mark.parametrize("command", ["check", "replay", "bench"])
def test_a_mistyped_library_path(manifest, command):
    run = run_parity(command, "--kernels", manifest(second="libmien.so"))
    assert (run.status, "libmien.so" in run.err) == (2, True)


@pytest.mark.parametrize("second", ["libmien.so", "libother.so"])
def test_a_build_with_nothing_to_check_must_be_left_out(manifest, second):
    command = ("check", "--kernels", manifest(second=second))
    assert [run_parity(*command).status, run_parity(*command, "--isa", "mine").status] == [2, 0]


def test_a_build_that_has_the_kernel_and_lacks_its_helper(manifest):
    kernels = ADD + '[mul]\nvec_mul = { args = "out, x, y, k, scratch", scratch = "answer(k)" }\n'
    report = parity.check(kernels=manifest(kernels, other="libother.so"), isa="mine", select="length-37")
    assert (report.exit_status, [result.cause for result in report.results]) == (2, [None, "cannot-call"])


def test_tests_by_case_also_hold_a_kernel_to_one_reference(manifest):
    def cases(**options):
        return [cell.case for cell in Matrix(Request.of(kernels=manifest(), select="edges", **options), True).cells]

    assert (cases(), cases(against="x64")) == (["edges", None], ["edges"])


def test_a_crash_of_llama_cpp_fails_a_dump_that_is_still_written(monkeypatch, pinned_llama, tmp_path):
    def run(subject, case, real=GgmlSubject.run):
        return Outcome(None, Fault("sigabrt", "aborted")) if case.name == "real" else real(subject, case)

    monkeypatch.setattr(GgmlSubject, "run", run)
    words = ["dump", "--llama", pinned_llama, "--builds", "x64", "-k", "silu", "-o", tmp_path / "dump.gguf"]
    assert CliRunner().invoke(app, list(map(str, words))).exit_code == 1
    assert read_dump(tmp_path / "dump.gguf").failures


def test_a_build_that_cannot_run_here_is_a_skip_unless_required(manifest, cannot_run):
    cannot_run("foreign")
    path = manifest(foreign="libmine.so")
    assert [parity.check(kernels=path, require=labels).exit_status for labels in ("", "mine", "foreign")] == [0, 0, 2]


# Every command hands its expression to the one `Selection`, so each command and each form needs to occur only once.
@pytest.mark.parametrize(
    ("command", "select"),
    [
        (("check",), "q8_0 or nosuchword"),
        (("replay",), "q8_0 and not nosuchword"),
        (("bench",), "q8_0 or (matmul and nosuchword)"),
        (("atlas",), "q8_0 or nosuchword"),
        (("diff", SMALL_DUMP, SMALL_DUMP), "q8_0 and not nosuchword"),
    ],
)
def test_a_word_that_matches_nothing(command, select):
    run = run_parity(*command, "-k", select)
    assert (run.status, run.json, "nosuchword" in run.err) == (2, None, True)


def test_a_word_that_matches_nothing_in_a_llama_cpp(pinned_llama, tmp_path):
    library = find_llama(pinned_llama).builds["x64"].cpu_library
    for command in (
        ("dump", "--llama", pinned_llama, "-o", tmp_path / "dump.gguf"),
        ("check", "--lib", library),
        ("check", "--backend", "CPU", "--llama", pinned_llama),
        ("compare", library, library),
    ):
        run = run_parity(*command, "-k", "silu or nosuchword")
        assert (run.status, "nosuchword" in run.err) == (2, True)


def test_a_word_must_match_this_library(manifest):
    assert parity.check(kernels=manifest(), select="mine and add and (length-37 or generated)").ok
    for select in ("add or rope", "add or attn_q"):
        with pytest.raises(parity.ParityError, match="-k"):
            parity.check(kernels=manifest(), select=select)
    with pytest.raises(parity.ParityError, match="-k"):
        parity.check_function(Q8_0.dequantize, dequantize="Q8_0", select="real or rael")


def test_a_function_takes_no_option_of_a_library():
    with pytest.raises(parity.ParityError, match="require"):
        parity.check_function(Q8_0.dequantize, dequantize="Q8_0", require="neon")


def test_an_unknown_build_for_a_model_benchmark(tmp_path):
    run = run_parity("bench", "model.gguf", "--llama", tmp_path, "--isa", "avx3")
    assert (run.status, "avx3" in run.err) == (2, True)


def test_check_names_what_init_commented_out(folder, tmp_path):
    drafted = run_parity("init", folder / "libmine.so", "--probe", "--timeout", "2", "-o", tmp_path / "k.toml")
    doubted = {entry["name"] for entry in drafted.json["commented"]}
    run = run_parity("check", "--kernels", tmp_path / "k.toml")
    assert {line["kernel"] for line in run.json["commented_out"]} == doubted == {"vec_mul", "dequantize_q8_0"}
    assert all(name in run.out.splitlines()[-1] for name in doubted)


def test_other_comments_and_lines_that_were_enabled_are_not_named(manifest):
    comments = '# vec_add = { args = "?" }\n# see = { this\n# limits = { k = 3 }\n#vec_mul = { args = "?" } # odd\n'
    report = parity.check(kernels=manifest(ADD + comments), select="length-37")
    assert [(line.kernel, line.why) for line in report.commented_out] == [("vec_mul", "odd")]


def test_an_error_in_parity_is_no_fault_of_the_kernels(monkeypatch):
    monkeypatch.delenv("PARITY_RAISE")
    monkeypatch.setattr("parity.jobs.check.run.require_runnable", lambda *_: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["parity", "check"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 2


def test_a_draft_without_a_line(folder):
    assert run_parity("init", folder / "libother.so").status == 2


@pytest.mark.parametrize(
    ("verdict", "cause", "options", "status"),
    [
        ("unchecked", "no-reference", {}, 2),
        ("unchecked", "no-reference", {"accept": ("unchecked",)}, 0),
        ("skipped", "cannot-call", {}, 2),
        ("skipped", "cannot-call", {"accept": ("skipped",)}, 0),
        ("skipped", "cannot-run-here", {}, 0),
        ("skipped", "cannot-run-here", {"require": ("mine",)}, 2),
        ("wrong", None, {"require": ("absent",)}, 1),
    ],
)
def test_a_kernel_beside_an_exact_one(verdict, cause, options, status):
    results = Result("good", "mine", "native", "exact"), Result("other", "mine", "native", verdict, cause=cause)
    report = Report(results, (BuildStatus("mine", "native"),), **options)
    assert report.exit_status == status
    assert (fromstring(report_junit(report)).get("failures") == "0") == (status == 0)


def test_a_kernel_that_bench_cannot_time():
    command = ("bench", "--isa", "scalar", *TINY_BENCH, "-k")
    assert run_parity(*command, "gemm_packed_q8_0 or gemm_packed_q4_k").status == 2  # a row of 64 is no Q4_K block


def test_bench_times_a_scalar_twin_that_is_named():
    run = run_parity("bench", "--isa", "scalar", *TINY_BENCH, "-k", "gemm_packed_q8_0 or dequant_q4_0_ref")
    assert "dequant_q4_0_ref" in run.by_kernel


def test_dumps_that_share_little_are_compared_only_where_asked():
    assert run_parity("diff", SMALL_DUMP, EMBEDDED_DUMP).status == 2
    assert (
        run_parity(
            "diff", SMALL_DUMP, EMBEDDED_DUMP, "--against", "x64", "-k", "q8_0 and one-block and matmul and vec_dot"
        ).status
        == 0
    )


def test_a_case_or_build_that_one_dump_lacks():
    whole, part = read_dump(SMALL_DUMP), read_dump(SMALL_DUMP)
    assert not diff_dumps(whole, part).unproved
    del part.fingerprints["zen4"]
    assert diff_dumps(whole, part).unproved
    assert not diff_dumps(whole, part, "x64").unproved
    assert not diff_dumps(whole, replace(part, skipped={"zen4": "it needs AVX-512"})).unproved

    part = read_dump(SMALL_DUMP)
    key = next(key for key, row in part.outputs.items() if key.startswith("matmul") and Reference("x64") in row)
    del part.outputs[key], part.digests[key]
    assert diff_dumps(whole, part).unproved
    assert diff_dumps(part, whole).unproved


@pytest.mark.parametrize(
    ("changed", "status"),
    [
        ({"add": {"a": "1", "b": "2"}, "mul": {"a": "1"}}, 0),
        ({"add": {"a": "1", "b": "2", "new": "3"}, "mul": {"a": "1"}, "new": {"a": "1"}}, 0),
        ({"add": {"a": "1"}, "mul": {"a": "1"}}, 2),
        ({"add": {"a": "1", "b": "2"}}, 2),
    ],
)
def test_a_changed_build_that_lost_an_op_or_declines_a_case(monkeypatch, tmp_path, changed, status):
    def run(request, progress, known_right=frozenset()):
        digests = changed if request.llama == tmp_path else {"add": {"a": "1", "b": "2"}, "mul": {"a": "1"}}
        results = tuple(Result(kernel, "GPU", "native", "exact") for kernel in digests)
        return Checked(Report(results, (BuildStatus("GPU", "native"),)), digests)

    monkeypatch.setattr(compare, "_run", run)
    assert compare.compare_builds(tmp_path / "base", tmp_path, Request(backend="GPU")).exit_status == status
