"""The maximum or the average of a window that slides along each row."""

from collections.abc import Iterator

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source
from parity.nodes.windows import Sliding
from parity.numeric.bounded import Bounded, maximum, where

MAX, AVERAGE = 0, 1  # enum ggml_op_pool
LOWEST = float(np.finfo(np.float32).min)


def pool_1d(x: Bounded, mode: int, kernel: int, stride: int, padding: int) -> Bounded:
    """Padding holds no values: it never wins a maximum, and an average does not count it."""
    if mode not in (MAX, AVERAGE) or kernel < 1:
        raise ValueError(f"no pooling has mode {mode} and a kernel of {kernel}")
    columns = Sliding((kernel,), (stride,), (padding,), (1,)).windows(np.arange(x.shape[3]), fill=-1)
    windows, inside = x[..., columns], columns >= 0
    if mode == MAX:
        return maximum(where(inside, windows, LOWEST).max()[..., 0], LOWEST)  # even for a window of -inf
    counts: np.ndarray = inside.sum(axis=1).clip(min=1)
    return where(inside, windows, 0.0).sum()[..., 0] / counts


def _samples(shape: Shape) -> Iterator[Sample]:
    longer = (*shape[:3], shape[3] + 4)  # the smallest shape must hold a window too
    for mode in (MAX, AVERAGE):
        yield Sample(longer, mode=mode, kernel=2, stride=2, padding=0)
        yield Sample(longer, mode=mode, kernel=5, stride=3, padding=2)
    masked = Source(longer, values=lambda noise, shape: np.where(noise.floats(*shape) < 0, -np.inf, 1), is_dense=True)
    yield Sample(masked, mode=MAX, kernel=2, stride=2, padding=0)


POOL_1D = NodeOp("POOL_1D", pool_1d, dict.fromkeys(("mode", "kernel", "stride", "padding"), int), _samples)
