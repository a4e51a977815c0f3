"""`load_kernels` is held to llama.cpp's recorded bits by parity's own check for Python callables."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import parity
from parity.formats import by_name
from parity.locate import FIXTURES
from parity.native.targets import best_isa, isas
from parity.ops import OPS
from parity.ops.base import parse_reference
from parity.ops.suite import Suite
from parity.reference.oracle import open_oracle

X = np.linspace(-3, 5, 3 * 64, dtype=np.float32).reshape(3, 64)


@pytest.fixture(scope="module")
def kernels():
    return parity.load_kernels()


@pytest.fixture(scope="module")
def w(kernels):
    return kernels.quantize(np.cos(np.arange(5 * 64, dtype=np.float32)).reshape(5, 64), "Q8_0")


def assert_exact(function, **op):
    report = parity.check_function(function, against="x64", **op)
    parity.assert_ok(report)
    assert report.results[0].source == "dump"


def test_the_best_build_is_loaded_once(kernels):
    assert kernels.isa == best_isa().name
    assert kernels is parity.load_kernels()
    assert parity.load_kernels("scalar").name == "Scalar"


def test_a_build_that_cannot_be_loaded():
    with pytest.raises(parity.ParityError, match="Did you mean 'scalar'"):
        parity.load_kernels("scaler")
    with pytest.raises(parity.ParityError, match=r"cannot run .* Choose from: scalar"):
        parity.load_kernels(next(name for name, isa in isas().items() if not isa.is_native))


@pytest.mark.parametrize(("name", "x"), [("Q4_1", "F32"), ("Q4_K", "Q8_K"), ("F16", "F32"), ("BF16", "F32")])
def test_matmul(kernels, name, x):
    assert_exact(lambda w, x: kernels.matmul(w, x, name), matmul=name, x=x, select="real or blocks or ragged")


def test_packed_matmul(kernels):
    assert_exact(lambda w, x: kernels.matmul(kernels.pack(w, "Q6_K"), x), matmul="Q6_K", select="real or shapes")


def test_bias(kernels):
    op = OPS["matmul"](by_name("Q5_0"))
    case = next(case for case in Suite().cases(op) if "bias" in case)
    want = open_oracle(None, None, Suite()).expect(parse_reference("x64"), case, {}).values
    for w in (case["w"], kernels.pack(case["w"], "Q5_0")):
        assert kernels.matmul(w, case.x, "Q5_0", bias=case["bias"]).tobytes() == want.tobytes()


def test_conversions(kernels):
    assert_exact(lambda x: kernels.quantize(x, "Q8_K"), quantize="Q8_K")
    assert_exact(lambda data: kernels.dequantize(data, gguf.GGMLQuantizationType.Q3_K), dequantize="Q3_K")


@pytest.mark.parametrize("op", ["rms_norm", "silu", "swiglu", "soft_max", "rope"])
def test_decoder_ops(kernels, op):
    report = parity.check_function(getattr(kernels, op), op=op, against="x64")
    (result,) = report.results
    assert result.values
    assert result.verdict == "exact" or result.cause == "libm-differs"


def test_get_rows(kernels):
    assert_exact(lambda table, indices: kernels.get_rows(table, indices, "Q4_0"), op="get_rows Q4_0")


def test_tensors_of_the_gguf_package_go_straight_in(kernels):
    tensors = {tensor.tensor_type: tensor for tensor in gguf.GGUFReader(FIXTURES / "model.gguf").tensors}
    assert len(tensors) >= 5
    for type, tensor in tensors.items():
        floats = gguf.dequantize(tensor.data, type)
        assert kernels.dequantize(tensor).tobytes() == floats.tobytes()
        if floats.ndim == 2:
            y = kernels.matmul(tensor, floats[0])
            assert np.abs(y - floats @ floats[0]).max() < 0.02 * y[0]
            assert kernels.matmul(kernels.pack(tensor), floats[0]).tobytes() == y.tobytes()
    with pytest.raises(parity.ParityError, match="is Q4_0, not IQ4_NL"):
        kernels.dequantize(tensors[gguf.GGMLQuantizationType.Q4_0], "IQ4_NL")


def test_strided_misaligned_and_stacked_arrays(kernels, w):
    want = kernels.matmul(w, X, "Q8_0")
    misaligned = np.frombuffer(b"-" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (np.asfortranarray(X), X.repeat(2, axis=1)[:, ::2], misaligned):
        assert kernels.matmul(w, x, "Q8_0").tobytes() == want.tobytes()
    assert kernels.matmul(w[::-1], X, "Q8_0").tobytes() == want[:, ::-1].tobytes()
    assert np.array_equal(kernels.matmul(w, np.stack([X, X]), "Q8_0"), [want, want])


def test_empty_arrays(kernels, w):
    assert kernels.matmul(w, X[:0], "Q8_0").shape == (0, 5)
    assert kernels.matmul(kernels.pack(w[:0], "Q8_0"), X).shape == (3, 0)
    assert kernels.matmul(w[:, :0], X[:, :0], "Q8_0").tolist() == [[0] * 5] * 3
    assert kernels.get_rows(w, [], "Q8_0").shape == (0, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, w: k.quantize(X.astype(np.float64), "Q8_0"), "x must be float32, not float64"),
        (lambda k, w: k.quantize(X.astype(">f4"), "Q8_0"), "x must be float32, not >f4"),
        (lambda k, w: k.quantize(X[:, :48], "Q8_0"), "whole blocks of 32, but its length is 48"),
        (lambda k, w: k.quantize(np.float32(1), "F16"), "not one number"),
        (lambda k, w: k.quantize(X, "Q4_0"), "no quantize kernel for Q4_0, only for Q8_0"),
        (lambda k, w: k.quantize(X, "Q80"), "Did you mean 'Q8_0'"),
        (lambda k, w: k.dequantize(w), "say what it holds"),
        (lambda k, w: k.dequantize(w, "Q4_0"), "whole blocks of 18, but its length is 68"),
        (lambda k, w: k.dequantize(X, "Q8_0"), "must be uint8, not float32"),
        (lambda k, w: k.matmul(w, X[:, :32], "Q8_0"), "must be 64 floats, not 32"),
        (lambda k, w: k.matmul(w, k.quantize(X, "Q8_1"), "Q8_0"), "must be 68 bytes of Q8_0, not 72"),
        (lambda k, w: k.matmul(w[0], X, "Q8_0"), "w must have two axes"),
        (lambda k, w: k.matmul(w, None, "Q8_0"), "x must be float32, not object"),
        (lambda k, w: k.matmul(w, X, "Q8_0", bias=X[0, :4]), r"bias must have the shape \(5,\), not \(4,\)"),
        (lambda k, w: k.matmul(replace(k.pack(w, "Q8_0"), isa="other"), X), "packed for the other build"),
        (lambda k, w: k.matmul(replace(k.pack(w, "Q8_0"), rows=500), X), "w must have the shape"),
        (lambda k, w: k.pack(np.empty((2**31, 0), np.uint8), "Q8_0"), "too large"),
        (lambda k, w: k.get_rows(w, [5], "Q8_0"), "integers from 0 to 4"),
        (lambda k, w: k.rms_norm(X, X[0, :8]), "weight must have the shape"),
        (lambda k, w: k.swiglu(X, None), "y must be float32"),
        (lambda k, w: k.soft_max(X, X[:2]), "mask must have the shape"),
        (lambda k, w: k.rope(X[None], np.int32([0]), dims=66), "dims must be even and from 0 to 64"),
        (lambda k, w: k.rope(X[None], np.int32([0, 1])), "positions must have the shape"),
        (lambda k, w: k.rope(X[None], np.int32([0]), mode="neo"), "Did you mean 'neox'"),
    ],
)
def test_a_bad_array_never_reaches_c(kernels, w, call, message):
    with pytest.raises(parity.ParityError, match=message):
        call(kernels, w)
