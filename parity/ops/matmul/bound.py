"""The bound: how far from the exact dot product any order of float32 operations can land.

|got - exact| <= (K + 8) * 2^-24 * (sum(|x| * (|scale| * (q + z) + |min|)) + |bias|)
"""

from functools import lru_cache

import numpy as np

from parity.arrays import Bytes, Doubles
from parity.formats import Coded, Format, activations_of
from parity.ops.base import ULP, Bound, Case

FLOAT32 = np.finfo(np.float32)


def _times(x: Doubles, w: Doubles) -> Doubles:
    # Not `@`: BLAS threads would fight the workers for the cores.
    return np.asarray(np.einsum("tk,rk->tr", x, w))


def _smallest_scale(fmt: Format, data: Bytes, values: Doubles) -> Doubles:
    """Of each row, leaving out zeros."""
    if isinstance(fmt, Coded):
        blocks = fmt.blocks(data)
        values = np.hstack([fmt.read_d(blocks), *([blocks[fmt.min_field]] if fmt.min_field else [])]).astype(np.float64)
    return np.asarray(np.abs(values).min(axis=1, where=values != 0, initial=1.0))


@lru_cache(maxsize=1)
def _weights(case: Case) -> tuple[Doubles, Doubles, Doubles]:
    """A case has a bound for each encoding of its activations, and they share this."""
    fmt, w = case.op.format, case["w"]
    values = fmt.exact_values(w)
    return values, fmt.magnitudes(w), _smallest_scale(fmt, w, values)


def bound_of(case: Case, x_format: Format | None = None, x: Bytes | None = None, stored_sum: bool = True) -> Bound:
    """With the case's own activations, or with `x` in another encoding."""
    fmt, x_format, x = case.op.format, x_format or activations_of(case.op.format), case.x if x is None else x
    with np.errstate(all="ignore"):
        values, magnitudes, smallest = _weights(case)
        x_values = x_format.exact_values(x)
        exact, size = _times(x_values, values), _times(np.abs(x_values), magnitudes)
        if stored_sum and x_format.has_field("s") and fmt.has_field("m"):
            # llama.cpp multiplies m by the rounded sum that Q8_1 stores, and not by the true one.
            m, stored = fmt.blocks(case["w"])["m"].astype(np.float64), x_format.blocks(x)["s"].astype(np.float64)
            exact += _times(stored - x_values.reshape(*stored.shape, -1).sum(axis=-1), m)
            size = np.maximum(size, _times(np.abs(stored), np.abs(m)))
        if "bias" in case:
            exact, size = exact + case["bias"], size + np.abs(case["bias"])
        least = _smallest_scale(x_format, x, x_values)[:, None] * smallest
        # A kernel may multiply a weight's scale by the integer sum before the activation's scale shrinks it.
        headroom = np.maximum(size, 127 * magnitudes.sum(axis=1))
        applies = (least >= FLOAT32.tiny) & (headroom < FLOAT32.max) & np.isfinite(exact)
    # In any order, a term passes through K - 1 additions at most, and through a few products.
    return Bound(exact, (case.k + 8) * ULP * size, applies)
