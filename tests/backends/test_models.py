"""Whole graphs: sound builds of llama.cpp, and the pin with the faults of graph_faults.c."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

import parity
from parity.inputs.tiny_models import DECODERS, ENCODERS
from parity.inputs.tiny_models.parts import FFN_WIDTH, add_attention, add_ffn, language_model, set_heads
from parity.inputs.tiny_models.writer import new_model
from parity.jobs.check.checker import Checker
from parity.jobs.check.models import TINY_MODELS, check_models, selected_models
from parity.jobs.compare import compare_builds
from parity.jobs.request import Request
from parity.judge.result import NotChecked
from parity.routes.plans import MAX_TOLERANCE, tiny_plans
from parity.subjects.backend import Backend
from tests.backends.conftest import copied, patch


def run_models(library, *architectures, timeout=5, **options):
    with Checker(Request(**options)) as checker, closing(Backend("cpu", library, timeout)) as backend:
        names = [f"model {architecture}" for architecture in architectures] or selected_models(checker, backend)
        results = check_models(checker, backend, names)
        return results, [NotChecked(*place, tuple(sorted(left))) for place, left in checker.left_out.items()]


def test_the_pin_passes_on_every_model(pin):
    results, left_out = run_models(pin.cpu)
    assert {result.kernel: result.verdict for result in results} == {
        f"model {architecture}": "rounding" for architecture in DECODERS | ENCODERS
    }
    assert all(result.is_pass and result.cases >= 20 for result in results)
    assert left_out == []


def test_an_older_release_passes_with_blas_and_near_ties(conda_llama):
    report = parity.check(backend="BLAS", llama=conda_llama, select="qwen3moe or mamba2")
    assert (report.exit_status, {result.kernel for result in report.checked}) == (0, {"model qwen3moe", "model mamba2"})


@pytest.mark.parametrize(
    ("fault", "model", "cause", "named"),
    [
        ("first-stream", "qwen3", "stride", ["MUL_MAT (kq-0)", "separate streams", "ne[3] of src0", "with nb = "]),
        ("shift-base", "qwen3", None, ["ROPE", "K shift", "src0 F16"]),  # here the fit of freq_base finds no value
        ("shift-base", "gemma4", "setting", ["ROPE", "K shift", "freq_base", "src0 F16"]),
        ("second-layer", "qwen3", None, ["SWIGLU (ffn_swiglu-1)", "[256, 7, 1, 1]"]),
        ("second-layer-nan", "qwen3", None, ["SWIGLU (ffn_swiglu-1)"]),
        ("fusion", "llama", "fusion", ["RMS_NORM (", "MUL (", "F16 weights"]),
        ("lost-values", "gpt-oss", "route", ["restored state", "from token 26"]),
    ],
)
def test_a_fault_is_laid_where_it_arises(faulty, fault, model, cause, named):
    (result,), _ = run_models(faulty(fault), model)
    assert (result.verdict, result.cause) == ("wrong", cause or result.cause), result.detail
    assert [words for words in named if words not in result.detail] == [], result.detail


def test_models_run_on_the_named_library_though_libggml_links_to_another(packaged, tmp_path):
    library = copied(packaged, tmp_path)
    library.write_bytes(library.read_bytes().replace(b"libggml-cpu.so.0\0", b"libggml-cpu.so.9\0"))  # its soname
    patch(library, lambda name: name == "ggml_compute_forward_norm")
    (result,), _ = run_models(library, "bert")
    assert (result.verdict, result.detail.split()[0]) == ("wrong", "NORM")


def test_a_crash_is_a_verdict_and_the_next_model_still_runs(faulty):
    (crashed, next_one), _ = run_models(faulty("abort"), "qwen3", "bert")
    assert (crashed.verdict, crashed.cause, next_one.verdict) == ("crashed", "sigabrt", "rounding")
    assert "MUL_MAT (kq-0)" in crashed.detail


def test_a_hang_is_a_verdict_and_is_not_waited_for_again(faulty):
    (result,), (left_out,) = run_models(faulty("hang"), "qwen3", "bert", timeout=0.1)
    assert (result.verdict, result.cause, left_out.names) == ("crashed", "timeout", ("model bert",))


def test_compare_holds_a_forks_op_to_its_bits_where_its_sources_are_equal(faulty):
    request = Request(select="gemma4")
    base, unknown = faulty("none", is_fork=True), "NOVEL in model gemma4"
    same_sources = compare_builds(base, faulty("glu-bits", is_fork=True), request)
    assert (same_sources.exit_status, unknown in [change.kernel for change in same_sources.changes]) == (2, True)
    other_sources = compare_builds(base, faulty("norm-bits", is_fork=True), request)
    assert [change.kernel for change in other_sources.changes] == ["model gemma4"]
    assert other_sources.exit_status == 0
    assert any(unknown in gap.names for gap in other_sources.not_checked)


def test_a_users_model_has_as_many_nodes_judged_at_any_depth(pin, tmp_path):
    counts = []
    for layers in (3, 9):
        with language_model(path := tmp_path / f"{layers}.gguf", "llama", width=64, layers=layers) as model:
            set_heads(model, 32, 1e4)
            model.set({"feed_forward_length": FFN_WIDTH})
            for block in model.blocks:
                add_attention(model, block, 32)
                model.norm(f"{block}.ffn_norm")
                add_ffn(model, block)
        (result,), _ = run_models(pin.cpu, model=path)
        assert (result.kernel, result.verdict) == ("model file", "rounding")
        counts.append(result.cases)
    assert counts[0] == counts[1] > 50


def test_an_architecture_that_the_release_lacks_is_skipped(pin, tmp_path):
    with new_model(path := tmp_path / "future.gguf", "future") as model:
        model.norm("output_norm")
    (result,), (left_out,) = run_models(pin.cpu, model=path)
    assert (result.verdict, left_out.names) == ("skipped", ("model file",))


def test_a_library_without_a_libllama_beside_it_says_so(pin, tmp_path):
    shutil.copy(pin.base, tmp_path)
    library = Path(shutil.copy(pin.cpu, tmp_path))
    results, (left_out,) = run_models(library)
    assert (results, left_out.names) == ([], tuple(sorted(TINY_MODELS)))


def test_f16_weights_are_held_ten_times_as_closely(tmp_path):
    quantized, in_f16 = (plan.tolerances["F16"] for plan in tiny_plans("llama", tmp_path, on_device=False))
    assert 10 * in_f16 < quantized < MAX_TOLERANCE
