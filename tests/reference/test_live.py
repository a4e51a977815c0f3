"""Against real llama.cpp builds: conda-forge's b9222 and, where it is installed, the pin."""

from contextlib import closing
from dataclasses import replace

import pytest

import parity
from parity.errors import ParityError
from parity.formats import by_name
from parity.locate import FIXTURES
from parity.native.targets import Unavailable
from parity.ops import OPS
from parity.ops.base import InLlama, Reference
from parity.ops.suite import Suite
from parity.reference.drift import diff_dumps
from parity.reference.dump import EMBEDDED_DUMP, read_dump
from parity.reference.llama import find_llama
from parity.reference.record import record
from parity.selection import Selection
from parity.subjects.ggml import GgmlSubject
from parity.subjects.ggml_files import ggml_runtime
from tests.cli import run_parity

# Each variant of the pin, and the recorded build whose quantized dot products it shares.
CLASSES = {
    **{name: name for name in ("x64", "sse42", "sandybridge", "piledriver", "haswell", "neon", "neon-dotprod")},
    "ivybridge": "sandybridge",
    **dict.fromkeys(("skylakex", "cannonlake", "cascadelake", "icelake", "cooperlake"), "haswell"),
    **dict.fromkeys(("zen4", "alderlake", "sapphirerapids"), "haswell"),
}


def test_an_unnamed_build_stands_in_for_x64(conda_llama):
    report = parity.check(FIXTURES / "model.gguf", llama=conda_llama, isa="scalar", select="gemm_nt_q4_k_q8_k_ref")
    ((verdict, source, reference, matches),) = [
        (it.verdict, it.source, it.reference, it.matches) for it in report.results
    ]
    assert (verdict, source, reference) == ("exact", "live", "x64/vec_dot")
    assert "local/vec_dot" in matches
    assert report.fingerprints["x64"].build == "local"


def test_a_build_that_the_folder_lacks_is_not_substituted(conda_llama):
    run = run_parity("check", "--llama", conda_llama, "--against", "haswell", "--isa", "scalar", "-k", "gemm_nt_q8_0")
    assert run.status == 2
    assert "cannot serve haswell/vec_dot" in run.err
    assert "local/vec_dot" in run.err


def test_drift_from_b9222_is_the_f16_matmul(conda_llama, tmp_path):
    selection = "(matmul or dequantize) and (f16 or q4_k or q8_0 or f8) and not blk"
    assert run_parity("dump", "--llama", conda_llama, "-k", selection, "-o", tmp_path / "old.gguf").status == 0
    run = run_parity("diff", tmp_path / "old.gguf", EMBEDDED_DUMP, "--against", "x64")
    assert (run.status, [change["op"] for change in run.json["changes"]]) == (1, ["matmul F16"])
    assert "matmul F8_E4M3" in run.json["only_in_b"]


def test_a_dump_of_a_model_checks_that_model_alone(conda_llama, tmp_path):
    model, dump = FIXTURES / "model.gguf", tmp_path / "dump.gguf"
    assert run_parity("dump", model, "--llama", conda_llama, "-k", "matmul and q6_k", "-o", dump).status == 0
    options = {"dumps": dump, "against": "local", "isa": "scalar", "select": "gemm_nt_q6_k_q8_k_ref"}
    assert [(it.verdict, it.source) for it in parity.check(model, **options).results] == [("exact", "dump")]
    assert [it.verdict for it in parity.check(model, seed=1, **options).results] == ["unchecked"]
    with pytest.raises(ParityError, match="other inputs"):
        parity.check(FIXTURES / "slices.gguf", **options)


def test_a_ggml_library_needs_no_manifest(conda_llama):
    run = run_parity("check", "--lib", conda_llama / "lib" / "libggml-cpu.so", "-k", "q5_0 or q6_k")
    assert run.status == 0, run.out
    assert "x64/vec_dot" in run.by_kernel["ggml_vec_dot_q6_K_q8_K"]["matches"]
    assert {"dequantize_row_q5_0", "quantize_row_q5_0"} <= run.by_kernel.keys()


def test_an_abort_costs_one_case(conda_llama, monkeypatch):
    op = OPS["quantize"](by_name("IQ2_XXS"))
    first, second, *_ = Suite().cases(op)
    aborting = replace(first.having(importance=None), name="no-importance")
    with closing(find_llama(conda_llama).builds["local"].open()) as ggml:
        outcome = GgmlSubject(ggml, op, "chunk").run(aborting)
    assert outcome.output is None
    assert "SIGABRT" in outcome.fault.what
    before, after = (next(Suite().cases(OPS["quantize"](by_name(name)))) for name in ("Q4_0", "Q8_0"))
    monkeypatch.setattr(Suite, "cases", lambda _, asked: [before, aborting, after] if asked == second.op else [])
    dump = record(find_llama(conda_llama), Suite())
    assert [bool(outputs) for outputs in dump.outputs.values()] == [True, False, True]
    assert "SIGABRT" in dump.failures[0]
    assert "no-importance" in dump.failures[0]


def test_a_variant_that_cannot_run_is_named(conda_llama, monkeypatch):
    llama = find_llama(conda_llama)
    llama.builds["future"] = replace(llama.builds["local"], name="future", cpu_library=conda_llama / "future.so")

    def runtime(library, real=ggml_runtime):
        if library.name == "future.so":
            raise Unavailable("it needs instructions that this CPU lacks")
        return real(library)

    monkeypatch.setattr("parity.subjects.ggml_device.ggml_runtime", runtime)
    dump = record(llama, Suite(), selection=Selection("matmul and q8_0 and one-block"))
    assert dump.skipped == {"future": "it needs instructions that this CPU lacks"}
    assert Reference("local") in dump.outputs["matmul Q8_0/fixed/one-block"]


def test_extending_a_dump_gives_what_one_recording_would(conda_llama, tmp_path, monkeypatch):
    llama, dump = find_llama(conda_llama), tmp_path / "dump.gguf"
    llama.builds["twin"] = replace(llama.builds["local"], name="twin")
    few, more = (Selection(f"matmul and q8_0 and ({cases})") for cases in ("one-block", "one-block or blocks-3"))
    whole = record(llama, Suite(), ["all"], more)
    assert run_parity("dump", "--llama", conda_llama, "-k", "matmul and q8_0 and blocks-3", "-o", dump).status == 0
    assert run_parity("dump", "--llama", conda_llama, "-k", few.expression, "--extend", dump, "-o", dump).status == 0

    computed, run = set(), GgmlSubject.run

    def watched(subject, case):
        outcome = run(subject, case)
        computed.update([subject.build] if outcome.output is not None else [])
        return outcome

    monkeypatch.setattr(GgmlSubject, "run", watched)
    assert replace(record(llama, Suite(), ["all"], more, earlier=read_dump(dump)), path=whole.path) == whole
    assert computed == {"twin"}


def test_a_dump_is_not_extended_from_other_sources(conda_llama):
    llama, selection = find_llama(conda_llama), Selection("matmul and q8_0 and one-block")
    earlier = record(llama, Suite(), selection=selection)
    with pytest.raises(ParityError, match="other inputs"):
        record(llama, Suite(), (), selection, earlier=replace(earlier, digests=dict.fromkeys(earlier.digests, "0")))
    with pytest.raises(ParityError, match="another model"):
        record(llama, Suite(), (), selection, earlier=replace(earlier, model_digest="0"))
    earlier.fingerprints["local"] = replace(earlier.fingerprints["local"], commit="0")
    with pytest.raises(ParityError, match="another commit"):
        record(llama, Suite(), (), selection, earlier=earlier)


@pytest.mark.parametrize("build", ["neon-i8mm", "sve-128", "sve-256"])
def test_the_newer_arm_builds_give_what_was_recorded(pinned_llama, build):
    if build not in (llama := find_llama(pinned_llama)).builds:
        pytest.skip(f"{pinned_llama} has no {build}")
    again = record(llama, Suite(), [build], Selection("matmul and (q8_0 or q4_k) and (blocks-5 or order)"))
    assert {it.path for row in again.outputs.values() for it in row} == set(InLlama.of(OPS["matmul"]).paths)
    assert diff_dumps(again, read_dump(EMBEDDED_DUMP)).changes == ()


def test_a_folder_without_ggml(tmp_path):
    run = run_parity("dump", "--llama", tmp_path, "-o", tmp_path / "dump.gguf")
    assert (run.status, list(tmp_path.iterdir())) == (2, [])
    assert "no libggml-cpu" in run.err


@pytest.mark.parametrize("variant", CLASSES)
def test_each_variant_of_the_pin_has_its_class(pinned_llama, variant):
    builds = find_llama(pinned_llama).builds
    if variant not in builds:
        pytest.skip(f"{pinned_llama} has no {variant}")
    report = parity.check(lib=builds[variant].cpu_library, select="vec_dot_q and (real or order or blocks)")
    if not report.checked:
        pytest.skip(report.builds[0].why_skipped)
    parity.assert_ok(report)
    assert all(f"{CLASSES[variant]}/vec_dot" in result.matches for result in report.results)


def test_the_live_pin_serves_its_repacked_path(pinned_llama, pinned_build):
    pinned_build("haswell")
    report = parity.check(
        llama=pinned_llama, against="haswell/repack", isa="scalar", select="gemm_nt_q4_0_q8_0_ref and real"
    )
    assert [(it.verdict, it.source, it.reference) for it in report.results] == [("rounding", "live", "haswell/repack")]
