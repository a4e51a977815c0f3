"""What holds of orders without a reference. Their bits are proved against dumps of llama.cpp."""

import random
from itertools import islice
from typing import get_args

import numpy as np
import pytest

from parity.errors import ParityError
from parity.formats import Q8_0, by_name
from parity.ops.matmul.orders.builds import BUILDS, matmul_order, repack_rows
from parity.ops.matmul.orders.order import DotOrder, Grouping, Mins, MinsPlace
from parity.ops.matmul.orders.sums import FusedOperand, Sum, Tree
from parity.ops.quantize import quantizer_rounding

TYPES = sorted(BUILDS["x64"].vec_dot)


def operands(weights, rows, tokens, blocks, small=False):
    """`small` keeps every partial sum an integer that float32 holds, so that all orders agree."""
    rng = np.random.default_rng(0)

    def scales(count):
        return rng.choice([-1.0, 1.0, 2.0], (count, blocks)) if small else rng.uniform(-1, 1, (count, blocks))

    groups = (rows, blocks, weights.groups)
    w = weights.pack(
        rng.integers(0, len(weights.levels), (rows, blocks, weights.block_size)),
        scales(rows),
        dmin=scales(rows),
        scale_codes=rng.integers(0, len(weights.scale_levels), groups),
        mins=rng.integers(0, 16, groups),
    )
    top = 2 if small else 127
    codes = rng.integers(-top, top + 1, (tokens, blocks, weights.block_size))
    return w, by_name(weights.dot_type).from_codes(codes, scales(tokens))


def any_order(pick):
    lanes = [(), (), (0, 1, 2), (2, 3, 4), (2, 3), (2, 3, 6), (5, 6, 7), (6, 7)]

    def any_sum():
        return Sum(
            lanes=pick(lanes),
            step=pick([None, None, 16, 32, 64]),
            accumulators=pick([1, 1, 2, 3, 4]),
            fused=pick([False, True]),
            tree=pick(get_args(Tree)),
            paired=pick([None, None, None, *get_args(FusedOperand)]),
            double=pick([False, False, True]),
        )

    return DotOrder(
        any_sum(),
        pick(get_args(Grouping)),
        Mins(pick(get_args(MinsPlace)), any_sum(), pick(get_args(FusedOperand))),
        zero_point_lanes=pick([None, None, pick(lanes)]),
        tail=pick([None, DotOrder(mins=Mins("term"))]),
    )


@pytest.mark.parametrize("blocks", [1, 5])
@pytest.mark.parametrize("name", TYPES)
def test_every_order_that_fits_is_the_dot_product(name, blocks):
    weights, pick = by_name(name), random.Random(blocks).choice
    w, x = operands(weights, rows=3, tokens=9, blocks=blocks, small=True)
    exact = by_name(weights.dot_type).exact_values(x) @ weights.exact_values(w).T
    candidates = (any_order(pick) for _ in range(5000))
    invented = list(islice((order for order in candidates if order.fits(weights)), 30))
    known = {matmul_order(build, path, weights) for build in BUILDS for path in ("vec_dot", "batch", "repack")}
    assert len(invented) == 30
    for order in [*invented, *known - {None}]:
        np.testing.assert_array_equal(order(weights, w, x), exact, err_msg=order.describe())


def test_trees():
    slots = a, b, c, d, e, f, g, h = np.random.default_rng(0).normal(size=(8, 100)).astype(np.float32)
    written_out = {
        "sequential": a + b + c + d + e + f + g + h,
        "halves": ((a + e) + (c + g)) + ((b + f) + (d + h)),
        "neighbours": ((a + b) + (c + d)) + ((e + f) + (g + h)),
        "halves-then-neighbours": ((a + e) + (b + f)) + ((c + g) + (d + h)),
    }
    for tree in get_args(Tree):
        matching = [name for name, want in written_out.items() if (Sum(tree=tree).reduce(slots) == want).all()]
        assert matching == [tree]


def test_an_output_does_not_depend_on_the_other_rows_and_tokens():
    weights = by_name("Q4_K")
    order = matmul_order("haswell", "vec_dot", weights)
    w, x = operands(weights, rows=600, tokens=18, blocks=2)
    np.testing.assert_array_equal(order(weights, w, x)[15:, 505:], order(weights, w[505:], x[15:]))


@pytest.mark.parametrize("name", TYPES)
def test_different_orders_have_different_descriptions(name):
    weights = by_name(name)
    orders = {matmul_order(build, path, weights) for build in BUILDS for path in ("vec_dot", "batch", "repack")}
    orders.discard(None)
    assert len({order.describe() for order in orders}) == len(orders)


def test_builds_with_one_order_compare_equal():
    q8_0, q4_0 = by_name("Q8_0"), by_name("Q4_0")
    assert matmul_order("x64", "vec_dot", q8_0) == matmul_order("sse42", "batch", q8_0)
    assert matmul_order("haswell", "vec_dot", q4_0) == matmul_order("zen4", "batch", q4_0)
    assert matmul_order("x64", "vec_dot", q4_0) != matmul_order("sse42", "vec_dot", q4_0)


@pytest.mark.parametrize(
    ("build", "path", "name"),
    [
        ("x64", "vec_dot", "IQ2_XS"),
        ("haswell", "batch", "F16"),
        ("haswell", "repack", "Q2_K"),
        ("neon", "repack", "Q4_0"),
        ("haswell", "generic", "Q4_0"),
        ("local", "vec_dot", "Q4_0"),
    ],
)
def test_no_other_order_stands_in_for_a_missing_one(build, path, name):
    assert matmul_order(build, path, by_name(name)) is None


def test_repacking_needs_whole_groups_of_rows():
    assert repack_rows("haswell", by_name("Q4_0")) == 8
    assert repack_rows("neon-dotprod", by_name("Q4_0")) == 4
    assert repack_rows("neon-dotprod", by_name("Q4_K")) == 8


def test_an_unknown_build_has_no_quantizer():
    with pytest.raises(ParityError, match="haswell"):
        quantizer_rounding("haswel", Q8_0)
