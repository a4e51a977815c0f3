"""Reads back the weights that a kernel sees, by one-hot probes, and finds how it came by them.

A value is `d * scale * level - dmin * min`. Each of the three integers is probed alone, under random bytes, while
the bytes of the others are all ones: a pattern that reads the same however it is unpacked.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from parity.arrays import Array, Bytes, Doubles
from parity.formats import Bits, Coded
from parity.formats.base import magnitudes
from parity.formats.codebook import Codebook
from parity.formats.coded import width_of
from parity.ops.base import Diagnosis, Inconclusive, close, require
from parity.ops.blocks.bits import ALWAYS_0, bit_places, find_bits, find_columns, name_bits
from parity.ops.blocks.lab import BlockLab
from parity.ops.blocks.weights import every_code
from parity.words import listed, ranges

SAMPLED_BLOCKS = 40  # so many samples of each bit leave no room for a chance match
ONES = 0xFF
MOST_WRONG_ENTRIES = 12  # more wrong ones are no typo in a table
MOST_UNMASKED_BITS = 12  # bits of an integer that lacks a mask or a shift


def _are_wrong(positions: Array) -> str:
    return f"{ranges('position', positions)} {'are' if len(positions) > 1 else 'is'} wrong"


def _meetings(lab: BlockLab, sources: Array) -> Diagnosis:
    moved = np.flatnonzero(sources != np.arange(len(sources)))
    pair = "x[{}] meets w[{}]" if lab.multiplies else "out[{}] holds w[{}]"
    examples = ", ".join(pair.format(place, sources[place]) for place in moved[:3])
    return Diagnosis("layout", f"{examples}{(', ...' if len(moved) > 3 else '')}; {_are_wrong(moved)}")


@dataclass(frozen=True)
class Part:
    """One of the three integers."""

    lab: BlockLab
    format: Coded
    noun: Literal["code", "scale", "min"]
    unit: Array | float  # what a level of 1 reads as

    @property
    def cause(self) -> str:
        return {"code": "layout", "scale": "group-scales", "min": "mins"}[self.noun]

    @property
    def pieces(self) -> tuple[Bits, ...]:
        return {"code": self.format.code_bits, "scale": self.format.scale_bits, "min": self.format.min_bits}[self.noun]

    @cached_property
    def levels(self) -> Array:
        mins = tuple(range(1 << width_of(self.format.min_bits)))
        return np.array({"code": self.format.levels, "scale": self.format.scale_levels, "min": mins}[self.noun])

    @cached_property
    def owner(self) -> Array:
        """For each position, which of the block's values is its own."""
        return np.arange(self.format.block_size) * len(self.pieces[0].byte) // self.format.block_size

    def pack(self, own: Array, idle: Array | int = ONES) -> Bytes:
        """`idle` goes to the group's other integer, whose float scale is 0."""
        fmt, own = self.format, own[:, None]
        if self.noun == "code":
            return fmt.pack(own, scale_codes=ONES, mins=ONES)
        ones = np.full((len(own), 1, fmt.block_size), ONES)
        if self.noun == "scale":
            return fmt.pack(ones, scale_codes=own, mins=idle)
        return fmt.pack(ones, 0, dmin=1, scale_codes=idle, mins=own)

    @cached_property
    def codes(self) -> Array:
        return self.lab.noise.integers(0, len(self.levels) - 1, SAMPLED_BLOCKS, len(self.pieces[0].byte))

    @cached_property
    def blocks(self) -> Bytes:
        return self.pack(self.codes, self.lab.noise.integers(0, ONES, SAMPLED_BLOCKS, 1, self.format.groups))

    @cached_property
    def seen(self) -> Doubles:
        return np.asarray(self.lab.read(self.blocks) / self.unit)

    @property
    def want(self) -> Array:
        return np.asarray(self.levels[self.codes[:, self.owner]])

    @cached_property
    def table(self) -> Doubles:
        """[codes, positions]: what each code reads as, when all of the block's values have it."""
        uniform = self.pack(np.repeat(np.arange(len(self.levels))[:, None], self.codes.shape[1], axis=1))
        return np.asarray(
            self.lab.read(uniform, np.unique(self.owner, return_index=True)[1])[:, self.owner] / self.unit
        )

    def diagnose(self) -> Diagnosis | None:
        if np.array_equal(self.seen, self.want):
            return None
        table, levels = self.table, self.levels
        if not (self.seen % 1 == 0).all():  # so it is one of the floats that is misread
            return None
        if np.array_equal(self.seen, np.take_along_axis(table, self.codes[:, self.owner], axis=0)):
            return (self._has_wrong_high_piece and self._other_bits(levels)) or self._wrong_levels()
        for find in (self._other_values, self._other_bits):
            if found := find(levels):
                return found
            if np.ptp(table[:, 0]) and (found := find(table[:, 0])):
                return Diagnosis(found.cause, f"{found.detail}. It also {self._wrong_levels().detail}")
        return None

    @property
    def _has_wrong_high_piece(self) -> bool:
        """Whether only the high bits of the codes are misread. Then the bits say more than the table."""
        errors, low = self.table - self.levels[:, None], 1 << self.pieces[0].width
        in_range = np.ptp(errors) and np.ptp(self.table) <= np.ptp(self.levels)
        return len(self.pieces) > 1 and bool(in_range and (errors % low == 0).all())

    def _wrong_levels(self) -> Diagnosis:
        wrong, noun, want = self.table != self.levels[:, None], self.noun, self.levels
        positions = np.flatnonzero(wrong.any(axis=0))
        got, codes = self.table[:, positions[0]], np.flatnonzero(wrong[:, positions[0]])
        example = f"{noun} {codes[0]} gives {got[codes[0]] + 0:g}, not {want[codes[0]]}"
        if not got.any():
            cause, detail = "misread-weights", "gives 0 for every code" if noun == "code" else f"leaves out the {noun}s"
        elif np.array_equal(got, -want):
            cause, detail = "levels", f"gives the {noun}s the wrong sign"
        elif np.array_equal(got, want % 256):
            cause, detail = "unsigned-weights", f"reads negative {noun}s as unsigned bytes: -1 gives 255"
        elif np.ptp(got - want) == 0:
            cause, detail = "zero-point", f"has every {noun} off by {got[0] - want[0]:+g}: {example}"
        else:
            cause, detail = "levels", f"misreads {ranges(noun, codes)}: {example}"
        where = f"; only {_are_wrong(positions)}" if len(positions) < len(self.owner) else ""
        return Diagnosis(cause if noun == "code" else self.cause, detail + where)

    def _other_values(self, levels: Array) -> Diagnosis | None:
        sources = find_columns(self.seen, levels[self.codes], self.owner)
        if sources is None or not (moved := np.flatnonzero(sources != self.owner)).size:
            return None
        if self.noun == "code":
            return _meetings(self.lab, sources)
        taken = f"w[{moved[0]}] gets the {self.noun} of group {sources[moved[0]]}, not {self.owner[moved[0]]}"
        return Diagnosis(self.cause, f"{taken}; {_are_wrong(moved)}")

    def _other_bits(self, levels: Array) -> Diagnosis | None:
        """A diagnosis if the kernel takes its values from other bits of the block than the format does, and else
        None."""
        if not (np.diff(levels) % 256 == 1).all():
            return None
        places = bit_places(self.format, self.pieces)[self.owner]
        width = places.shape[1] if len(levels) == 256 else MOST_UNMASKED_BITS
        places = np.pad(places, ((0, 0), (0, width - places.shape[1])), constant_values=ALWAYS_0)
        found = find_bits((self.seen - levels[0]).astype(np.int64), places, self.blocks)
        if found is None or not (wrong := found != places).any():
            return None
        positions = np.flatnonzero(wrong.any(axis=1))
        first, bits = positions[0], np.flatnonzero(wrong[positions[0]])
        low, high = self.pieces[0].width, width_of(self.pieces)
        only_high = self.noun == "code" and wrong[:, low:high].any() and not wrong[:, :low].any()
        theirs = np.flatnonzero((places[:, bits] == found[first, bits]).all(axis=1) & (found[first, bits] >= 0).all())
        whose = f", as for w[{theirs[0]}]," if len(theirs) and self.noun == "code" else ""
        meets = f"x[{first}] meets w[{theirs[0]}]: it " if whose and self.lab.multiplies and not only_high else ""
        return Diagnosis(
            "high-bits" if only_high else self.cause,
            f"{meets}takes {ranges('bit', bits)} of w[{first}]'s {self.noun} from "
            f"{name_bits(self.format, found[first, bits])}{whose} in place of "
            f"{name_bits(self.format, places[first, bits])}; {_are_wrong(positions)}",
        )


def _integers(lab: BlockLab, fmt: Coded) -> list[Diagnosis]:
    ones, found = np.full((1, 1, fmt.block_size), ONES), []
    unit: Array | float = fmt.scale_levels[-1]
    if fmt.scale_bits:
        scales = Part(lab, fmt, "scale", fmt.levels[-1])
        # A factor that all scales share comes from the code.
        factor = (scales.seen * scales.want).sum(axis=0) / (scales.want**2).sum(axis=0)
        if not close(scales.seen, factor * scales.want).all():
            found.append(scales.diagnose())
            unit = lab.read(fmt.pack(ones, scale_codes=ONES, mins=ONES))[0] / fmt.levels[-1]
    if np.all(unit):
        found.insert(0, Part(lab, fmt, "code", unit).diagnose())
    if fmt.min_bits:
        found.append(Part(lab, fmt, "min", -1).diagnose())
    elif fmt.min_field:
        seen = lab.read(fmt.pack(ones, 0, dmin=1))[0]
        if np.isfinite(seen).all() and (wrong := np.flatnonzero(seen != 1)).size:
            how = {0: "leaves out m", -1: "subtracts m"}.get(seen[wrong[0]], f"adds {seen[wrong[0]]:g} times m")
            found.append(Diagnosis("mins", f"{how} at {ranges('position', wrong)}, where {fmt} adds it once"))
    return [other for other in found if other]


def _dependence(lab: BlockLab, row: Bytes, position: int) -> str:
    """Flips each bit of a block in turn, and compares which of them move one weight."""
    fmt = lab.format
    first = position // fmt.block_size * fmt.block_bytes * 8
    flips = np.packbits(np.eye(8 * fmt.block_bytes, 8 * row.size, first, dtype=np.uint8), axis=1, bitorder="little")
    w = np.vstack([row, row ^ flips])
    got, want = lab.read(w, np.array([position]))[:, 0], fmt.exact_values(w)[:, position]
    uses, needs = (~np.isclose(array[1:], array[0], rtol=0, atol=0, equal_nan=True) for array in (got, want))
    said = [
        f"{verb} {name_bits(fmt, np.flatnonzero(bits))}"
        for verb, bits in (("wrongly depends on", uses & ~needs), ("does not depend on", needs & ~uses))
        if bits.any()
    ]
    return f"w[{position}] {listed(said) or 'depends on the right bits'}, and is {got[0]:g} where {want[0]:g} is right"


def _adds_up(lab: BlockLab, w: Bytes, seen: Doubles) -> bool:
    """Whether the weights that were read back, one by one, give the kernel's values for several at once."""
    hot = 1 if lab.takes_codes else 127
    chosen = np.arange(lab.unit) % 8 == np.arange(0, 8, 2)[:, None]  # no neighbours, whose sum may saturate
    got = lab.output(lab.times_codes(w, chosen * np.int8(hot))) / hot
    total, size = (
        np.einsum("tk,rk->tr", chosen, weights) for weights in (seen, np.abs(seen) + magnitudes(lab.format, w))
    )
    return bool((close(got, total, size, 2.0**-10) | ~np.isfinite(total)).all())


def grid_entries(lab: BlockLab) -> Diagnosis | None:
    """A few entries that are wrong wherever they occur, while all else is right."""
    fmt = lab.format
    if not (isinstance(fmt, Codebook) and fmt.entries):
        raise Inconclusive
    w = every_code(fmt, lab.noise)
    entries = fmt.entries(fmt.blocks(w)[:, 0])
    is_off = ~close(lab.read(w), fmt.exact_values(w), magnitudes(fmt, w))
    wrong = np.asarray(is_off.reshape(*entries.shape, -1).any(axis=-1))
    faulty = np.unique(entries[wrong])
    if not 0 < len(faulty) <= MOST_WRONG_ENTRIES or wrong[np.isin(entries, faulty)].mean() < 0.9:
        return None
    places = np.unique(is_off.reshape(*entries.shape, -1)[entries == faulty[0]].nonzero()[1])
    named = f"entry {faulty[0]}" if len(faulty) == 1 else f"entries {listed(faulty)}"
    return Diagnosis("table-entry", f"misreads grid {named} of {fmt}; of entry {faulty[0]}, {ranges('value', places)}")


def layout(lab: BlockLab) -> Diagnosis | None:
    fmt, w = lab.format, lab.weights(SAMPLED_BLOCKS)
    got, want = lab.read(w), fmt.exact_values(w)
    wrong = ~close(got, want, magnitudes(fmt, w))
    if not wrong.any():
        return None
    require(not lab.multiplies or _adds_up(lab, w, got))
    if isinstance(fmt, Coded) and fmt.block_size == lab.unit and (found := _integers(lab, fmt)):
        return Diagnosis(found[0].cause, ". It also ".join(diagnosis.detail for diagnosis in found))
    sources = find_columns(got, want, np.arange(lab.unit))
    if sources is not None:
        return _meetings(lab, sources)
    positions = np.flatnonzero(wrong.any(axis=0))
    dependence = _dependence(lab, w[wrong[:, positions[0]].argmax()], int(positions[0]))
    return Diagnosis("misread-weights", f"{_are_wrong(positions)}: {dependence}")
