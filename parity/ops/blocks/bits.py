"""The bits of a block, numbered from its first byte: where a type keeps a value, and where a kernel looks for it."""

from collections.abc import Sequence

import numpy as np

from parity.arrays import Array, Bytes
from parity.formats import Bits, Format
from parity.formats.base import field_at, offset_of
from parity.words import listed, ranges

ALWAYS_0, ALWAYS_1 = -1, -2
INVERTED = 1 << 16  # added to a bit's number


def bit_places(fmt: Format, pieces: Sequence[Bits]) -> Array:
    """The number, within a block, of each bit of each value in `pieces`: [values, bits of a value], lowest bit
    first."""
    starts = [(8 * (offset_of(fmt, operand.field) + operand.byte) + operand.shift, operand.width) for operand in pieces]
    return np.stack([start + bit for start, width in starts for bit in range(width)], axis=1)


def find_bits(values: Array, places: Array, blocks: Bytes) -> Array | None:
    """For each bit of `values` [samples, n], the bit of `blocks` [samples, bytes] that equals it in every sample. The
    one at `places` is preferred. None if some bit equals no other."""
    width = places.shape[1]
    raw = np.unpackbits(blocks, axis=1, bitorder="little").T
    place_by_content = {(1 - bits).tobytes(): place + INVERTED for place, bits in enumerate(raw)}
    place_by_content |= {bits.tobytes(): place for place, bits in enumerate(raw)}
    place_by_content |= {bytes(len(blocks)): ALWAYS_0, b"\1" * len(blocks): ALWAYS_1}
    wanted = ((values.T[:, None, :] >> np.arange(width)[:, None]) & 1).astype(np.uint8)
    found = [
        place if place >= 0 and bits.tobytes() == raw[place].tobytes() else place_by_content.get(bits.tobytes())
        for place, bits in zip(places.flat, wanted.reshape(-1, len(blocks)), strict=True)
    ]
    return None if None in found else np.array(found).reshape(-1, width)


def _byte_name(fmt: Format, byte: int) -> str:
    name = field_at(fmt, byte)
    field = name.partition("[")[0]
    size = fmt.dtype[field].base.itemsize
    return name if size == 1 else f"byte {(byte - offset_of(fmt, field)) % size} of {name}"


def name_bits(fmt: Format, places: Array) -> str:
    """Bit numbers within a block as text, such as `qs[0] bits 4-7`."""
    real = np.unique(places[places >= 0] % INVERTED)
    names = [f"{_byte_name(fmt, byte)} {ranges('bit', real[real // 8 == byte] % 8)}" for byte in np.unique(real // 8)]
    names = names[:3] + ([f"{len(names) - 3} more bytes"] if len(names) > 3 else [])
    names += [f"a constant {int(constant == ALWAYS_1)}" for constant in np.unique(places[places < 0])]
    return listed(names) + (" (inverted)" if (places >= INVERTED).any() else "")


def find_columns(got: Array, want: Array, own: Array) -> Array | None:
    """For each column of `got`, the column of `want` that equals it; its own, if that does."""
    ours, theirs = ((array + 0.0).astype(np.float32).T for array in (got, want))  # + 0.0 makes -0 into +0
    place_by_content = {column.tobytes(): place for place, column in enumerate(theirs)}
    found = [
        place if np.array_equal(column, theirs[place]) else place_by_content.get(column.tobytes())
        for place, column in zip(own, ours, strict=True)
    ]
    return None if None in found else np.array(found)
