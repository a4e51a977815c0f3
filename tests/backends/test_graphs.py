"""ggml's graph ops as subjects, on real libraries and on copies with a function taken out."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.errors import ParityError
from parity.inputs.noise import Noise
from parity.judge.case_judge import CaseJudge
from parity.native.process import Crash
from parity.ops import OPS, all_ops, op_named
from parity.ops.base import GUARDED, CaseMaker, InLlama, Outcome
from parity.ops.fusions import fed, fusions_of
from parity.report.terminal import render
from parity.runners.devices import open_backend
from parity.subjects.backend import Backend, BackendSubject
from parity.subjects.ggml_files import unchecked_exports
from parity.subjects.ggml_graph import Declined, NotSupported
from parity.subjects.kernel import Kernel


def verdicts(report):
    return {it.kernel: it.verdict for it in report.results}


@pytest.mark.parametrize("path", ["vec_dot", "batch", "repack"])
def test_the_intact_library_passes_against_each_of_its_paths(haswell, path):
    select = "(matmul and q4_0 or rms_norm) and (blocks-9 or weighted)"
    report = parity.check(lib=haswell.cpu_library, against=f"haswell/{path}", select=select)
    assert {it.kernel: it.reference for it in report.results if it.verdict == "exact"} == {
        "ggml_vec_dot_q4_0_q8_0": "haswell/vec_dot",
        "matmul Q4_0/batch": "haswell/batch",
        "matmul Q4_0/repack": "haswell/repack",
        "rms_norm F32": "haswell/vec_dot",
    }
    assert report.ok


SABOTAGES = [
    ("ggml_compute_forward_mul_mat", "matmul Q5_1/batch"),
    ("ggml_compute_forward_flash_attn_ext", "flash_attn F16/tiled"),
    ("ggml_compute_forward_rope", "rope F32"),
    ("ggml_compute_forward_soft_max", "soft_max F32"),
    ("ggml_compute_forward_rms_norm", "rms_norm F32"),
    ("ggml_compute_forward_rms_norm_mul_fused", "rms_norm F32"),
]
WITH_AVX2 = [
    ("llamafile_sgemm", "matmul Q8_0/batch"),
    ("ggml_gemm_", "matmul Q4_0/repack"),
    ("ggml_gemv_", "matmul Q4_0/repack"),
]


@pytest.mark.parametrize(
    ("build", "function", "kernel"),
    [*(("packaged", *it) for it in SABOTAGES), *(("haswell", *it) for it in SABOTAGES + WITH_AVX2)],
)
def test_a_function_that_does_nothing_is_convicted(request, sabotaged, build, function, kernel):
    library = sabotaged(request.getfixturevalue(build), function)
    report = parity.check(lib=library, select=" and ".join([*kernel.split(), "not mrope", "not _qk", "not +"]))
    assert verdicts(report)[kernel] == "wrong"
    assert report.exit_status == 1


def test_a_fault_in_a_fused_sequence_is_found(packaged, monkeypatch):
    run = BackendSubject.run

    def faulty(subject, case, layout=GUARDED, fusion=None):
        output = run(subject, case, layout, fusion).output
        return Outcome(output * np.float32(1.01) if fusion else output)

    monkeypatch.setattr(BackendSubject, "run", faulty)
    report = parity.check(lib=packaged.cpu_library, select="rms_norm and f32 and not back")
    assert [(result.kernel, result.is_pass) for result in report.results] == [
        ("rms_norm F32", False),
        ("RMS_NORM", True),
    ]
    assert "followed by add" in report.results[0].detail


def test_a_graph_gets_the_cause_that_a_c_kernel_would(packaged, monkeypatch):
    run = BackendSubject.run

    def with_another_eps(subject, case, *rest):
        return run(subject, replace(case, given={**case.given, "eps": 1e-3}), *rest)

    monkeypatch.setattr(BackendSubject, "run", with_another_eps)
    result = parity.check(lib=packaged.cpu_library, select="rms_norm and f32 and not back").results[0]
    assert (result.verdict, result.cause) == ("wrong", "setting")
    assert "0.001" in result.detail
    assert result.smallest


def test_a_size_that_the_backend_declines_is_not_called_right(conda_llama, monkeypatch):
    """BLAS takes nothing under 32 on any axis."""
    run = BackendSubject.run

    def loses_long_batches(subject, case, *rest):
        output = run(subject, case, *rest).output
        output[40:] = 0
        return Outcome(output)

    monkeypatch.setattr(BackendSubject, "run", loses_long_batches)
    result = parity.check(backend="BLAS", llama=conda_llama, select="matmul and q8_0 and generated").results[0]
    assert result.verdict == "wrong"
    assert "right up to 40 tokens, wrong from 41" in result.detail
    assert "31" not in result.detail


def test_a_fused_sequence_may_round_otherwise_but_not_lose_a_step():
    ops = [op for op in all_ops() if op.format.name == "F32"]
    fusions = [fusion for op in ops for fusion in fusions_of(op)]
    assert len({(it.head.op, str(it)) for it in fusions}) == 8

    def exact(case):
        arithmetic = case.op.arithmetic(case)
        return (arithmetic.bounds[0] if arithmetic.bounds else arithmetic).exact.reshape(case.out_shape)

    for fusion in fusions:
        too_far = 1.2 if fusion.head.op.name in ("matmul", "silu") else 1.02  # F16 sums, or a coarse exp
        for factor in (1 + 2.0**-23, too_far):
            output = exact(fusion.head) * factor
            for follower in fusion.followers:
                output = exact(fed(follower, output)).astype(follower.op.out_dtype)
            assert (fusion.missed(output) is None) == (factor < 1.01), f"{fusion.head.op} then {fusion}"


def test_a_fused_norm_with_another_eps_is_outside():
    fusion = next(fusions_of(OPS["rms_norm"]()))
    other = replace(fusion.head, given={"eps": 1e-6})
    assert fusion.missed((other.op.arithmetic(other).exact + fusion.followers[0]["y"]).astype(np.float32))


def test_a_forks_new_kernel_is_listed(packaged, fork):
    unknown = "exports that parity does not know"
    assert unchecked_exports(packaged.cpu_library)[unknown] == []
    report = parity.check(lib=fork, select="rms_norm and real")
    assert f"not checked in libggml-cpu: {unknown}: ggml_vec_dot_ow_1_q8_1" in render(report, verbose=True).plain


def test_blas_is_checked_where_it_takes_the_op(conda_llama):
    report = parity.check(backend="BLAS", llama=conda_llama, select="matmul and q8_0 or l2_norm", accept="approximate")
    assert verdicts(report) == {
        "matmul Q8_0": "approximate",
        "MUL_MAT": "rounding",
        "l2_norm F32": "skipped",
        "L2_NORM": "skipped",
    }
    assert report.results[0].cause == "activations-not-quantized"
    assert report.results[0].generated
    assert "not checked in BLAS: the backend declines: L2_NORM, l2_norm F32" in render(report, verbose=True).plain
    assert report.ok


def test_a_backend_that_declines_everything_does_not_pass(conda_llama):
    assert parity.check(backend="BLAS", llama=conda_llama, select="rms_norm").exit_status == 2


def test_vulkan_runs_by_the_same_code(vulkan):
    report = parity.check(backend="Vulkan0", llama=vulkan, select="rms_norm", timeout=30)
    assert verdicts(report)["rms_norm F32"] == "rounding"
    assert "llvmpipe" in report.builds[0].name


def test_a_device_may_flush_subnormals_and_work_in_place(vulkan):
    report = parity.check(backend="Vulkan0", llama=vulkan, select="relu or clamp and not swiglu", timeout=30)
    relu = {it.kernel: it.cause for it in report.results}["relu F32"]  # Mesa 26 flushes them, and 22 does not
    assert verdicts(report)["clamp F32"] == "exact"
    assert verdicts(report)["relu F32"] == ("approximate" if relu == "flush-to-zero" else "exact")


@pytest.mark.parametrize(
    ("got", "on_device", "verdict"),
    [
        ([0, 0, 2], True, "approximate"),
        ([0, 0, 2], False, "wrong"),
        ([0, 0, 0], True, "wrong"),
        ([0, 1, 2], True, "wrong"),
    ],
)
def test_flushing_excuses_only_subnormals_and_only_on_a_device(got, on_device, verdict):
    op = op_named("mul F32")
    case = op.case("", x=np.float32([[1e-40, 1e-20, 1]]), y=np.float32([[1e30, 1e-20, 2]]))
    finding = CaseJudge(case, None).finding(Kernel("mul", op, on_device=on_device), Outcome(np.float32([got])))
    assert finding.verdict == verdict


def test_a_device_is_held_to_the_vision_sections_that_models_reach():
    op = op_named("mrope F32")
    assert [it.name for it in CaseMaker.of(op).cases(Noise(str(op))) if InLlama.of(op).cpu_only(it)] == ["vision-four"]


def test_an_op_that_took_other_operands_in_an_old_release_is_no_crash(packaged):
    (result,) = parity.check(lib=packaged.cpu_library, select="gated_delta_net and head-tiled-decode").results
    assert result.verdict == "skipped"
    assert "this release builds no such node" in result.detail


def test_bad_requests_say_why(conda_llama):
    with pytest.raises(ParityError, match=r"no device 'CUDA0'\. It has: .*BLAS"):
        parity.check(backend="CUDA0", llama=conda_llama)
    with pytest.raises(ParityError, match="needs --llama"):
        parity.check(backend="BLAS")
    with pytest.raises(ParityError, match="leave out --lib"):
        parity.check(backend="BLAS", llama=conda_llama, lib="x.so")


def test_an_out_of_tree_backend_that_cannot_be_loaded_says_why(conda_llama, monkeypatch, tmp_path):
    monkeypatch.setenv("GGML_BACKEND_PATH", str(tmp_path / "libggml-mine.so"))
    with pytest.raises(ParityError, match=r"GGML_BACKEND_PATH names: .*libggml-mine\.so: cannot open"):
        parity.check(backend="Mine", llama=conda_llama, select="rms_norm")


@pytest.mark.parametrize(("op", "weights"), [("matmul Q8_0", {"w"}), ("get_rows Q8_0", {"x"})])
def test_weights_are_set_in_a_buffer_that_is_marked_so(conda_llama, op, weights):
    op = op_named(op)
    case_maker = CaseMaker.of(op)
    case = case_maker.random(Noise("weights"), dict.fromkeys(case_maker.largest, 3) | {"k": 64, "tokens": 2})
    with closing(open_backend("CPU", conda_llama, 5)) as backend, backend.graph("vec_dot", case) as graph:

        def is_marked(tensor):
            buffer = int.from_bytes(backend.worker.read(tensor + 8, 8), "little")  # its second field
            return backend.api("ggml_backend_buffer_get_usage", buffer, returns="i") == 1

        assert {role for role, tensor in graph.tensors.items() if tensor and is_marked(tensor)} == weights


@pytest.fixture
def cpu_as_a_device(monkeypatch):
    def is_cpu(backend):
        assert backend.worker  # which loads the library
        return False

    monkeypatch.setattr(Backend, "is_cpu", property(is_cpu))


@pytest.mark.parametrize(
    ("said", "k", "is_declined"),
    [
        ("ssm-conv.cu:158: Only support kernel sizes 2, 3, 4, 5, 7, 9, 15 right now.", 8, True),
        ("ssm-conv.cu:132: GGML_ASSERT(nr % threads == 0) failed", 4, False),
        ("ggml-cuda.cu:119: CUDA error", 8, False),
    ],
)
def test_a_modelled_device_may_refuse_only_unusual_sizes(conda_llama, cpu_as_a_device, said, k, is_declined):
    def aborts(graph, case):
        raise Crash("SIGABRT", "aborts", said)

    op = op_named("ssm_conv F32")
    case_maker = CaseMaker.of(op)
    case = case_maker.random(Noise("abort"), dict.fromkeys(case_maker.largest, 2) | {"k": k})
    with closing(open_backend("CPU", conda_llama, 5)) as backend:
        backend.result = aborts
        subject = BackendSubject(backend, op, "vec_dot")
        if is_declined:
            with pytest.raises(Declined, match=r"asserts|aborts"):
                subject.run(case)
        else:
            assert subject.run(case).fault.verdict == "crashed"


def test_a_fault_that_needs_a_generated_mask_is_shrunk(conda_llama, cpu_as_a_device, monkeypatch):
    run = BackendSubject.run

    def ignores_finite_masks(subject, case, *rest):
        if "mask" in case:
            case = case.having(mask=np.where(case["mask"] > -np.inf, 0, case["mask"]))
        return run(subject, case, *rest)

    monkeypatch.setattr(BackendSubject, "run", ignores_finite_masks)
    select = "flash_attn and f16 and generated and not bf16 and not q4 and not q8"
    report = parity.check(backend="CPU", llama=conda_llama, select=select)
    (result,) = (result for result in report.results if result.kernel == "flash_attn F16")
    assert (result.verdict, result.smallest is not None) == ("wrong", True)
    assert result.cause != "stateful"


def test_a_modelled_device_that_takes_only_the_shapes_of_models_is_checked(conda_llama, cpu_as_a_device, monkeypatch):
    """As CUDA's kernel for decoding does."""
    run = BackendSubject.run

    def loses_a_key(subject, case, *rest):
        if case.sizes["keys"] % 256 or case.k % 64 or case.tokens > 2:
            raise NotSupported
        return run(subject, case.take(keys=slice(1, None)), *rest)

    monkeypatch.setattr(BackendSubject, "run", loses_a_key)
    monkeypatch.setattr("parity.jobs.check.paths.explain", lambda result, *rest: result)
    report = parity.check(backend="CPU", llama=conda_llama, select="flash_attn and q8_0 and not +")
    assert verdicts(report)["flash_attn Q8_0"] == "wrong"


@pytest.mark.parametrize(("is_gpu", "verdict"), [(True, "rounding"), (False, "unchecked")])
def test_another_libm_says_nothing_of_a_modelled_gpu(conda_llama, cpu_as_a_device, monkeypatch, is_gpu, verdict):
    run = BackendSubject.run

    def an_ulp_off(subject, case, *rest):
        return Outcome(run(subject, case, *rest).output * np.float32(1 - 2.0**-24))

    monkeypatch.setattr(Backend, "is_gpu", is_gpu)
    monkeypatch.setattr(Backend, "libm", {"erff": "another"})
    monkeypatch.setattr(BackendSubject, "run", an_ulp_off)
    report = parity.check(backend="CPU", llama=conda_llama, select="gelu_erf and real")
    assert verdicts(report) == {"gelu_erf F32": verdict}


def test_a_modelled_gpu_that_takes_no_fixed_case_needs_no_reference(conda_llama, cpu_as_a_device, monkeypatch):
    monkeypatch.setattr(Backend, "is_gpu", True)
    report = parity.check(backend="CPU", llama=conda_llama, select="ssm_conv and generated", accept="rounding")
    assert (verdicts(report)["ssm_conv F32"], report.exit_status) == ("rounding", 0)
    assert "ssm_conv" in render(report).plain
