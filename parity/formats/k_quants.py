"""The 256-wide K-quants: a block scale times a small integer scale for each group."""

import numpy as np

from parity.formats.coded import INT8_LEVELS, Bits, Coded, offset_levels, striped

_GROUP = np.arange(8)
_LATE = _GROUP >= 4
# Twelve bytes hold eight 6-bit scales and eight 6-bit mins. Groups 0-3 have a byte each;
# groups 4-7 have a nibble of the last four bytes, and the spare top bits of the first eight.
SIX_BIT_SCALES = (
    Bits("scales", _GROUP + 4 * _LATE, 0 * _GROUP, 4),
    Bits("scales", _GROUP % 4, 4 + 2 * _LATE, 2),
)
SIX_BIT_MINS = (
    Bits("scales", _GROUP + 4, 4 * _LATE, 4),
    Bits("scales", _GROUP % 4 + 4, 4 + 2 * _LATE, 2),
)
_Q3_SCALE_TOPS = striped("scales", 16, width=2, stripe=4)

Q2_K = Coded(
    name="Q2_K",
    id=10,
    block_size=256,
    dot_type="Q8_K",
    fields=(("scales", "u1", 16), ("qs", "u1", 64), ("d", "<f2"), ("dmin", "<f2")),
    code_bits=(striped("qs", 256, width=2, stripe=32),),
    scale_bits=(Bits("scales", np.arange(16), np.full(16, 0), 4),),
    scale_levels=offset_levels(4),
    min_bits=(Bits("scales", np.arange(16), np.full(16, 4), 4),),
)
Q3_K = Coded(
    name="Q3_K",
    id=11,
    block_size=256,
    dot_type="Q8_K",
    fields=(("hmask", "u1", 32), ("qs", "u1", 64), ("scales", "u1", 12), ("d", "<f2")),
    code_bits=(striped("qs", 256, width=2, stripe=32), striped("hmask", 256, width=1, stripe=32)),
    zero_point=4,
    scale_bits=(
        striped("scales", 16, width=4, stripe=8),
        Bits("scales", _Q3_SCALE_TOPS.byte + 8, _Q3_SCALE_TOPS.shift, 2),
    ),
    scale_levels=offset_levels(6, 32),
)
Q4_K = Coded(
    name="Q4_K",
    id=12,
    block_size=256,
    dot_type="Q8_K",
    fields=(("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qs", "u1", 128)),
    code_bits=(striped("qs", 256, width=4, stripe=32),),
    scale_bits=SIX_BIT_SCALES,
    scale_levels=offset_levels(6),
    min_bits=SIX_BIT_MINS,
)
Q5_K = Coded(
    name="Q5_K",
    id=13,
    block_size=256,
    dot_type="Q8_K",
    fields=(("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qh", "u1", 32), ("qs", "u1", 128)),
    code_bits=(striped("qs", 256, width=4, stripe=32), striped("qh", 256, width=1, stripe=32)),
    scale_bits=SIX_BIT_SCALES,
    scale_levels=offset_levels(6),
    min_bits=SIX_BIT_MINS,
)
Q6_K = Coded(
    name="Q6_K",
    id=14,
    block_size=256,
    dot_type="Q8_K",
    fields=(("ql", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), ("d", "<f2")),
    code_bits=(striped("ql", 256, width=4, stripe=64), striped("qh", 256, width=2, stripe=32)),
    zero_point=32,
    scale_bits=(striped("scales", 16, width=8, stripe=1),),
    scale_levels=INT8_LEVELS,
)
