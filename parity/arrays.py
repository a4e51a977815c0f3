"""Names for the array types that cross module borders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


def as_bytes(array: Array) -> Bytes:
    """The same rows, with the last axis counting bytes."""
    return np.ascontiguousarray(array).view(np.uint8)
