"""Calls a C kernel as its manifest line describes, looping over the axes that it does not take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from typing import Self

import numpy as np

from parity.arrays import POISON, Array, first_place, unwritten
from parity.errors import ParityError
from parity.formats import Format
from parity.native.buffers import Buffer
from parity.native.call_table import Argument
from parity.native.libm import probe_runtime_libm
from parity.native.process import Crash, OutOfAddresses
from parity.ops.base import (
    FIXES,
    GUARDED,
    Case,
    CSignature,
    Fault,
    Layout,
    Lead,
    Operand,
    Outcome,
    position_text,
    require,
    written_out,
)
from parity.subjects.contents import arrange, contents_of
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library
from parity.subjects.manifest import QUERY_ROLES
from parity.subjects.narrow import widened
from parity.subjects.refusals import size_refusal
from parity.subjects.signature import Call
from parity.subjects.subject import Subject

WORKSPACE_ALIGNMENT = 64
MIN_WORK_FOR_64_BIT_SIZES, LARGEST_WORKSPACE = 1 << 29, 1 << 34  # a case's work, and bytes
LARGEST_WORKSPACE_WITH_A_LEAD, SLOW_SECONDS_FOR_A_LEAD = 1 << 24, 3
LARGEST_KEPT_BUFFER = 1 << 25
# The time limit grows with the work, at these rates for a second.
MIN_MULTIPLY_ADDS_PER_SECOND, MIN_OUTPUTS_PER_SECOND = 2e7, 1e6
NO_THREADS = "in WebAssembly its parts ran one after another, so races were not checked"
NO_STRUCTS = "takes a struct, and a manifest does not say how one lies in a 32-bit module; export a plain function"


@dataclass(frozen=True)
class CallGrid:
    call: Call
    arguments: list[Argument]  # arrays broadcast against each other, one element a call
    stored_at: Argument | None = None  # where the result goes, for a kernel that returns it
    values: Mapping[str, Argument] = field(default_factory=dict)  # by role


@cache
def alignment_of(fmt: Format) -> int:
    return max(fmt.dtype[name].base.alignment for name, *_ in fmt.fields)


@lru_cache(maxsize=256)
def _grid(sizes: tuple[int, ...]) -> list[Array | int]:
    """Indices that broadcast against each other. Most calls are single, and a plain 0 costs less than an array."""
    return [0 if indices.size == 1 else indices for indices in np.ix_(*map(np.arange, sizes))]


def _in_whole_tiles(kernel: Kernel, case: Case) -> Case:
    """The case, padded with copies of its first lines to whole tiles of a kernel that has fixed sizes."""
    short = {axis: (case.sizes[axis], step) for axis, step in kernel.steps.items() if case.sizes[axis] % step}
    if not short:
        return case
    return written_out(case).take(
        **{axis: np.arange(size + -size % step) % size for axis, (size, step) in short.items()}
    )


class Invocation:
    """One case arrangement out in a worker. `values` gives each role its value for every call to be made."""

    def __init__(self, library: Library, kernel: Kernel, case: Case, layout: Layout = GUARDED) -> None:
        require(not size_refusal(kernel, case))  # only an experiment would ask
        self._asked, case = case, _in_whole_tiles(kernel, case)
        self.library, self.kernel, self.case, self.layout = library, kernel, case, layout
        self.worker, op, roles, steps = library.worker, case.op, kernel.roles, kernel.steps
        self.buffers: dict[str, Buffer] = {}
        self.queries: list[CallGrid] = []  # the size functions that were called
        self._misconduct: Fault | None = None
        self._returns = "out" not in roles and CSignature.of(op).without_out == "returns"
        self._structs = count()

        # The calls form a grid: the parts, and then each axis that the kernel leaves to its caller.
        splits = layout.splits if kernel.splits else 1
        part, *indices = _grid((splits, *(case.sizes[axis] // step for axis, step in steps.items())))
        self._parts = splits
        self._part = part = splits - 1 - part if layout.order == "backwards" else part
        self._indices = {axis: index * steps[axis] for axis, index in zip(steps, indices, strict=True)}
        sizes = {axis: steps.get(axis) or case.sizes[axis] for axis in (*op.axes, *op.sizes, "k")}
        lines = sizes[op.axes[-1]]
        self.values: dict[str, Argument] = {
            **dict.fromkeys(QUERY_ROLES, 1),
            **dict.fromkeys(kernel.buffers.spacings, 0),
            **sizes,
            **{"blocks": sizes["k"] // op.format.block_size, **case.settings},
            **{
                "ith": part,
                "nth": splits,
                "row_begin": lines * part // splits,
                "row_end": lines * (part + 1) // splits,
            },
        }
        self.contents, scalars = contents_of(kernel, case, self._indices)
        self.arrangements, spacings = arrange(kernel, case, self.contents, layout.padded)
        self.values |= scalars | spacings
        if layout.lead:
            self._count_lead(layout.lead)
        self.writable = list(kernel.buffers.holders)
        for role in self.contents:
            self._place(role, role)
        for state, axis in kernel.buffers.carried:
            if state.role in roles and case.sizes[axis] > 1:
                self._carry(state, axis)

    def _count_lead(self, lead: Lead) -> None:
        """Moves every size and index of the lead's axis on by its lines."""
        counters = list(lead.counters)
        for role, spacing in self.kernel.buffers.spacings.items():
            if spacing.unit == "capacity" and spacing.buffer in lead.buffers and spacing.axis == lead.axis:
                counters.append(role)
        if lead.axis == self.case.op.axes[-1] and not lead.indices:
            counters += ["row_begin", "row_end"]
        for operand in self.case.op.operands:
            if operand.role == lead.indices:
                content = self.contents[operand.role]
                assert content.values is not None
                indices = content.values.view(self.kernel.buffers.storages[operand.role].format.dtype["value"])
                self.contents[operand.role] = content._replace(values=indices + indices.dtype.type(lead.lines))
                counters += [operand.by_value] if operand.by_value else []
        self.values |= {role: self.values[role] + lead.lines for role in counters if role in self.values}

    def _bytes_before(self, role: str) -> int:
        """How many bytes of zeros the lead puts before a buffer's rows."""
        lead = self.layout.lead
        if not lead or role not in lead.buffers:
            return 0
        if (size := self.arrangements[role].bytes_of_lines(lead.axis, lead.lines)) is None:
            raise OutOfAddresses(f"zeros on the axis {lead.axis} would lie between the rows of {role}")
        return size

    def _place(self, role: str, name: str) -> None:
        """Makes the buffer `name` for a role, fills it, and makes it read-only unless it holds a result."""
        _, content, picks = self.contents[role]
        arrangement, storage = self.arrangements[role], self.kernel.buffers.storages[role]
        spread, alignment = (arrangement.row_strides, arrangement.size), alignment_of(storage.format)
        lead = self._bytes_before(role)
        buffer = Buffer(self.worker, name, arrangement.shape, self.layout, alignment, spread, content is not None, lead)
        first = [self._indices.get(axis, 0) for axis in storage.axes]
        first[-1] = first[-1] // storage.format.block_size
        self.buffers[name], self.values[name] = buffer, buffer.address - lead + arrangement.offset(first)
        if content is not None:
            arrangement.write(buffer.rows, content, picks)
        if role not in self.kernel.buffers.holders:
            buffer.freeze()

    def _carry(self, piece: Operand, axis: str) -> None:
        """Passes a state along the axis: each call reads what the one before it wrote. Two buffers take turns, and the
        last call writes the piece's own."""
        spare, source, first = f"earlier_{piece.role}", str(piece.overwrites), self._indices[axis]
        self._place(piece.role, spare)
        self.writable.append(spare)
        is_own_turn = (self.case.sizes[axis] - first) % 2
        own, other = self.values[piece.role], self.values[spare]
        self.values[piece.role] = np.where(is_own_turn, own, other)
        self.values[source] = np.where(first, np.where(is_own_turn, other, own), self.values[source])

    def _grid_of(self, call: Call, values: Mapping[str, Argument], stored_at: Argument | None = None) -> CallGrid:
        def put(records: Array) -> int:
            return self.worker.put(f"struct {next(self._structs)}", records)

        return CallGrid(call, call.arguments(values, put), stored_at, values)

    def add_workspaces(self) -> Self:
        """Asks the kernel's size functions, and makes the buffers `packed` and `scratch` where it has them."""
        lead = self.layout.lead
        if lead and self.kernel.pack and CSignature.of(self.case.op).packs in lead.buffers:
            raise OutOfAddresses("packed zeros would take real memory")
        for role, query in (("packed", self.kernel.packed_size), ("scratch", self.kernel.scratch)):
            if query:
                self.queries.append(self._grid_of(query, self.values))
                size = self._size_from(self.queries[-1])
                if lead and not 0 <= size <= LARGEST_WORKSPACE_WITH_A_LEAD:
                    raise OutOfAddresses(f"{role} would take real memory for the zeros")
                # Parts that run at once each get a workspace, unless its size says that they share one.
                is_private = role == "scratch" and self._threads > 1 and "nth" not in query.roles
                step = -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT if is_private else 0
                shape = 1, size + step * (self._parts - 1)
                self.buffers[role] = Buffer(self.worker, role, shape, self.layout, WORKSPACE_ALIGNMENT)
                offset = step * self._part if step else 0
                self.values |= {role: self.buffers[role].address + offset, f"{role}_size": size}
        return self

    def _size_from(self, query: CallGrid) -> int:
        """Calls a size function, and returns its bytes.

        Half of a register is undefined when the function returns an int, so that half counts only in a large case.
        """
        returned = self._call(query).flat[0]
        if self.layout.lead:  # an int may have overflowed, so the case does not run unless all 64 bits are small
            return int(returned)
        if self.case.work >= MIN_WORK_FOR_64_BIT_SIZES:
            return int(returned if 0 <= returned < LARGEST_WORKSPACE else returned.astype(np.uint32))
        if (size := int(returned.astype(np.int32))) < 0:
            raise ParityError(f"{query.call.symbol} returned {size}. It must give a size in bytes, below 2 GiB.")
        return size

    @property
    def packing(self) -> list[CallGrid]:
        return [self._grid_of(self.kernel.pack, self.values)] if self.kernel.pack else []

    def calls(self, **changes: Argument) -> CallGrid:
        packed = {str(CSignature.of(self.case.op).packs): self.values["packed"]} if self.kernel.pack else {}
        stored_at = self.values["out"] if self._returns else None
        return self._grid_of(self.kernel.call, self.values | packed | changes, stored_at)

    @property
    def _threads(self) -> int:
        return self._parts if self.layout.order == "together" else 1

    def _call(self, grid: CallGrid, returns: str = "q", threads: int = 1) -> Array:
        slow_seconds = (
            self.case.work // MIN_MULTIPLY_ADDS_PER_SECOND + math.prod(self.case.out_shape) // MIN_OUTPUTS_PER_SECOND
        )
        slow_seconds += SLOW_SECONDS_FOR_A_LEAD if self.layout.lead else 0
        address, seconds = self.library.address(grid.call.symbol), self.library.timeout * (1 + slow_seconds)
        results = self.worker.call_many(address, returns + grid.call.kinds, grid.arguments, seconds, threads=threads)
        if mode := self.worker.float_mode:
            self._misconduct = Fault("float-mode", f"left the floating-point mode changed: {mode}", "wrong")
        elif what := self.worker.broken_convention:
            self._misconduct = Fault("calling-convention", what, "wrong")
        return results

    def _call_apart(self) -> Array:
        """Runs the parts one at a time, notes any output that two of them write, and returns the merged output.

        Each part starts from poison, so what it changes is what it writes.
        """
        rows, grid = self.buffers["out"].rows, self.calls()
        merged, writers = self.output.copy(), np.full(self.output.shape, -1)
        for part in range(self._parts):
            rows[:] = POISON
            own = [
                argument[part : part + 1] if isinstance(argument, np.ndarray) and len(argument) > 1 else argument
                for argument in grid.arguments
            ]
            self._call(CallGrid(grid.call, own))
            written = ~unwritten(output := self.output)
            if (twice := written & (writers >= 0)).any():
                place = first_place(twice)
                both = (
                    f"parts {writers[place]} and {part} of {self._parts} both write {position_text(self.case, *place)}"
                )
                self._misconduct = Fault("row-split", f"writes outside its part: {both}", "wrong")
            merged[written], writers[written] = output[written], part
        return merged

    def pack(self) -> None:
        for grid in self.packing:
            self._call(grid)
            if not self.buffers["packed"].trespass():  # else it is left to be found after the call
                self.buffers["packed"].freeze()

    def _result(self, result: Operand, role: str) -> Array:
        data, fmt = self.arrangements[role].read(self.buffers[role].rows), self.kernel.buffers.storages[role].format
        own = self.case.op.format_of(result)
        return data.view(self.case.op.out_dtype) if fmt is own else widened(data, fmt, own)

    @property
    def output(self) -> Array:
        """The output now in the buffers, in the op's own form. It may be a view, which the next call overwrites."""
        op, holders = self.case.op, self.kernel.buffers.holders
        held = zip(op.results(), holders, strict=True)
        written = {role: self._result(result, role) for result, role in held if role in self.buffers}
        results = CSignature.of(op).gathered(self.case, self.kernel.knows, written)
        output = self.case.joined([results[role] for role in holders]) if op.pieces else results[holders[0]]
        if self.case is self._asked:
            return output
        return self.case.part_of(output, **{axis: slice(self._asked.sizes[axis]) for axis in self.case.op.axes})

    def _returned(self) -> Array:
        """Calls a kernel that returns its result, and gathers the return values as the case's output."""
        values = self._call(self.calls(), self.kernel.returns).reshape(*self.case.out_shape, -1)
        with np.errstate(all="ignore"):
            return np.asarray(values.sum(axis=-1) if self.kernel.adds_up(self.case) else values[..., 0], np.float32)

    def run(self) -> Outcome:
        self.pack()
        starts_as_poison = self.kernel.buffers.holders == ["out"] and not CSignature.of(self.case.op).updates
        if self._returns:
            output = self._returned()
        elif self.layout.order == "apart" and self._parts > 1 and starts_as_poison:
            output = self._call_apart()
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
        if self.ran == "wasmtime" and kernel.splits:
            self.warnings += (NO_THREADS,)
        calls = filter(None, (kernel.call, kernel.scratch, kernel.pack, kernel.packed_size, *library.init))
        self._has_foreign_struct = self.ran == "wasmtime" and any(
            call.leaves != list(call.parameters) for call in calls
        )

    @property
    def libm(self) -> dict[str, str]:
        return probe_runtime_libm(self.library.build.runtime)

    def release(self) -> None:
        self.library.worker.release_larger(LARGEST_KEPT_BUFFER)

    def restart(self) -> None:
        self.library.close()

    def run(self, case: Case, layout: Layout = GUARDED, prepare: Callable[[Invocation], None] | None = None) -> Outcome:
        """Runs the kernel on a case. A crash becomes the outcome's fault. `prepare` changes the buffers just before the
        call."""
        if self._has_foreign_struct:
            return Outcome(None, Fault("cannot-call", NO_STRUCTS, "skipped"))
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
