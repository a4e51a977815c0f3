"""The faults that an audit tries in a product."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from parity.ops.base import Case, KnownFault
from parity.ops.base.faults import NodeFault

TAILS = (1, 8, 16, 32, 64, 256)


def lost_inputs(k: int) -> Iterator[KnownFault]:
    """Sums that leave out one end of a row. A check has no need to guess: it probes which inputs count."""

    def without(lost: slice, case: Case) -> Case:
        x = case["x_float"].copy()
        x[..., lost] = 0
        return case.having(x_float=x)

    for count in sorted(tail for tail in {*TAILS, *(k % width for width in (*TAILS, 128, 512, 1024))} if 0 < tail < k):
        detail = f"leaves out the last {count} of its inputs"
        yield KnownFault("node", "dropped-tail", detail, partial(without, slice(-count, None)))
    for count in (count for count in (32, 256) if count < k):
        yield KnownFault(
            "node", "block-count", f"leaves out the first {count} of its inputs", partial(without, slice(count))
        )


def other_groupings(heads: int) -> Iterator[NodeFault]:
    def regrouped(choose: Callable[[int, int], int], cases: list[Case]) -> list[Case]:
        """A product whose heads share matrices has a case for each matrix. This gives one for each head."""
        rows = np.concatenate([case["x_float"] for case in cases])
        if len(rows) % heads:  # the fault was found in a layer with other heads
            return cases
        by_head = np.split(rows, heads)
        return [cases[choose(head, len(cases))].having(x=None, x_float=x) for head, x in enumerate(by_head)]

    by_remainder = "gives head h the KV head h % kv_heads, not h / (heads / kv_heads)"
    yield NodeFault("operand", by_remainder, partial(regrouped, lambda head, groups: head % groups))
    yield NodeFault("operand", "gives every head the first KV head", partial(regrouped, lambda head, groups: 0))
