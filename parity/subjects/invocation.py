"""Calls a C kernel as its manifest line describes, looping over the axes that it does not take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import numpy as np

from parity.arrays import POISON, Array, first_place, unwritten
from parity.errors import ParityError
from parity.formats import Format
from parity.native.buffers import Buffer
from parity.native.call_table import Argument
from parity.native.libm import probe_runtime_libm
from parity.native.process import Crash
from parity.ops.base import FIXES, GUARDED, Case, Fault, Layout, Operand, Outcome
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library
from parity.subjects.manifest import QUERY_ROLES
from parity.subjects.signature import Call
from parity.subjects.subject import Subject

WORKSPACE_ALIGNMENT = 64
MAY_NEED_2_GIB, LARGEST_WORKSPACE = 1 << 29, 1 << 34  # a case's work, and bytes
LARGEST_KEPT_BUFFER = 1 << 25
# The time limit grows with the work, at these rates for a second.
SLOWEST_MULTIPLY_ADDS, SLOWEST_OUTPUTS = 2e7, 1e6


@dataclass(frozen=True)
class CallGrid:
    call: Call
    arguments: list[Argument]  # arrays broadcast against each other, one element a call
    stored_at: Argument | None = None  # where the result goes, for a kernel that returns it


@cache
def alignment_of(fmt: Format) -> int:
    return max(fmt.dtype[name].base.alignment for name, *_ in fmt.fields)


@lru_cache(maxsize=256)
def _grid(sizes: tuple[int, ...]) -> list[Array | int]:
    """Indices that broadcast against each other. Most calls are single, and a plain 0 costs less than an array."""
    return [0 if it.size == 1 else it for it in np.ix_(*map(np.arange, sizes))]


class Invocation:
    """One case laid out in a worker. `values` gives each role its value for every call to be made."""

    def __init__(self, library: Library, kernel: Kernel, case: Case, layout: Layout = GUARDED) -> None:
        self.library, self.kernel, self.case, self.layout = library, kernel, case, layout
        self.worker, op, roles = library.worker, case.op, kernel.roles
        self.buffers: dict[str, Buffer] = {}
        self.queries: list[CallGrid] = []  # the size functions that were called
        self._misconduct: Fault | None = None
        self._returns = "out" not in roles and op.without_out == "returns"
        self.result = "out" if "out" in roles or self._returns else "x"  # the buffer that ends up with the output
        self._holders = [it.role if it.role in roles else str(it.overwrites) for it in op.pieces] or [self.result]
        # A kernel that takes many tokens for one row, and no stride, writes them side by side.
        looped = [axis for axis in op.axes if axis not in kernel.axes]
        self.transposed = op.out.axes[-1] in looped and bool(kernel.axes) and not kernel.has_stride("out")

        # The calls form a grid: the parts, and then each axis that the kernel leaves to its caller.
        splits = layout.splits if kernel.splits else 1
        part, *indices = _grid((splits, *(case.sizes[axis] for axis in looped)))
        self._parts = splits
        self._part = part = splits - 1 - part if layout.order == "backwards" else part
        self._indices = dict(zip(looped, indices, strict=True))
        lines = case.sizes[op.axes[-1]]
        self.values: dict[str, Argument] = {
            **dict.fromkeys(QUERY_ROLES, 1),
            **{axis: 1 if axis in looped else case.sizes[axis] for axis in op.axes},
            **{axis: case.sizes[axis] for axis in op.sizes},
            **{"k": case.k, "blocks": case.k // op.format.block_size, **case.settings},
            **{
                "ith": part,
                "nth": splits,
                "row_begin": lines * part // splits,
                "row_end": lines * (part + 1) // splits,
            },
        }
        forms = op.in_forms(case, roles)
        passed = {**op.passed(case, kernel.x), **{role: it for role, it in forms.items() if isinstance(it, np.ndarray)}}
        self.values |= {role: it for role, it in forms.items() if role not in passed}
        for operand in op.operands:
            if roles & {operand.role, operand.by_value}:
                self._pass(operand, passed.get(operand.role))
        for piece in (it for it in op.pieces if it.role in roles):
            self._place(piece.role, piece.axes, case.extents_of(piece), op.out_dtype.itemsize, op.format_of(piece))
        if self.result == "out" and not op.pieces:
            self._place_output()

    def _place(self, role: str, axes: Sequence[str], extents: Sequence[int], itemsize: int, fmt: Format) -> Buffer:
        is_filled = all(role != it.role for it in self.case.op.results()) or bool(self.case.op.updates)
        gap = 3 * fmt.block_bytes if self.layout.padded and self.kernel.has_stride(role) else 0
        shape = math.prod(extents[:-1]), extents[-1] * itemsize
        buffer = self.buffers[role] = Buffer(self.worker, role, shape, self.layout, alignment_of(fmt), gap, is_filled)
        self.values[role] = buffer.address
        for place, axis in enumerate(axes, 1):
            if axis in self._indices:
                step = buffer.stride * math.prod(extents[place:-1]) if place < len(axes) else itemsize
                self.values[role] = self.values[role] + self._indices[axis] * step
        # An input's plain stride counts bytes, and the output's counts blocks.
        in_bytes, in_blocks = ("_bytes", "") if role == "out" else ("", "_blocks")
        self.values[f"{role}_stride{in_bytes}"] = buffer.stride
        self.values[f"{role}_stride{in_blocks}"] = buffer.stride // fmt.block_bytes
        return buffer

    def _pass(self, operand: Operand, content: Array | None) -> None:
        case, role = self.case, operand.role
        if content is None and self.kernel.gets_null_for(operand):
            self.values |= dict.fromkeys((role, f"{role}_stride", f"{role}_stride_blocks"), 0)
            return
        fmt, picks = case.op.format_of(operand, self.kernel.x), {} if content is None else case.picks_for(operand)
        if content is None:
            content = case.neutral(operand)
        if picks and content.ndim == 1:
            content, picks = content[picks[operand.axes[0]]], {}
        extents = [
            len(picks[axis]) if axis in picks else it for axis, it in zip(operand.axes, content.shape, strict=True)
        ]
        buffer = self._place(role, operand.axes, extents, content.itemsize, fmt)
        lines = (picks.get(axis, np.arange(it)) for axis, it in zip(operand.axes[:-1], content.shape, strict=False))
        buffer.fill(content, np.ravel_multi_index(np.ix_(*lines), content.shape[:-1]).ravel() if picks else None)
        if role not in self._holders:
            buffer.freeze()
        if operand.by_value:
            self.values[operand.by_value] = content[self._indices.get(operand.axes[0], 0)]

    def _place_output(self) -> None:
        op, order = self.case.op, slice(None, None, -1 if self.transposed else 1)
        extents, itemsize = self.case.out_extents[order], op.out_dtype.itemsize
        buffer = self._place("out", op.out.axes[order], extents, itemsize, op.format_of(op.out))
        if op.updates:
            buffer.fill(self.case[op.updates], self.case.picks.get(op.out.axes[0]))

    def add_workspaces(self) -> Self:
        for role, query in (("packed", self.kernel.packed_size), ("scratch", self.kernel.scratch)):
            if query:
                self.queries.append(CallGrid(query, query.arguments(self.values)))
                size = self._size_from(self.queries[-1])
                # Parts that run at once each get a workspace, unless its size says that they share one.
                is_private = role == "scratch" and self._threads > 1 and "nth" not in query.roles
                step = -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT if is_private else 0
                shape = 1, size + step * (self._parts - 1)
                self.buffers[role] = Buffer(self.worker, role, shape, self.layout, WORKSPACE_ALIGNMENT)
                self.values |= {role: self.buffers[role].address + (step and step * self._part), f"{role}_size": size}
        return self

    def _size_from(self, query: CallGrid) -> int:
        """Half of a register is undefined when the function returns an int, so it counts only in a large case."""
        returned = self._call(query).flat[0]
        if self.case.work >= MAY_NEED_2_GIB:
            return int(returned if 0 <= returned < LARGEST_WORKSPACE else returned.astype(np.uint32))
        if (size := int(returned.astype(np.int32))) < 0:
            raise ParityError(f"{query.call.symbol} returned {size}. It must give a size in bytes, below 2 GiB.")
        return size

    @property
    def packing(self) -> list[CallGrid]:
        return [CallGrid(self.kernel.pack, self.kernel.pack.arguments(self.values))] if self.kernel.pack else []

    def calls(self, **changes: Argument) -> CallGrid:
        packed = {str(self.case.op.packs): self.values["packed"]} if self.kernel.pack else {}
        arguments = self.kernel.call.arguments(self.values | packed | changes)
        return CallGrid(self.kernel.call, arguments, self.values["out"] if self._returns else None)

    @property
    def _threads(self) -> int:
        return self._parts if self.layout.order == "together" else 1

    def _call(self, grid: CallGrid, returns: str = "q", threads: int = 1) -> Array:
        slow_seconds = self.case.work // SLOWEST_MULTIPLY_ADDS + math.prod(self.case.out_shape) // SLOWEST_OUTPUTS
        address, seconds = self.library.address(grid.call.symbol), self.library.timeout * (1 + slow_seconds)
        results = self.worker.call_many(address, returns + grid.call.kinds, grid.arguments, seconds, threads=threads)
        if mode := self.worker.float_mode:
            self._misconduct = Fault("float-mode", f"left the floating-point mode changed: {mode}", "wrong")
        elif what := self.worker.broken_convention:
            self._misconduct = Fault("calling-convention", what, "wrong")
        return results

    def _call_apart(self) -> None:
        """Each part starts from poison, so what it changes is what it writes."""
        rows, grid = self.buffers["out"].rows, self.calls()
        merged, writers = self.output.copy(), np.full(self.output.shape, -1)
        for part in range(self._parts):
            rows[:] = POISON
            own = [it[part : part + 1] if isinstance(it, np.ndarray) and len(it) > 1 else it for it in grid.arguments]
            self._call(CallGrid(grid.call, own))
            written = ~unwritten(self.output)
            if (twice := written & (writers >= 0)).any():
                place = first_place(twice)
                both = f"parts {writers[place]} and {part} of {self._parts} both write {self.case.position(*place)}"
                self._misconduct = Fault("row-split", f"writes outside its part: {both}", "wrong")
            merged[written], writers[written] = self.output[written], part
        self.output[:] = merged

    def pack(self) -> None:
        for grid in self.packing:
            self._call(grid)
            if not self.buffers["packed"].trespass():  # else it is left to be found after the call
                self.buffers["packed"].freeze()

    @property
    def output(self) -> Array:
        """A view, which the next call overwrites, unless it has several pieces."""
        if self.case.op.pieces:
            return self.case.joined([self.buffers[role].rows.view(self.case.op.out_dtype) for role in self._holders])
        written = self.buffers[self.result].rows.view(self.case.op.out_dtype)
        return written.T if self.transposed else written

    def run(self) -> Outcome:
        self.pack()
        if self._returns:
            with np.errstate(all="ignore"):
                output = self._call(self.calls(), self.kernel.returns).astype(np.float32).reshape(self.case.out_shape)
        else:
            starts_as_poison = self.result == "out" and not (self.case.op.updates or self.case.op.pieces)
            if self.layout.order == "apart" and self._parts > 1 and starts_as_poison:
                self._call_apart()
            else:
                self._call(self.calls(), threads=self._threads)
            # A case of copies may be too large to copy out, and is compared before the next call.
            output = self.output if self.case.picks else self.output.copy()
        return Outcome(output, next(filter(None, map(Buffer.trespass, self.buffers.values())), self._misconduct))


class NativeSubject(Subject):
    def __init__(self, kernel: Kernel, library: Library) -> None:
        assert library.build.ran
        self.kernel, self.library, self.build, self.ran = kernel, library, library.build.label, library.build.ran
        self.warnings = library.warnings

    @property
    def libm(self) -> dict[str, str]:
        return probe_runtime_libm(self.library.build.runtime)

    def release(self) -> None:
        self.library.worker.release_larger(LARGEST_KEPT_BUFFER)

    def run(self, case: Case, layout: Layout = GUARDED, prepare: Callable[[Invocation], None] | None = None) -> Outcome:
        """`prepare` changes the buffers just before the call."""
        try:
            invocation = Invocation(self.library, self.kernel, case, layout).add_workspaces()
            if prepare:
                prepare(invocation)
            return invocation.run()
        except Crash as crash:
            if crash.kind == "not-modelled":
                return Outcome(None, Fault("cannot-run-here", str(crash), "skipped"))
            cause = crash.kind.lower() if crash.kind.lower() in FIXES else "signal"
            return Outcome(None, Fault(cause, crash.what if self.ran == "qemu" else str(crash)))
