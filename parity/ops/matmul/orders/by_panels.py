"""The order of a GEMM that is blocked along K, which llama.cpp's are not."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Bytes, Floats
from parity.formats import Format, activations_of
from parity.ops.matmul.orders.order import Order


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
