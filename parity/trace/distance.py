"""How far apart two versions of one tensor are."""

from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from parity.arrays import Array, first_place
from parity.judge.compare import show_value, ulp_distance
from parity.trace.graph import Shape


@dataclass(frozen=True)
class Mismatch:
    index: Shape
    a: str  # the bits, then the value
    b: str
    ulps: int | None


@dataclass(frozen=True)
class Distance:
    values: int
    differing: int
    max_ulps: int | None = None  # over the values that are finite on both sides; none for integers
    max_error: float | None = None
    first: Mismatch | None = None
    other_shape: Shape | None = None  # B's, if it does not fit; then every value counts as differing
    relative_error: float | None = None  # the error's Euclidean length over that of A, where both are finite


def measure(a: Array, b: Array) -> Distance:
    """+0 is not -0, and any NaN equals any NaN. Ulps are those of A's type."""
    if not same_layout(a.shape, b.shape):
        values = max(a.size, b.size)
        return Distance(values, values, other_shape=b.shape)
    b = b.reshape(a.shape)
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return Distance(a.size, 0)
    with np.errstate(all="ignore"):
        differs = ((a != b) | (np.signbit(a) != np.signbit(b))) & ~(np.isnan(a) & np.isnan(b))
        if not differs.any():
            return Distance(a.size, 0)
        left, right = a[differs], b[differs]
        errors = np.abs(left.astype(np.float64) - right)
        finite = np.isfinite(errors)
        ulps = None
        if a.dtype.kind == "f":  # a wider B can differ by less than one, which is still not none
            ulps = np.maximum(ulp_distance(left, right.astype(a.dtype)), 1)
        relative = np.linalg.norm(errors[finite]) / np.linalg.norm(a[np.isfinite(a)].astype(np.float64))
    index = first_place(differs)
    return Distance(
        values=a.size,
        differing=left.size,
        max_ulps=int(ulps[finite].max()) if ulps is not None and finite.any() else None,
        max_error=float(errors[finite].max()) if finite.any() else None,
        relative_error=float(relative) if finite.any() and np.isfinite(relative) else None,
        first=Mismatch(index, _show(left), _show(right), int(ulps[0]) if ulps is not None and finite[0] else None),
    )


def same_layout(a: Shape, b: Shape) -> bool:
    """True if one shape only splits the other's axes: (9, 576) and (1, 9, 9, 64), but not (576, 9)."""
    cuts_a, cuts_b = (set(accumulate(shape, mul, initial=1)) for shape in (a, b))
    return bool(np.prod(a) == np.prod(b)) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def _show(values: Array) -> str:
    return show_value(values[0]) if values.dtype.kind == "f" else str(values[0])
