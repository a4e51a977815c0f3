"""How a subject rounds: the narrow float types, the errors that they allow, and rounding to them or to 8-bit codes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import BF16, F16, F32, Format, Plain, activations_of
from parity.formats.activations import encode_activations


class NarrowFloat(NamedTuple):
    roundoff: float  # the most that rounding changes a normal value, as a share of it
    smallest: float  # the least subnormal
    largest: float


F16_ULP, F16_SMALLEST, F16_LEAST_NORMAL, F16_LARGEST = 2.0**-11, 2.0**-24, 2.0**-14, 65504.0
BF16_ULP = 2.0**-8
NARROW_FLOATS: dict[Format, NarrowFloat] = {
    F16: NarrowFloat(F16_ULP, F16_SMALLEST, F16_LARGEST),
    BF16: NarrowFloat(BF16_ULP, 2.0**-133, 255 * 2.0**120),
}
# What storing a float32 value in each type adds to its error, as a share of it.
ROUNDOFF: dict[Format, float] = {F32: 0} | {fmt: narrow.roundoff for fmt, narrow in NARROW_FLOATS.items()}
NEAR_A_TIE = 2.0**-14  # of a code: quantizers scale a value in several ways, a few roundings apart

WHOLE_ROW = 0  # as a block length: one scale for each token
Operands = Format | int  # a type that both are rounded to, or the length of the activations' 8-bit blocks


@dataclass(frozen=True)
class Precision:
    """What an engine rounds, and to which types."""

    name: str
    operands: Operands | Literal["usual"] = F32  # of its products; "usual" is llama.cpp's choice for the weights' type
    cache: Format = F32
    is_coarse: bool = False  # it has the cheap exp, square root or sine that an op declares
    results: Format = F32  # each node's is rounded to it

    @property
    def roundoff(self) -> float:
        """The relative error of its coarsest rounding. That of 8-bit codes is about bfloat16's."""
        parts = (self.operands, self.cache, self.results)
        return max(ROUNDOFF.get(part, BF16_ULP) if isinstance(part, Format) else BF16_ULP for part in parts)

    def operands_for(self, weights: Format, k: int) -> Operands:
        """What it does to the operands of a product with such weights, whose rows have `k` values."""
        if self.operands == "usual":
            return weights if isinstance(weights, Plain) else activations_of(weights).block_size
        if isinstance(self.operands, int):
            return self.operands if self.operands != WHOLE_ROW and k % self.operands == 0 else k
        return self.operands


def rounded_to(fmt: Format, values: Floats) -> Floats:
    """The values after a round trip through a float type, or through a block type that activations are given in."""
    return fmt.dequantize(encode_activations(fmt, values.reshape(-1, values.shape[-1]))).reshape(values.shape)


def half_toward_zero(values: Array) -> Array:
    """Converts to F16 by truncation."""
    nearest_half = values.astype(np.float16)
    # Halves of one sign are ordered like their bits, so one less is one step toward zero.
    return np.asarray((nearest_half.view(np.uint16) - (np.abs(nearest_half) > np.abs(values))).view(np.float16))


def f16_error(values: Array) -> Array:
    """The most that rounding to F16 changes each value, subnormals included."""
    sizes = np.abs(values)
    return np.asarray(np.minimum(sizes, F16_ULP * np.maximum(sizes, F16_LEAST_NORMAL)))


def narrowest_type(values: Floats) -> Format:
    """The narrowest float type that holds all the values. It is F32 where all are zeros and other round numbers, which
    say nothing of the type that they were computed in."""
    if not (values.view(np.uint32) & 0x1FFF).any() and (values.view(np.uint32) & 0x70000).any():
        return F16 if (values.view(np.uint32) & 0xFFFF).any() else BF16
    return F32


def in_8_bits(x: Floats, block: int, doubt: Array | None = None) -> Floats:
    """The values after a round trip through 8-bit codes, with a float32 scale for each `block` of them.

    `doubt` says how far each value may be off. One that is within that of a tie goes to the tie's other side."""
    blocks = x.reshape(-1, block)
    step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    divisor = np.where(step > 0, step, np.float32(1))
    scaled = blocks / divisor
    codes = np.rint(scaled)
    if doubt is not None:
        doubt = doubt.reshape(blocks.shape)
        of_peak = np.take_along_axis(doubt, np.abs(blocks).argmax(axis=1)[:, None], 1) * np.abs(scaled) / 127
        is_open = np.abs(scaled - codes) > 0.5 - NEAR_A_TIE - (doubt + of_peak) / divisor
        codes += np.sign(scaled - codes) * is_open
    return np.asarray(codes * step, np.float32).reshape(x.shape)
