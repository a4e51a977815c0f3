"""Drives one build of ggml, for references and for the benchmark: its graphs through the backend API, and its exported
functions like those of any other library."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.arrays import Array, Bytes
from parity.errors import ParityError
from parity.native.process import Crash
from parity.ops.base import GUARDED, ROOMY, Case, Fault, InLlama, Layout, Op, Outcome
from parity.subjects.ggml_device import GgmlDevice
from parity.subjects.ggml_files import ggml_exports, ggml_kernel
from parity.subjects.ggml_graph import Declined, GraphBuilder, ReadyGraph
from parity.subjects.invocation import Invocation
from parity.subjects.kernel import Kernel
from parity.subjects.refusals import refusal
from parity.subjects.subject import Subject

CLEARED = replace(ROOMY, cleared="out")  # ggml leaves some bytes unset


class GgmlLibrary(GgmlDevice):
    """A build of ggml that computes cases, by an exported function or as a graph."""

    def __init__(self, name: str, cpu_library: Path) -> None:
        super().__init__(name, cpu_library)
        self._exports = ggml_exports(cpu_library)

    def kernel(self, op: Op, path: str) -> Kernel | None:
        usable = (
            function
            for function in InLlama.of(op).ggml_functions(path)
            if not function.needs or self.api(function.needs, returns="i")
        )
        return ggml_kernel(self._exports, op, usable)

    def call(self, path: str, case: Case) -> Array | None:
        kernel = self.kernel(case.op, path)
        if kernel is None or refusal(kernel, case):
            return None
        return Invocation(self, kernel, case, CLEARED).run().output

    def compute(self, path: str, case: Case, threads: int = 1) -> Array | None:
        with self.graph(path, case) as graph:  # after a crash, this starts the worker that has the new backend
            self.set_threads(threads)
            return self.result(graph, case) if graph else None

    def result(self, graph: ReadyGraph, case: Case) -> Array:
        size = case.op.out_dtype.itemsize * math.prod(case.out_shape)
        values = self.computed_bytes(graph, graph.result, size).view(case.op.out_dtype)
        return InLlama.of(case.op).node_outputs([case], values)[0] if case.op.pieces else values.reshape(case.out_shape)

    def computed_bytes(self, graph: ReadyGraph, tensor: int, size: int) -> Bytes:
        """Computes the graph, and gives the first bytes of one of its tensors."""
        calls, out = graph.calls, self.worker.region("out", size)
        status = calls.add(self.needed("ggml_backend_graph_compute"), self.backend, graph.handle, returns="i")
        calls.add(self.needed("ggml_backend_tensor_get"), tensor, out.address, 0, size)
        calls.run(self.timeout)
        if calls.value(status):
            raise ParityError(f"ggml_backend_graph_compute failed with status {calls.value(status)}.")
        return np.array(out.memory[:size])

    @contextmanager
    def graph(self, path: str, case: Case) -> Iterator[ReadyGraph | None]:
        """The case's graph, ready to compute until the context ends. None if this build cannot run the case on the
        path."""
        with GraphBuilder(self, path) as builder:
            try:
                ready = builder.finish(builder.add(case))
                ready.calls.run()
            except Declined:
                ready = None
            yield ready


class GgmlSubject(Subject):
    """One op on one path. A path that cannot run a case gives neither an output nor a fault."""

    def __init__(self, ggml: GgmlLibrary, op: Op, path: str = "vec_dot") -> None:
        self.kernel, self._ggml, self._path = Kernel(f"{ggml.build.label}/{path}", op), ggml, path
        self.build, self.ran = ggml.build.label, ggml.build.runtime.ran

    def takes(self, case: Case) -> bool:
        return self._ggml.has_type(case.op.format) and not case.undefined

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        try:
            output = InLlama.of(case.op).through(self._ggml, self._path, case) if self.takes(case) else None
        except Crash as crash:
            # ggml's messages begin with the folder that it was built in, which says nothing and varies.
            message = crash.output.partition("\n")[0].rpartition("/ggml/")[2]
            return Outcome(None, Fault("signal", f"{crash.what} on {case.op}, case {case.name}: {message}"))
        return Outcome(None if output is None else case.canonical(output))
