"""Drives one build of ggml in a worker of its own."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.errors import ParityError
from parity.formats import Format, by_id
from parity.formats.plain import F32
from parity.native.elf import read_elf
from parity.native.ggml_library import ggml_runtime
from parity.native.libm import probe_runtime_libm
from parity.native.process import LoadError, Worker
from parity.reference.llama import LlamaBuild
from parity.reference.names import Fingerprint

CONTEXT_BYTES = 1 << 20  # for tensor and graph headers; data lives in backend buffers


@dataclass(frozen=True)
class Traits:
    """Addresses are 0 where the library has no such function."""

    to_float: int
    from_float: int
    vec_dot: int
    dot_format: Format | None


@dataclass(frozen=True)
class Graph:
    """A graph that is ready to compute, as often as wanted."""

    ggml: "Ggml"
    handle: int
    result: int

    def compute(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        if status := self.ggml.call("ggml_backend_graph_compute", self.ggml.backend, self.handle, returns="i"):
            raise ParityError(f"ggml_backend_graph_compute failed with status {status}.")
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        out = self.ggml.worker.region("out", size)
        self.ggml.call("ggml_backend_tensor_get", self.result, out.address, 0, size)
        return out.memory[:size].view(dtype).reshape(shape).copy()


class Ggml:
    """Raises Unavailable if the host cannot run the build, and Crash if ggml aborts; after that it is closed."""

    def __init__(self, build: LlamaBuild) -> None:
        self.build = build
        self.worker = Worker(ggml_runtime(build.cpu_library))
        self._addresses: dict[str, int] = {}
        self._traits: dict[Format, Traits | None] = {}
        try:
            self.worker.open(build.base_library)
            self._library = self.worker.open(build.cpu_library)
        except LoadError as error:
            raise ParityError(f"Cannot load llama.cpp's {build.name} build: {error}") from error
        self.call("ggml_cpu_init")  # without it, x86 dot products are silently 0
        self.backend = self.call("ggml_backend_cpu_init")
        self.call("ggml_backend_cpu_set_n_threads", self.backend, 1)

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = self.worker.symbol(name, self._library)
        return self._addresses[name]

    def call(self, name: str, *arguments: int | float, returns: str = "q") -> int:
        if not self.address(name):
            raise ParityError(f"{self.build.cpu_library} has no {name}. Use a llama.cpp of September 2025 or later.")
        return self.worker.call(self.address(name), *arguments, returns=returns)

    def exported(self, lower_case_name: str) -> int:
        """ggml writes the K of K-quants in upper case, and the rest of a name in lower."""
        return self.address(self._exports[lower_case_name]) if lower_case_name in self._exports else 0

    @cached_property
    def _exports(self) -> dict[str, str]:
        libraries = (self.build.base_library, self.build.cpu_library)
        return {name.lower(): name for library in libraries for name in read_elf(library).functions}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        version, commit = (self.worker.read_text(self.call(name)) for name in ("ggml_version", "ggml_commit"))
        libm = probe_runtime_libm(self.worker.runtime)
        return Fingerprint(self.build.name, version, commit, self.build.compiler, self.worker.runtime.ran, libm=libm)

    def traits(self, fmt: Format) -> Traits | None:
        """None if this version lacks the type."""
        if fmt not in self._traits:
            self._traits[fmt] = self._read_traits(fmt)
        return self._traits[fmt]

    def _read_traits(self, fmt: Format) -> Traits | None:
        # The traits getters read out of bounds for an id that they do not know, so ask the exports first.
        name = fmt.name.lower()
        if name not in ("f32", "f16", "bf16", "q8_1") and not self.exported(f"dequantize_row_{name}"):
            return None
        common = self.worker.read(self.call("ggml_get_type_traits", fmt.id), 48)
        name_at, block_size, _, block_bytes, to_float = struct.unpack("qqqq8xq", common)
        if (self.worker.read_text(name_at).lower(), block_size, block_bytes) != (name, fmt.block_size, fmt.block_bytes):
            return None
        cpu = self.worker.read(self.call("ggml_get_type_traits_cpu", fmt.id), 20)
        from_float, vec_dot, dot_id = struct.unpack("qqi", cpu)
        return Traits(to_float or self.exported(f"dequantize_row_{name}"), from_float, vec_dot, by_id(dot_id))

    def convert(self, function: int, source: Array, out_row_bytes: int, k: int) -> Bytes:
        """Calls `function(source row, out row, k)` for each row."""
        rows, size = np.arange(len(source)), len(source) * out_row_bytes
        out = self.worker.region("out", size)
        out.memory[:size] = 0
        sources = self.worker.put("x", source) + rows * as_bytes(source).shape[1]
        self.worker.call_many(function, "qqqq", [sources, out.address + rows * out_row_bytes, k])
        return out.memory[:size].reshape(len(source), out_row_bytes).copy()

    def dots(self, function: int, w: Bytes, x: Bytes, k: int) -> Floats:
        rows, tokens = np.arange(len(w)), np.arange(len(x))[:, None]
        out = self.worker.region("out", 4 * len(w) * len(x))
        places = out.address + 4 * (tokens * len(w) + rows)
        w_rows, x_rows = self.worker.put("w", w) + rows * w.shape[1], self.worker.put("x", x) + tokens * x.shape[1]
        self.worker.call_many(function, "qqqqqqqqq", [k, places, 0, w_rows, 0, x_rows, 0, 1])
        return out.memory[: 4 * places.size].view(np.float32).reshape(places.shape).copy()

    def quantize_chunk(self, fmt: Format, values: Floats, importance: Floats | None) -> Bytes:
        rows, k = values.shape
        size = rows * fmt.row_bytes(k)
        out = self.worker.region("out", size)
        out.memory[:size] = 0
        weighting = 0 if importance is None else self.worker.put("w", importance)
        self.call("ggml_quantize_chunk", fmt.id, self.worker.put("x", values), out.address, 0, rows, k, weighting)
        return out.memory[:size].reshape(rows, -1).copy()

    @cached_property
    def repack_buffer_type(self) -> int:
        registry = self.call("ggml_backend_cpu_reg")
        name = self.worker.put_text("ggml_backend_dev_get_extra_bufts")
        lister = self.call("ggml_backend_reg_get_proc_address", registry, name)
        entry = lister and self.worker.call(lister, self.call("ggml_backend_reg_dev_get", registry, 0))
        while entry and (buffer_type := int.from_bytes(self.worker.read(entry, 8), "little")):
            if self.worker.read_text(self.call("ggml_backend_buft_name", buffer_type)) == "CPU_REPACK":
                return buffer_type
            entry += 8
        return 0

    @contextmanager
    def graph(
        self, builder: str, operands: list[tuple[Format, Array]], *parameters: int | float, repack: bool = False
    ) -> Iterator[Graph | None]:
        """`builder(context, *operands, *parameters)`. With `repack`, the first operand lives in the repack buffer;
        the graph is None if that buffer cannot take it."""
        with ExitStack() as cleanup:

            def owned(handle: int, free: str) -> int:
                cleanup.callback(lambda: self.worker.alive and self.call(free, handle))
                return handle

            def new_context() -> int:
                no_alloc = self.worker.put("struct", struct.pack("qqq", CONTEXT_BYTES, 0, True))
                return owned(int(self.worker.call_many(self.address("ggml_init"), "qs", [no_alloc])), "ggml_free")

            context = new_context()
            homes = [new_context() if repack else context] + [context] * (len(operands) - 1)
            tensors = [self._new_tensor(home, *operand) for home, operand in zip(homes, operands, strict=True)]
            result = self.call(builder, context, *tensors, *parameters)
            if repack and self.repack_buffer_type:
                buffer = self.call("ggml_backend_alloc_ctx_tensors_from_buft", homes[0], self.repack_buffer_type)
                owned(buffer, "ggml_backend_buffer_free")
            # Uploading what the repack buffer does not support follows a null pointer.
            if repack and not (
                self.repack_buffer_type and self.call("ggml_backend_supports_op", self.backend, result) & 0xFF
            ):
                yield None
                return
            owned(self.call("ggml_backend_alloc_ctx_tensors", context, self.backend), "ggml_backend_buffer_free")
            for tensor, (_, data) in zip(tensors, operands, strict=True):
                self.call("ggml_backend_tensor_set", tensor, self.worker.put("x", data), 0, data.nbytes)
            handle = self.call("ggml_new_graph", context)
            self.call("ggml_build_forward_expand", handle, result)
            yield Graph(self, handle, result)

    def _new_tensor(self, context: int, fmt: Format, data: Array) -> int:
        extents = [fmt.row_length(as_bytes(data)), *reversed(data.shape[:-1]), 1, 1, 1][:4]
        return self.call("ggml_new_tensor_4d", context, fmt.id, *extents)

    def mul_mat(self, fmt: Format, w: Bytes, x: Floats, repack: bool) -> Floats | None:
        with self.graph("ggml_mul_mat", [(fmt, w), (F32, x)], repack=repack) as graph:
            return graph.compute((len(x), len(w))) if graph else None

    def add(self, values: Floats, bias: Floats) -> Floats:
        with self.graph("ggml_add", [(F32, values), (F32, bias)]) as graph:
            assert graph
            return graph.compute(values.shape)
