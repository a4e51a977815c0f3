"""Calls a C kernel for an op of the decoder, looping over the axes that it does not take."""

import math

import numpy as np

from parity.arrays import Array, as_bytes
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import Operand
from parity.native.library import Library
from parity.native.manifest import Kernel
from parity.native.placement import Buffer, Layout
from parity.native.process import Argument
from parity.native.subject import Outcome, fault_after

SLOWEST_RATE = 1e6  # values a second; the time limit grows with the work at this rate


class DecoderInvocation:
    """One case laid out in a worker. `values` gives each role its value for every call to be made."""

    def __init__(self, library: Library, kernel: Kernel, case: DecoderCase, layout: Layout) -> None:
        self.library, self.kernel, self.case, self.layout = library, kernel, case, layout
        self.buffers: dict[str, Buffer] = {}
        spec, roles = case.spec, kernel.call.roles
        sizes = {axis: extent if axis in roles else 1 for axis, extent in zip(spec.axes, case.extents, strict=True)}
        self.values: dict[str, Argument] = {"k": case.k, **sizes, **case.settings}
        # One call starts at each of these places along the op's axes.
        self._starts = np.ix_(
            *(np.arange(0, extent, sizes[axis]) for axis, extent in zip(spec.axes, case.extents, strict=True))
        )
        self.result = "out" if "out" in roles else "x"
        for operand in spec.operands:
            if roles & {operand.role, operand.by_value}:
                self._pass(operand)
        if spec.updates:
            self._place("out", case.others[spec.updates], axes=0)
        elif "out" in roles:
            out = self._buffer("out", case.rows * case.k * case.out_dtype.itemsize, case.out_dtype.alignment)
            self.values["out"] = out.address + self._index(len(spec.axes)) * (out.size // case.rows)

    def _index(self, axes: int) -> Array | int:
        """For each call, its place among the first `axes` axes taken together."""
        return np.ravel_multi_index(self._starts[:axes], self.case.extents[:axes]) if axes else 0

    def _buffer(self, role: str, size: int, alignment: int) -> Buffer:
        self.buffers[role] = Buffer(self.library.worker, role, (1, size), self.layout.position_of(role), alignment)
        return self.buffers[role]

    def _place(self, role: str, content: Array, axes: int) -> None:
        item_bytes = math.gcd(self.case.op.format.block_bytes, 4) if content.dtype == np.uint8 else content.itemsize
        buffer = self._buffer(role, content.nbytes, item_bytes)
        buffer.rows[0] = as_bytes(content).reshape(-1)
        if role != self.result:
            buffer.freeze()
        self.values[role] = buffer.address + self._index(axes) * (content.nbytes // math.prod(content.shape[:axes]))

    def _pass(self, operand: Operand) -> None:
        case, content = self.case, self.case.operands.get(operand.role)
        if content is None and self.kernel.takes_null:
            self.values[operand.role] = 0
            return
        if content is None:
            content = np.full((*case.extents[: operand.axes], case.k), operand.neutral, np.float32)
        self._place(operand.role, content, operand.axes)
        if operand.by_value:
            self.values[operand.by_value] = content[self._index(operand.axes)]

    @property
    def arguments(self) -> list[Argument]:
        return [self.values[it.value] if isinstance(it.value, str) else it.value for it in self.kernel.call.parameters]

    def run(self) -> Outcome:
        call, case, worker = self.kernel.call, self.case, self.library.worker
        seconds = self.library.timeout * (1 + case.rows * case.k // SLOWEST_RATE)
        worker.call_many(self.library.address(call.symbol), f"q{call.kinds}", self.arguments, seconds)
        output = self.buffers[self.result].rows.copy().view(case.out_dtype).reshape(case.out_shape)
        return Outcome(output, fault_after(self.buffers.values(), worker.float_mode))
