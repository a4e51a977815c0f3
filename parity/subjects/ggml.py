"""Drives one build of ggml, for references and for the benchmark: its graphs through the backend API, and its exported
functions like those of any other library."""

import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import BF16, F16, F32, I32, Q8_1, Format
from parity.native.process import Crash, Worker
from parity.ops.base import GUARDED, ROOMY, Case, Fault, Graph, Layout, Number, Op, Outcome
from parity.subjects.ggml_files import GGML_INIT, ggml_exports, ggml_kernel, ggml_runtime
from parity.subjects.invocation import Invocation
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.subject import Subject

CONTEXT_BYTES = 1 << 20  # for tensor and graph headers; data lives in backend buffers
SECONDS = 600  # a grid quantizer takes minutes to set itself up under QEMU
CLEARED = replace(ROOMY, cleared="out")  # ggml leaves some bytes unset


class ReadyGraph(NamedTuple):
    handle: int
    result: int
    tensors: dict[str, int]  # by role


class GgmlLibrary(Library):
    """Raises Unavailable if the host cannot run the build."""

    def __init__(self, name: str, cpu_library: Path) -> None:
        runtime = ggml_runtime(cpu_library)
        super().__init__(Build(name, cpu_library, runtime, runtime.ran), GGML_INIT, SECONDS)
        self._exports = ggml_exports(cpu_library)
        self._has_type: dict[Format, bool] = {}

    def _load(self, worker: Worker) -> None:
        super()._load(worker)
        self.backend = self.api("ggml_backend_cpu_init")
        self.api("ggml_backend_cpu_set_n_threads", self.backend, 1)
        self.extra_buffers = self._list_extra_buffers()

    def api(self, name: str, *arguments: int | float, returns: str = "q") -> int:
        if not self.address(name):
            raise ParityError(f"{self.path} has no {name}. Use a llama.cpp of September 2025 or later.")
        return self.worker.call(self.address(name), *arguments, returns=returns)

    def _list_extra_buffers(self) -> dict[str, int]:
        """By path, the buffer types that rearrange weights: repack, and AMX or KleidiAI where they are built in."""
        worker, registry, found = self.worker, self.api("ggml_backend_cpu_reg"), {}
        name = worker.put_text("ggml_backend_dev_get_extra_bufts")
        lister = self.api("ggml_backend_reg_get_proc_address", registry, name)
        entry = lister and worker.call(lister, self.api("ggml_backend_reg_dev_get", registry, 0))
        while entry and (buffer_type := int.from_bytes(worker.read(entry, 8), "little")):
            title = worker.read_text(self.api("ggml_backend_buft_name", buffer_type))
            found[title.lower().removeprefix("cpu_")] = buffer_type
            entry += 8
        return found

    def has_type(self, fmt: Format) -> bool:
        """A fork or another version may give the id to another type."""
        if fmt not in self._has_type:
            # The getters read out of bounds for an id that they do not know, so ask the exports first.
            is_known = fmt in (F32, F16, BF16, I32, Q8_1) or f"dequantize_row_{fmt}".lower() in self._exports
            self._has_type[fmt] = is_known and (fmt.name.lower(), fmt.block_size, fmt.block_bytes) == (
                self.worker.read_text(self.api("ggml_type_name", fmt.id)).lower(),
                self.api("ggml_blck_size", fmt.id),
                self.api("ggml_type_size", fmt.id),
            )
        return self._has_type[fmt]

    def kernel(self, op: Op, path: str) -> Kernel | None:
        return ggml_kernel(self._exports, op, op.ggml_functions(path))

    def call(self, path: str, case: Case) -> Array | None:
        kernel = self.kernel(case.op, path)
        if kernel is None or kernel.refusal(case):
            return None
        return Invocation(self, kernel, case, CLEARED).run().output

    def compute(self, path: str, case: Case, threads: int = 1) -> Array | None:
        with self.graph(path, case) as graph:  # after a crash, this starts the worker that has the new backend
            self.api("ggml_backend_cpu_set_n_threads", self.backend, threads)
            return self.result(graph, case) if graph else None

    def result(self, graph: ReadyGraph, case: Case) -> Array:
        if status := self.api("ggml_backend_graph_compute", self.backend, graph.handle, returns="i"):
            raise ParityError(f"ggml_backend_graph_compute failed with status {status}.")
        size = case.op.out_dtype.itemsize * math.prod(case.out_shape)
        out = self.worker.region("out", size)
        self.api("ggml_backend_tensor_get", graph.result, out.address, 0, size)
        values = out.memory[:size].view(case.op.out_dtype).copy()
        return case.op.node_outputs([case], values)[0] if case.op.pieces else values.reshape(case.out_shape)

    @contextmanager
    def graph(self, path: str, case: Case) -> Iterator[ReadyGraph | None]:
        """A path other than `vec_dot` and `batch` keeps the weights in the extra buffer of its name. The graph is None
        if there is no such buffer, or it cannot take them."""
        worker, op, tensors = self.worker, case.op, dict[str, int]()
        with ExitStack() as cleanup:

            def owned(handle: int, free: str) -> int:
                cleanup.callback(lambda: worker.alive and self.api(free, handle))
                return handle

            def new_context() -> int:
                # ggml_init takes its size, its memory and no_alloc by value, and no function sets them one by one.
                parameters = worker.put("struct", struct.pack("qqq", CONTEXT_BYTES, 0, True))
                return owned(int(worker.call_many(self.address("ggml_init"), "qs", [parameters])), "ggml_free")

            def build(part: Graph | str | Number | bytes) -> Number:
                if isinstance(part, Graph):
                    node = self.api(part.builder, context, *map(build, part.arguments))
                    for setter in part.setters:
                        self.api(setter.builder, node, *map(build, setter.arguments))
                    return node
                if isinstance(part, bytes):
                    return worker.put("array", part)
                if isinstance(part, str) and part in case and part not in tensors:
                    tensors[part] = self._new_tensor(weights_context if part == op.packs else context, case, part)
                return tensors.get(part, 0) if isinstance(part, str) else part

            context, rearranges = new_context(), bool(op.packs) and path not in ("vec_dot", "batch")
            weights_context = new_context() if rearranges else context
            recipe = op.ggml_graph(case)
            # An older release may lack the op, or a setting of it.
            if recipe and not all(self.address(it.builder) for it in (recipe, *recipe.setters)):
                yield None
                return
            result = int(build(recipe or 0))
            if rearranges:
                if buffer_type := self.extra_buffers.get(path):
                    buffer = self.api("ggml_backend_alloc_ctx_tensors_from_buft", weights_context, buffer_type)
                    owned(buffer, "ggml_backend_buffer_free")
                # Uploading what the buffer does not support follows a null pointer.
                if not (buffer_type and self.api("ggml_backend_supports_op", self.backend, result) & 0xFF):
                    yield None
                    return
            owned(self.api("ggml_backend_alloc_ctx_tensors", context, self.backend), "ggml_backend_buffer_free")
            for role, tensor in tensors.items():
                self.api("ggml_backend_tensor_set", tensor, worker.put("x", case[role]), 0, case[role].nbytes)
            handle = self.api("ggml_new_graph", context)
            self.api("ggml_build_forward_expand", handle, result)
            yield ReadyGraph(handle, result, tensors)

    def _new_tensor(self, context: int, case: Case, role: str) -> int:
        operand = next(it for it in case.op.operands if it.role == role)
        extents = [*(case.sizes[axis] for axis in reversed(operand.axes)), 1, 1, 1][:4]
        return self.api("ggml_new_tensor_4d", context, case.op.format_of(operand).id, *extents)


class GgmlSubject(Subject):
    """One op on one path. A path that cannot run a case gives neither an output nor a fault."""

    def __init__(self, ggml: GgmlLibrary, op: Op, path: str = "vec_dot") -> None:
        self.kernel, self._ggml, self._path = Kernel(f"{ggml.build.label}/{path}", op), ggml, path
        self.build, self.ran = ggml.build.label, ggml.build.runtime.ran

    def takes(self, case: Case) -> bool:
        return self._ggml.has_type(case.op.format) and not case.undefined

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        try:
            output = case.op.through(self._ggml, self._path, case) if self.takes(case) else None
        except Crash as crash:
            # ggml's messages begin with the folder that it was built in, which says nothing and varies.
            message = crash.output.partition("\n")[0].rpartition("/ggml/")[2]
            return Outcome(None, Fault("signal", f"{crash.what} on {case.op}, case {case.name}: {message}"))
        return Outcome(None if output is None else case.canonical(output))
