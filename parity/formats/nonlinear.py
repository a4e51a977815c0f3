"""Four-bit types whose codes index a table of levels."""

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Floats
from parity.formats.coded import Coded, offset_levels, striped

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class PowerOfTwoScaled(Coded):
    """The scale is 2^(e - 128): half of E8M0's, because the levels are doubled."""

    def read_d(self, blocks: Array) -> Floats:
        return np.asarray(np.ldexp(1.0, blocks["e"].astype(np.int32) - 128), np.float32)

    def write_d(self, blocks: Array, d: ArrayLike) -> None:
        blocks["e"] = np.frexp(d)[1] + 127


IQ4_NL = Coded(
    name="IQ4_NL",
    id=20,
    block_size=32,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qs", "u1", 16)),
    code_bits=(striped("qs", 32, width=4, stripe=16),),
    table=IQ4_LEVELS,
)
IQ4_XS = Coded(
    name="IQ4_XS",
    id=23,
    block_size=256,
    dot_type="Q8_K",
    fields=(("d", "<f2"), ("scales_h", "u1", 2), ("scales_l", "u1", 4), ("qs", "u1", 128)),
    code_bits=(striped("qs", 256, width=4, stripe=16),),
    table=IQ4_LEVELS,
    scale_bits=(striped("scales_l", 8, width=4, stripe=1), striped("scales_h", 8, width=2, stripe=1)),
    scale_levels=offset_levels(6, 32),
)
MXFP4 = PowerOfTwoScaled(
    name="MXFP4",
    id=39,
    block_size=32,
    dot_type="Q8_0",
    fields=(("e", "u1"), ("qs", "u1", 16)),
    code_bits=(striped("qs", 32, width=4, stripe=16),),
    table=DOUBLED_E2M1_LEVELS,
)
