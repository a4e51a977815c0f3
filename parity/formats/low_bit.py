"""One- and two-bit types with a single scale."""

from parity.formats.coded import Coded, striped

TQ2_0 = Coded(
    name="TQ2_0",
    id=35,
    block_size=256,
    dot_type="Q8_K",
    fields=(("qs", "u1", 64), ("d", "<f2")),
    code_bits=(striped("qs", 256, width=2, stripe=32),),
    zero_point=1,
)
Q1_0 = Coded(
    name="Q1_0",
    id=41,
    block_size=128,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qs", "u1", 16)),
    code_bits=(striped("qs", 128, width=1, stripe=1),),
    table=(-1, 1),
)
Q2_0 = Coded(
    name="Q2_0",
    id=42,
    block_size=64,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qs", "u1", 16)),
    code_bits=(striped("qs", 64, width=2, stripe=1),),
    zero_point=1,
)
