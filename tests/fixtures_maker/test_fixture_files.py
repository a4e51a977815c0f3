import numpy as np
import pytest

from parity.fixtures_maker.activations import encoded_alike
from parity.fixtures_maker.quantize import WEIGHT_TYPES, quantize_rows
from parity.inputs.gguf_reader import read_gguf
from parity.locate import FIXTURES
from parity.trace.libllama import locate


def values(tensor):
    return tensor.format.dequantize(tensor.data)


@pytest.fixture(scope="module")
def slices():
    return read_gguf(FIXTURES / "slices.gguf").tensors


def test_the_model_has_five_quantized_types():
    types = {tensor.format.name for tensor in read_gguf(FIXTURES / "model.gguf").tensors.values()}
    assert types == {"F32", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"}


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_each_slice_holds_the_same_rows(slices, name):
    assert (slices[name].format.name, slices[name].shape) == (name, (16, 1536))
    assert np.corrcoef(values(slices[name]).ravel(), values(slices["F32"]).ravel())[0, 1] > 0.5


def test_the_pin_makes_the_same_slices(slices, pinned_llama):
    types = ["Q4_0", "Q4_K", "IQ4_NL", "F8_E4M3"]  # the tables of IQ1 and IQ2 take half a minute to build
    rows, importance = values(slices["F32"]), values(slices["importance"])[0]
    again = quantize_rows(locate(pinned_llama), rows, importance, types)
    assert [again[name].tobytes() for name in types] == [slices[name].data.tobytes() for name in types]


@pytest.mark.parametrize("k", [576, 1536])
def test_activations_are_distinct_and_encoded_alike(k):
    rows = values(read_gguf(FIXTURES / "activations.gguf").tensors[str(k)])
    assert np.unique(rows, axis=0).shape == (32, k)
    assert encoded_alike(rows).all()


def test_a_tie_or_two_peaks_rule_a_row_out():
    rows = np.zeros((3, 256), np.float32)
    rows[:, 0], rows[:, 1] = 127, [2.25, 2.5, -127]
    assert encoded_alike(rows).tolist() == [True, False, False]
