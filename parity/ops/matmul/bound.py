"""The bound: how far from the exact dot product any order of float32 operations can land.

|got - exact| <= (K + 8) * 2^-24 * (sum(|x| * (|scale| * (q + z) + |min|)) + |bias|)
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from parity.arrays import Array, Bytes, Doubles
from parity.formats import Coded, Format, activations_of
from parity.numeric.bounded import ULP
from parity.ops.base import Bound, Case

FLOAT32 = np.finfo(np.float32)


def _times(x: Doubles, w: Doubles) -> Doubles:
    # Not `@`: BLAS threads would fight the workers for the cores.
    return np.asarray(np.einsum("tk,rk->tr", x, w))


def _smallest_scale(fmt: Format, data: Bytes, values: Doubles) -> Doubles:
    """The smallest magnitude among each row's scales, leaving out zeros, and 1 at most."""
    if isinstance(fmt, Coded):
        blocks = fmt.blocks(data)
        values = np.hstack([fmt.read_d(blocks), *([blocks[fmt.min_field]] if fmt.min_field else [])]).astype(np.float64)
    sizes = np.abs(values)
    sizes[sizes == 0] = 1
    return np.asarray(sizes.min(axis=1, initial=1.0))


class Weights(NamedTuple):
    values: Doubles
    magnitudes: Doubles
    smallest_scales: Doubles  # of each row
    largest_sums: Doubles  # of each row, with every activation at the code 127


@lru_cache(maxsize=1)
def weights_of(case: Case) -> Weights:
    """A case has a bound for each encoding of its activations, and they share this."""
    fmt, w = case.op.format, case["w"]
    with np.errstate(all="ignore"):
        values, magnitudes = fmt.values_and_magnitudes(w)
        return Weights(values, magnitudes, _smallest_scale(fmt, w, values), 127 * magnitudes.sum(axis=1))


def _roundings(case: Case) -> float:
    """How many a term can meet. In any order that is K - 1 additions at most, and a few products.

    With random values they do not line up: n of them add up like a random walk, whose steps are half an ulp at most.
    Four times the square root is then over ten standard deviations, and keeps a lost block in view at any K.
    """
    return (min(case.k, 4 * math.sqrt(case.k)) if case.generated else case.k) + 8


def bound_of(
    case: Case,
    x_format: Format | None = None,
    x: Bytes | None = None,
    stored_sum: bool = True,
    *,
    w_values: Doubles | None = None,
    x_slack: Array | None = None,
    x_offset: Array | float = 0,
    w_offset: Array | None = None,
) -> Bound:
    """The exact product, and how far a sound kernel may be from it.

    It uses the case's own activations, or `x` in another encoding.
    `w_values` are the weights, rounded. `x_slack` is how far each activation may lie from `x`. The offsets are added to
    the size of each factor, for a kernel that makes it unsigned and takes the excess off in float.
    """
    fmt, x_format, x = case.op.format, x_format or activations_of(case.op.format), case.x if x is None else x
    with np.errstate(all="ignore"):
        values, magnitudes, smallest, largest_sums = weights_of(case)
        values = values if w_values is None else w_values
        magnitudes = magnitudes if w_offset is None else magnitudes + w_offset
        x_values = x_format.exact_values(x)
        exact, size = _times(x_values, values), _times(np.abs(x_values) + x_offset, magnitudes)
        if stored_sum and x_format.has_field("s") and fmt.has_field("m"):
            # llama.cpp multiplies m by the rounded sum that Q8_1 stores, and not by the true one.
            m, stored = fmt.blocks(case["w"])["m"].astype(np.float64), x_format.blocks(x)["s"].astype(np.float64)
            exact += _times(stored - x_values.reshape(*stored.shape, -1).sum(axis=-1), m)
            size = np.maximum(size, _times(np.abs(stored), np.abs(m)))
        if "bias" in case:
            exact, size = exact + case["bias"], size + np.abs(case["bias"])
        least = _smallest_scale(x_format, x, x_values)[:, None] * smallest
        # A kernel may multiply a weight's scale by the integer sum before the activation's scale shrinks it.
        headroom = np.maximum(size, largest_sums)
        applies = (least >= FLOAT32.tiny) & (headroom < FLOAT32.max) & np.isfinite(exact)
        slack = 0 if x_slack is None else _times(x_slack, np.abs(values))
    return Bound(exact, _roundings(case) * ULP * size + slack, applies)
