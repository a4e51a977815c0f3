"""One input to one op."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.words import counted

if TYPE_CHECKING:
    from parity.ops.base.op import Op
    from parity.ops.base.roles import Operand

PART = " (part)"
Number = int | float
Sizes = Mapping[str, int]


def axis_noun(axis: str) -> str:
    return "element" if axis == "k" or axis.endswith("_size") else axis.removesuffix("s").replace("_", " ")


def size_words(axis: str, size: int) -> str:
    if axis == "k":
        return f"K = {size:,}"
    return counted(size, axis_noun(axis)) if axis.endswith("s") else f"{axis} = {size:,}"


@dataclass(frozen=True, eq=False)
class Case:
    """An operand of blocks is uint8, and its last axis counts bytes."""

    op: "Op"
    name: str
    operands: Mapping[str, Array]  # by role
    given: Mapping[str, Number] = field(default_factory=dict)  # the settings that are not the op's defaults
    floats_only: bool = False  # llama.cpp's quantizers disagree on its floats, so a kernel must take them as floats
    advisory: str | None = None  # why a difference here is a warning and no verdict
    undefined: bool = False  # llama.cpp's result is undefined; a kernel must only not crash
    note: str | None = None
    probed: bool = False  # also run in parts and in other places in memory
    fixed: bool = True  # in the list that dumps record; otherwise from a model, or made for an experiment
    row_numbers: Array | None = None  # where the rows lie in their tensor
    generated: bool = False  # made from the op's axes: no dump has it, and its values are random
    # For some axes, the line of the operands that each line copies. Only a subject's `run` takes such a case.
    picks: Mapping[str, Array] = field(default_factory=dict)

    def __getitem__(self, role: str) -> Array:
        return self.operands[role]

    def __contains__(self, role: str) -> bool:
        return role in self.operands

    @property
    def x(self) -> Array:
        return self.operands["x"]

    def doubles(self, role: str, default: float = 1.0) -> Doubles:
        return np.asarray(self.operands.get(role, default), np.float64)

    def neutral(self, operand: "Operand") -> Floats:
        """What stands for an optional operand that the case lacks."""
        sizes = self.op.implied_sizes(self.settings) | self.sizes
        dtype = self.op.format_of(operand).dtype["value"]
        return np.full([sizes[axis] for axis in operand.axes], operand.neutral, dtype)

    def having(self, **changes: Array | None) -> Self:
        """With other operands. None takes one away."""
        return replace(self, operands={role: it for role, it in {**self.operands, **changes}.items() if it is not None})

    @property
    def key(self) -> str:
        return f"{self.op}/{'fixed' if self.fixed else 'model'}/{self.name}"

    @cached_property
    def digest(self) -> str:
        return self.op.digest(self)

    @cached_property
    def settings(self) -> dict[str, Number]:
        return self.op.resolve(self.given, self.k)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each axis, in elements."""
        sizes: dict[str, int] = {}
        for operand in self.op.operands:
            if (array := self.operands.get(operand.role)) is not None:
                last = self.op.format_of(operand).row_length(array) if array.dtype == np.uint8 else array.shape[-1]
                sizes = dict(zip(operand.axes, (*array.shape[:-1], last), strict=True)) | sizes
        return sizes | {axis: len(picks) for axis, picks in self.picks.items()}

    def picks_for(self, operand: "Operand") -> Mapping[str, Array]:
        """Indices into another axis are given in full."""
        return {} if operand.points_into else {axis: self.picks[axis] for axis in operand.axes if axis in self.picks}

    @property
    def written_out(self) -> Self:
        """With the copies made."""
        present = (it for it in self.op.operands if it.role in self) if self.picks else ()
        copied = {it.role: self._along(self[it.role], it.axes, self.picks_for(it)) for it in present}
        return replace(self.having(**copied), picks={}) if self.picks else self

    @property
    def k(self) -> int:
        return self.sizes["k"]

    @property
    def rows(self) -> int:
        return self.sizes["rows"]

    @property
    def tokens(self) -> int:
        return self.sizes.get("tokens", 1)

    @property
    def work(self) -> int:
        return self.op.work(self.sizes)

    @property
    def size_text(self) -> str:
        return ", ".join(
            size_words(axis, self.sizes[axis]) for axis in dict.fromkeys((*self.op.axes, *self.op.sizes, "k"))
        )

    def extents_of(self, operand: "Operand") -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in operand.axes)

    def _piece_widths(self) -> list[int]:
        return [math.prod(self.extents_of(it)[len(self.op.out.axes) - 1 :]) for it in self.op.pieces]

    def joined(self, pieces: Sequence[Array]) -> Array:
        """The output that has these pieces."""
        return np.concatenate([piece.reshape(self.out_shape[0], -1) for piece in pieces], axis=1)

    def split(self, output: Array) -> list[Array]:
        """The reverse, each with its own axes."""
        if not self.op.pieces:
            return [output.reshape(self.out_extents)]
        parts = np.split(output.reshape(self.out_shape), np.cumsum(self._piece_widths())[:-1], axis=1)
        return [part.reshape(self.extents_of(it)) for part, it in zip(parts, self.op.pieces, strict=True)]

    def places(self, marked: Array) -> tuple[str, dict[str, Array]]:
        """The role of the first piece that has marked outputs, and their indices on each of its axes."""
        piece, marks = next(it for it in zip(self.op.results(), self.split(marked), strict=True) if it[1].any())
        return piece.role, dict(zip(piece.axes, marks.nonzero(), strict=True))

    @cached_property
    def out_extents(self) -> tuple[int, ...]:
        if self.op.pieces:
            return *(self.sizes[axis] for axis in self.op.out.axes[:-1]), sum(self._piece_widths())
        sizes = self.op.implied_sizes(self.settings) | self.sizes
        *outer, last = (sizes[axis] for axis in self.op.out.axes)
        return *outer, self.op.format.row_bytes(last) if self.op.out_dtype == np.uint8 else last

    @property
    def out_shape(self) -> tuple[int, int]:
        """Outputs are held as lines and columns, whatever their axes."""
        return math.prod(self.out_extents[:-1]), self.out_extents[-1]

    def canonical(self, output: Array) -> Array:
        return self.op.canonical(self, output)

    def position(self, line: int, column: int) -> str:
        """Of one output, such as `token 0, row 2`."""
        if self.op.pieces:
            marked = np.zeros(self.out_shape, bool)
            marked[line, column] = True
            role, places = self.places(marked)
            return f"{role}, " + ", ".join(f"{axis_noun(axis)} {index[0]}" for axis, index in places.items())
        place = dict(zip(self.op.out.axes, (*np.unravel_index(line, self.out_extents[:-1]), column), strict=True))
        if self.row_numbers is not None and "rows" in place:
            place["rows"] = self.row_numbers[cast(int, place["rows"])]
        words = [f"{axis_noun(axis)} {index}" for axis, index in place.items()]
        if self.op.out_dtype == np.uint8:
            block, offset = divmod(column, self.op.format.block_bytes)
            words[-1] = f"block {block}, {self.op.format.field_at(offset)}"
        return ", ".join(words)

    def _along(self, array: Array, axes: Sequence[str], parts: Mapping[str, slice | Array]) -> Array:
        for place, axis in enumerate(axes):
            part = parts.get(axis, slice(None))
            if not isinstance(part, slice):
                array = array.take(part, place)  # several times faster than an index
                continue
            if axis == "k":  # of blocks, the same share of the bytes
                begin, end, _ = part.indices(self.k)
                part = slice(begin * array.shape[-1] // self.k, end * array.shape[-1] // self.k)
            array = array[(*[slice(None)] * place, part)]
        return np.ascontiguousarray(array)

    def take(self, **parts: slice | Array) -> Self:
        """Some lines of each named axis. `k` takes a slice of elements, which must keep to whole blocks."""
        axes = {operand.role: operand.axes for operand in self.op.operands}
        numbers = np.arange(self.sizes.get("rows", 0)) if self.row_numbers is None else self.row_numbers
        return replace(
            self,
            name=self.name.removesuffix(PART) + PART,
            operands={role: self._along(array, axes[role], parts) for role, array in self.operands.items()},
            row_numbers=numbers[parts.get("rows", slice(None))],
            probed=False,
            fixed=False,
        )

    def part_of(self, output: Array, **parts: slice | Array) -> Array:
        """What `take` with the same arguments leaves of this case's output."""
        part = self._along(output.reshape(self.out_extents), self.op.out.axes, parts)
        return part.reshape(-1, part.shape[-1])
