"""The types that a function's name spells."""

import pytest

from parity.init.names import Name


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("gemm_nt_q2_0_q8_0", ["Q2_0", "Q8_0"]),
        ("gemm_nt_tq2_0_q8_k", ["TQ2_0", "Q8_K"]),
        ("get_emb_f16", ["F16"]),
        ("getEmbBF16", ["BF16"]),
        ("dotq4kxq8k", ["Q4_K", "Q8_K"]),
    ],
)
def test_a_type_takes_no_letter_from_the_word_before(name, types):
    assert [format.name for format in Name.of(name).types] == types
