"""The 32-wide weight types with one half-precision scale."""

from parity.formats.coded import Coded, striped

NIBBLES = striped("qs", 32, width=4, stripe=16)
FIFTH_BITS = striped("qh", 32, width=1, stripe=1)

Q4_0 = Coded(
    name="Q4_0",
    id=2,
    block_size=32,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qs", "u1", 16)),
    code_bits=(NIBBLES,),
    zero_point=8,
)
Q4_1 = Coded(
    name="Q4_1",
    id=3,
    block_size=32,
    dot_type="Q8_1",
    fields=(("d", "<f2"), ("m", "<f2"), ("qs", "u1", 16)),
    code_bits=(NIBBLES,),
)
Q5_0 = Coded(
    name="Q5_0",
    id=6,
    block_size=32,
    dot_type="Q8_0",
    fields=(("d", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)),
    code_bits=(NIBBLES, FIFTH_BITS),
    zero_point=16,
)
Q5_1 = Coded(
    name="Q5_1",
    id=7,
    block_size=32,
    dot_type="Q8_1",
    fields=(("d", "<f2"), ("m", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)),
    code_bits=(NIBBLES, FIFTH_BITS),
)
