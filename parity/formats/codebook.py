"""Types with grids or base-3 digits, which the gguf package decodes for us."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

from parity.arrays import Array, Bytes, Doubles, Floats
from parity.formats.base import Field, Format


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Codebook(Format):
    entries: Callable[[Array], Array] | None = None  # of blocks [n], the grid entry of each group of values

    def dequantize(self, data: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType(self.id))
        return np.asarray(values, np.float32)

    def values_and_magnitudes(self, data: Bytes) -> tuple[Doubles, Doubles]:
        values = self.exact_values(data)
        # Kernels add and remove offsets that the values do not show; none exceeds twice a block's largest value.
        sizes = np.abs(values).reshape(len(values), -1, self.block_size)
        magnitudes: Doubles = (sizes + 2 * sizes.max(axis=-1, keepdims=True)).reshape(len(values), -1)
        return values, magnitudes

    def with_codes(self, data: Bytes, random: Bytes) -> Bytes:
        """Valid blocks made of random bytes, under the float scales of `data`."""
        old, new = self.blocks(data), self.blocks(random.copy())
        if self.has_field("d"):
            new["d"] = old["d"]
        if self is IQ1_M:  # its scale is the top nibbles of four 16-bit words
            new["scales"][..., 1::2] = new["scales"][..., 1::2] & 0x0F | old["scales"][..., 1::2] & 0xF0
        elif self is NVFP4:  # positive and finite
            new["scales"] = new["scales"] % 0x7F
        elif self is TQ1_0:  # five base-3 digits in a byte, or in `qh` four, scaled up to 256 and rounded up
            for field, step in (("qs", 1), ("qh", 3)):
                new[field] = (new[field].astype(np.int32) * 243 // 256 // step * step * 256 + 242) // 243
        return new.view(np.uint8)


def _wide(name: str, type_id: int, *fields: Field, entries: Callable[[Array], Array] | None = None) -> Codebook:
    return Codebook(name=name, id=type_id, block_size=256, dot_type="Q8_K", fields=fields, entries=entries)


def _with_high_bits(width: int, in_each: int, step: int = 0) -> Callable[[Array], Array]:
    """An entry is a byte of `qs` under `width` more bits, of which an element of `qh` has `in_each` sets."""

    def entries(blocks: Array) -> Array:
        high = (blocks["qh"][..., None].astype(np.int32) >> ((step or width) * np.arange(in_each))) & ((1 << width) - 1)
        high = high.reshape(len(blocks), -1)
        return np.asarray(blocks["qs"][:, : high.shape[1]] | high << 8)

    return entries


def _every_other_word(blocks: Array) -> Array:
    """Four entries, and then four bytes of signs and a scale."""
    return np.ascontiguousarray(blocks["qs"]).view(np.uint8).reshape(len(blocks), -1, 8)[..., :4].reshape(-1, 32)


_D, _QH = ("d", "<f2"), ("qh", "u1", 8)
IQ2_XXS = _wide("IQ2_XXS", 16, _D, ("qs", "<u2", 32), entries=_every_other_word)
IQ2_XS = _wide("IQ2_XS", 17, _D, ("qs", "<u2", 32), ("scales", "u1", 8), entries=lambda blocks: blocks["qs"] & 511)
IQ3_XXS = _wide("IQ3_XXS", 18, _D, ("qs", "u1", 96), entries=lambda blocks: blocks["qs"][:, :64])
IQ1_S = _wide("IQ1_S", 19, _D, ("qs", "u1", 32), ("qh", "<u2", 8), entries=_with_high_bits(3, 4))
IQ3_S = _wide(
    "IQ3_S", 21, _D, ("qs", "u1", 64), _QH, ("signs", "u1", 32), ("scales", "u1", 4), entries=_with_high_bits(1, 8)
)
IQ2_S = _wide("IQ2_S", 22, _D, ("qs", "u1", 64), _QH, ("scales", "u1", 8), entries=_with_high_bits(2, 4))
IQ1_M = _wide("IQ1_M", 29, ("qs", "u1", 32), ("qh", "u1", 16), ("scales", "u1", 8), entries=_with_high_bits(3, 2, 4))
TQ1_0 = _wide("TQ1_0", 34, ("qs", "u1", 48), ("qh", "u1", 4), _D)
NVFP4 = Codebook(name="NVFP4", id=40, block_size=64, dot_type="Q8_0", fields=(("scales", "u1", 4), ("qs", "u1", 32)))
