"""Calls a C kernel as its manifest line describes, looping over whatever it does not loop over itself."""

from functools import cache

import numpy as np

from parity.arrays import Array, as_bytes
from parity.errors import ParityError
from parity.formats import Format
from parity.formats.plain import F32
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.native.decoder_invoke import DecoderInvocation
from parity.native.libm import probe_runtime_libm
from parity.native.library import Library
from parity.native.manifest import Kernel
from parity.native.placement import Buffer, Layout
from parity.native.process import Argument, Crash
from parity.native.signature import Call
from parity.native.subject import GUARDED, Fault, Outcome, Subject, fault_after

WORKSPACE_ALIGNMENT = 64
SLOWEST_RATE = 2e7  # multiply-adds a second; the time limit grows with the work at this rate


def _axis(*shape: int) -> Array | int:
    """Indices along one axis of a grid. A plain 0 for one index: most calls are single, and arrays cost more."""
    return 0 if shape[0] == 1 else np.arange(shape[0]).reshape(shape)


@cache
def alignment_of(fmt: Format) -> int:
    return max(fmt.dtype[name].base.alignment for name, *_ in fmt.fields)


class Invocation:
    """One case laid out in a worker. `values` gives each role its value for every call to be made."""

    def __init__(self, library: Library, kernel: Kernel, case: Case, x: Array, layout: Layout = GUARDED) -> None:
        self.library, self.kernel, self.case, self.layout = library, kernel, case, layout
        self.worker = library.worker
        self.buffers: dict[str, Buffer] = {}
        self.float_mode: str | None = None
        roles, fmt = kernel.call.roles, case.op.format
        self._strided = roles | (kernel.pack.roles if kernel.pack else frozenset())
        takes_rows = bool(roles & {"rows", "row_end"})
        splits = layout.splits if roles & {"ith", "row_end"} else 1
        # The calls form a grid of [split, token, row].
        split = _axis(splits, 1, 1)
        token = _axis(1 if "tokens" in roles else case.tokens, 1)
        row = _axis(1 if takes_rows else case.rows)
        self.values: dict[str, Argument] = {
            "k": case.k,
            "blocks": case.k // fmt.block_size,
            "rows": case.rows if takes_rows else 1,
            "tokens": case.tokens if "tokens" in roles else 1,
            "ith": split,
            "nth": splits,
            "row_begin": case.rows * split // splits,
            "row_end": case.rows * (split + 1) // splits,
            "importance": 0,
            "bias": 0,
        }
        if case.w is None:
            self._input("x", x, F32 if case.op.section == "quantize" else fmt, row)
        else:
            assert kernel.x
            self._input("w", case.w, fmt, row)
            self._input("x", x, kernel.x, token)
        if case.importance is not None:
            self._input("importance", case.importance[None], F32, 0)
        if "bias" in roles and (case.bias is not None or not kernel.null_bias):
            bias = np.zeros(case.rows, np.float32) if case.bias is None else case.bias
            self.values["bias"] = self._input("bias", bias[None], F32, 0).address + 4 * row
        # A kernel that takes many tokens for one row, and no stride, writes them side by side.
        self._transposed = "tokens" in roles and not takes_rows and not roles & {"out_stride", "out_stride_bytes"}
        self._output(token, row)
        if kernel.pack and kernel.packed_size:
            packed = self._workspace("packed", kernel.packed_size)
            self._call(kernel.pack)
            if not packed.trespass():  # else it is left to be found after the call
                packed.freeze()
            self.values["w"] = packed.address
        if kernel.scratch:
            self.values["scratch_size"] = self._workspace("scratch", kernel.scratch).size

    def _buffer(self, role: str, shape: tuple[int, int], fmt: Format) -> Buffer:
        has_stride = any(name.startswith(f"{role}_stride") for name in self._strided)
        gap = 3 * fmt.block_bytes if self.layout.padded and has_stride else 0
        buffer = Buffer(self.worker, role, shape, self.layout.position_of(role), alignment_of(fmt), gap)
        self.buffers[role] = buffer
        return buffer

    def _input(self, role: str, content: Array, fmt: Format, index: Array | int) -> Buffer:
        data = as_bytes(content)
        buffer = self._buffer(role, (len(data), data.shape[1]), fmt)
        buffer.fill(data)
        self.values[role] = buffer.address + index * buffer.stride
        self.values[f"{role}_stride"] = buffer.stride
        self.values[f"{role}_stride_blocks"] = buffer.stride // fmt.block_bytes
        return buffer

    def _output(self, token: Array | int, row: Array | int) -> None:
        case = self.case
        fmt = case.op.format if case.op.section == "quantize" else F32
        lines, length = case.out_shape[::-1] if self._transposed else case.out_shape
        out = self._buffer("out", (lines, length * case.out_dtype.itemsize), fmt)
        by_row = case.w is None or self._transposed
        self.values["out"] = out.address + (row * out.stride if by_row else token * out.stride + 4 * row)
        self.values["out_stride"], self.values["out_stride_bytes"] = out.stride // fmt.block_bytes, out.stride

    def _workspace(self, role: str, query: Call) -> Buffer:
        # Half of a register is undefined when the function returns an int, and no size here needs that half.
        size = int(self._call(query, "i").flat[0])
        if size < 0:
            raise ParityError(f"{query.symbol} returned {size}. It must give a size in bytes, below 2 GiB.")
        self.buffers[role] = Buffer(self.worker, role, (1, size), self.layout.position_of(role), WORKSPACE_ALIGNMENT)
        self.values[role] = self.buffers[role].address
        return self.buffers[role]

    def arguments(self, call: Call) -> list[Argument]:
        return [self.values[it.value] if isinstance(it.value, str) else it.value for it in call.parameters]

    def _call(self, call: Call, returns: str = "q") -> Array:
        seconds = self.library.timeout * (1 + self.case.rows * self.case.tokens * self.case.k // SLOWEST_RATE)
        address = self.library.address(call.symbol)
        results = self.worker.call_many(address, returns + call.kinds, self.arguments(call), seconds)
        self.float_mode = self.float_mode or self.worker.float_mode
        return results

    def run(self) -> Outcome:
        if "out" in self.kernel.call.roles:
            self._call(self.kernel.call)
            written = self.buffers["out"].rows.copy().view(self.case.out_dtype)
            output = np.ascontiguousarray(written.T) if self._transposed else written
        else:
            with np.errstate(all="ignore"):
                output = (
                    self._call(self.kernel.call, self.kernel.returns).astype(np.float32).reshape(self.case.out_shape)
                )
        return Outcome(output, fault_after(self.buffers.values(), self.float_mode))


class NativeSubject(Subject):
    def __init__(self, kernel: Kernel, library: Library) -> None:
        assert library.build.ran
        self.kernel, self.library, self.build, self.ran = kernel, library, library.build.label, library.build.ran

    @property
    def libm(self) -> dict[str, str]:
        return probe_runtime_libm(self.library.build.runtime)

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        try:
            if isinstance(case, DecoderCase):
                return DecoderInvocation(self.library, self.kernel, case, layout).run()
            return Invocation(self.library, self.kernel, case, self.x_of(case), layout).run()
        except Crash as crash:
            return Outcome(None, Fault(crash.kind, crash.what if self.ran == "qemu" else str(crash)))
