"""A request for calls, as `calls/calls.h` declares it, and the table in shared memory that holds its arrays.

The table has a description of each array, then their values, then room for the results. An array is stored in its own
shape, with a stride of 0 along each axis that it is broadcast over.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache

import numpy as np

from parity.arrays import Array, Bytes

MOST_ARGUMENTS = 24
MOST_FLOATS = 8
AXES = 4
SLOT_BYTES = 8
HEADER = struct.Struct(f"4q32s{AXES}q3q")  # function, seconds, threads, repeats, signature, then the grid's fields
DESCRIPTION = struct.Struct(f"2q{AXES}q")  # position among the arguments, address, strides
SINGLE_CALL = (*[1] * AXES, 0, 0, 0)  # the grid's fields: shape, number of arrays, their address, that of the results

Argument = int | float | Array


def slot_type(kind: str) -> type[np.float64 | np.int64]:
    return np.float64 if kind in "fd" else np.int64


@cache
def constants_layout(kinds: str) -> struct.Struct:
    if len(kinds) > MOST_ARGUMENTS or sum(kind in "fd" for kind in kinds) > MOST_FLOATS:
        raise ValueError(f"A call takes at most {MOST_ARGUMENTS} arguments, and {MOST_FLOATS} floats; got {kinds!r}")
    slots = "".join("d" if kind in "fd" else "q" for kind in kinds)
    return struct.Struct(f"{slots}{SLOT_BYTES * (MOST_ARGUMENTS - len(kinds))}x")


def _without_repetition(array: Array) -> Array:
    """Undoes np.broadcast_to."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


class CallTable:
    def __init__(self, signature: str, arguments: Sequence[Argument]) -> None:
        self._signature = signature
        arrays = {position: argument for position, argument in enumerate(arguments) if isinstance(argument, np.ndarray)}
        self.constants = [0 if position in arrays else argument for position, argument in enumerate(arguments)]
        self.shape: tuple[int, ...] = np.broadcast(*arrays.values()).shape
        if len(self.shape) > AXES:
            raise ValueError(f"Arguments broadcast over at most {AXES} axes; got {self.shape}")
        self._arrays = {position: _without_repetition(array) for position, array in arrays.items()}
        self._values_at = DESCRIPTION.size * len(arrays)
        self._results_at = self._values_at + SLOT_BYTES * sum(array.size for array in self._arrays.values())
        self.size = self._results_at + SLOT_BYTES * math.prod(self.shape)

    def write(self, memory: Bytes, address: int) -> tuple[int, ...]:
        """Fills memory that the worker has at `address`, and gives the grid's fields of the request."""
        offset, spare_axes = self._values_at, AXES - len(self.shape)
        for index, (position, array) in enumerate(self._arrays.items()):
            stored = np.ndarray(array.shape, slot_type(self._signature[1 + position]), memory, offset)
            stored[...] = array
            strides = [0] * AXES
            for axis in range(-array.ndim, 0):
                if array.shape[axis] > 1:
                    strides[axis - spare_axes] = stored.strides[axis] // SLOT_BYTES
            DESCRIPTION.pack_into(memory.data, index * DESCRIPTION.size, position, address + offset, *strides)
            offset += stored.nbytes
        return *self.shape, *[1] * spare_axes, len(self._arrays), address, address + self._results_at

    def results(self, memory: Bytes) -> Array:
        return np.ndarray(self.shape, slot_type(self._signature[0]), memory, self._results_at).copy()
