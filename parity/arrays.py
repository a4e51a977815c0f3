"""The array types that cross module borders, and their bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

POISON = 0x7B  # what unwritten memory holds. As floats it is 1.3e36: no sum of ours, and it swamps one added to it
NAN_POISON = 0xFF  # NaN in every float type, which survives a product with 0


def as_bytes(array: Array) -> Bytes:
    """The array's rows as uint8, so that the last axis counts bytes."""
    return np.ascontiguousarray(array).view(np.uint8)


def bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def with_one_nan(values: Array) -> Array:
    """NaN payloads depend on the CPU and on the order of operands, so they are never compared."""
    is_nan = np.isnan(values)
    return np.where(is_nan, values.dtype.type("nan"), values) if is_nan.any() else values


def differing(got: Array, want: Array) -> Array:
    """A mask of the elements whose bits differ, so +0 is not -0."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), "outputs are never trimmed or broadcast"
    return np.asarray(bits(got) != bits(want))


def unwritten(output: Array) -> Array:
    return np.asarray(bits(output) == int.from_bytes(bytes([POISON]) * output.itemsize))


def first_place(mask: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))
