import gguf
import numpy as np
import pytest

import parity


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ2_XS", "MXFP4"])
def test_gguf_dequantize_is_exact(name):
    kind = gguf.GGMLQuantizationType[name]
    report = parity.check_function(lambda data: gguf.dequantize(data, kind), dequantize=kind)
    parity.assert_ok(report)
    assert report.results[0].source == "dump"


def test_gguf_quantize_is_the_generic_quantizer():
    (result,) = parity.check_function(
        lambda x: gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), quantize="Q8_0"
    ).results
    assert (result.verdict, result.reference) == ("exact", "x64/vec_dot")
    assert "haswell/vec_dot" not in result.matches


def test_a_float_matmul_is_approximate():
    report = parity.check_function(lambda w, x: x @ gguf.dequantize(w, gguf.GGMLQuantizationType.Q5_1).T, matmul="Q5_1")
    assert [(it.verdict, it.cause) for it in report.results] == [("approximate", "activations-not-quantized")]
    with pytest.raises(AssertionError, match="approximate  <lambda>"):
        parity.assert_ok(report)


@pytest.mark.parametrize(
    ("function", "verdict", "words"),
    [
        (lambda data: 1 / 0, "crashed", "ZeroDivisionError"),
        (lambda data: gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_0)[:, :-1], "wrong", "returned float32"),
        (lambda data: gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_0).astype(np.float64), "wrong", "float64"),
    ],
)
def test_a_misbehaving_callable_is_a_result(function, verdict, words):
    (result,) = parity.check_function(function, dequantize="Q4_0", select="blocks").results
    assert result.verdict == verdict
    assert words in result.detail


def test_any_op_by_name_with_a_form_and_built_in_settings():
    def reglu(gate_up_pairs):
        return np.maximum(gate_up_pairs[:, 0::2], 0) * gate_up_pairs[:, 1::2]

    def norm(x):
        return x * (1 / np.sqrt((x * x).mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32) + 1e-6))

    (result,) = parity.check_function(reglu, op="reglu").results
    assert (result.verdict not in ("wrong", "crashed"), bool(result.generated)) == (True, True), result.detail
    parity.assert_ok(parity.check_function(norm, op="rms_norm", settings={"eps": 1e-6}))
    assert parity.check_function(norm, op="rms_norm").results[0].cause == "setting"


def test_a_second_type_and_inner_sizes():
    def attend(x, k_cache, v_cache, scale, kv_heads):
        keys = k_cache.view(np.float16).astype(np.float64)
        values = gguf.dequantize(v_cache, gguf.GGMLQuantizationType.Q8_0)
        keys, values = (it.repeat(x.shape[1] // kv_heads, axis=1) for it in (keys, values))
        scores = np.einsum("thk,nhk->thn", x, keys) * scale
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.einsum("thn,nhv->thv", weights / weights.sum(axis=-1, keepdims=True), values).astype(np.float32)

    (result,) = parity.check_function(attend, op="flash_attn F16+Q8_0").results
    assert (result.op, bool(result.generated)) == ("flash_attn F16+Q8_0", True)
    assert result.verdict in ("rounding", "unchecked"), result.detail


def test_several_results_come_as_a_tuple():
    (result,) = parity.check_function(lambda x, state, weight: x, op="ssm_conv").results
    assert (result.verdict, result.detail) == ("wrong", "must return a tuple of 2: out, new_state")


def test_bad_calls():
    with pytest.raises(parity.ParityError, match="the op 'gelu_new' is not supported"):
        parity.check_function(print, op="gelu_new")
    with pytest.raises(parity.ParityError, match="the key 'alpha' is not supported"):
        parity.check_function(print, op="rope", settings={"alpha": 1})
    with pytest.raises(parity.ParityError, match=r"no add F32\+F16"):
        parity.check_function(print, op="add F32+F16")
    with pytest.raises(parity.ParityError, match="exactly one"):
        parity.check_function(print)
    with pytest.raises(parity.ParityError, match="Did you mean 'against'"):
        parity.check(agains="x64")
