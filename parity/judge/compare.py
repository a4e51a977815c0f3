"""Comparing bits, and saying where they differ."""

import numpy as np

from parity.arrays import Array, bits, first_place
from parity.judge.result import Mismatch
from parity.ops.base import Case, position_text
from parity.subjects.narrow import encoded, output_type

MAP_SIZE = (16, 64)
ULP_BUCKETS = 33


def ulp_distance(got: Array, want: Array) -> Array:
    """How many values of their type apart; NaN counts as lying beyond infinity."""

    def in_order(values: Array) -> Array:
        magnitude = bits(np.abs(values)).astype(np.int64)
        return np.where(np.signbit(values), -magnitude, magnitude)

    return np.asarray(np.abs(in_order(got) - in_order(want)))


def as_written(case: Case, values: Array) -> Array:
    """The values with the bits that the kernel wrote. NumPy has no BF16, but its bits are in the same order as
    F16's."""
    return encoded(values, fmt).view(np.float16) if (fmt := output_type(case.op)) else values


def ulp_histogram(distances: Array) -> Array:
    return np.bincount(np.frexp(distances)[1], minlength=ULP_BUCKETS)


def show_value(value: np.generic, written: np.generic | None = None) -> str:
    """A value as text: its bits in hex, and then the number. A byte is shown as a signed code."""
    pattern = (value if written is None else written).tobytes()[::-1].hex()
    return f"0x{pattern} ({value.view(np.int8) if value.dtype == np.uint8 else value!s})"


def mismatch_map(mask: Array) -> tuple[str, ...]:
    """A 2-D mask as lines of text, shrunk to MAP_SIZE at most, with an `x` for each cell that holds a mismatch."""
    for axis, most in enumerate(MAP_SIZE):
        length = mask.shape[axis]
        mask = np.logical_or.reduceat(mask, np.arange(min(length, most)) * length // min(length, most), axis=axis)
    return tuple("".join("x" if cell else "." for cell in line) for line in mask.tolist())


def first_mismatch(case: Case, got: Array, want: Array, mask: Array) -> Mismatch:
    place = first_place(mask)
    values = np.array([got[place], want[place]], got.dtype if got.dtype.kind == "f" else None)
    written = as_written(case, values)
    ulp = int(ulp_distance(*written)) if got.dtype.kind == "f" else None
    ours, theirs = map(show_value, values, written)
    return Mismatch(case.name, position_text(case, *place), ours, theirs, ulp, mismatch_map(mask))
