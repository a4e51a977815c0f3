import pytest

from parity.errors import ParityError
from parity.selection import Selection

NAMES = ("gemm_q4_0", "avx2", "matmul Q4_0", "blk.0.attn_v.weight[0:8]")


@pytest.mark.parametrize(
    ("expression", "taken"),
    [
        ("", True),
        ("GEMM and Attn_V", True),
        ("blk.0.attn_v.weight[0:8]", True),
        ("q4_0 and not avx2", False),
        ("neon or not (q5 or 'quoted')", True),
        ("q4_0 and\n\\", False),
    ],
)
def test_takes(expression, taken):
    assert Selection(expression).takes(*NAMES) is taken


def test_a_kernel_is_ruled_out_only_if_no_case_could_match():
    assert Selection("gemm and long").may_take("gemm_q4_0", further="attn_v")
    assert Selection("attn_v").may_take("gemm_q4_0", further="attn_v")
    assert not Selection("gemm_q5_0").may_take("gemm_q4_0", further="attn_v")
    assert not Selection("not gemm").may_take("gemm_q4_0")


@pytest.mark.parametrize(
    "expression",
    ["a b", "a and", "(a", "()", "a(b)", "(" * 900 + "a" + ")" * 900, "(not " * 190 + "a", "a or " * 500 + "a"],
    ids=lambda text: text[:12],
)
def test_a_bad_expression(expression):
    with pytest.raises(ParityError, match="-k"):
        Selection(expression)
