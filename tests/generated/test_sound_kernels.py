"""Correct kernels that work unlike llama.cpp's: none is convicted, and each is told how it differs."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import parity
from parity.formats import by_name
from parity.native.targets import HOST_ARCH, host_features, isas
from parity.ops.matmul.orders.builds import matmul_order
from parity.ops.quantize import Quantize
from tests.generated.libraries import HERE, assert_judged, needs

METHODS = {
    "offset_removed_in_float": ("offset-in-float", "offset of 128"),
    "sixteen_bit_activations": ("activation-format", "16-bit codes"),
    "asymmetric_activations": ("activation-format", "asymmetric 8-bit codes"),
    "operands_in_f16": ("narrow-operands", "both operands to F16 and sums in float32"),
    "operands_in_bf16": ("narrow-operands", "both operands to BF16 and sums in float32"),
}


@pytest.mark.parametrize("kernel", METHODS)
def test_other_arithmetic_is_named_with_its_error_beside_llama_cpps(libraries, kernel):
    result = libraries.result("methods", kernel)
    assert_judged(result, "approximate", *METHODS[kernel])
    ours, theirs = map(float, re.search(r"relative error is (\S+), beside (\S+) with Q8_0", result.detail).groups())
    assert 0 < ours <= theirs < 0.02


def test_it_is_the_reference_that_sums_in_double(libraries):
    said = "it accumulates in float32, where the reference does in double precision"
    assert_judged(libraries.result("methods", "float_sum"), "rounding", "float-accumulation", said)


def test_llama_cpps_weight_search_is_exact(libraries):
    assert_judged(libraries.result("q4_k", "llama_cpp_search"), "exact", None)


@pytest.mark.skipif(HOST_ARCH == "x86_64" and "fma" not in host_features(), reason="needs a CPU with FMA")
def test_the_same_search_with_fused_multiply_adds(libraries):
    flags = ("-ffp-contract=fast", *["-mfma"] * (HOST_ARCH == "x86_64"))
    assert_judged(libraries.result("q4_k", "llama_cpp_search", flags=flags), "rounding", "fused-multiply-add", "FMA")


def test_codes_under_a_scale_of_zero_are_not_blamed_on_fusing(libraries):
    assert_judged(libraries.result("q4_k", "clears_unused_codes"), "rounding", "zero-block", "a scale of 0")


def test_another_weight_search_gets_both_errors(libraries):
    result = libraries.result("q4_k", "candle_search")
    assert_judged(result, "approximate", "scale-search", "error is 0.075", "beside llama.cpp's 0.072")


@needs("avx512bw", "avx512vl")
def test_a_build_that_runs_over_the_instruction_model(libraries, tmp_path):
    if isas()["amx"].is_native or "avx512_fp16" in host_features():
        pytest.skip("needs a CPU that lacks AMX and AVX512-FP16")
    library = libraries.build("instructions", "-mavx512vl", "-mavx512vnni", "-mgfni")
    manifest = tmp_path / "kernels.toml"
    manifest.write_text(f'[builds]\namx = "{library}"\n{(HERE / "instructions.toml").read_text()}')
    results = parity.check(kernels=manifest, select="one-block").results
    assert {it.kernel: (it.ran, it.verdict) for it in results} == {
        "saturating_vnni": ("modelled", "exact"),
        "through_gfni": ("modelled", "exact"),
        "beyond_the_model": ("modelled", "skipped"),
    }
    assert "an instruction that this CPU lacks" in results[-1].detail


def test_a_callable_gets_its_optional_buffer_in_a_case_without_one():
    def norm(x, weight, eps):
        mean = np.mean(x * x, axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
        return x * (1 / np.sqrt(mean + np.float32(eps))) * weight

    (result,) = parity.check_function(norm, op="rms_norm", select="real").results
    assert_judged(result, "exact", None)


def test_a_reference_that_rounds_activations_to_half_is_said_to(conda_llama):
    (result,) = parity.check(llama=conda_llama, against="local", isa="scalar", select="gemm_nt_f16_f32").results
    assert_judged(result, "approximate", "activation-format", "this reference converts to F16, and the kernel does not")
    assert "accumulate in float" not in result.fix


def test_an_order_that_differs_in_the_zero_point_says_what_each_side_does():
    fmt = by_name("Q6_K")
    order = replace(matmul_order("haswell", "vec_dot", fmt), zero_point_lanes=None)
    (result,) = parity.check_function(partial(order, fmt), matmul="Q6_K", x="Q8_K", against="haswell").results
    assert_judged(result, "rounding", "scale-grouping", "subtracts the zero point from each code", "the reference")


def test_no_quantizer_of_llama_cpp_is_convicted_by_a_generated_case(conda_llama):
    library = next(conda_llama.rglob("libggml-cpu*.so"))
    report = parity.check(lib=library, select="quantize_row and generated and not dequantize", effort="quick")
    assert len([it for it in report.results if it.generated]) > 15
    assert [it.kernel for it in report.results if it.verdict in ("wrong", "crashed")] == []


@pytest.mark.parametrize(
    ("x", "code", "verdict"),
    [(0.0009, 0, "rounding"), (0.0011, 1, "rounding"), (0.0011, 0, "wrong"), (1e4, 0x7E, "rounding")],
)
def test_an_8_bit_float_must_be_the_nearest(x, code, verdict):
    op = Quantize(by_name("F8_E4M3"))
    case = replace(op.case("one", x=np.float32([[x]])), generated=True)
    assert op.arithmetic(case).judge(np.uint8([[code]])).verdict == verdict
