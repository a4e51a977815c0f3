"""Calls a C kernel as its manifest line describes, looping over the axes that it does not take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import Format
from parity.native.buffers import Buffer
from parity.native.libm import probe_runtime_libm
from parity.native.process import Argument, Crash
from parity.ops.base import FIXES, GUARDED, Case, Fault, Layout, Operand, Outcome
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library
from parity.subjects.manifest import QUERY_ROLES
from parity.subjects.signature import Call
from parity.subjects.subject import Subject

WORKSPACE_ALIGNMENT = 64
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


class Invocation:
    """One case laid out in a worker. `values` gives each role its value for every call to be made."""

    def __init__(self, library: Library, kernel: Kernel, case: Case, layout: Layout = GUARDED) -> None:
        self.library, self.kernel, self.case, self.layout = library, kernel, case, layout
        self.worker, op, roles = library.worker, case.op, kernel.roles
        self.buffers: dict[str, Buffer] = {}
        self.queries: list[CallGrid] = []  # the size functions that were called
        self._float_mode: str | None = None
        self._returns = "out" not in roles and op.without_out == "returns"
        self.result = "out" if "out" in roles or self._returns else "x"  # the buffer that ends up with the output
        # A kernel that takes many tokens for one row, and no stride, writes them side by side.
        looped = [axis for axis in op.axes if axis not in kernel.axes]
        self.transposed = op.out.axes[-1] in looped and bool(kernel.axes) and not kernel.has_stride("out")

        # The calls form a grid: the parts, and then each axis that the kernel leaves to its caller.
        splits = layout.splits if kernel.splits else 1
        grids = np.ix_(*map(np.arange, (splits, *(case.sizes[axis] for axis in looped))))
        # Most calls are single, and a plain 0 costs less than an array.
        part, *indices = (0 if grid.size == 1 else grid for grid in grids)
        self._indices = dict(zip(looped, indices, strict=True))
        lines = case.sizes[op.axes[-1]]
        self.values: dict[str, Argument] = {
            **dict.fromkeys(QUERY_ROLES, 1),
            **{axis: 1 if axis in looped else case.sizes[axis] for axis in op.axes},
            **{"k": case.k, "blocks": case.k // op.format.block_size, **case.settings},
            **{
                "ith": part,
                "nth": splits,
                "row_begin": lines * part // splits,
                "row_end": lines * (part + 1) // splits,
            },
        }
        passed = op.passed(case, kernel.x)
        for operand in op.operands:
            if roles & {operand.role, operand.by_value}:
                self._pass(operand, passed.get(operand.role))
        if self.result == "out":
            self._place_output()

    def _place(self, role: str, axes: Sequence[str], extents: Sequence[int], itemsize: int, fmt: Format) -> Buffer:
        gap = 3 * fmt.block_bytes if self.layout.padded and self.kernel.has_stride(role) else 0
        shape = math.prod(extents[:-1]), extents[-1] * itemsize
        buffer = self.buffers[role] = Buffer(self.worker, role, shape, self.layout, alignment_of(fmt), gap)
        steps = [*(buffer.stride * math.prod(extents[place:-1]) for place in range(1, len(axes))), itemsize]
        offsets = (self._indices.get(axis, 0) * step for axis, step in zip(axes, steps, strict=True))
        self.values[role] = sum(offsets, start=buffer.address)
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
        if content is None:
            content = np.full([case.sizes.get(axis, case.k) for axis in operand.axes], operand.neutral, np.float32)
        fmt = case.op.format_of(operand, self.kernel.x)
        buffer = self._place(role, operand.axes, content.shape, content.itemsize, fmt)
        buffer.fill(content)
        if role != self.result:
            buffer.freeze()
        if operand.by_value:
            self.values[operand.by_value] = content[self._indices.get(operand.axes[0], 0)]

    def _place_output(self) -> None:
        op, order = self.case.op, slice(None, None, -1 if self.transposed else 1)
        extents, itemsize = self.case.out_extents[order], op.out_dtype.itemsize
        buffer = self._place("out", op.out.axes[order], extents, itemsize, op.format_of(op.out))
        if op.updates:
            buffer.fill(self.case[op.updates])

    def add_workspaces(self) -> Self:
        for role, query in (("packed", self.kernel.packed_size), ("scratch", self.kernel.scratch)):
            if query:
                self.queries.append(CallGrid(query, query.arguments(self.values)))
                # Half of a register is undefined when the function returns an int, and no size here needs that half.
                size = int(self._call(self.queries[-1], "i").flat[0])
                if size < 0:
                    raise ParityError(f"{query.symbol} returned {size}. It must give a size in bytes, below 2 GiB.")
                self.buffers[role] = Buffer(self.worker, role, (1, size), self.layout, WORKSPACE_ALIGNMENT)
                self.values |= {role: self.buffers[role].address, f"{role}_size": size}
        return self

    @property
    def packing(self) -> list[CallGrid]:
        return [CallGrid(self.kernel.pack, self.kernel.pack.arguments(self.values))] if self.kernel.pack else []

    def calls(self, **changes: Argument) -> CallGrid:
        packed = {str(self.case.op.packs): self.values["packed"]} if self.kernel.pack else {}
        arguments = self.kernel.call.arguments(self.values | packed | changes)
        return CallGrid(self.kernel.call, arguments, self.values["out"] if self._returns else None)

    def _call(self, grid: CallGrid, returns: str = "q") -> Array:
        slow_seconds = self.case.work // SLOWEST_MULTIPLY_ADDS + math.prod(self.case.out_shape) // SLOWEST_OUTPUTS
        address, seconds = self.library.address(grid.call.symbol), self.library.timeout * (1 + slow_seconds)
        results = self.worker.call_many(address, returns + grid.call.kinds, grid.arguments, seconds)
        self._float_mode = self._float_mode or self.worker.float_mode
        return results

    def pack(self) -> None:
        for grid in self.packing:
            self._call(grid)
            if not self.buffers["packed"].trespass():  # else it is left to be found after the call
                self.buffers["packed"].freeze()

    @property
    def output(self) -> Array:
        """A view, which the next call overwrites."""
        written = self.buffers[self.result].rows.view(self.case.op.out_dtype)
        return written.T if self.transposed else written

    def run(self) -> Outcome:
        self.pack()
        results = self._call(self.calls(), self.kernel.returns if self._returns else "q")
        with np.errstate(all="ignore"):
            output = results.astype(np.float32).reshape(self.case.out_shape) if self._returns else self.output.copy()
        fault = next(filter(None, map(Buffer.trespass, self.buffers.values())), None)
        if self._float_mode and not fault:
            fault = Fault("float-mode", f"left the floating-point mode changed: {self._float_mode}", "wrong")
        return Outcome(output, fault)


class NativeSubject(Subject):
    def __init__(self, kernel: Kernel, library: Library) -> None:
        assert library.build.ran
        self.kernel, self.library, self.build, self.ran = kernel, library, library.build.label, library.build.ran
        self.warnings = library.warnings

    @property
    def libm(self) -> dict[str, str]:
        return probe_runtime_libm(self.library.build.runtime)

    def run(self, case: Case, layout: Layout = GUARDED, prepare: Callable[[Invocation], None] | None = None) -> Outcome:
        """`prepare` changes the buffers just before the call."""
        try:
            invocation = Invocation(self.library, self.kernel, case, layout).add_workspaces()
            if prepare:
                prepare(invocation)
            return invocation.run()
        except Crash as crash:
            cause = crash.kind.lower() if crash.kind.lower() in FIXES else "signal"
            return Outcome(None, Fault(cause, crash.what if self.ran == "qemu" else str(crash)))
