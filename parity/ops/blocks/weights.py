"""Weights for generated cases."""

import numpy as np

from parity.arrays import Bytes, as_bytes
from parity.formats import Activation, Coded, Format
from parity.formats.codebook import Codebook
from parity.inputs.noise import Noise, unit_length
from parity.ops.base.floats import start_middle_and_tail

POOL_ROWS = 7
# Each of a grid's 2,048 entries then comes 16 times on average.
SWEPT_WEIGHTS = 1 << 18


def any_weights(fmt: Format, noise: Noise, rows: int, k: int) -> Bytes:
    """Unlike real ones, these may have any code. Their scales are of about one size, so that every block counts."""
    w = noise.weights(fmt, rows, k, spread=0)
    if not isinstance(fmt, Codebook):
        return w
    blocks = fmt.blocks(fmt.with_codes(w, noise.integers(0, 255, *w.shape).astype(np.uint8)))
    if fmt.has_field("d"):
        blocks["d"] = noise.halves(*blocks.shape, spread=0) / 16
    return as_bytes(blocks)


def pool_weights(fmt: Format, noise: Noise, k: int) -> Bytes:
    """Three of the rows have zero blocks: at the start, in the middle and at the tail."""
    w = any_weights(fmt, noise, POOL_ROWS, k)
    # MXFP4's byte 0 is a scale below float32's normal range, where no bound applies.
    for row, place in enumerate(start_middle_and_tail(noise, k, fmt.block_size) if not fmt.has_field("e") else (), 1):
        w[row, fmt.row_bytes(place.start) : fmt.row_bytes(place.stop)] = 0
    return w


def every_code(fmt: Format, noise: Noise) -> Bytes:
    """Short rows, in which the bound is tight, with every code at every place of a block."""
    k = unit_length(fmt)
    if isinstance(fmt, Coded):
        count = max(len(fmt.levels), len(fmt.scale_levels), 64)
        turning = np.arange(count)[:, None, None] + np.arange(k).reshape(-1, fmt.block_size)
        by_group = turning[..., : fmt.groups]
        d, dmin = (noise.halves(*turning.shape[:2], spread=0) for _ in range(2))
        if isinstance(fmt, Activation):
            return fmt.from_codes(turning.astype(np.int8), d)
        return fmt.pack(turning % len(fmt.levels), d, dmin=dmin, scale_codes=by_group, mins=by_group * 5)
    if fmt.block_bytes == 1:  # all but the two NaNs of an 8-bit float
        return np.resize(np.arange(256).reshape(2, 128)[:, :-1], (254, k)).astype(np.uint8)
    return any_weights(fmt, noise, SWEPT_WEIGHTS // k if isinstance(fmt, Codebook) else 64, k)
