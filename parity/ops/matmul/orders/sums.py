"""Running sums in vector lanes, and the trees that bring the lanes together."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity.arrays import Array
from parity.ops.base.fma import add_rounding_once, exact_product

# The bits of an element's index that make its lane number, lowest first. () is a scalar sum,
# (0, 1, 2) is lane `e % 8`, and (2, 3, 4) is lane `e % 32 // 4`.
LaneBits = tuple[int, ...]
Tree = Literal["sequential", "halves", "neighbours", "halves-then-neighbours"]
Walk = Literal["forward", "backward", "pairwise", "compensated"]
# Of two products that are added to each other, the one that is not rounded first.
FusedOperand = Literal["neither", "first", "second"]
Factors = tuple[Array, Array]

WALK_WORDS: dict[Walk, str] = {
    "forward": "first to last",
    "backward": "last to first",
    "pairwise": "by halving the row again and again",
    "compensated": "with Kahan's compensation",
}
TREE_WORDS: dict[Tree, str] = {
    "sequential": "left to right",
    "halves": "half onto half",
    "neighbours": "in neighbouring pairs",
    "halves-then-neighbours": "half onto half down to four, then in neighbouring pairs",
}


def product(factors: Factors, fused: bool) -> Array:
    """A float64 result marks a product that is yet to be rounded, by the addition that takes it."""
    return exact_product(*factors) if fused else np.asarray(factors[0] * factors[1])


def add_products(first: Factors, second: Factors, fused: FusedOperand) -> Array:
    return add_rounding_once(product(first, fused == "first"), product(second, fused == "second"))


def describe_lanes(lanes: LaneBits) -> str:
    if lanes == tuple(range(lanes[0], lanes[0] + len(lanes))):
        run = f" // {1 << lanes[0]}" if lanes[0] else ""
        return f"{1 << len(lanes)} lanes (element % {2 << lanes[-1]}{run})"
    return f"{1 << len(lanes)} lanes (by bits {', '.join(map(str, lanes))} of the element's index)"


def _by_tree(slots: Array, tree: Tree) -> Array:
    if tree == "sequential":
        return np.asarray(sum(slots[1:], slots[0]))
    while len(slots) > 1:
        if tree == "halves" or (tree == "halves-then-neighbours" and len(slots) > 4):
            slots = slots[: len(slots) // 2] + slots[len(slots) // 2 :]
        else:
            slots = slots[0::2] + slots[1::2]
    return np.asarray(slots[0])


def _pairwise(terms: Array) -> Array:
    half = len(terms) // 2
    return np.asarray(_pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0])


def _compensated(terms: Array, total: Array) -> Array:
    lost = np.zeros_like(total)
    for term in terms:
        corrected = term - lost
        total, before = total + corrected, total
        lost = (total - before) - corrected
    return total


@dataclass(frozen=True)
class Sum:
    """How a row's terms become one float. The default is a plain scalar loop."""

    lanes: LaneBits = ()  # the elements that a lane gets in one step are summed as integers
    step: int | None = None  # elements in each float step, if fewer than a block
    accumulators: int = 1  # steps go to them in turn; the tree sees them side by side
    fused: bool = False  # a term's last multiplication is fused with its addition
    tree: Tree = "sequential"
    paired: FusedOperand | None = None  # two steps are added to each other, then to the accumulator
    double: bool = False  # the accumulators and the tree are float64
    merge: Tree | None = None  # the accumulators are first added lane by lane, by this tree
    walk: Walk = "forward"

    @property
    def stride(self) -> int:
        """The steps in one turn of the main loop."""
        return self.accumulators * (2 if self.paired else 1)

    def fits(self, block_size: int) -> bool:
        step = self.step or block_size
        has_tree = (self.merge or self.tree) == "sequential" or self.accumulators.bit_count() == 1
        if self.walk in ("pairwise", "compensated") and (self.fused or self.double or self.stride > 1):
            return False
        return block_size % step == 0 and all(1 << bit < step for bit in self.lanes) and has_tree

    def terms(self, factors: Factors) -> Array:
        """What is added to the accumulators, [steps, lanes, tokens, rows]."""
        if self.paired is None:
            return product(factors, self.fused)
        a, b = factors
        even = len(a) - len(a) % 2
        pairs = add_products((a[:even:2], b[:even:2]), (a[1::2], b[1::2]), self.paired)
        return np.concatenate([pairs, a[even:] * b[even:]])

    def run(self, terms: Array, start: Array | None = None) -> Array:
        """[steps, lanes, tokens, rows] -> [accumulators * lanes, tokens, rows]."""
        lanes = terms.shape[1]
        totals = np.zeros((self.accumulators, *terms.shape[1:]), np.float64 if self.double else np.float32)
        if start is not None:
            totals[0, 0] = start
        if self.walk in ("pairwise", "compensated"):
            first_total: Array = totals[0]
            return first_total + _pairwise(terms) if self.walk == "pairwise" else _compensated(terms, first_total)
        if self.walk == "backward":
            terms = terms[::-1]
        for first in range(0, len(terms), self.accumulators):
            turn = terms[first : first + self.accumulators]
            if self.double or turn.dtype == np.float32:
                totals[: len(turn)] += turn
            else:
                totals[: len(turn)] = add_rounding_once(turn, totals[: len(turn)])
        return totals.reshape(self.accumulators * lanes, *terms.shape[2:])

    def reduce(self, slots: Array) -> Array:
        """[slots, tokens, rows] -> [tokens, rows]."""
        if self.merge:
            slots = _by_tree(slots.reshape(self.accumulators, -1, *slots.shape[1:]), self.merge)
        return _by_tree(slots, self.tree)

    def describe(self) -> str:
        parts = [describe_lanes(self.lanes) if self.lanes else "one lane"]
        if self.accumulators > 1:
            parts.append(f"{self.accumulators} accumulators in turn")
        if self.merge:
            parts.append(f"merged {TREE_WORDS[self.merge]}")
        if self.lanes or self.accumulators > 1:
            parts.append(f"added up {TREE_WORDS[self.tree]}")
        if self.walk != "forward":
            parts.append(f"summed {WALK_WORDS[self.walk]}")
        if self.step:
            parts.append(f"a float step every {self.step} elements")
        if self.double:
            parts.append("in double precision")
        if self.paired:
            parts.append(f"blocks added in pairs with {self.paired} product fused")
        else:
            parts.append("fused" if self.fused else "unfused")
        return ", ".join(parts)


SCALAR = Sum()
