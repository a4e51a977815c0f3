"""Each kind of fault, in every type that it can occur in. The kernels are NumPy functions made from the layouts."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from parity.diagnose.explain import explain
from parity.formats import FORMATS, Coded, by_name
from parity.formats.base import offset_of
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops import OPS
from parity.ops.base import Reference
from parity.ops.matmul.orders.builds import matmul_order
from parity.ops.matmul.orders.order import DotOrder, Mins
from parity.ops.matmul.orders.sums import Sum
from parity.ops.suite import Suite
from parity.reference.oracle import Recorded, embedded_dump
from parity.subjects.callable import PythonSubject

QUANTIZED = [fmt for fmt in FORMATS.values() if fmt.dot_type and fmt.block_size > 1]
CODED = [fmt for fmt in QUANTIZED if isinstance(fmt, Coded)]
ORDERED = [fmt for fmt in CODED if matmul_order("x64", "vec_dot", fmt)]


@cache
def fixed_cases(op):
    return {case.name: case for case in Suite().cases(op)}


def diagnosed(section, fmt, function, cases, against=None):
    op, oracle = OPS[section](fmt), Recorded(embedded_dump())
    subject = PythonSubject(function, op, op.activations if section == "matmul" else None)
    tally = Tally(subject, [], oracle.allowed(op, [Reference(against)] if against else []), strict=False)
    for case in map(fixed_cases(op).get, cases.split()):
        tally.add(CaseJudge(case, oracle), subject.run(case))
    return explain(tally.result(), tally, oracle, None)


def matmul(fmt, weights):
    """Exact, given the weights that it sees."""
    x_format = by_name(fmt.dot_type)

    def kernel(w, x):
        values = x_format.exact_values(x)
        out = np.einsum("tk,rk->tr", values, weights(fmt, w))
        if x_format.has_field("s"):
            unsummed = x_format.blocks(x)["s"] - values.reshape(len(x), -1, 32).sum(axis=-1)
            out += np.einsum("tb,rb->tr", unsummed, fmt.blocks(w)["m"].astype(float))
        return out.astype(np.float32)

    return kernel


def by_block(fmt, w):
    return fmt.exact_values(w).reshape(len(w), -1, fmt.block_size)


def with_parts(**changes):
    def weights(fmt, w):
        parts = fmt.unpack(w)
        changed = {name: change(fmt, parts) for name, change in changes.items()}
        return replace(parts, **changed).combine(np.float64, fmt.min_field is not None)

    return weights


def high_bits_of_the_next(fmt, parts):
    low = (1 << fmt.code_bits[0].width) - 1
    return np.array(fmt.levels)[parts.codes & low | np.roll(parts.codes, -1, axis=-1) & (255 - low)]


def flushed(fmt, w):
    blocks = fmt.blocks(w.copy())
    blocks["d"][np.abs(blocks["d"]) < 2**-14] = 0
    return fmt.exact_values(blocks.view(np.uint8))


def odd_block_dropped(fmt, w):
    values = by_block(fmt, w)
    values[:, values.shape[1] // 2 * 2 :] = 0
    return values.reshape(len(w), -1)


def last_field_first(fmt, w):
    last = fmt.block_bytes - offset_of(fmt, fmt.fields[-1][0])
    return fmt.exact_values(np.roll(w.reshape(len(w), -1, fmt.block_bytes), -last, axis=-1).reshape(w.shape))


def where(condition, formats=QUANTIZED):
    return [fmt for fmt in formats if condition(fmt)]


# The cause, words of the detail, the types, and the weights as the kernel sees them.
MISREADINGS = {
    "neighbours swapped": (
        "layout",
        "w[1]",
        QUANTIZED,
        lambda fmt, w: fmt.exact_values(w).reshape(len(w), -1, 2)[..., ::-1].reshape(len(w), -1),
    ),
    "high bits": (
        "high-bits",
        "as for w[1]",
        where(lambda fmt: len(fmt.code_bits) > 1, CODED),
        with_parts(q=high_bits_of_the_next),
    ),
    "scales": (
        "group-scales",
        "w[0] gets the scale of group 1",
        where(lambda fmt: fmt.scale_bits, CODED),
        with_parts(scales=lambda _, parts: np.roll(parts.scales, -1, axis=-1)),
    ),
    "mins": (
        "mins",
        "wrong sign",
        where(lambda fmt: fmt.min_bits, CODED),
        with_parts(mins=lambda _, parts: -parts.mins),
    ),
    "zero point": ("zero-point", "off by -1", CODED, with_parts(q=lambda _, parts: parts.q.astype(int) - 1)),
    "field order": ("field-offset", "in the order", where(lambda fmt: not fmt.has_field("m")), last_field_first),
    "half size": (
        "constant-factor",
        "1/2",
        where(lambda fmt: not fmt.has_field("m")),
        lambda f, w: f.exact_values(w) / 2,
    ),
    "flushed": ("subnormal-scale", "flushes", where(lambda fmt: fmt.has_field("d")), flushed),
    "odd block": ("dropped-tail", "2 blocks", where(lambda fmt: not fmt.has_field("m")), odd_block_dropped),
}


@pytest.mark.parametrize("kind", MISREADINGS)
def test_misreadings(kind):
    """Both sections read blocks by the same probes, so the types take them in turn."""
    cause, words, formats, weights = MISREADINGS[kind]
    for turn, fmt in enumerate(formats, list(MISREADINGS).index(kind)):
        if kind == "flushed":
            result = diagnosed("matmul", fmt, matmul(fmt, weights), "weight-scales")
        elif turn % 4 == 0:
            result = diagnosed("matmul", fmt, matmul(fmt, weights), "blocks-3")
        else:
            result = diagnosed("dequantize", fmt, lambda w, fmt=fmt: weights(fmt, w).astype(np.float32), "blocks-3")
        assert (fmt, result.verdict, result.cause) == (fmt, "wrong", cause), result.detail
        assert words in result.detail, fmt


def fused(order):
    mins = order.mins and replace(order.mins, sum=replace(order.mins.sum, fused=True), fused="first")
    return replace(order, sum=replace(order.sum, fused=True), mins=mins)


@pytest.mark.parametrize("fmt", ORDERED, ids=str)
def test_contraction(fmt):
    order = fused(matmul_order("x64", "vec_dot", fmt))
    result = diagnosed("matmul", fmt, partial(order, fmt), "order", against="x64")
    assert (result.verdict, result.cause) == ("rounding", "fused-multiply-add")
    assert result.detail.startswith("same order as x64/vec_dot")
    assert "-ffp-contract=off" in result.fix


@pytest.mark.parametrize("fmt", ORDERED, ids=str)
def test_an_order_that_no_build_has_is_spelt_out(fmt):
    main = Sum((0, 1), accumulators=3, merge="sequential", tree="neighbours", fused=True)
    order = DotOrder(main, "(S*dx)*dw", Mins("last"))
    result = diagnosed("matmul", fmt, partial(order, fmt), "order")
    assert (result.verdict, result.cause) == ("rounding", "lanes")
    assert "4 lanes (element % 4), 3 accumulators in turn, merged left to right, added up in neigh" in result.detail


def test_a_type_without_a_known_layout_gets_its_positions_and_bits():
    fmt = by_name("IQ2_S")

    def second_half_unsigned(w):
        values = by_block(fmt, w)
        values[..., 128:] = np.abs(values[..., 128:]) * np.sign(fmt.blocks(w)["d"])[..., None]
        return values.reshape(len(w), -1).astype(np.float32)

    result = diagnosed("dequantize", fmt, second_half_unsigned, "blocks-3")
    assert result.cause == "misread-weights"
    assert result.detail.startswith("positions 128-255 are wrong: w[128] does not depend on qs[48] bit 0,")
