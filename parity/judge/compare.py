"""Comparing bits, and saying where they differ."""

import numpy as np

from parity.arrays import Array, bits, first_place
from parity.judge.result import Mismatch
from parity.ops.base import Case

MAP_SIZE = (16, 64)
ULP_BUCKETS = 33


def ulp_distance(got: Array, want: Array) -> Array:
    """How many values of their type apart; NaN counts as lying beyond infinity."""

    def in_order(values: Array) -> Array:
        magnitude = bits(np.abs(values)).astype(np.int64)
        return np.where(np.signbit(values), -magnitude, magnitude)

    return np.asarray(np.abs(in_order(got) - in_order(want)))


def ulp_histogram(distances: Array) -> Array:
    return np.bincount(np.frexp(distances)[1], minlength=ULP_BUCKETS)


def show_value(value: np.generic) -> str:
    """Its bits, and then the number. A byte is shown as a signed code."""
    return f"0x{value.tobytes()[::-1].hex()} ({value.view(np.int8) if value.dtype == np.uint8 else value!s})"


def mismatch_map(mask: Array) -> tuple[str, ...]:
    for axis, most in enumerate(MAP_SIZE):
        length = mask.shape[axis]
        mask = np.logical_or.reduceat(mask, np.arange(min(length, most)) * length // min(length, most), axis=axis)
    return tuple("".join(".x"[cell] for cell in line) for line in mask.tolist())


def first_mismatch(case: Case, got: Array, want: Array, mask: Array) -> Mismatch:
    place = first_place(mask)
    ours, theirs = got[place], want[place]
    ulp = int(ulp_distance(ours, theirs)) if got.dtype.kind == "f" else None
    return Mismatch(case.name, case.position(*place), show_value(ours), show_value(theirs), ulp, mismatch_map(mask))
