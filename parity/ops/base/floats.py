"""Float values and steps that several ops share."""

from functools import cache
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import ArrayLike

from parity.arrays import Array, Floats
from parity.inputs.noise import Noise

LENGTHS = (1, 3, 7, 37)  # around the widths of vectors
LARGEST_DRAW = 0xFFFF  # Noise.integers draws 16 bits, so a wider range is reached by scaling
NOT_FINITE = "Inf and NaN are outside the input domain"
SUMS = {"in float32, left to right": np.float32, "in double precision": np.float64}


def both_signs(*sizes: float) -> Floats:
    return np.array([sign * size for size in sizes for sign in (1, -1)], np.float32)


EDGES = both_signs(0.0, 2.0**-149, 2.0**-126, 2.0**-24, 1, 1 + 2.0**-23, 3.4028234e38, np.inf, np.nan)
# Around the places where exp leaves the normal floats, and where llama.cpp's changes its method.
EXP_EDGES = both_signs(0.0, 2.0**-149, 1e-30, 1e-7, 17, 86.9, 87.4, 87.8, 88.3, 88.5, 88.8, 95, 103.9, 133, 134, 1e30)
COARSE_EXP = "is close to the true function, but by a coarser exp than llama.cpp's"


@cache
def _libm_function(name: str, arguments: int) -> Any:
    ffi = FFI()
    ffi.cdef(f"float {name}({', '.join(['float'] * arguments)});")
    library = ffi.dlopen(None)  # Python links libm. To find it by name takes ldconfig, which musl lacks
    return np.frompyfunc(lambda *values: getattr(library, name)(*values), arguments, 1)


def libm(name: str, *arguments: ArrayLike) -> Floats:
    """A function of this process's C library. NumPy's own float32 functions round otherwise."""
    return np.asarray(_libm_function(name, len(arguments))(*arguments), np.float32)


def start_middle_and_tail(noise: Noise, k: int, unit: int = 1) -> list[slice]:
    """Three slices of a row of length `k`, each of whole units: one at its start, one at a random place in its middle
    and one at its tail."""
    units = k // unit
    length = max(1, min(units // 3, 256 // unit))
    free_units = max(units - 3 * length, 0)
    middle = length + int(noise.integers(0, LARGEST_DRAW, 1)[0]) * free_units // LARGEST_DRAW
    starts = 0, min(middle, units - length), units - length
    return [slice(start * unit, (start + length) * unit) for start in starts]


def with_hazards(x: Floats, noise: Noise, unit: int) -> Floats:
    """A copy of `x`, which needs seven rows or more. Three rows get zeros and three a peak, each at another place."""
    lines, (start, middle, tail) = x.reshape(-1, x.shape[-1]).copy(), start_middle_and_tail(noise, x.shape[-1], unit)
    lines[1, start], lines[3, middle], lines[5, tail] = 0, 0, 0
    lines[2, 0], lines[4, middle.start], lines[-1, -1] = 97, 101, 103
    lines[5, middle.stop - 1] *= -100
    return lines.reshape(x.shape)


def sum_in_order(values: Array, kind: type) -> Array:
    """The sum of each row, left to right, in the float type `kind`. `cumsum` keeps to that order, where `sum` goes
    pairwise."""
    return np.cumsum(values, axis=-1, dtype=kind)[..., -1:]


def sum_of_chance_errors(limits: Array, axis: int) -> Array:
    """How far independent errors, each within its limit, add up. A rounding's standard deviation is under 0.6 of its
    limit, so four times the root of the sum of squares is about seven of them."""
    return np.asarray(np.minimum(limits.sum(axis=axis), 4 * np.sqrt((limits * limits).sum(axis=axis))))
