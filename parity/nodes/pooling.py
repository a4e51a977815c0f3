"""The maximum or the average of a window that slides along each row."""

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample
from parity.numeric.bounded import Bounded, maximum, where

MAX, AVERAGE = 0, 1  # enum ggml_op_pool
LOWEST = float(np.finfo(np.float32).min)


def pool_1d(x: Bounded, mode: int, kernel: int, stride: int, padding: int) -> Bounded:
    """Padding holds no values: it never wins a maximum, and an average does not count it."""
    if mode not in (MAX, AVERAGE) or kernel < 1:
        raise ValueError(f"no pooling has mode {mode} and a kernel of {kernel}")
    length = x.value.shape[3]
    columns = np.arange((length + 2 * padding - kernel) // stride + 1)[:, None] * stride - padding + np.arange(kernel)
    inside = (columns >= 0) & (columns < length)
    windows = x[..., columns.clip(0, length - 1)]
    if mode == MAX:
        return maximum(where(inside, windows, LOWEST).max()[..., 0], LOWEST)  # Even for a window of -inf.
    counts: np.ndarray = inside.sum(axis=1).clip(min=1)
    return where(inside, windows, 0.0).sum()[..., 0] / counts


def pool_1d_samples(shape: tuple[int, ...]) -> list[Sample]:
    longer = (*shape[:3], shape[3] + 4)  # The smallest shape must hold a window too.
    return [
        Sample(longer, mode=mode, kernel=kernel, stride=stride, padding=padding)
        for mode in (MAX, AVERAGE)
        for kernel, stride, padding in ((2, 2, 0), (5, 3, 2))
    ]


POOL_1D = NodeOp(
    "POOL_1D",
    pool_1d,
    params={"mode": int, "kernel": int, "stride": int, "padding": int},
    samples=pool_1d_samples,
)
