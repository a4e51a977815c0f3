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


def test_bad_calls():
    with pytest.raises(parity.ParityError, match="exactly one"):
        parity.check_function(print)
    with pytest.raises(parity.ParityError, match="Did you mean 'against'"):
        parity.check(agains="x64")
