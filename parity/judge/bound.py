"""The bound: how far from the exact dot product any order of float32 operations can land.

|got - exact| <= (K + 8) * 2^-24 * (sum(|x| * (|scale| * (q + z) + |min|)) + |bias|)
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.arrays import Array, Bytes, Doubles
from parity.formats import Coded, Format
from parity.inputs.case import Case

FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Bound:
    """All are [tokens, rows]."""

    exact: Doubles
    allowed: Doubles
    applies: Array  # where no scale product or partial sum leaves float32's normal range

    def outside(self, got: Array) -> Array:
        # Written so that a NaN is outside.
        with np.errstate(all="ignore"):
            return np.asarray(self.applies & ~(np.abs(got - self.exact) <= self.allowed))

    def misfit(self, got: Array) -> float:
        """The mean error, as a share of what is allowed."""
        with np.errstate(all="ignore"):
            shares = np.abs(got - self.exact) / np.maximum(self.allowed, 1e-300)
        return float(np.minimum(np.nan_to_num(shares[self.applies], nan=1e9), 1e9).sum() / max(1, self.applies.sum()))


def _times(x: Doubles, w: Doubles) -> Doubles:
    # Not `@`: BLAS threads would fight the workers for the cores.
    return np.asarray(np.einsum("tk,rk->tr", x, w))


def _smallest_scale(fmt: Format, data: Bytes, values: Doubles) -> Doubles:
    """Of each row, leaving out zeros."""
    if isinstance(fmt, Coded):
        blocks = fmt.blocks(data)
        values = np.hstack([fmt.read_d(blocks), *([blocks[fmt.min_field]] if fmt.min_field else [])]).astype(np.float64)
    return np.asarray(np.abs(values).min(axis=1, where=values != 0, initial=1.0))


class Bounds:
    """The bounds of one case, for each encoding of its activations."""

    def __init__(self, case: Case) -> None:
        assert case.w is not None
        self.case, self.w = case, case.w

    @cached_property
    def _weights(self) -> tuple[Doubles, Doubles, Doubles]:
        fmt = self.case.op.format
        values = fmt.exact_values(self.w)
        return values, fmt.magnitudes(self.w), _smallest_scale(fmt, self.w, values)

    def given(self, x_format: Format, x: Bytes, stored_sum: bool = True) -> Bound:
        case, fmt = self.case, self.case.op.format
        with np.errstate(all="ignore"):
            values, magnitudes, smallest = self._weights
            x_values = x_format.exact_values(x)
            exact, size = _times(x_values, values), _times(np.abs(x_values), magnitudes)
            if stored_sum and x_format.has_field("s") and fmt.has_field("m"):
                m, stored = fmt.blocks(self.w)["m"].astype(np.float64), x_format.blocks(x)["s"].astype(np.float64)
                exact += _times(stored - x_values.reshape(*stored.shape, -1).sum(axis=-1), m)
                size = np.maximum(size, _times(np.abs(stored), np.abs(m)))
            if case.bias is not None:
                exact, size = exact + case.bias, size + np.abs(case.bias)
            least = _smallest_scale(x_format, x, x_values)[:, None] * smallest
            # A kernel may multiply a weight's scale by the integer sum before the activation's scale shrinks it.
            headroom = np.maximum(size, 127 * magnitudes.sum(axis=1))
            applies = (least >= FLOAT32.tiny) & (headroom < FLOAT32.max) & np.isfinite(exact)
        return Bound(exact, (case.k + 8) * 2.0**-24 * size, applies)
