"""Fused multiply-add in float32, which NumPy lacks."""

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Doubles, Floats


def exact_product(a: ArrayLike, b: ArrayLike) -> Doubles:
    """Two float32 values have a product of 48 bits, well inside float64's range."""
    return np.asarray(np.multiply(np.asarray(a, np.float32), np.asarray(b, np.float32), dtype=np.float64))


def add_rounding_once(a: Array, b: Array) -> Floats:
    """The float32 nearest to a + b. An operand may be a float64, such as an exact product."""
    total = np.asarray(a + b)
    if total.dtype == np.float32:
        return total
    # Rounding to float64 can land on a float32 tie that the true sum is not on. So round to odd instead:
    # cut toward zero, and set the last bit if anything was lost (Boldo and Melquiond, 2008).
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    direction = lost * np.sign(total)  # NaN where the sum is not finite, which leaves it as it is
    overshot = direction < 0
    odd = (total.view(np.int64) - overshot) | (overshot | (direction > 0))
    return np.asarray(odd.view(np.float64), np.float32)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """a * b + c with one rounding, as IEEE 754 defines it."""
    with np.errstate(all="ignore"):
        return add_rounding_once(exact_product(a, b), np.asarray(c, np.float32))
