"""A softmax in float64 with its bound, and the usual ways to write one in float32."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.numeric.bounded import COARSE_EXP_ERROR, COARSE_UNDERFLOW, HALF_TABLE, ULP, UNDERFLOW
from parity.ops.base import Case, Formula, floats
from parity.ops.base.floats import libm
from parity.ops.base.soundness import Coarse, Estimate

NO_SINK = np.float32(-np.inf)


@dataclass(frozen=True)
class _SumsRight(Estimate):
    def outside_coarse(self, got: Array) -> Array:
        """However coarse the exp is, a row is divided by its own sum. Only a sink's share of that is missing."""
        exact = self.exact.reshape(got.shape)
        if (outside := super().outside_coarse(got) & ~np.isnan(exact)).any():
            return np.asarray(outside)
        total = np.nan_to_num(exact.sum(axis=-1, keepdims=True), nan=1)
        of_sink = 2 * COARSE_EXP_ERROR * total * np.abs(1 - total)
        off = np.abs(got.sum(axis=-1, keepdims=True, dtype=np.float64) - total)
        return np.broadcast_to(off > HALF_TABLE + got.shape[-1] * ULP + of_sink, got.shape)


def estimate(scaled: Doubles, bias: Array, sinks: Array | np.floating = NO_SINK, of_bias: Array | int = 0) -> Estimate:
    """A sink is one more score in each row, which has no output. `of_bias` is the bias's own error, in ULP."""
    scores = scaled + bias
    top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    below_top, sink_below_top = scores - top, sinks - top
    powers, sink_power = np.exp(below_top), np.exp(sink_below_top)
    total = powers.sum(axis=-1, keepdims=True) + sink_power
    exact = powers / total
    # An absolute error in exp's argument is a relative one in its result.
    own = np.where(exact > 0, 3 * (np.abs(scaled) + np.abs(scores) + np.abs(below_top)) + 8 + of_bias, 0)
    of_sink = sink_power / total * np.where(sink_power > 0, 3 * (np.abs(sinks) + np.abs(sink_below_top)) + 9, 0)
    # The sum has its terms' errors, by their shares, and one rounding for each addition.
    of_sum = (exact * own).sum(axis=-1, keepdims=True) + of_sink + exact.shape[-1]
    rounding = exact * (own + of_sum + 4) * ULP + UNDERFLOW
    coarse = exact * (2 * COARSE_EXP_ERROR * (1 - exact) + HALF_TABLE)
    coarse += COARSE_UNDERFLOW * (scores > -np.inf)
    return _SumsRight(exact, rounding, Coarse(coarse, "coarse-exp", floats.COARSE_EXP))


def usual_formulas(scores_of: Callable[[Case], Floats]) -> Mapping[str, Formula]:
    def by_libm(case: Case, kind: type, divides: bool) -> Array:
        scores, sinks = scores_of(case), case["sinks"][:, None, None] if "sinks" in case else NO_SINK
        top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        powers = libm("expf", scores - top)
        total = floats.sum_in_order(powers, kind) + libm("expf", sinks - top)
        return np.asarray(powers / total if divides else powers * (1 / total).astype(np.float32), np.float32)

    start = "uses libm's expf where llama.cpp has a polynomial"
    ends = {"divides by the sum": True, "multiplies by the sum's reciprocal": False}
    return {
        f"{start}, sums {how} and {end}": partial(by_libm, kind=floats.SUMS[how], divides=ends[end])
        for how, end in product(floats.SUMS, ends)
    }
