"""How a kernel wants each buffer to lie in memory: its type, the order of its axes, and where it allows gaps.

A line of an axis is the slice at one index of it, such as one row, one token or one head.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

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
    """A stride or capacity argument: the buffer and the axis that it describes, and the unit that it counts."""

    buffer: str
    axis: str | None  # None: the axis of its rows, which is the last but one in memory
    unit: Unit


def buffers_of(op: type[Op]) -> dict[str, Operand]:
    """The op's operands and results that a kernel may be passed, by role."""
    return {operand.role: operand for operand in (*op.operands, *op.results()) if operand.passed}


def spacings_of(op: type[Op]) -> dict[str, Spacing]:
    """Every stride and capacity that a kernel of the op may take, by role.

    An input's plain stride counts bytes, and the output's counts blocks.
    """
    found = {"out_stride": Spacing("out", None, "blocks"), "out_stride_bytes": Spacing("out", None, "bytes")}
    for operand in op.operands:
        if operand.passed and len(operand.axes) > 1:
            found[f"{operand.role}_stride"] = Spacing(operand.role, None, "bytes")
            found[f"{operand.role}_stride_blocks"] = Spacing(operand.role, None, "blocks")
    for role, operand in buffers_of(op).items():
        for axis in operand.axes:
            found |= {f"{role}.{axis}_{name}": Spacing(role, axis, unit) for name, unit in UNITS.items()}
    return found


class Dimension(NamedTuple):
    """One dimension of a buffer in memory: an axis of the operand, or one half of an axis that is split by call."""

    place: int  # among the operand's own axes
    counts_calls: bool  # the axis is split, and this half of it goes from one call's lines to the next's
    step: int  # of an axis that is split, its lines in one call; else 0
    # The kernel's roles for it, each with its value for one block or line.
    strides: Mapping[str, int]
    capacities: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Storage:
    """How one buffer of a kernel lies in memory, whatever the sizes."""

    axes: tuple[str, ...]  # as the op declares them; the last counts blocks
    format: Format
    order: tuple[int, ...]  # their places, outermost in memory first
    spacings: Mapping[str, Spacing]  # those that the kernel takes
    steps: Mapping[str, int]  # of each axis that the caller loops over, the lines in one call
    gap: int = LEAST_GAP

    def step(self, place: int) -> int:
        """How much of the axis at `place` one call covers. The last axis counts blocks."""
        return self.steps[self.axes[place]] // (self.format.block_size if place == len(self.axes) - 1 else 1)

    def place_of(self, spacing: Spacing) -> int:
        """The place, among the operand's axes, of the axis that a stride or capacity describes."""
        return self.axes.index(spacing.axis) if spacing.axis else self.order[-2:][0]

    def roles_at(self, place: int, is_capacity: bool) -> list[str]:
        """The kernel's capacities, or else its strides, for the axis at `place`."""
        alike = (role for role, spacing in self.spacings.items() if (spacing.unit == "capacity") == is_capacity)
        return [role for role in alike if self.place_of(self.spacings[role]) == place]

    @cached_property
    def miscounted(self) -> list[tuple[str, str]]:
        """Axes, each with a looped one right inside it, whose stride the kernel would take from one call's sizes."""
        return [
            (self.axes[outer], self.axes[inner])
            for outer, inner in zip(self.order, self.order[1:], strict=False)
            if self.axes[inner] in self.steps and (self.axes[outer] not in self.steps or self.step(outer) > 1)
            if not (self.roles_at(outer, is_capacity=False) or self.roles_at(inner, is_capacity=True))
        ]

    def _units(self, place: int, is_capacity: bool) -> dict[str, int]:
        """For each of `roles_at`, the value that it has for one block or line."""
        fmt = self.format
        units = {"bytes": fmt.block_bytes, "blocks": 1, "elements": fmt.block_size}
        units["capacity"] = fmt.block_size if place == len(self.axes) - 1 else 1
        return {role: units[self.spacings[role].unit] for role in self.roles_at(place, is_capacity)}

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The buffer's dimensions in memory, outermost first.

        Where a call cannot step over the other calls' lines, each call's lines are kept together.
        """
        split = {place: self.step(place) for place in self.order if self.axes[place] in self.steps and self.miscounted}
        own = (
            Dimension(place, False, split.get(place, 0), self._units(place, False), self._units(place, True))
            for place in self.order
        )
        return [*(Dimension(place, True, step, {}, {}) for place, step in split.items()), *own]

    @cached_property
    def is_in_order(self) -> bool:
        return [dimension.place for dimension in self.dimensions] == list(range(len(self.axes)))

    @cached_property
    def block_type(self) -> np.dtype[Any]:
        size = self.format.block_bytes
        return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _widened(count: int, units: Mapping[str, int], gap: int, least: Mapping[str, int]) -> int:
    """A stride or capacity for `count` blocks or lines: `gap` more, and enough for each role to reach `least`."""
    return max(count + gap, *(-(-least.get(role, 0) // unit) for role, unit in units.items()))


class Arrangement:
    """One buffer's storage at one case's sizes."""

    def __init__(self, storage: Storage, extents: tuple[int, ...], padded: bool, least: Mapping[str, int]) -> None:
        """`extents` are in the op's order, and the last counts blocks. `padded` leaves gaps wherever the kernel takes a
        stride or a capacity. `least` has the smallest value allowed for some of those roles."""
        self.storage, self.extents = storage, extents
        self.values: dict[str, int] = {}  # of the kernel's strides and capacities
        self._lengths: tuple[int, ...] = ()  # of each dimension
        self._strides: tuple[int, ...] = ()
        block = storage.format.block_bytes
        gap = storage.gap if padded else 0
        stride = size = 1  # in blocks
        for place, counts_calls, step, strides, capacities in reversed(storage.dimensions):
            room = length = extents[place] // step if counts_calls else step or extents[place]
            if strides:  # the innermost axis never has gaps
                stride = _widened(stride, strides, gap, least) if self._strides else 1
                self.values |= {role: stride * unit for role, unit in strides.items()}
            if capacities:
                room = _widened(length, capacities, gap, least)
                self.values |= {role: room * unit for role, unit in capacities.items()}
            self._lengths, self._strides = (length, *self._lengths), (stride * block, *self._strides)
            size, stride = size + (room - 1) * stride, room * stride
        self.size = size * block
        # As rows of bytes.
        self.shape = *(self._lengths[:-1] or (1,)), self._lengths[-1] * block
        self.row_strides = *(self._strides[:-1] or (self.size,)), 1

    @property
    def _is_plain(self) -> bool:
        """Whether the buffer's rows are the op's rows, in order and evenly spaced."""
        spans = tuple(map(operator.mul, self._lengths[1:-1], self._strides[1:-1]))
        return self.storage.is_in_order and self._strides[:-2] == spans

    def offset(self, indices: Sequence[Array | int]) -> Array | int:
        """The byte offset of a block in the buffer, from its index on each of the op's axes."""
        total: Array | int = 0
        for (place, counts_calls, step, *_), stride in zip(self.storage.dimensions, self._strides, strict=True):
            index = indices[place]
            if step:
                index = index // step if counts_calls else index % step
            total = total + stride * index
        return total

    def bytes_of_lines(self, axis: str, lines: int) -> int | None:
        """How far so many lines of an axis reach. None unless that axis is the outermost that has several."""
        for dimension, length, stride in zip(self.storage.dimensions, self._lengths, self._strides, strict=True):
            if self.storage.axes[dimension.place] == axis and not dimension.counts_calls:
                return lines * stride
            if length > 1:
                break
        return None

    def _blocks(self, data: Bytes) -> Array:
        return data.view(self.storage.block_type)

    def _in_op_order(self, rows: Bytes) -> Array:
        """A view of the buffer's `rows` as blocks, with the axes in the op's order."""
        dimensions = self.storage.dimensions
        order = sorted(range(len(dimensions)), key=lambda at: (dimensions[at].place, not dimensions[at].counts_calls))
        return self._blocks(rows).reshape(self._lengths).transpose(order)

    def write(self, destination: Bytes, content: Array, source_lines: Mapping[str, Array]) -> None:
        """Copies an operand's `content` into `destination`, the rows of the kernel's buffer, in the kernel's layout.

        A large generated case repeats the lines of a small one, so that its output can be checked against the small
        one's. `content` then holds only the small case's values, and `source_lines[axis][i]` is the line of `content`
        that line i of the buffer gets. An axis that `source_lines` lacks is copied as it is.
        """
        if self.storage.is_in_order and not source_lines:
            destination[...] = as_bytes(content).reshape(destination.shape)
            return
        *outer_axes, last_axis = self.storage.axes
        blocks = self._blocks(as_bytes(content))
        if last_axis in source_lines:
            blocks = blocks.take(source_lines[last_axis], -1)
        if source_lines.keys() & set(outer_axes):
            # Flatten the outer axes into rows, and find the content's row for each row of the buffer.
            by_axis = (
                source_lines.get(axis, np.arange(length))
                for axis, length in zip(outer_axes, blocks.shape, strict=False)
            )
            source_rows = np.ravel_multi_index(np.ix_(*by_axis), blocks.shape[:-1]).ravel()
            blocks = blocks.reshape(-1, blocks.shape[-1])
            if self._is_plain:  # `clip` lets NumPy write in place
                as_bytes(blocks).take(source_rows, axis=0, out=destination.reshape(len(source_rows), -1), mode="clip")
                return
            blocks = blocks[source_rows]
        target = self._in_op_order(destination)
        target[...] = blocks.reshape(target.shape)

    def read(self, rows: Bytes) -> Bytes:
        """The bytes in a buffer's `rows`, rearranged as the op's rows. It is a view if they already lie so."""
        if self._is_plain:
            return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
        return as_bytes(self._in_op_order(rows).reshape(-1, self.extents[-1]))
