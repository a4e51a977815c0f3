"""Constructed weights and activations that come out the same with every NumPy and on every CPU.

The bytes are SHAKE-256's, and all arithmetic on them is exact or one correctly rounded step.
"""

import hashlib
import math

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Activation, Coded, Format
from parity.inputs.real import real_weights


def unit_length(fmt: Format) -> int:
    """The shortest row that is whole blocks of both the weights and their activations."""
    return max(fmt.block_size, 32)


class Noise:
    def __init__(self, label: str) -> None:
        self._label, self._draws = label, 0

    def integers(self, low: int, high: int, *shape: int) -> Array:
        """An array of this shape, of random integers from `low` to `high`, both included."""
        self._draws += 1
        stream = hashlib.shake_256(f"{self._label} {self._draws}".encode()).digest(2 * math.prod(shape))
        drawn, count = np.frombuffer(stream, "<u2").astype(np.int32).reshape(shape), high - low + 1
        return np.asarray(drawn - drawn // count * count + low)  # NumPy has vector code for //, and none for %

    def signs(self, *shape: int) -> Array:
        return np.asarray(2 * self.integers(0, 1, *shape) - 1)

    def halves(self, *shape: int, spread: int = 2) -> Floats:
        """Positive half-precision values within `spread` binades of 1/64."""
        bits = self.integers((9 - spread) << 10, (10 + spread << 10) - 1, *shape)
        return np.asarray(bits.astype(np.uint16).view(np.float16), np.float32)

    def floats(self, *shape: int) -> Floats:
        """Both signs, below 1, with full mantissas."""
        whole = self.integers(-2048, 2047, *shape) * 8192 + self.integers(0, 8191, *shape)
        return np.asarray(whole / 2**24, np.float32)

    def weights(self, fmt: Format, rows: int, k: int, spread: int = 2, large: bool = False) -> Bytes:
        """Any codes under any group scales. `large` keeps to the top levels, whose sums need rounding."""
        shape = (rows, k // fmt.block_size)
        if not isinstance(fmt, Coded):
            pool = real_weights(fmt).reshape(-1, fmt.block_bytes)
            return pool[self.integers(0, len(pool) - 1, *shape)].reshape(rows, -1)
        by_level, top = np.argsort(fmt.levels, kind="stable").astype(np.uint8), len(fmt.levels) - 1
        codes = by_level.take(self.integers(top * 3 // 4 if large else 0, top, *shape, fmt.block_size))
        d = self.halves(*shape, spread=spread) * self.signs(*shape)
        dmin = self.halves(*shape, spread=spread) * self.signs(*shape)
        scale_codes, mins = (self.integers(0, 255, *shape, fmt.groups) for _ in range(2))
        if isinstance(fmt, Activation):
            return fmt.from_codes(np.array(fmt.levels, np.int8).take(codes), d)
        return fmt.pack(codes, d, dmin=dmin, scale_codes=scale_codes, mins=mins)

    def activations(self, fmt: Format, tokens: int, k: int, spread: int = 2, large: bool = False) -> Floats:
        """Floats that every quantizer encodes alike: a scale times whole codes, with one peak in each block."""
        if fmt.block_size == 1:
            return self.floats(tokens, k)
        shape = (tokens, k // fmt.block_size)
        codes = self.integers(90 if large else -126, 126, *shape, fmt.block_size)
        peaks = 127 * (1 if large else self.signs(*shape, 1))
        np.put_along_axis(codes, self.integers(0, fmt.block_size - 1, *shape, 1), peaks, axis=-1)
        return (codes.astype(np.float32) * self.halves(*shape, 1, spread=spread)).reshape(tokens, k)

    def ties(self, rows: int, k: int, block: int) -> Floats:
        """Values halfway between two codes. Under the first row's scale of 1 they are exact ties; under the
        others' the product lands on either side, which tells the ways of scaling apart."""
        shape = (rows, k // block)
        values = (self.integers(-126, 125, *shape, block) + 0.5).astype(np.float32)
        values[..., :6] = 127, 0.5, 1.5, 2.5, -0.5, -2.5
        scales = self.halves(*shape, 1) * (1 + self.floats(*shape, 1) / 4)
        scales[0] = 1
        return np.asarray(values * scales, np.float32).reshape(rows, k)
