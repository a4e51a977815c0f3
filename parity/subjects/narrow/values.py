"""Converts values between an op's own type and a kernel's."""

import numpy as np

from parity.arrays import POISON, Array, Bytes, Doubles, Floats, as_bytes, unwritten
from parity.formats import Format, Plain
from parity.numeric.precision import NARROW_FLOATS

F32_POISON = np.frombuffer(bytes([POISON]) * 4, np.float32)[0]


def stored(values: Array, fmt: Format, own: Format) -> Array:
    """Converts an input from the op's type `own` to the kernel's `fmt`. Finite values stay finite, and so in the op's
    domain."""
    assert isinstance(fmt, Plain)
    if fmt.dtype["value"].kind == "i":
        return values.astype(fmt.dtype["value"])
    floats = own.dequantize(as_bytes(values))
    if precision := NARROW_FLOATS.get(fmt):
        floats = np.where(np.isfinite(floats), floats.clip(-precision.largest, precision.largest), floats)
    return fmt.encode(floats).view(fmt.dtype["value"])


def widened(data: Bytes, fmt: Format, own: Format) -> Array:
    """Converts an output from the kernel's `fmt` to the op's type `own`. Poison stays poison, to show what was not
    written."""
    values, dtype = data.view(fmt.dtype["value"]), own.dtype["value"]
    poison = np.frombuffer(bytes([POISON]) * dtype.itemsize, dtype)[0]
    if dtype.kind == "i":  # no index is that large, and it must not wrap around to one
        return np.where(unwritten(values), poison, values.clip(-(2**31), 2**31 - 1).astype(dtype))
    return np.where(unwritten(values), poison, fmt.dequantize(data))


def encoded(values: Array, fmt: Format) -> Bytes:
    """The bytes of an output in a narrow type. Poison stays poison, which in such a type is a number and may be the
    right one."""
    assert isinstance(fmt, Plain)
    data = fmt.encode(values.astype(np.float32))
    data.view("<u2")[values == F32_POISON] = POISON * 0x101
    return data


def rounding_interval(got: Floats, fmt: Format) -> Doubles:
    """The least and the greatest values that round to each of these."""
    if fmt not in NARROW_FLOATS:
        return np.stack([got, got]).astype(np.float64)
    precision, value = NARROW_FLOATS[fmt], fmt.dequantize(encoded(got, fmt)).astype(np.float64)
    size = np.minimum(np.abs(value), precision.largest)
    fraction, exponent = np.frexp(np.maximum(size, precision.smallest))
    up = np.maximum(np.ldexp(precision.roundoff, exponent), precision.smallest)
    down = np.maximum(np.where(fraction == 0.5, up / 2, up), precision.smallest)
    ends = np.where(np.isinf(value), [size + up / 2, np.abs(value)], [size - down / 2, size + up / 2])
    return np.sort(np.where(np.isnan(value), np.nan, ends * np.where(np.signbit(value), -1, 1)), axis=0)
