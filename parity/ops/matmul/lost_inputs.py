"""The faults that an audit tries in a product."""

from collections.abc import Iterator
from functools import partial

from parity.ops.base import Case, Rewrite

TAILS = (1, 8, 16, 32, 64, 256)


def lost_inputs(k: int) -> Iterator[Rewrite]:
    """Sums that leave out one end of a row. A check has no need to guess: it probes which inputs count."""

    def without(lost: slice, case: Case) -> Case:
        x = case["x_float"].copy()
        x[..., lost] = 0
        return case.having(x_float=x)

    for count in sorted(tail for tail in {*TAILS, *(k % width for width in (*TAILS, 128, 512, 1024))} if 0 < tail < k):
        detail = f"leaves out the last {count} of its inputs"
        yield Rewrite("model", "dropped-tail", detail, partial(without, slice(-count, None)))
    for count in (count for count in (32, 256) if count < k):
        yield Rewrite(
            "model", "block-count", f"leaves out the first {count} of its inputs", partial(without, slice(count))
        )
