"""Types whose value is `d * scale * level(code) - dmin * min`, described by where their bits lie.

One description serves both directions: reading real tensors, and building edge inputs.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes, Doubles, Floats
from parity.formats.base import Format, offset_of


@dataclass(frozen=True, eq=False)
class Bits:
    """`width` bits of each value: value i has them in byte `byte[i]` of `field`, from bit `shift[i]` up."""

    field: str
    byte: Array
    shift: Array
    width: int

    @cached_property
    def layers(self) -> list[tuple[int, slice | Array, slice | Array]]:
        """For each shift, its values and their bytes. Within one shift, no two values share a byte."""
        chosen = {shift: np.flatnonzero(self.shift == shift) for shift in sorted(set(self.shift.tolist()))}
        return [(shift, _as_slice(values), _as_slice(self.byte[values])) for shift, values in chosen.items()]


def _as_slice(indices: Array) -> slice | Array:
    """Where they are evenly spaced, since a slice copies nothing."""
    steps = set(np.diff(indices).tolist()) or {1}
    return slice(indices[0], indices[-1] + 1, min(steps)) if len(steps) == 1 and min(steps) > 0 else indices


def striped(field: str, count: int, width: int, stripe: int) -> Bits:
    """ggml's usual packing: `stripe` values fill the low bits of as many bytes, the next ones the bits above."""
    index, per_byte = np.arange(count), 8 // width
    byte = index // (stripe * per_byte) * stripe + index % stripe
    return Bits(field, byte, index // stripe % per_byte * width, width)


@dataclass(frozen=True, eq=False)
class Unpacked:
    """Element e of a block is `(d * scales[g]) * q[e] - dmin * mins[g]`, g being its group.

    Q4_1 and Q5_1 add their `m`: they have it in `dmin`, with `mins` of -1.
    """

    d: Floats  # [rows, blocks]
    dmin: Floats  # [rows, blocks]; 0 where the type has none
    scales: Array  # int32 [rows, blocks, groups]; 1 where the type has none
    mins: Array  # int32 [rows, blocks, groups]
    codes: Array  # uint8 [rows, blocks, block size], as stored
    q: Array  # int8 [rows, blocks, block size], the signed level of each code

    def grouped(self, per_element: Array) -> Array:
        groups = self.scales.shape[-1]
        return per_element.reshape(*self.d.shape, groups, self.q.shape[-1] // groups)

    def combine(self, dtype: type[np.floating], has_min: bool = True) -> Array:
        """The values, [rows, k], with each step rounded to `dtype`."""
        with np.errstate(all="ignore"):
            step = self.d.astype(dtype)[..., None] * self.scales.astype(dtype)
            values: Array = step[..., None] * self.grouped(self.q).astype(dtype)
            if has_min:
                values -= (self.dmin.astype(dtype)[..., None] * self.mins.astype(dtype))[..., None]
        return values.reshape(len(values), self.q.shape[1] * self.q.shape[2])


def width_of(pieces: tuple[Bits, ...]) -> int:
    return sum(piece.width for piece in pieces)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Coded(Format):
    code_bits: tuple[Bits, ...]  # lowest piece first
    table: tuple[int, ...] = ()  # the level of each code, unless that is the code less the zero point
    zero_point: int = 0
    scale_bits: tuple[Bits, ...] = ()
    scale_levels: tuple[int, ...] = (1,)
    min_bits: tuple[Bits, ...] = ()

    @cached_property
    def levels(self) -> tuple[int, ...]:
        return self.table or offset_levels(width_of(self.code_bits), self.zero_point)

    @property
    def groups(self) -> int:
        return len(self.scale_bits[0].byte) if self.scale_bits else 1

    @cached_property
    def min_field(self) -> str | None:
        return next((name for name in ("m", "dmin") if self.has_field(name)), None)

    def read_d(self, blocks: Array) -> Floats:
        return np.asarray(blocks["d"], np.float32)

    def write_d(self, blocks: Array, d: ArrayLike) -> None:
        blocks["d"] = d

    def unpack(self, data: Bytes) -> Unpacked:
        blocks = self.blocks(data)
        codes = read_bits(self, blocks, self.code_bits, self.block_size)
        mins = read_bits(self, blocks, self.min_bits, self.groups).astype(np.int32)
        return Unpacked(
            d=self.read_d(blocks),
            dmin=np.asarray(blocks[self.min_field] if self.min_field else np.zeros(blocks.shape), np.float32),
            scales=np.array(self.scale_levels, np.int32)[read_bits(self, blocks, self.scale_bits, self.groups)],
            mins=mins - 1 if self.min_field == "m" else mins,
            codes=codes,
            q=_levels_of(self, codes),
        )

    def pack(
        self,
        codes: Array,
        d: ArrayLike = 1.0,
        *,
        dmin: ArrayLike = 0.0,
        scale_codes: ArrayLike | None = None,
        mins: ArrayLike = 0,
    ) -> Bytes:
        """Stored codes [rows, blocks, block size] -> [rows, row bytes]. Group scales default to 1."""
        blocks = np.zeros(codes.shape[:2], self.dtype)
        self.write_d(blocks, d)
        if self.min_field:
            blocks[self.min_field] = dmin
        write_bits(self, blocks, self.code_bits, codes)
        write_bits(self, blocks, self.scale_bits, self.scale_levels.index(1) if scale_codes is None else scale_codes)
        write_bits(self, blocks, self.min_bits, mins)
        return blocks.view(np.uint8)

    def dequantize(self, data: Bytes) -> Floats:
        if self.levels == INT8_LEVELS and not self.scale_bits and not self.min_field:  # there is nothing to unpack
            blocks = self.blocks(data)
            values = blocks[self.code_bits[0].field].view(np.int8).astype(np.float32)
            with np.errstate(all="ignore"):
                values *= self.read_d(blocks)[..., None]
            return values.reshape(len(data), self.row_length(data))
        return self.unpack(data).combine(np.float32, self.min_field is not None)

    def exact_values(self, data: Bytes) -> Doubles:
        return self.unpack(data).combine(np.float64, self.min_field is not None)

    def values_and_magnitudes(self, data: Bytes) -> tuple[Doubles, Doubles]:
        parts = self.unpack(data)
        return parts.combine(np.float64, self.min_field is not None), _magnitudes(self, parts)


def offset_levels(bits: int, zero_point: int = 0) -> tuple[int, ...]:
    return tuple(range(-zero_point, (1 << bits) - zero_point))


INT8_LEVELS = (*range(128), *range(-128, 0))


def read_bits(fmt: Format, blocks: Array, pieces: tuple[Bits, ...], count: int) -> Array:
    """The `count` small integers of each block that have their bits in `pieces`."""
    raw = blocks.view(np.uint8).reshape(*blocks.shape, fmt.block_bytes)
    values, filled = np.zeros((*blocks.shape, count), np.uint8), 0
    for piece in pieces:
        held = raw.take(offset_of(fmt, piece.field) + piece.byte, axis=-1)
        if piece.width < 8:
            held >>= piece.shift.astype(np.uint8)
            held &= (1 << piece.width) - 1
            held *= 1 << filled
        values |= held
        filled += piece.width
    return values


def write_bits(fmt: Format, blocks: Array, pieces: tuple[Bits, ...], values: ArrayLike) -> None:
    """Stores small integers in the bits that `pieces` name, which must be 0 beforehand."""
    raw = blocks.view(np.uint8).reshape(*blocks.shape, fmt.block_bytes)
    left: Array = np.asarray(values).astype(np.uint8)
    for piece in pieces:
        part = np.broadcast_to(left & (1 << piece.width) - 1, (*blocks.shape, len(piece.byte)))
        field = raw[..., offset_of(fmt, piece.field) :]
        for shift, chosen, places in piece.layers:
            field[..., places] |= part[..., chosen] * (1 << shift)
        left = left >> piece.width


@cache
def _level_bytes(fmt: Coded) -> bytes:
    return np.array(fmt.levels, np.int8).tobytes().ljust(256)


def _levels_of(fmt: Coded, codes: Array) -> Array:
    """The level of each code. This is several times faster than `take`, which first widens every code to 64 bits."""
    return np.frombuffer(bytearray(codes.data).translate(_level_bytes(fmt)), np.int8).reshape(codes.shape)


def _magnitudes(fmt: Coded, parts: Unpacked) -> Doubles:
    # A sound kernel may multiply by the stored code and take the zero point off afterwards.
    sizes = parts.codes + np.uint8(fmt.zero_point) if fmt.zero_point else np.abs(parts.q.astype(np.int16))
    positive = Unpacked(
        np.abs(parts.d), np.abs(parts.dmin), np.abs(parts.scales), -np.abs(parts.mins), parts.codes, sizes
    )
    return positive.combine(np.float64, fmt.min_field is not None)
