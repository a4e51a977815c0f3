"""The orders of llama.cpp's portable C for the types outside `builds.py`: grids, one and two bits, NVFP4 and F8."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Format, activations_of
from parity.ops.matmul.orders.order import Order

_VALUES_AT_ONCE = 1 << 21
_HALF_ONE = 0x3C00  # the bits of 1.0 in half precision
_NIBBLES = np.arange(0, 16, 4)


def _in_turn(terms: Array) -> Floats:
    """The float32 sum over the first axis, from +0. cumsum keeps to the order where sum would not."""
    return np.asarray(np.cumsum(terms, axis=0, dtype=np.float32)[-1] + np.float32(0))


def _scales_and_levels(weights: Format, w: Bytes) -> tuple[Floats, Floats]:
    """Splits weights into their float scales [rows, steps] and their levels. The levels are the weights with every
    scale set to 1, which float32 holds exactly."""
    blocks = weights.blocks(w).copy()
    if weights.has_field("d"):
        scales = blocks["d"].astype(np.float32)
        blocks["d"] = 1
    elif weights.name == "IQ1_M":  # its half-precision scale is the top nibbles of four words
        words = blocks["scales"].copy().view("<u2")
        scale_bits = ((words >> 12) << _NIBBLES).sum(axis=-1)
        scales = scale_bits.astype("<u2").view("<f2").astype(np.float32)
        nibbles_of_one = (_HALF_ONE >> _NIBBLES) & 0xF
        blocks["scales"] = ((words & 0xFFF) | (nibbles_of_one << 12)).astype("<u2").view(np.uint8)
    else:  # NVFP4 has a scale for every 16 weights. Its code 1 is the level 1, and 0x40 the scale 1
        ones = blocks.copy()
        ones["qs"], blocks["scales"] = 0x11, 0x40
        scales = weights.dequantize(ones.view(np.uint8))[:, ::16]
    return scales, weights.dequantize(blocks.view(np.uint8))


class _Portable(Order):
    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        rows = max(_VALUES_AT_ONCE // (weights.row_length(w) * (1 + len(x) // max(weights.block_size // 4, 1))), 1)
        with np.errstate(all="ignore"):
            return np.hstack([self.of_rows(weights, w[row : row + rows], x) for row in range(0, len(w), rows)])

    def of_rows(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        raise NotImplementedError


@dataclass(frozen=True)
class ByScales(_Portable):
    """One float step for each scale of the weights, `sum += (dw * dx) * S`, and at the end `sum * factor`.

    Where one such scale covers several of the activations', the step is `sum += dw * (dx * S + dx * S + ...)`.
    """

    factor: float = 1  # a power of two that the weights' levels have in common

    def of_rows(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        scales, levels = _scales_and_levels(weights, w)
        tokens = activations_of(weights).blocks(x)
        steps = max(scales.shape[1], tokens.shape[1])
        codes, integers = (
            array.reshape(len(array), steps, -1).swapaxes(0, 1).astype(np.float64) for array in (tokens["qs"], levels)
        )
        # Levels are small multiples of 1/8, so these sums are exact. The IQ1 types add their offsets' sum to the
        # grid's as two exact floats, which is this one rounding.
        sums = (codes @ integers.swapaxes(1, 2) / self.factor).astype(np.float32)  # [steps, tokens, rows]
        dx = np.repeat(tokens["d"].astype(np.float32).T, steps // tokens.shape[1], axis=0)[..., None]
        dw = scales.T[:, None]
        if len(dw) == steps:
            return _in_turn(dw * dx * sums) * np.float32(self.factor)
        return _in_turn(dw * _in_turn((dx * sums).reshape(len(dw), -1, *sums.shape[1:]).swapaxes(0, 1)))


@dataclass(frozen=True)
class ByElements(_Portable):
    """`sum += w * x`, in float32."""

    def of_rows(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        return _in_turn(weights.dequantize(w).T[:, None] * activations_of(weights).dequantize(x).T[..., None])


_ORDERS: dict[str, Order] = {
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), ByScales(1 / 8)),
    "IQ3_XXS": ByScales(1 / 4),
    **dict.fromkeys(("IQ3_S", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4"), ByScales()),
    "F8_E4M3": ByElements(),
}


def portable_order(build: str, path: str, weights: Format) -> Order | None:
    """The portable C's order for this type, or None unless the build and path are known to run it. Only `x64` is, with
    nothing fused, for all of the types."""
    return _ORDERS.get(weights.name) if build == "x64" and path in ("vec_dot", "batch") else None
