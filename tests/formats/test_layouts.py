import gguf
import numpy as np
import pytest

from parity.errors import ParityError
from parity.formats import FORMATS, Q8_0, Q8_K, Coded, by_name
from parity.formats.activations import ARM, REFERENCE, X86
from parity.formats.base import field_at

CODED = [fmt for fmt in FORMATS.values() if isinstance(fmt, Coded)]
DECODED_BY_GGUF = [fmt for fmt in CODED if fmt.name not in ("Q8_1", "Q8_K", "Q1_0", "Q2_0")]


@pytest.mark.parametrize("fmt", DECODED_BY_GGUF, ids=repr)
def test_any_bytes_decode_as_in_the_gguf_package(fmt):
    data = np.random.default_rng(1).integers(0, 256, (8, fmt.row_bytes(1024)), np.uint8)
    with np.errstate(all="ignore"):
        want = gguf.dequantize(data, gguf.GGMLQuantizationType(fmt.id))
    np.testing.assert_array_equal(fmt.dequantize(data), want)


@pytest.mark.parametrize("fmt", CODED, ids=repr)
def test_unpack_undoes_pack(fmt):
    rng = np.random.default_rng(2)
    codes = rng.integers(0, len(fmt.levels), (3, 2, fmt.block_size))
    scales = rng.integers(0, len(fmt.scale_levels), (3, 2, fmt.groups))
    parts = fmt.unpack(fmt.pack(codes, 0.25, scale_codes=scales, mins=scales[::-1]))
    assert (parts.codes == codes).all()
    assert (parts.d == 0.25).all()
    assert (parts.scales == np.array(fmt.scale_levels)[scales]).all()
    assert not fmt.min_bits or (parts.mins == scales[::-1]).all()


@pytest.mark.parametrize(
    ("rounding", "codes"),
    [(REFERENCE, [127, 1, 2, 3, -1, -3]), (X86, [127, 0, 2, 2, 0, -2]), (ARM, [127, 0, 2, 2, 0, -2])],
)
def test_ties(rounding, codes):
    values = np.zeros((1, 32), np.float32)
    values[0, :6] = 127, 0.5, 1.5, 2.5, -0.5, -2.5
    assert Q8_0.unpack(Q8_0.quantize(values, rounding)).q[0, 0, :6].tolist() == codes


def test_bytes_are_named_by_field():
    assert [field_at(Q8_K, offset) for offset in (3, 4, 263)] == ["d", "qs[0]", "bsums[1]"]


def test_a_misspelt_type_gets_the_nearest():
    with pytest.raises(ParityError, match="Did you mean 'Q4_K'"):
        by_name("q4k")
