"""Faults of layout, size and less common ops, in the real pin. Each must be convicted under its own op's name."""

from contextlib import closing

import pytest

from parity.jobs.check.checker import Checker
from parity.jobs.check.nodes import check_nodes
from parity.jobs.request import Request
from parity.nodes import NODE_OPS
from parity.subjects.backend import Backend
from tests.backends.conftest import patch
from tests.cli import run_parity


def result_of(library, op, select=""):
    with Checker(Request(select=select)) as checker, closing(Backend("cpu", library, 5)) as backend:
        (result,) = check_nodes(checker, NODE_OPS[op], [backend])
    return result


@pytest.mark.parametrize(
    ("fault", "op", "types", "cause"),
    [
        ("heads-by-modulo", "MUL_MAT", "bf16", None),
        ("half-src1", "MUL_MAT", "f16 and not bf16", None),
        ("dropped-jobs", "MUL_MAT", "q5_0", "not-written"),
        ("broadcast", "MUL", "not f16", "stride"),
        ("first-keys", "FLASH_ATTN_EXT", "q8_0", "stride"),
        ("one-mask", "FLASH_ATTN_EXT", "f16 and not q", "stride"),
        ("uncapped-tile", "FLASH_ATTN_EXT", "f16 and not q", "setting"),
        ("fused-qkv", "ROPE", "not f16", "stride"),
        ("fused-qkv", "RMS_NORM", "", "stride"),
        ("dense-ids", "MUL_MAT_ID", "q8_0", "stride"),
        ("no-transpose", "CONT", "", "stride"),
        ("no-permutation", "ROLL", "", "stride"),
        ("yarn-on-halves", "ROPE", "f16", None),
        ("in-place", "SOFT_MAX", "", None),
        ("swapped-halves", "SWIGLU_CLAMP", "", None),
        ("swapped-halves", "SWIGLU_OAI", "", None),
    ],
)
def test_a_fault_in_some_layouts_is_convicted(faulty, fault, op, types, cause):
    result = result_of(faulty(fault), op, types)
    assert (result.verdict, result.cause) == ("wrong", cause or result.cause), result.detail
    assert len(result.failed_cases) < result.cases


def test_a_repacked_product_that_ignores_the_third_axis_is_convicted(haswell, faulty):
    result = result_of(faulty("repacked-batch"), "MUL_MAT", "q4_0")
    assert result.verdict == "wrong"
    assert all("weights in repack" in case for case in result.failed_cases)


@pytest.mark.parametrize(
    "op",
    [
        "IM2COL",
        "CONV_2D",
        "POOL_2D",
        "UPSCALE",
        "PAD",
        "GROUP_NORM",
        "CUMSUM",
        "RWKV_WKV7",
        "LIGHTNING_INDEXER",
        "DSV4_HC_PRE",
    ],
)
def test_a_less_common_op_that_does_nothing_is_convicted(faulty, op):
    patch(library := faulty("none"), lambda name: name == f"ggml_compute_forward_{op.lower()}")
    result = result_of(library, op)
    assert (result.verdict, result.cause) == ("wrong", "not-written")


def test_compare_names_the_op_and_its_scope(faulty):
    run = run_parity("compare", faulty("none"), faulty("no-permutation"), "-k", "roll or im2col_back")
    assert run.status == 1
    assert [(change["kernel"], change["after"]) for change in run.json["changes"]] == [("ROLL", "wrong")]
    assert run.json["scope"] == {"ops_checked": 2, "ops": len(NODE_OPS)}
