"""Orders that ports have, and llama.cpp does not."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Bytes, Floats
from parity.formats import Coded, Format, activations_of
from parity.ops.matmul.orders.operands import Operands
from parity.ops.matmul.orders.order import Order
from parity.ops.matmul.orders.sums import FusedOperand, Sum, add_products, product


@dataclass(frozen=True)
class ByGroups(Order):
    """`sum += dx * subtotal`, where each group adds `(dw * scale) * S - (dmin * min) * bsum` to the subtotal."""

    fused: bool = False
    mins: FusedOperand | None = None  # how a group's two products are joined; None if each is added on its own

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        assert isinstance(weights, Coded)
        operands, step = Operands.read(weights, w, x), weights.block_size // weights.groups
        parts, summing = operands.w, Sum(fused=self.fused)
        main = (
            operands.weight_scale(parts.d, step) * operands.group_scale(step),
            operands.dots(parts.q, step, ()).astype(np.float32),
        )
        mins = operands.weight_scale(-parts.dmin, step), operands.group_dots(parts.mins, step, ()).astype(np.float32)
        if self.mins:
            terms = add_products(main, mins, self.mins)
        else:
            terms = np.stack([product(main, self.fused), product(mins, self.fused)], axis=1)
        # Blocks take the place of lanes, so that each has a sum of its own.
        subtotals = summing.run(terms.reshape(parts.d.shape[1], -1, len(x), len(w)).swapaxes(0, 1))
        scales = operands.token_scale("d", weights.block_size)
        return np.asarray(summing.run(summing.terms((subtotals[:, None], scales)))[0])

    def describe(self) -> str:
        fusing = "fused" if self.fused or self.mins in ("first", "second") else "unfused"
        return f"a float subtotal of (dw*scale)*S over each block's groups, times dx, {fusing}"


@dataclass(frozen=True)
class ByPanels(Order):
    """Each `elements` of a row have a sum of their own, which is then added to the total."""

    inner: Order
    elements: int

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        cuts = range(self.elements, weights.row_length(w), self.elements)
        w_panels, x_panels = (
            map(np.ascontiguousarray, np.hsplit(data, [fmt.row_bytes(cut) for cut in cuts]))
            for data, fmt in ((w, weights), (x, activations_of(weights)))
        )
        first, *others = (self.inner(weights, *panel) for panel in zip(w_panels, x_panels, strict=True))
        return sum(others, first)

    def describe(self) -> str:
        return f"a subtotal for every {self.elements} elements, each as {self.inner.describe()}"
