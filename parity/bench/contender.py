"""A manifest's kernel, laid out to be timed from float activations."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Array
from parity.bench.stopwatch import EVERY_THREAD_WAITS, Side, Step, time_alone
from parity.bench.workload import Workload
from parity.formats.activations import encode_activations
from parity.native.invoke import Invocation
from parity.native.library import Library
from parity.native.manifest import Kernel
from parity.native.placement import POISON, Layout
from parity.native.process import Argument
from parity.native.signature import Call

ROW_MULTIPLE = 64  # ranges start at one, where the matrix is large enough
QUANTIZER_ROLES = frozenset({"x", "out", "k", "blocks", "rows"})


@dataclass(frozen=True)
class Quantizer:
    """The function that turns float activations into what a kernel takes."""

    kernel: Kernel
    library: str  # its path


class Contender:
    def __init__(self, library: Library, kernel: Kernel, workload: Workload, quantizer: Quantizer | None) -> None:
        self.kernel, self.workload, self._library = kernel, workload, library
        case = workload.case
        x = case.x if kernel.x is None or case.x_float is None else encode_activations(kernel.x, case.x_float)
        self._laid = Invocation(library, kernel, case, x, Layout("roomy"))
        self._quantize = [self._quantize_step(quantizer)] if quantizer else []
        self.side = Side(kernel.name, workload.work, library.worker, [*self._quantize, self._step(kernel.call)])

    @property
    def splits_rows(self) -> bool:
        return bool(self.kernel.call.roles & {"ith", "row_end"})

    def _step(self, call: Call, thread: int = 0, **changes: Argument) -> Step:
        return _step(self._library.address(call.symbol), call, self._laid.values | changes, thread)

    def _quantize_step(self, quantizer: Quantizer) -> Step:
        worker, floats, x = self._library.worker, self.workload.case.x_float, self._laid.buffers["x"]
        assert floats is not None
        call, (tokens, k) = quantizer.kernel.call, floats.shape
        token = np.arange(1 if "rows" in call.roles else tokens)
        values: dict[str, Argument] = {
            "x": worker.put("floats", floats) + 4 * k * token,
            "out": x.address + x.stride * token,
            "k": k,
            "blocks": k // quantizer.kernel.op.format.block_size,
            "rows": tokens,
        }
        return _step(worker.symbol(call.symbol, worker.open(quantizer.library)), call, values)

    def threaded(self, threads: int) -> Side:
        """The first thread quantizes; then each takes a range of the rows, and a workspace of its own."""
        worker, rows = self._library.worker, self.workload.shape.rows
        multiple = ROW_MULTIPLE if rows >= ROW_MULTIPLE * threads else 1
        edges = [rows * thread // threads // multiple * multiple for thread in range(threads)] + [rows]
        parts = []
        for thread in range(threads):
            own = {"ith": thread, "nth": threads, "row_begin": edges[thread], "row_end": edges[thread + 1]}
            if self.kernel.scratch:
                own["scratch"] = worker.region(f"scratch {thread}", self._laid.buffers["scratch"].size).address
            parts.append(self._step(self.kernel.call, thread, **own))
        steps = [*self._quantize, EVERY_THREAD_WAITS, *parts, EVERY_THREAD_WAITS]
        return Side(f"{threads} threads", self.workload.work, worker, steps)

    def output(self, side: Side) -> Array:
        """What the very calls that are timed compute. It is a view, which the next run overwrites."""
        if "out" not in self.kernel.call.roles:  # the stopwatch drops return values
            side.run()
            self._laid.buffers["x"].freeze()
            output = self._laid.run().output
            assert output is not None
            return output
        for role in ("out", "x") if self._quantize else ("out",):
            self._laid.buffers[role].rows[:] = POISON
        side.run()
        written = self._laid.buffers["out"].rows.view(self.workload.case.out_dtype)
        return written.T if self._laid._transposed else written

    def time_packing(self) -> None:
        if self.kernel.pack:
            buffers = self._laid.buffers
            step = self._step(self.kernel.pack, w=buffers["w"].address)
            self.side.timing.pack_seconds = time_alone(Side("pack", 0, self._library.worker, [step]), 1).median


def _step(function: int, call: Call, values: dict[str, Argument], thread: int = 0) -> Step:
    arguments = [values[it.value] if isinstance(it.value, str) else it.value for it in call.parameters]
    return Step(function, call.kinds, arguments, thread)
