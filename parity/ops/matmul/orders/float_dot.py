"""Dot products that multiply floats element by element: the float types', and those that dequantize first."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Format, activations_of
from parity.ops.matmul.orders.order import Order
from parity.ops.matmul.orders.sums import SCALAR, Sum


@dataclass(frozen=True)
class FloatDot(Order):
    sum: Sum = SCALAR  # elements go to its lanes, which are the lowest bits, and then to its accumulators
    by_block: bool = False  # each block of the weights is summed alone, and then added to the total

    def slots(self, weights: Format, w: Bytes, x: Bytes) -> Array:
        """The accumulators before the tree: [slots, tokens, rows], or by block [slots, blocks, tokens, rows]."""
        lanes = 1 << len(self.sum.lanes)
        span = weights.block_size if self.by_block else weights.row_length(w)
        left, right = weights.dequantize(w), activations_of(weights).dequantize(x)

        def by_step(values: Floats) -> Array:
            """[steps, lanes, spans, n]. Zeros fill the last step, and change no sum."""
            spans = np.pad(values.reshape(len(values), -1, span), ((0, 0), (0, 0), (0, -span % lanes)))
            return spans.T.reshape(-1, lanes, *spans.shape[1::-1])

        slots = self.sum.run(self.sum.terms((by_step(left)[..., None, :], by_step(right)[..., None])))
        return slots if self.by_block else slots[:, 0]

    def finish(self, slots: Array) -> Floats:
        total = self.sum.reduce(slots)
        return np.asarray(sum(total[1:], total[0]) if self.by_block else total, np.float32)

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            return self.finish(self.slots(weights, w, x))

    def describe(self) -> str:
        return f"a float product for each element, in {self.sum.describe()}" + (
            ", block by block" if self.by_block else ""
        )
