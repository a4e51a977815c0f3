"""A manifest's kernel, laid out to be timed from float activations."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import POISON, Array
from parity.jobs.bench.stopwatch import EVERY_THREAD_WAITS, Side, Step, time_alone
from parity.jobs.bench.workload import Workload
from parity.native.call_table import Argument
from parity.ops.base import ROOMY
from parity.subjects.invocation import CallGrid, Invocation, NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library

ROW_MULTIPLE = 64  # ranges start at one, where the matrix is large enough
QUANTIZER_ROLES = frozenset({"x", "out", "k", "blocks", "rows"})


@dataclass(frozen=True)
class Quantizer:
    """The function that turns float activations into what a kernel takes."""

    kernel: Kernel
    library: str  # its path


class TimedKernel:
    def __init__(
        self, library: Library, kernel: Kernel, workload: Workload, quantizer: Quantizer | None = None
    ) -> None:
        self.subject, self.kernel, self.workload, self._library = (
            NativeSubject(kernel, library),
            kernel,
            workload,
            library,
        )
        self._laid = Invocation(library, kernel, workload.case, ROOMY).add_workspaces()
        self._laid.pack()
        self._quantize = [self._quantize_step(quantizer)] if quantizer else []
        self.side = Side(kernel.name, workload.work, library.worker, [*self._quantize, self._step(self._laid.calls())])

    def _step(self, grid: CallGrid, thread: int = 0) -> Step:
        return Step(self._library.address(grid.call.symbol), grid.call.kinds, grid.arguments, thread)

    def _quantize_step(self, quantizer: Quantizer) -> Step:
        worker, floats, x = self._library.worker, self.workload.case["x_float"], self._laid.buffers["x"]
        call, (tokens, k) = quantizer.kernel.call, floats.shape
        token = np.arange(1 if "rows" in call.roles else tokens)
        values: dict[str, Argument] = {
            "x": worker.put("floats", floats) + 4 * k * token,
            "out": x.address + x.stride * token,
            "k": k,
            "blocks": k // quantizer.kernel.op.format.block_size,
            "rows": tokens,
        }
        return Step(worker.symbol(call.symbol, worker.open(quantizer.library)), call.kinds, call.arguments(values))

    def threaded(self, threads: int) -> Side:
        """A side that runs the kernel on several threads. The first thread quantizes; then each takes a range of the
        rows, and a workspace of its own."""
        worker, rows = self._library.worker, self.workload.shape.rows
        multiple = ROW_MULTIPLE if rows >= ROW_MULTIPLE * threads else 1
        edges = [rows * thread // threads // multiple * multiple for thread in range(threads)] + [rows]
        parts = []
        for thread in range(threads):
            own = {"ith": thread, "nth": threads, "row_begin": edges[thread], "row_end": edges[thread + 1]}
            if self.kernel.scratch:
                own["scratch"] = worker.region(f"scratch {thread}", self._laid.buffers["scratch"].size).address
            parts.append(self._step(self._laid.calls(**own), thread))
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
        return self._laid.output

    def verdict(self) -> str:
        return self.workload.verify(self.subject, self.output(self.side))

    def time_packing(self) -> None:
        for grid in self._laid.packing:
            packing = Side("pack", 0, self._library.worker, [self._step(grid)])
            self.side.timing.pack_seconds = time_alone(packing, 1).median
