"""Searches the vocabulary of float orders for those that give a kernel's bits.

There are far too many to try, so it goes in stages: a probe shows which products share an accumulator, weights
without mins then show the rest of the main sum, weights with mins show where those enter, and the tail comes last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import get_args

import numpy as np

from parity.arrays import Array
from parity.formats import Coded, Format, Plain
from parity.ops.base import Case
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul.orders.builds import RUNS_OF_32, RUNS_OF_64
from parity.ops.matmul.orders.float_dot import FloatDot
from parity.ops.matmul.orders.operands import Operands
from parity.ops.matmul.orders.order import DotOrder, Grouping, Mins, MinsPlace, Order
from parity.ops.matmul.orders.sums import FusedOperand, LaneBits, Sum, Tree, Walk, describe_lanes

TREES: tuple[Tree, ...] = get_args(Tree)
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
FUSINGS: tuple[FusedOperand, ...] = get_args(FusedOperand)
MOST_ORDERS_CARRIED = 4  # orders that go on from one stage to the next


@dataclass(frozen=True)
class Sample:
    case: Case
    got: Array

    def equals(self, values: Array) -> bool:
        return bool(np.array_equal(np.asarray(values, np.float32), self.got, equal_nan=True))

    def follows(self, order: Order) -> bool:
        case = self.case
        values = order(case.op.format, case["w"], case.x)
        return self.equals(values if "bias" not in case else values + case["bias"])


def take_sample(lab: BlockLab, units: int, mins: bool = True) -> Sample:
    """Large codes under scales of many sizes, so that nearly every step rounds."""
    k = units * lab.unit
    w = lab.noise.weights(lab.format, 16, k, large=True)
    case = lab.times(
        w if mins else lab.with_scales(w, dmin=0), lab.noise.activations(lab.activations, 4, k, large=True)
    )
    return Sample(case, lab.output(case))


@dataclass(frozen=True)
class Accumulators:
    lanes: LaneBits
    count: int  # that blocks, or the elements of a float type, go to in turn; 0 if no product is ever lost

    def describe(self) -> str:
        if not self.count:
            return "a sum that keeps more bits than float32"
        lanes = describe_lanes(self.lanes) if self.lanes else "one lane"
        return f"{lanes} and {self.count} accumulators in turn" if self.count > 1 else lanes


def probe_accumulators(lab: BlockLab) -> Accumulators:
    """A huge product and its negative, with a tiny one between them. The tiny one is lost if it shares their sum."""
    fmt = lab.format
    step = lab.unit if fmt.block_size > 1 else 1
    far = {1: 384, 32: 24}.get(step, 12) * step
    huge = 2.0**14
    if isinstance(fmt, Coded):
        # The weights' scales bring part of the size, which would overflow Q8_1's sum.
        starts, huge = np.arange(0, 2 * far, fmt.block_size), 2.0**8
        w = fmt.pack(np.full((1, len(starts), fmt.block_size), np.argmax(fmt.levels)), np.where(starts % far, 1, 64))
    elif isinstance(fmt, Plain):
        w = fmt.encode(np.ones((1, 2 * far), np.float32))
    else:
        w = np.tile(lab.weights(1), 2 * far // step)
    signs = np.sign(fmt.exact_values(w)[0])

    def lost(places: Array) -> Array:
        """The last token has no tiny product: fused, the huge ones leave something of their own."""
        x = np.zeros((len(places) + 1, 2 * far), np.float32)
        x[:, 0], x[:, far], x[np.arange(len(places)), places] = huge, -huge, 2.0**-14 * signs[places]
        got = lab.output(lab.times(w, x * np.float32(127 if step > 1 else 1)))[:, 0]
        return np.asarray(got[:-1] <= got[-1])

    turns = lost(np.arange(step, far // 2 + 1, step))
    if not turns.any():
        return Accumulators((), 0)
    count, bits = int(turns.argmax()) + 1, np.arange(step.bit_length() - 1)
    return Accumulators(tuple(bits[~lost(count * step + (1 << bits))].tolist()) if len(bits) else (), count)


def probe_fusing(lab: BlockLab, found: Accumulators) -> bool:
    """A product and its negative in one accumulator. Unfused they cancel; fused, the second keeps its low bits."""
    fmt, gap = lab.format, max(found.count, 1) * (lab.unit if lab.format.block_size > 1 else 1)
    k = lab.unit * -(-8 * gap // lab.unit)
    w = np.tile(lab.with_scales(lab.noise.weights(fmt, 32, fmt.block_size, large=True), dmin=0), k // fmt.block_size)
    x, sizes = np.zeros((8, k), np.float32), lab.noise.halves(8) * 127 if fmt.block_size > 1 else lab.noise.floats(8)
    x[:, 0], x[:, gap] = sizes, -sizes
    return bool(lab.output(lab.times(w, x)).any())


def _trees(main: Sum) -> Iterator[Sum]:
    """Each distinct way to bring its slots together."""

    def distinct(slots: int) -> Sequence[Tree]:
        if slots <= 2 or slots.bit_count() > 1:  # only a power of two can be halved
            return TREES[:1]
        return TREES[:3] if slots == 4 else TREES

    lanes = 1 << len(main.lanes)
    yield from (replace(main, tree=tree) for tree in distinct(lanes * main.accumulators))
    if lanes > 1 and main.accumulators > 1:
        for merge, tree in product(distinct(main.accumulators), distinct(lanes)):
            if (merge, tree) != ("halves", "halves"):
                yield replace(main, merge=merge, tree=tree)


def _additions(main: Sum, wide: bool) -> Iterator[Sum]:
    if wide:
        yield from (replace(main, double=True, fused=fused) for fused in (False, True))
        return
    yield from (replace(main, fused=fused, walk=walk) for walk in get_args(Walk) for fused in (False, True))
    yield from (replace(main, paired=fused) for fused in FUSINGS)


def _steps(found: Accumulators, block: int) -> Iterator[Sum]:
    """Lanes above a step's own bits are accumulators that the steps of a block go to in turn."""
    top = block.bit_length() - 1
    for size in range(top, max(top - 5, 1), -1):
        low, high = tuple(bit for bit in found.lanes if bit < size), [bit for bit in found.lanes if bit >= size]
        in_turn = high == list(range(size, size + len(high))) and (found.count <= 1 or size + len(high) == top)
        if in_turn:
            yield Sum(low, 1 << size if size < top else None, max(found.count, 1) << len(high))


def _main_sums(fmt: Coded, found: Accumulators, sample: Sample) -> list[DotOrder]:
    operands, matches = Operands.read(fmt, sample.case["w"], sample.case.x), list[DotOrder]()
    zero_lanes = (None, RUNS_OF_32) if fmt.groups > 1 and fmt.zero_point else (None,)
    for stepped in _steps(found, fmt.block_size):
        groupings = GROUPINGS if fmt.groups > 1 else GROUPINGS[:3]
        for main, grouping, zero in product(_additions(stepped, not found.count), groupings, zero_lanes):
            order = DotOrder(main, grouping, zero_point_lanes=zero)
            is_rare = main.walk != "forward" or main.paired
            if replace(order, mins=Mins("last")).fits(fmt) and not (is_rare and (main.step or matches)):
                slots = order.slots(operands)
                matches += [replace(order, sum=tree) for tree in _trees(main) if sample.equals(tree.reduce(slots))]
        if matches:
            break
    return matches


def _mins(fmt: Coded, main: Sum) -> Iterator[Mins]:
    places: tuple[MinsPlace, ...] = ("term", "inner")
    yield from (Mins(place, fused=fused) for place in places for fused in FUSINGS)
    layouts = [Sum(), replace(main, fused=False, paired=None), Sum(paired="neither"), Sum(accumulators=2)]
    if fmt.groups > 1:
        layouts += [Sum(step=256 // fmt.groups), Sum(RUNS_OF_32, tree=main.tree), Sum(RUNS_OF_64, tree=main.tree)]
    places = ("before", "after", "first", "last", "subtracted")
    for place, layout, fused in product(places, dict.fromkeys(layouts), (False, True)):
        yield Mins(place, replace(layout, fused=fused, double=main.double, walk=main.walk))


def float_dots(lab: BlockLab, found: Accumulators, sample: Sample) -> list[FloatDot]:
    fmt, matches = lab.format, list[FloatDot]()
    slots = max(found.count, 1) << len(found.lanes)
    if found.lanes != tuple(range(len(found.lanes))) or (fmt.block_size > 1 and found.count > 1):
        return matches
    shapes = [Sum(tuple(range(bits)), accumulators=slots >> bits) for bits in (4, 3, 2, 0) if slots % (1 << bits) == 0]
    for by_block, fused in product((False, True) if fmt.block_size > 1 else (False,), (False, True)):
        # Slot i holds the same elements in every shape, so one run serves them all.
        first = FloatDot(replace(shapes[0], fused=fused, double=not found.count), by_block)
        sums = first.slots(fmt, sample.case["w"], sample.case.x)
        orders = (
            FloatDot(tree, by_block)
            for shape in shapes
            for tree in _trees(replace(shape, fused=fused, double=not found.count))
        )
        matches += [order for order in orders if sample.equals(order.finish(sums))][:1]
    return matches


def search(lab: BlockLab, found: Accumulators) -> Sequence[Order]:
    """Orders that give the kernel's bits on rows of whole turns."""
    fmt = lab.format
    units = 2 * np.lcm(max(found.count, 1) if fmt.block_size > 1 else 3, 2 if lab.unit > 32 else 4)
    without_mins = take_sample(lab, int(units), mins=False)
    if not isinstance(fmt, Coded) or fmt.block_size != lab.activations.block_size:
        return float_dots(lab, found, without_mins)
    mains = _main_sums(fmt, found, without_mins)
    if not mains:
        return float_dots(lab, found, take_sample(lab, 3))
    if not fmt.min_field:
        return mains
    sample = take_sample(lab, int(units))
    operands = Operands.read(fmt, sample.case["w"], sample.case.x)
    orders = (replace(main, mins=mins) for main in mains[:MOST_ORDERS_CARRIED] for mins in _mins(fmt, main.sum))
    return [order for order in orders if order.fits(fmt) and sample.equals(order.total(operands))]


def with_tails(order: Order, fmt: Format) -> Iterator[Order]:
    """The order itself, then with each scalar loop for the blocks that do not fill a turn."""
    yield order
    if isinstance(order, DotOrder) and order.sum.stride > 1 and isinstance(fmt, Coded):
        for grouping, fused in product(GROUPINGS[:3], (False, True)):
            mins = [Mins("term", fused=fusing) for fusing in FUSINGS] if fmt.min_field else [None]
            yield from (replace(order, tail=DotOrder(Sum(fused=fused), grouping, way)) for way in mins)
