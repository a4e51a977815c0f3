"""The 8-bit types that activations are quantized to, and the ways in which that can round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes, Floats
from parity.formats.base import Format
from parity.formats.coded import INT8_LEVELS, Coded, striped
from parity.formats.plain import Plain


@dataclass(frozen=True)
class Rounding:
    """How an activation becomes a code."""

    # What the value is multiplied by: 1/d, 127/max, or nothing because it is divided by d.
    scaling: Literal["reciprocal", "direct", "divide"]
    ties: Literal["away", "even", "up", "truncate"]
    fused: bool = False  # the exact product is rounded to an integer, not its float32


REFERENCE = Rounding("reciprocal", "away")
X86 = Rounding("direct", "even")
ARM = Rounding("reciprocal", "even")
FUSED = Rounding("direct", "even", fused=True)


# For float64 copies of float32 values, to which a half is added without rounding.
TO_WHOLE: dict[str, Callable[[Array], Array]] = {
    "away": lambda wide: np.trunc(wide + np.copysign(0.5, wide)),
    "even": np.rint,
    "up": lambda wide: np.floor(wide + 0.5),
    "truncate": np.trunc,
}


def to_codes(values: Floats, peak: Floats, rounding: Rounding) -> Array:
    """Codes of values [..., n] in a block where `peak` [...] becomes 127."""
    d, one, top = peak / np.float32(127), np.float32(1), np.float32(127)
    if rounding.scaling == "divide":
        scaled = values / np.where(d == 0, np.inf, d).astype(np.float32)[..., None]
    else:
        factor: Array = np.where(d == 0, 0, one / d if rounding.scaling == "reciprocal" else top / peak)
        scaled = values * (factor.astype(np.float64) if rounding.fused else factor)[..., None]
    codes = TO_WHOLE[rounding.ties](scaled.astype(np.float64))
    return np.asarray(np.where(np.isnan(codes), 0, codes.clip(-128, 127)), np.int8)


class Activation(Coded):
    """Signed bytes under one scale. `roundings` are those of llama.cpp's builds, the generic one first."""

    roundings: tuple[Rounding, ...] = (REFERENCE, X86, ARM)

    def from_codes(self, q: Array, d: ArrayLike) -> Bytes:
        """Signed codes [rows, blocks, block size] -> [rows, row bytes], with true sums."""
        blocks = np.zeros(q.shape[:2], self.dtype)
        with np.errstate(all="ignore"):
            blocks["d"], blocks["qs"] = d, q
            if self.has_field("s"):
                blocks["s"] = q.sum(axis=-1).astype(np.float32) * np.asarray(d, np.float32)
        if self.has_field("bsums"):
            blocks["bsums"] = q.reshape(*blocks["bsums"].shape, 16).sum(axis=-1)
        return blocks.view(np.uint8)

    def quantize(self, values: Floats, rounding: Rounding | None = None) -> Bytes:
        blocks = values.reshape(len(values), -1, self.block_size)
        peak = np.abs(blocks).max(axis=-1)
        with np.errstate(all="ignore"):
            return self.from_codes(to_codes(blocks, peak, rounding or self.roundings[0]), peak / np.float32(127))


class SignedPeakActivation(Activation):
    """Q8_K: the first value of largest magnitude becomes -127, so d has the opposite sign."""

    roundings = (X86, FUSED)

    def quantize(self, values: Floats, rounding: Rounding | None = None) -> Bytes:
        blocks = values.reshape(len(values), -1, self.block_size)
        peak = -np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1)[..., None], axis=-1)[..., 0]
        with np.errstate(all="ignore"):
            d = np.where(peak == 0, np.float32(0), np.float32(1) / (np.float32(127) / peak))
            return self.from_codes(to_codes(blocks, peak, rounding or self.roundings[0]), d)


def encode_activations(target: Format, values: Floats, rounding: Rounding | None = None) -> Bytes:
    """Float rows as llama.cpp hands them to a dot product; by default, as its generic code does."""
    if isinstance(target, Activation):
        return target.quantize(values, rounding)
    assert isinstance(target, Plain), f"{target} is not an activation type"
    return target.encode(values)


Q8_0 = Activation(
    name="Q8_0",
    id=8,
    block_size=32,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qs", "i1", 32)),
    code_bits=(striped("qs", 32, width=8, stripe=1),),
    table=INT8_LEVELS,
)
Q8_1 = Activation(
    name="Q8_1",
    id=9,
    block_size=32,
    fields=(("d", "<f2"), ("s", "<f2"), ("qs", "i1", 32)),
    code_bits=(striped("qs", 32, width=8, stripe=1),),
    table=INT8_LEVELS,
)
Q8_K = SignedPeakActivation(
    name="Q8_K",
    id=15,
    block_size=256,
    fields=(("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)),
    code_bits=(striped("qs", 256, width=8, stripe=1),),
    table=INT8_LEVELS,
)
