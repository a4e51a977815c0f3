"""The methods of GPUs are right on a device and nowhere else, and leave no room for a fault. They are modelled here."""

from dataclasses import replace

import numpy as np
import pytest

from parity.formats import BF16, F32
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.judge.case_judge import CaseJudge
from parity.numeric.precision import rounded_to
from parity.ops import op_named
from parity.ops.base import CaseMaker, CSignature, Outcome
from parity.ops.experts.products import encoded, products_of, scattered
from parity.ops.suite import Suite
from parity.subjects.kernel import Kernel
from tests.backends import gpu_models


def judged(case, output, on_device=True):
    kernel = Kernel("modelled", case.op, F32 if CSignature.of(case.op).x_formats else None, on_device=on_device)
    finding = CaseJudge(case, None).finding(kernel, Outcome(np.asarray(output, np.float32)))
    return finding.verdict, finding.cause


def product_case(type_name):
    op = op_named(f"matmul {type_name}")
    case = CaseMaker.of(op).random(Noise(str(op)), {"tokens": 9, "rows": 32, "k": 256})
    x = real_activations(9, 256)
    return replace(case.having(x_float=x, x=encoded(op.activations, x)), generated=True, fixed=False)


def sums_the_floats(case):
    return gpu_models.integer_product(case, sums_the_floats=True)


def under_bf16_scales(case, weights=None):
    """ik_llama.cpp's activations."""
    blocks = case["x_float"].reshape(-1, 32)
    scales = rounded_to(BF16, np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127))
    x = (np.rint(blocks / scales) * scales).reshape(case.tokens, -1).astype(np.float64)
    return x @ (case.op.format.dequantize(case["w"]) if weights is None else weights).T


def requantizes_the_weights(case):
    weights = case.op.format.dequantize(case["w"])
    steps = np.abs(weights).max(axis=1, keepdims=True) / 127
    return under_bf16_scales(case, np.rint(weights / steps) * steps)


PRODUCTS = [
    ("Q8_0", under_bf16_scales, "activation-format"),
    ("Q4_K", requantizes_the_weights, "narrow-operands"),
    *((name, gpu_models.integer_product, "activation-format") for name in ("Q4_0", "Q5_0", "Q4_1", "Q5_1", "Q4_K")),
    *((name, sums_the_floats, "activation-format") for name in ("Q4_0", "Q5_1", "Q5_K")),
    ("F32", gpu_models.tf32_product, "narrow-operands"),
    ("F16", gpu_models.half_product, "half-precision"),
    ("F8_E4M3", gpu_models.fp8_product, "activation-format"),
]


@pytest.mark.parametrize(("type_name", "model", "cause"), PRODUCTS)
def test_a_modelled_product_is_right_and_its_method_is_named(type_name, model, cause):
    case = product_case(type_name)
    assert judged(case, model(case)) == ("approximate", cause)


@pytest.mark.parametrize(
    ("type_name", "model"), [("Q4_1", gpu_models.integer_product), ("F16", gpu_models.half_product)]
)
def test_a_cpu_may_not_round_to_f16(type_name, model):
    case = product_case(type_name)
    assert judged(case, model(case), on_device=False)[0] == "wrong"


@pytest.mark.parametrize(("type_name", "model"), [row[:2] for row in PRODUCTS])
def test_a_modelled_product_with_a_fault_is_wrong(type_name, model):
    case = product_case(type_name)
    without_the_last = case["x_float"] * (np.arange(case.k) < case.k - 1)
    assert judged(case, model(case.having(x_float=without_the_last)))[0] == "wrong"
    assert judged(case, model(case) * 1.05)[0] == "wrong"


def test_each_expert_may_take_another_modelled_method():
    op = op_named("mul_mat_id F32")
    case = CaseMaker.of(op).random(
        Noise("experts"), {"experts": 2, "used": 2, "x_rows": 1, "tokens": 3, "rows": 16, "k": 64}
    )
    first, second = products_of(case)
    outputs = [gpu_models.tf32_product(first), gpu_models.half_product(second)]
    assert judged(case, scattered(case, outputs))[0] == "approximate"
    assert judged(case, scattered(case, outputs[::-1]))[0] == "wrong"


@pytest.mark.parametrize(
    ("type_name", "model"), [("F16", gpu_models.matrix_attention), ("Q4_0", gpu_models.vector_attention)]
)
def test_modelled_attention_is_right_unless_it_loses_a_key(type_name, model):
    op, noise = op_named(f"flash_attn {type_name}"), Noise("attention")
    case = CaseMaker.of(op).random(
        noise, {"tokens": 8, "heads": 4, "kv_heads": 1, "keys": 256, "v_size": 128, "k": 128}
    )
    loud = case.having(x=case.x * (8 + noise.floats(*case.x.shape)))
    assert judged(loud, model(loud))[0] == "approximate"
    assert judged(case, model(case))[0] == "approximate"
    assert judged(case, model(case.take(keys=slice(255))))[0] == "wrong"


def test_a_modelled_chunked_scan_is_right_unless_it_forgets_the_state():
    op = op_named("ssm_scan F32")
    sizes = {"sequences": 1, "tokens": 130, "heads": 2, "head_dim": 16, "groups": 1, "k": 64}
    case = CaseMaker.of(op).drawn(Noise("scan"), sizes, {"decay": 0})
    assert judged(case, gpu_models.chunked_scan(case)) == ("approximate", "half-precision")
    assert judged(case, gpu_models.chunked_scan(case), on_device=False)[0] == "wrong"
    assert judged(case, gpu_models.chunked_scan(case.having(state=0 * case["state"])))[0] == "wrong"


@pytest.mark.parametrize(("factor", "verdict"), [(1.04, "approximate"), (1.12, "wrong")])
def test_a_cache_may_get_a_scale_that_spares_the_second_peak(factor, verdict):
    """ik_llama.cpp fits Q4_0's scale again after it has chosen the codes, and large values weigh most."""
    op = op_named("set_rows Q4_0")
    case = next(case for case in Suite().cases(op) if case.name == "equal-peaks")
    got = op.arithmetic(case).value.copy()
    op.format.blocks(got)["d"] *= np.float16(factor)
    assert op.arithmetic(case).judge(got).verdict == verdict
