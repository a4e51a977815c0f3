"""How a kernel wants each buffer to lie in memory: its type, the order of its axes, and where it allows gaps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import Format
from parity.ops.base import Op, Operand

Unit = Literal["bytes", "blocks", "elements", "capacity"]
UNITS: dict[str, Unit] = {
    "stride_bytes": "bytes",
    "stride_blocks": "blocks",
    "stride_elements": "elements",
    "capacity": "capacity",
}
LEAST_GAP = 3  # in blocks, or for a capacity in lines


class Spacing(NamedTuple):
    """What a stride or a capacity says."""

    buffer: str
    axis: str | None  # None: the axis of its rows, which is the last but one in memory
    unit: Unit


def buffers_of(op: type[Op]) -> dict[str, Operand]:
    return {it.role: it for it in (*op.operands, *op.results()) if it.passed}


def spacings_of(op: type[Op]) -> dict[str, Spacing]:
    """By role. An input's plain stride counts bytes, and the output's counts blocks."""
    found = {"out_stride": Spacing("out", None, "blocks"), "out_stride_bytes": Spacing("out", None, "bytes")}
    for it in (it for it in op.operands if it.passed and len(it.axes) > 1):
        found[f"{it.role}_stride"] = Spacing(it.role, None, "bytes")
        found[f"{it.role}_stride_blocks"] = Spacing(it.role, None, "blocks")
    for role, operand in buffers_of(op).items():
        for axis in operand.axes:
            found |= {f"{role}.{axis}_{name}": Spacing(role, axis, unit) for name, unit in UNITS.items()}
    return found


class Dimension(NamedTuple):
    place: int  # among the operand's own axes
    counts_calls: bool = False  # the axis is split, and this half of it goes from one call's lines to the next's


@dataclass(frozen=True, eq=False)
class Storage:
    axes: tuple[str, ...]  # as the op declares them; the last counts blocks
    format: Format
    order: tuple[int, ...]  # their places, outermost in memory first
    spacings: Mapping[str, Spacing]  # those that the kernel takes
    steps: Mapping[str, int]  # of each axis that the caller loops over, the lines in one call
    gap: int = LEAST_GAP

    def step(self, place: int) -> int:
        return self.steps[self.axes[place]] // (self.format.block_size if place == len(self.axes) - 1 else 1)

    def place_of(self, spacing: Spacing) -> int:
        return self.axes.index(spacing.axis) if spacing.axis else self.order[-2:][0]

    def roles_at(self, place: int, is_capacity: bool) -> list[str]:
        alike = (role for role, it in self.spacings.items() if (it.unit == "capacity") == is_capacity)
        return [role for role in alike if self.place_of(self.spacings[role]) == place]

    @cached_property
    def miscounted(self) -> list[tuple[str, str]]:
        """Axes, each with a looped one right inside it, whose stride the kernel would take from one call's sizes."""
        return [
            (self.axes[outer], self.axes[inner])
            for outer, inner in zip(self.order, self.order[1:], strict=False)
            if self.axes[inner] in self.steps and (self.axes[outer] not in self.steps or self.step(outer) > 1)
            if not (self.roles_at(outer, False) or self.roles_at(inner, True))
        ]

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """Where a call cannot step over the other calls' lines, each call's lines are kept together."""
        looped = [Dimension(place, True) for place in self.order if self.axes[place] in self.steps]
        return [*(looped if self.miscounted else ()), *map(Dimension, self.order)]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """One buffer's storage at one case's sizes."""

    storage: Storage
    extents: tuple[int, ...]  # in the op's order; the last counts blocks
    lengths: tuple[int, ...]  # of each dimension
    strides: tuple[int, ...]
    size: int
    values: Mapping[str, int]  # of the kernel's strides and capacities

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """As rows of bytes."""
        return *(self.lengths[:-1] or (1,)), self.lengths[-1] * self.storage.format.block_bytes

    @cached_property
    def row_strides(self) -> tuple[int, ...]:
        return *(self.strides[:-1] or (self.size,)), 1

    @cached_property
    def is_plain(self) -> bool:
        """Its rows are the op's, evenly spaced."""
        if self.storage.dimensions != list(map(Dimension, range(len(self.extents)))):
            return False
        inner = zip(self.lengths[1:-1], self.strides[1:-1], strict=True)
        return self.strides[:-2] == tuple(length * stride for length, stride in inner)

    def offset(self, indices: Sequence[Array | int]) -> Array | int:
        """Of a block, from its index on each of the op's axes."""
        total: Array | int = 0
        for (place, counts_calls), length, stride in zip(
            self.storage.dimensions, self.lengths, self.strides, strict=True
        ):
            index = indices[place] // self.storage.step(place) if counts_calls else indices[place] % length
            total = total + index * stride
        return total

    def _blocks(self, data: Bytes) -> Array:
        size = self.storage.format.block_bytes
        return data.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")

    def _in_op_order(self, rows: Bytes) -> Array:
        dimensions = self.storage.dimensions
        order = sorted(range(len(dimensions)), key=lambda it: (dimensions[it].place, not dimensions[it].counts_calls))
        return self._blocks(rows).reshape(self.lengths).transpose(order)

    def write(self, rows: Bytes, content: Array, picks: Mapping[str, Array]) -> None:
        """With `picks`, each line of those axes is a copy of that line of the content."""
        axes, blocks = self.storage.axes, self._blocks(as_bytes(content))
        if axes[-1] in picks:
            blocks = blocks.take(picks[axes[-1]], -1)
        if picks.keys() & set(axes[:-1]):
            own = (picks.get(axis, np.arange(it)) for axis, it in zip(axes[:-1], blocks.shape, strict=False))
            lines = np.ravel_multi_index(np.ix_(*own), blocks.shape[:-1]).ravel()
            blocks = blocks.reshape(-1, blocks.shape[-1])
            if self.is_plain:  # `clip` lets NumPy write in place
                as_bytes(blocks).take(lines, axis=0, out=rows.reshape(len(lines), -1), mode="clip")
                return
            blocks = blocks[lines]
        target = self._in_op_order(rows)
        target[...] = blocks.reshape(target.shape)

    def read(self, rows: Bytes) -> Bytes:
        """The op's rows; a view, if they lie so."""
        if self.is_plain:
            return rows.reshape(-1, rows.shape[-1])
        return as_bytes(self._in_op_order(rows).reshape(-1, self.extents[-1]))


@lru_cache(maxsize=1024)
def arrange(
    storage: Storage, extents: tuple[int, ...], padded: bool, least: tuple[tuple[str, int], ...] = ()
) -> Arrangement:
    """`least` has the values that some strides and capacities must reach."""
    fmt, at_least, gap = storage.format, dict(least), storage.gap * padded
    split = {it.place for it in storage.dimensions if it.counts_calls}
    lengths: list[int] = []
    strides: list[int] = []
    values: dict[str, int] = {}
    stride = size = 1  # in blocks
    for place, counts_calls in reversed(storage.dimensions):
        length = extents[place]
        if place in split:
            length = length // storage.step(place) if counts_calls else storage.step(place)
        per_block = {"bytes": fmt.block_bytes, "blocks": 1, "elements": fmt.block_size}
        per_block["capacity"] = fmt.block_size if place == len(extents) - 1 else 1
        of_stride, of_room = (
            {role: per_block[storage.spacings[role].unit] for role in storage.roles_at(place, it) if not counts_calls}
            for it in (False, True)
        )

        def widened(count: int, roles: Mapping[str, int]) -> int:
            return max((max(count + gap, -(-at_least.get(role, 0) // it)) for role, it in roles.items()), default=count)

        stride = widened(stride, of_stride) if strides else 1  # the innermost axis never has gaps
        room = widened(length, of_room)
        values |= {role: stride * it for role, it in of_stride.items()}
        values |= {role: room * it for role, it in of_room.items()}
        lengths, strides = [length, *lengths], [stride * fmt.block_bytes, *strides]
        size, stride = size + (room - 1) * stride, room * stride
    return Arrangement(storage, extents, tuple(lengths), tuple(strides), size * fmt.block_bytes, values)
