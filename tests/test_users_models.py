"""`parity check MODEL`, where no dump can hold the answers."""

import numpy as np
import pytest

import parity
from parity.errors import ParityError
from parity.formats import by_name
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.gguf_writer import GgufOutput
from parity.inputs.noise import Noise
from parity.ops.matmul.orders.builds import matmul_order
from parity.ops.suite import sample_rows

Q8_0, IQ2_S = by_name("Q8_0"), by_name("IQ2_S")
OURS = {"isa": "scalar", "select": "gemm_nt_q8_0_q8_0_ref"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, noise = tmp_path_factory.mktemp("model") / "my model", Noise("a user's model")
    with GgufOutput(path, "llama") as file:
        file.add("experts", noise.weights(Q8_0, 3 * 101, 96).reshape(3, 101, -1), Q8_0)
        file.add("grid", noise.weights(IQ2_S, 5, 512), IQ2_S)
        file.add("norm", np.ones(96, np.float32))
    return path


def test_orders_are_labelled_and_coverage_is_counted(model):
    report = parity.check(model, **OURS)
    assert [(it.verdict, it.source) for it in report.results] == [("exact", "order")]
    coverage = {it.type: (it.rows_checked, it.rows, it.sections) for it in report.coverage.types}
    assert coverage["Q8_0"] == (16, 303, ("matmul", "dequantize"))
    assert coverage["IQ2_S"] == (0, 5, ("matmul", "dequantize"))  # we have its kernels, but none was selected


def test_all_rows_finds_what_a_sample_misses(model):
    tensor = read_gguf(model).tensors["experts"]
    unsampled = min(set(range(303)) - set(sample_rows(tensor, 0)))

    def faulty(data):
        values = Q8_0.dequantize(data)
        values[[row.tobytes() == tensor.data[unsampled].tobytes() for row in data], 5] += 1
        return values

    assert parity.check_function(faulty, dequantize="Q8_0", model=model, select="experts").ok
    (result,) = parity.check_function(faulty, dequantize="Q8_0", model=model, select="experts", all_rows=True).results
    assert (result.verdict, result.first.position) == ("wrong", f"row {unsampled}, element 5")


@pytest.mark.parametrize("seed", range(3))
def test_samples_hold_the_ends_and_follow_the_seed(model, seed):
    tensor = read_gguf(model).tensors["experts"]
    rows = sample_rows(tensor, seed).tolist()
    assert (rows[0], rows[-1], len(set(rows))) == (0, 302, 16)
    assert rows == sample_rows(tensor, seed).tolist() != sample_rows(tensor, seed + 1).tolist()


@pytest.mark.parametrize(("against", "verdict"), [("neon-dotprod", "exact"), ("haswell", "rounding"), ((), "exact")])
def test_any_build_can_be_named_without_llama(model, against, verdict):
    def kernel(w, x):
        return matmul_order("neon-dotprod", "vec_dot", Q8_0)(Q8_0, w, x)

    (result,) = parity.check_function(kernel, matmul="Q8_0", x="Q8_0", model=model, against=against).results
    assert (result.verdict, result.source) == (verdict, "order")
    assert result.matches == ("neon-dotprod/vec_dot", "neon-i8mm/vec_dot")


def test_unquantized_matrices_need_no_llama(tmp_path):
    with GgufOutput(tmp_path / "floats.gguf", "llama") as file:
        for fmt in map(by_name, ("F32", "F16", "BF16")):
            file.add(f"plain.{fmt}", Noise(fmt.name).weights(fmt, 20, 75), fmt)
    report = parity.check(tmp_path / "floats.gguf", isa="scalar", select="gemm_nt and plain.")
    assert [(it.verdict, it.source, it.values) for it in report.results] == [("exact", "order", 16 * 9)] * 3


def test_no_order_means_unchecked_not_exact(model):
    def kernel(w, x):
        return (by_name("Q8_K").exact_values(x) @ IQ2_S.exact_values(w).T).astype(np.float32)

    report = parity.check_function(kernel, matmul="IQ2_S", x="Q8_K", model=model, select="grid", against="haswell")
    (result,) = report.results
    assert (report.exit_status, result.verdict, result.values) == (2, "unchecked", 0)
    assert "--llama" in result.detail


def test_a_model_with_nothing_for_the_library_is_no_pass(model):
    with pytest.raises(ParityError, match="No kernel takes a tensor"):
        parity.check_function(by_name("Q4_0").dequantize, dequantize="Q4_0", model=model)
