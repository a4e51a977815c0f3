"""The vocabulary of float orders, and their evaluation.

In formulas, `dw` and `dx` are the block scales of the weights and the activations, and `S` is an integer sum.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Coded, Format, activations_of
from parity.ops.matmul.orders.operands import Operands
from parity.ops.matmul.orders.sums import SCALAR, Factors, FusedOperand, LaneBits, Sum, add_products, product

Grouping = Literal["(dw*dx)*S", "(S*dw)*dx", "(S*dx)*dw", "(dw*dx*scale)*S", "(dw*scale*dx)*S", "(dw*scale*S)*dx"]
MinsPlace = Literal["term", "inner", "before", "after", "first", "last", "subtracted"]

_MINS_WORDS: dict[MinsPlace, str] = {
    "term": "joined to each block's product",
    "inner": "joined to S*dw before dx multiplies both",
    "before": "added to the same lanes before each block",
    "after": "added to the same lanes after each block",
    "first": "summed apart and added first",
    "last": "summed apart and added last",
    "subtracted": "summed apart and subtracted last",
}
_WEIGHTS_AT_ONCE = 1 << 18
_TOKENS_AT_ONCE = 16
_CHUNK_SIDE, _FEWEST_CHUNKS = 16, 4


class Order(ABC):
    @abstractmethod
    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        """w [rows, row bytes] times x [tokens, row bytes], in `weights.dot_type` -> [tokens, rows]."""

    def describe(self) -> str:
        return repr(self)

    def for_batch(self, tokens: int) -> "Order":
        """The order of the first token in a batch."""
        return self


@dataclass(frozen=True)
class Mins:
    """Where the offsets of Q4_1, Q5_1, Q2_K, Q4_K and Q5_K enter."""

    place: MinsPlace
    sum: Sum = SCALAR  # `term` and `inner` ignore it; `before` and `after` use its lanes, step and fusing
    fused: FusedOperand = "neither"  # for `term` and `inner`: the product is first, the offset second

    def describe(self) -> str:
        if self.place in ("term", "inner"):
            how = {"neither": "unfused", "first": "product fused", "second": "mins fused"}[self.fused]
        else:
            how = self.sum.describe()
        return f"mins {_MINS_WORDS[self.place]} ({how})"


@dataclass(frozen=True)
class DotOrder(Order):
    """One order for every output. The default is `sum += (dw * dx) * S`, block by block."""

    sum: Sum = SCALAR
    grouping: Grouping = "(dw*dx)*S"  # those with `scale` need a step no longer than a group
    mins: Mins | None = None  # needed by the types that have them, ignored by the others
    zero_point_lanes: LaneBits | None = None  # codes stay unsigned, and these lanes take the zero point off
    tail: "DotOrder | None" = None  # carries on from the total, over blocks that do not fill a turn

    def fits(self, weights: Coded) -> bool:
        """Whether these choices, together, compute this type's dot product. A search skips the others."""
        step = self.sum.step or weights.block_size
        by_group = "scale" in self.grouping
        if not self.sum.fits(weights.block_size) or (by_group and step > weights.block_size // weights.groups):
            return False
        zero_lanes = self.zero_point_lanes
        if zero_lanes is not None and (
            by_group
            or not weights.zero_point
            or len(zero_lanes) != len(self.sum.lanes)
            or not Sum(zero_lanes).fits(step)
        ):
            return False
        if self.tail and not self.tail.fits(weights):
            return False
        return weights.min_field is None or (self.mins is not None and self._mins_fit(weights, self.mins))

    def _mins_fit(self, weights: Coded, mins: Mins) -> bool:
        main = self.sum
        layout = main if mins.place in ("term", "inner") else mins.sum
        if not layout.fits(weights.block_size):
            return False
        # Q8_1 stores one sum for its block, already scaled.
        if weights.min_field == "m" and (layout.lanes or layout.step or mins.place == "inner"):
            return False
        match mins.place:
            case "inner":
                return self.grouping == "(S*dw)*dx"
            case "term":
                return not main.paired
            case "before" | "after":
                finer = (main.step or weights.block_size) <= (layout.step or weights.block_size)
                return finer and main.stride == 1 and len(layout.lanes) == len(main.lanes)
        return True

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        assert isinstance(weights, Coded), f"{weights} has no integer dot product"
        assert self.fits(weights), f"{self} is no order for {weights}"
        out = np.empty((len(x), len(w)), np.float32)
        rows_at_once = max(_WEIGHTS_AT_ONCE // weights.row_length(w), 32)
        with np.errstate(all="ignore"):
            for row in range(0, len(w), rows_at_once):
                for token in range(0, len(x), _TOKENS_AT_ONCE):
                    rows, tokens = slice(row, row + rows_at_once), slice(token, token + _TOKENS_AT_ONCE)
                    out[tokens, rows] = self.from_start(weights, w[rows], x[tokens])
        return out

    def from_start(self, weights: Coded, w: Bytes, x: Bytes, start: Array | None = None) -> Array:
        """The product in this order, with `start`, such as a bias, in the first accumulator beforehand."""
        blocks = w.shape[1] // weights.block_bytes
        turn = max(self.sum.stride * (self.sum.step or weights.block_size) // weights.block_size, 1)
        whole = blocks - blocks % turn
        if self.tail is None or whole == blocks:
            return self.total(Operands.read(weights, w, x), start)
        w_main, w_tail = np.hsplit(w, [whole * weights.block_bytes])
        x_main, x_tail = np.hsplit(x, [whole * activations_of(weights).block_bytes])
        start = self.total(Operands.read(weights, w_main, x_main), start) if whole else start
        return self.tail.total(Operands.read(weights, w_tail, x_tail), start)

    def slots(self, operands: Operands, start: Array | None = None) -> Array:
        """The accumulators before the tree, without the mins."""
        return self.sum.run(self.sum.terms(self._products(operands)), start)

    def total(self, operands: Operands, start: Array | None = None) -> Array:
        main, mins = self.sum, self.mins
        if mins is None or operands.weights.min_field is None:
            return main.reduce(self.slots(operands, start))
        if mins.place in ("term", "inner", "before", "after"):
            return main.reduce(main.run(self._terms_with_mins(operands, mins), start))

        slots = self.slots(operands, start)
        left, right = _offsets(operands, mins.sum)
        offsets = mins.sum.run(mins.sum.terms((-left if mins.place == "subtracted" else left, right)))
        if mins.place == "first":
            slots[0] += mins.sum.reduce(offsets)
            return main.reduce(slots)
        if mins.place == "subtracted":
            return np.asarray(main.reduce(slots) - mins.sum.reduce(offsets))
        if mins.sum.tree == "sequential":  # left to right starts from the main total
            return np.asarray(sum(offsets, main.reduce(slots)))
        return np.asarray(main.reduce(slots) + mins.sum.reduce(offsets))

    def _terms_with_mins(self, operands: Operands, mins: Mins) -> Array:
        if mins.place == "term":
            return add_products(self._products(operands), _offsets(operands, self.sum), mins.fused)
        if mins.place == "inner":
            step, w = self.sum.step or operands.weights.block_size, operands.w
            inner = add_products(
                (operands.weight_scale(w.d, step), self._integers(operands, step)),
                (operands.weight_scale(-w.dmin, step), _min_sums(operands, step, self.sum.lanes)),
                mins.fused,
            )
            return self.sum.terms((inner, operands.token_scale("d", step)))
        terms = product(self._products(operands), self.sum.fused)
        offset_terms = product(_offsets(operands, mins.sum), mins.sum.fused)
        turns = [part.reshape(len(offset_terms), -1, *terms.shape[1:]) for part in (terms, offset_terms)]
        in_order = turns[::-1] if mins.place == "before" else turns
        return np.concatenate(in_order, axis=1).reshape(-1, *terms.shape[1:])

    def _integers(self, operands: Operands, step: int) -> Floats:
        key = step, self.sum.lanes, "scale" in self.grouping, self.zero_point_lanes
        return operands.remembered(key, lambda: self._whole_sums(operands, step))

    def _whole_sums(self, operands: Operands, step: int) -> Array:
        w, lanes = operands.w, self.sum.lanes
        if "scale" in self.grouping:
            return operands.dots(w.q, step, lanes)
        if self.zero_point_lanes is None:
            return operands.dots(operands.scaled(w.q), step, lanes)
        excess = operands.weights.zero_point * operands.group_dots(w.scales, step, self.zero_point_lanes)
        return np.asarray(operands.dots(operands.scaled(w.codes), step, lanes) - excess)

    def _products(self, operands: Operands) -> Factors:
        step = self.sum.step or operands.weights.block_size
        dw, dx = operands.weight_scale(operands.w.d, step), operands.token_scale("d", step)
        sums = self._integers(operands, step)
        match self.grouping:
            case "(dw*dx)*S":
                return dw * dx, sums
            case "(S*dw)*dx":
                return sums * dw, dx
            case "(S*dx)*dw":
                return sums * dx, dw
            case "(dw*dx*scale)*S":
                return dw * dx * operands.group_scale(step), sums
            case "(dw*scale*dx)*S":
                return dw * operands.group_scale(step) * dx, sums
            case "(dw*scale*S)*dx":
                return dw * operands.group_scale(step) * sums, dx

    def describe(self) -> str:
        parts = [f"{self.grouping} in {self.sum.describe()}"]
        if self.mins:
            parts.append(self.mins.describe())
        if self.zero_point_lanes is not None:
            parts.append("unsigned codes, with the zero point taken off in other lanes")
        if self.tail:
            parts.append(f"a leftover block as {self.tail.describe()}")
        return "; ".join(parts)


def _min_sums(operands: Operands, step: int, lanes: LaneBits) -> Floats:
    return operands.remembered(("mins", step, lanes), lambda: operands.group_dots(operands.w.mins, step, lanes))


def _offsets(operands: Operands, layout: Sum) -> Factors:
    """What the mins add to the result."""
    step = layout.step or operands.weights.block_size
    dmin = operands.weight_scale(operands.w.dmin, step)
    if operands.weights.min_field == "m":
        return dmin, operands.token_scale("s", step)
    return -dmin * operands.token_scale("d", step), _min_sums(operands, step, layout.lanes)


@dataclass(frozen=True)
class ByBatchSize(Order):
    """`many` for a batch of at least `tokens` tokens, else `few`."""

    few: Order
    many: Order
    tokens: int

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        return (self.many if len(x) >= self.tokens else self.few)(weights, w, x)

    def for_batch(self, tokens: int) -> Order:
        return (self.many if tokens >= self.tokens else self.few).for_batch(tokens)


@dataclass(frozen=True)
class ByPosition(Order):
    """`grouped` for the tokens that fill groups of `tokens`, and `leftover` for the last few."""

    grouped: Order
    leftover: Order
    tokens: int = 4

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        whole = len(x) - len(x) % self.tokens
        return np.concatenate([self.grouped(weights, w, x[:whole]), self.leftover(weights, w, x[whole:])])

    def for_batch(self, tokens: int) -> Order:
        return (self.grouped if tokens >= self.tokens else self.leftover).for_batch(tokens)


@dataclass(frozen=True)
class ByChunk(Order):
    """One thread of ggml cuts the output into chunks of about 16 by 16. It takes `two_rows` for a chunk whose sides
    are even, if those of the whole are too."""

    one_row: Order
    two_rows: Order

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        sizes = len(x), len(w)
        if any(size % 2 for size in sizes):
            return self.one_row(weights, w, x)
        counts = [math.ceil(size / _CHUNK_SIDE) for size in sizes]
        is_cut = math.prod(counts) >= _FEWEST_CHUNKS
        tokens, rows = (_in_even_chunk(size, count if is_cut else 1) for size, count in zip(sizes, counts, strict=True))
        paired, is_paired = self.two_rows(weights, w, x), tokens[:, None] & rows
        return paired if is_paired.all() else np.where(is_paired, paired, self.one_row(weights, w, x))

    def for_batch(self, tokens: int) -> Order:
        return self.one_row if tokens % 2 else self.two_rows


def _in_even_chunk(size: int, chunks: int) -> Array:
    side = math.ceil(size / chunks) or 1
    return np.asarray(np.minimum(side, size - np.arange(size) // side * side) % 2 == 0)
