"""Drives one build of ggml, for references and for the benchmark: its graphs through the backend API, and its exported
functions like those of any other library."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parity.arrays import POISON, Array, Bytes
from parity.errors import ParityError
from parity.formats import F16, Format
from parity.native.call_queue import CallQueue
from parity.native.process import Crash, Worker
from parity.ops.base import (
    GUARDED,
    ROOMY,
    Case,
    CSignature,
    Fault,
    Graph,
    Inconclusive,
    InLlama,
    Layout,
    Number,
    Op,
    Outcome,
)
from parity.subjects.ggml_files import (
    NEW_CONTEXT,
    ggml_exports,
    ggml_kernel,
    ggml_runtime,
    init_calls,
    labelled_runtime,
)
from parity.subjects.ggml_types import GgmlTypes
from parity.subjects.invocation import Invocation
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.refusals import refusal
from parity.subjects.subject import Subject

TIMEOUT_SECONDS = 600  # a grid quantizer takes minutes to set itself up under QEMU
CLEARED = replace(ROOMY, cleared="out")  # ggml leaves some bytes unset
USAGE_WEIGHTS = 1  # of enum ggml_backend_buffer_usage
MASK_PADDING = 64  # rows: the largest GGML_KQ_MASK_PAD of any release
TENSOR_HEAD = struct.Struct("i12x4q4q")  # how struct ggml_tensor begins in every release: its type, ne and nb


class Declined(Inconclusive):
    """A build cannot run a graph. The message says why."""


class NotSupported(Declined):
    """The backend's `supports_op` refuses the node."""

    def __init__(self) -> None:
        super().__init__("the backend declines")


class Described(NamedTuple):
    """A tensor of ggml, with its axes in NumPy's order."""

    type_id: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class ReadyGraph(NamedTuple):
    handle: int
    result: int
    tensors: dict[str, int]  # by role
    calls: CallQueue  # those that upload its inputs still wait there


def _new_context(library: Library) -> int:
    arguments = NEW_CONTEXT.arguments({}, partial(library.worker.put, "struct"))
    return int(library.worker.call_many(library.address(NEW_CONTEXT.symbol), f"q{NEW_CONTEXT.kinds}", arguments))


def _hide_debuggers(worker: Worker) -> None:
    """Older releases ignore GGML_NO_BACKTRACE, and start gdb at each failed assertion, which takes seconds."""
    worker.call(worker.symbol("setenv"), worker.put("name", b"PATH\0"), worker.put_text(os.devnull), 1)


class GgmlLibrary(Library):
    """One build of ggml in a worker, with its device started. Raises Unavailable if the host cannot run the build."""

    def __init__(self, name: str, cpu_library: Path) -> None:
        runtime = labelled_runtime(name, cpu_library) or ggml_runtime(cpu_library)
        super().__init__(Build(name, cpu_library, runtime, runtime.ran), init_calls(cpu_library), TIMEOUT_SECONDS)
        self._exports = ggml_exports(cpu_library)
        self._types = GgmlTypes(self)

    @cached_property
    def has_device_api(self) -> bool:
        """False for ggml from before October 2024, and for the forks that began there."""
        return bool(self.address("ggml_backend_dev_init"))

    @cached_property
    def has_version(self) -> bool:
        """False for ggml from before July 2025, and for the forks that began there."""
        return bool(self.address("ggml_version"))

    @cached_property
    def is_cpu(self) -> bool:
        """Whether this is the CPU backend that the references come from, with their paths and methods. Ours is of the
        same device type, and one with the older API has other kernels, so both are checked as any other device."""
        return self.has_device_api and self.worker.read_text(self.api("ggml_backend_dev_name", self._device)) == "CPU"

    @cached_property
    def needs_padded_mask(self) -> bool:
        """Whether flash attention asserts that its mask has more rows than there are queries, as it did until 2025."""
        with closing(Library(self.build, timeout=TIMEOUT_SECONDS)) as library:  # the answer may be a crash
            worker, context = library.worker, _new_context(library)
            _hide_debuggers(worker)
            square = worker.call(library.address("ggml_new_tensor_2d"), context, F16.id, 1, 1)
            try:
                worker.call(library.address("ggml_flash_attn_ext"), context, *[square] * 4, 1.0, 0.0, 0.0)
            except Crash:
                return True
        return False

    def most_memory(self) -> None:
        """No limit: a graph's buffers are ggml's own."""

    def _load(self, worker: Worker) -> None:
        super()._load(worker)
        self._threads = 0
        self.extra_buffers: dict[str, int] = {}
        if self.has_device_api:
            self._device = self._find_device()
            self.backend = self._started(self.api("ggml_backend_dev_init", self._device, 0))
            self.thread_setter = self._extension("ggml_backend_set_n_threads")  # 0 for a device that has no threads
            self.extra_buffers = self._list_extra_buffers()
        else:
            _hide_debuggers(worker)
            self.backend = self._started(self._start_without_device())
            has_threads = self.api("ggml_backend_is_cpu", self.backend) & 0xFF
            self.thread_setter = self.address("ggml_backend_cpu_set_n_threads") if has_threads else 0
        self.own_buffer = self.api("ggml_backend_get_default_buffer_type", self.backend)
        self.set_threads(1)

    def _started(self, backend: int) -> int:
        if not backend:
            raise ParityError(f"ggml cannot start the device {self.build.label}.")
        return backend

    def _start_without_device(self) -> int:
        return self.api("ggml_backend_cpu_init")

    def _find_device(self) -> int:
        return self.api("ggml_backend_reg_dev_get", self.api("ggml_backend_cpu_reg"), 0)

    def _extension(self, name: str) -> int:
        registry = self.api("ggml_backend_dev_backend_reg", self._device)
        return self.api("ggml_backend_reg_get_proc_address", registry, self.worker.put_text(name))

    def set_threads(self, threads: int) -> None:
        if self.thread_setter and threads != self._threads:
            self.worker.call(self.thread_setter, self.backend, threads)
            self._threads = threads

    def api(self, name: str, *arguments: int | float, returns: str = "q") -> int:
        return self.worker.call(self.needed(name), *arguments, returns=returns)

    def needed(self, name: str) -> int:
        """The address of a function that every supported release has."""
        if not (address := self.address(name)):
            raise ParityError(f"{self.path} has no {name}. Use a llama.cpp of September 2025 or later.")
        return address

    def _list_extra_buffers(self) -> dict[str, int]:
        """By path, the buffer types that rearrange weights: repack, and AMX or KleidiAI where they are built in."""
        worker, lister, found = self.worker, self._extension("ggml_backend_dev_get_extra_bufts"), {}
        entry = lister and worker.call(lister, self._device)
        while entry and (buffer_type := int.from_bytes(worker.read(entry, 8), "little")):
            title = worker.read_text(self.api("ggml_backend_buft_name", buffer_type))
            found[title.lower().removeprefix("cpu_")] = buffer_type
            entry += 8
        return found

    def has_type(self, fmt: Format) -> bool:
        return self._types.has(fmt)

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


def matrix_of(op: Op) -> str | None:
    """The operand that llama.cpp would load from a model in the op's type: a product's weights, or a table of rows."""
    c_signature = CSignature.of(op)
    indexed = {operand.points_into for operand in op.operands if not c_signature.updates}
    return c_signature.packs or next(
        (operand.role for operand in op.operands if operand.format is None and operand.axes[0] in indexed), None
    )


class GraphBuilder(ExitStack):
    """One graph, and the memory that it holds. Weights have a buffer of their own, as in llama.cpp. On a path other
    than `vec_dot` and `batch`, that is the extra buffer of its name.

    Its calls are queued, so the tensors that it gives are tickets of `calls`."""

    def __init__(self, ggml: GgmlLibrary, path: str) -> None:
        super().__init__()
        self._ggml, self._worker, self._path = ggml, ggml.worker, path
        self.calls = CallQueue(self._worker)
        self._to_free: list[tuple[str, int]] = []  # each handle with the function that frees it
        self.callback(self._free)
        self._context, self._weights_context = self._new_context(), 0
        self._rearranges = path not in ("vec_dot", "batch")
        self._contents: dict[int, Array] = {}  # by tensor
        self._tensors: dict[str, int] = {}  # those of the last case, by role

    def api(self, name: str, *arguments: Number, returns: str = "q") -> int:
        """Queues a call of any function of ggml."""
        return self.calls.add(self._ggml.needed(name), *arguments, returns=returns)

    def _free(self) -> None:
        if self._worker.alive:
            self.calls.discard()
            for free, handle in reversed(self._to_free):
                if self.calls.value(handle):
                    self.api(free, handle)
            self.calls.run()

    def _new_context(self) -> int:
        arguments = NEW_CONTEXT.arguments({}, self.calls.stage)
        context = self.calls.add(self._ggml.needed(NEW_CONTEXT.symbol), *map(int, arguments), kinds=NEW_CONTEXT.kinds)
        self._to_free.append(("ggml_free", context))
        return context

    def _new_buffer(self, allocator: str, context: int, owner: int) -> int:
        buffer = self.api(allocator, context, owner)
        self._to_free.append(("ggml_backend_buffer_free", buffer))
        if not self.calls.value(buffer):
            raise ParityError(f"{self._ggml.build.label} ran out of memory.")
        return buffer

    def add(self, case: Case, x: int = 0, lines: tuple[int, ...] = ()) -> int:
        """Gives the case's last node. `x` is an earlier node to read, and `lines` a shape for its rows."""
        self._tensors = {"x": x} if x else {}

        def build(part: Graph | str | Number | bytes) -> Number:
            if isinstance(part, Graph):
                # An older release may lack the op, or a setting of it.
                if lacking := [step.builder for step in (part, *part.setters) if not self._ggml.address(step.builder)]:
                    raise Declined(f"this release has no {lacking[0]}")
                node = self.call(part.builder, *map(build, part.arguments))
                for setter in part.setters:
                    self.api(setter.builder, node, *map(build, setter.arguments))
                return node
            if isinstance(part, bytes):
                return self.calls.stage(part)
            if isinstance(part, str) and part in case and part not in self._tensors:
                self._tensors[part] = self._new_tensor(case, part, lines)
            return self._tensors.get(part, 0) if isinstance(part, str) else part

        last = int(build(InLlama.of(case.op).ggml_graph(case) or 0))
        is_contiguous = self.calls.value(self.api("ggml_is_contiguous", last)) & 0xFF
        # Until late 2025, top_k was a view of argsort.
        return self.calls.value(last if is_contiguous else self.call("ggml_cont", last))

    def call(self, builder: str, *arguments: Number) -> int:
        """Calls a function of ggml that takes the context first."""
        if builder == "ggml_flash_attn_ext" and (mask := int(arguments[3])) and self._ggml.needs_padded_mask:
            arguments = (*arguments[:3], self._padded_mask(mask), *arguments[4:])
        return self.api(builder, self._context, *arguments)

    def describe(self, tensor: int) -> Described:
        """Runs the calls that wait, and reads what ggml made of a tensor."""
        head = self._worker.region("tensor's head", TENSOR_HEAD.size)
        self.calls.add(self._ggml.needed("memcpy"), head.address, tensor, TENSOR_HEAD.size)
        self.calls.run()
        type_id, *sizes = TENSOR_HEAD.unpack_from(head.memory.data)
        return Described(type_id, tuple(sizes[3::-1]), tuple(sizes[:3:-1]))

    def _padded_mask(self, mask: int) -> int:
        """A copy of the mask with further rows that hide every key, as llama.cpp made it for such a release."""
        keys, queries, *outer = reversed(self.describe(mask).shape)
        rows = -(-queries // MASK_PADDING) * MASK_PADDING
        hidden = np.full((*reversed(outer), rows, keys), -np.inf, np.float16)
        padded, strides = self.new_input(F16, hidden.shape, hidden), hidden.strides[2::-1]
        copy = self.call("ggml_cpy", mask, self.call("ggml_view_4d", padded, keys, queries, *outer, *strides, 0))
        return self.call("ggml_view_4d", copy, keys, rows, *outer, *strides, 0)  # so that the copy runs first

    def new_input(self, format: Format, shape: tuple[int, ...], content: Array, is_weight: bool = False) -> int:
        """A contiguous tensor with up to four axes, in NumPy's order."""
        if is_weight:
            self._weights_context = self._weights_context or self._new_context()
        context = self._weights_context if is_weight else self._context
        tensor = self.api("ggml_new_tensor_4d", context, format.id, *[*reversed(shape), 1, 1, 1][:4])
        self._contents[tensor] = content
        return tensor

    def as_rows(self, node: int, case: Case) -> int:
        """A view of a float32 node in the shape of the case's x."""
        return self.api("ggml_view_2d", self._context, node, case.k, case.rows, 4 * case.k, 0)

    def _new_tensor(self, case: Case, role: str, lines: tuple[int, ...]) -> int:
        op = case.op
        operand = next(candidate for candidate in op.operands if candidate.role == role)
        shape = (*lines, case.k) if lines and operand.axes == Op.out.axes else operand.extents(case.sizes)
        is_weight = role == matrix_of(op) or (role in ("weight", "bias") and not self._rearranges)
        return self.new_input(op.format_of(operand), shape, case[role], is_weight)

    def _place_weights(self) -> None:
        ggml = self._ggml
        if not (buffer_type := ggml.extra_buffers.get(self._path) if self._rearranges else ggml.own_buffer):
            raise NotSupported
        buffer = self._new_buffer("ggml_backend_alloc_ctx_tensors_from_buft", self._weights_context, buffer_type)
        # A device may pack what is set in such a buffer, so it is marked first.
        self.api("ggml_backend_buffer_set_usage", buffer, USAGE_WEIGHTS)

    def _nodes(self, graph: int) -> list[int]:
        """The graph's nodes. Empty before September 2024, when no function listed them."""
        count = self._ggml.address("ggml_graph_n_nodes") and self.api("ggml_graph_n_nodes", graph, returns="i")
        return [self.api("ggml_graph_node", graph, index) for index in range(self.calls.value(count))]

    def finish(self, result: int, poison: int = POISON) -> ReadyGraph:
        """Allocates the graph that ends in `result`, and uploads its inputs. Raises NotSupported if the backend
        declines a node.

        All that the graph computes starts as poison, so that a node which does nothing cannot pass.
        """
        api, value, backend = self.api, self.calls.value, self._ggml.backend
        handle = api("ggml_new_graph", self._context)
        api("ggml_build_forward_expand", handle, result)
        if self._weights_context:
            self._place_weights()
        supported = [api("ggml_backend_supports_op", backend, node) for node in self._nodes(handle) or [result]]
        buffer = self._new_buffer("ggml_backend_alloc_ctx_tensors", self._context, backend)
        # Before any upload: one that an extra buffer does not support follows a null pointer.
        if not all(value(answer) & 0xFF for answer in supported):
            raise NotSupported
        api("ggml_backend_buffer_clear", buffer, poison)
        for tensor, content in self._contents.items():
            api("ggml_backend_tensor_set", tensor, self.calls.stage(content), 0, content.nbytes)
        tensors = {role: value(tensor) for role, tensor in self._tensors.items()}
        return ReadyGraph(value(handle), value(result), tensors, self.calls)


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
