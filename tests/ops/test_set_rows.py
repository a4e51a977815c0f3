"""The KV store into caches of blocks."""

import numpy as np
import pytest

from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker
from parity.ops.set_rows import SetRows
from parity.ops.set_rows.blocks import stored
from parity.reference.oracle import embedded_dump
from tests.ops.rope_and_cache import assert_as_planted, checked


def store(kind, fault):
    return "set_rows", f'type = "{kind}", symbol = "store_{kind.lower()}", args = "{fault}.0, out, index, x, k"'


BY_INT32 = 'args = "x, indices, out, rows, k", types = { indices = "I32" }'
PLANTED = {
    "q8_0": (*store("Q8_0", 0), "rounding", "reciprocal"),
    "q8_0_truncates": (*store("Q8_0", 1), "wrong", "truncation"),
    "q8_0_clears_row_0": (*store("Q8_0", 3), "wrong", "operand", "also changes row 0"),
    "scatter_q8_0": ("set_rows", f'type = "Q8_0", {BY_INT32}', "rounding"),
    "q4_0": (*store("Q4_0", 0), "rounding", "tie-rule"),
    "q4_0_neighbours": (*store("Q4_0", 2), "wrong", "layout"),
    "q4_0_by_seven": (*store("Q4_0", 4), "wrong", "scale-divisor"),
    "bf16": (*store("BF16", 0), "exact"),
    "bf16_truncates": (*store("BF16", 1), "wrong", "truncation"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return checked(tmp_path_factory.mktemp("set_rows"), "set_rows.c", PLANTED)


@pytest.mark.parametrize("name", PLANTED)
def test_planted_kernels(results, name):
    assert_as_planted(results[name], *PLANTED[name][2:])


@pytest.mark.parametrize("op", SetRows.variants(), ids=str)
def test_the_blocks_that_kernels_are_held_to_are_x64s(op):
    for case in CaseMaker.of(op).cases(Noise(str(op))):
        recorded = next(it for by, it in embedded_dump().outputs_for(case).items() if by.build == "x64")
        with np.errstate(all="ignore"):
            assert case.canonical(stored(case)).tobytes() == recorded.values(case).tobytes(), case.name
