"""Types with one value in each element and no scale."""

import numpy as np

from parity.arrays import Bytes, Floats, as_bytes
from parity.formats.base import Format

E4M3_NAN = 0x7F


class Plain(Format):
    def dequantize(self, data: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self.blocks(data)["value"], np.float32)

    def encode(self, values: Floats) -> Bytes:
        """Rounds to nearest, ties to even."""
        with np.errstate(all="ignore"):
            return as_bytes(values.astype(self.dtype["value"]))


class Brain(Plain):
    def dequantize(self, data: Bytes) -> Floats:
        return (self.blocks(data)["value"].astype(np.uint32) << 16).view(np.float32)

    def encode(self, values: Floats) -> Bytes:
        bits = np.ascontiguousarray(values).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return as_bytes(np.where(np.isnan(values), bits >> 16 | 0x40, rounded).astype("<u2"))


class E4M3(Format):
    def dequantize(self, data: Bytes) -> Floats:
        code = np.arange(128)
        exponent, fraction = code >> 3, code & 7
        sizes = np.ldexp(np.where(exponent, 8.0, 0.0) + fraction, np.maximum(exponent, 1) - 10)
        sizes[E4M3_NAN] = np.nan
        return np.concatenate([sizes, -sizes]).astype(np.float32).take(data)

    @property
    def magnitudes(self) -> Floats:
        """Every value that is not negative, in the order of their codes."""
        return self.dequantize(np.arange(E4M3_NAN, dtype=np.uint8))

    def encode(self, values: Floats) -> Bytes:
        """Rounds to nearest, ties to even. Anything past the largest number becomes that."""
        levels = self.magnitudes
        borders, sizes = (levels[:-1] + levels[1:]) / 2, np.abs(values)
        lower, upper = (np.searchsorted(borders, sizes, side) for side in ("left", "right"))
        codes = np.where(lower % 2, upper, lower) | np.signbit(values) << 7
        return np.where(np.isnan(values), E4M3_NAN, codes).astype(np.uint8)


def _plain(name: str, type_id: int, dtype: str, dot_type: str | None = None) -> Plain:
    return Plain(name=name, id=type_id, block_size=1, fields=(("value", dtype),), dot_type=dot_type)


F32 = _plain("F32", 0, "<f4", "F32")
F16 = _plain("F16", 1, "<f2", "F32")
I8 = _plain("I8", 24, "i1")
I16 = _plain("I16", 25, "<i2")
I32 = _plain("I32", 26, "<i4")
I64 = _plain("I64", 27, "<i8")
F64 = _plain("F64", 28, "<f8")
BF16 = Brain(name="BF16", id=30, block_size=1, fields=(("value", "<u2"),), dot_type="BF16")
F8_E4M3 = E4M3(name="F8_E4M3", id=43, block_size=1, fields=(("value", "u1"),), dot_type="F32")
