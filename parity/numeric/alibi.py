"""ALiBi: each head multiplies the mask by a slope of its own."""

import numpy as np

from parity.arrays import Doubles


def ratios_and_powers(max_bias: float, heads: int) -> tuple[Doubles, Doubles]:
    """The ratios as exponents of 2. The heads past the largest power of two take the slopes halfway between."""
    head, whole = np.arange(heads, dtype=np.float64), 1 << heads.bit_length() - 1
    is_extra = head >= whole
    return -max_bias / whole / np.where(is_extra, 2, 1), np.where(is_extra, 2 * (head - whole) + 1, head + 1)


def slopes(max_bias: float, heads: int) -> Doubles:
    exponents, powers = ratios_and_powers(max_bias, heads)
    return np.asarray(2.0 ** (exponents * powers))


def slope_roundings(max_bias: float, heads: int) -> Doubles:
    """The largest error of each head's ALiBi slope, in ulp. A rounded ratio is raised to a power, which multiplies its
    error."""
    return (2 * ratios_and_powers(max_bias, heads)[1] + max_bias + 2) * (1 if max_bias > 0 else 0)
