"""A ggml device as a subject: its graph ops, run alone or in fused sequences."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import F32
from parity.native.compile import SHARED_CORES, helper_library
from parity.native.libm import probe_runtime_libm
from parity.native.process import Crash, LoadError, Worker
from parity.ops.base import GUARDED, Case, CSignature, Fault, InLlama, Layout, Op, Outcome, written_out
from parity.ops.fusions import Fusion
from parity.subjects.ggml import GgmlLibrary
from parity.subjects.ggml_graph import Declined, GraphBuilder, matrix_of
from parity.subjects.kernel import Kernel
from parity.subjects.library import EMULATION_SLOWDOWN
from parity.subjects.signature import Call, Parameter
from parity.subjects.subject import Subject

Device = TypeVar("Device")
GRAPH_SLOWDOWN = 12  # times --timeout: a device compiles its shaders on first use
GPU_TYPES = (1, 2)  # of enum ggml_backend_dev_type: with memory of its own, and integrated
BACKEND_PATH_VARIABLE = "GGML_BACKEND_PATH"
SOURCE_LINE = re.compile(r"\.\w+:\d+:")  # an assertion says where it is, and malloc's abort on a damaged heap does not
DRIVER_ERROR = re.compile(r"\b(CUDA|ROCm|MUSA|SYCL) error")  # ggml aborts on these too, as on an illegal access
OTHER_OPERANDS = "its builder crashes on the operands that llama.cpp's takes"
VULKAN_ADVICE = " ggml hides a Vulkan device that is no GPU unless GGML_VK_VISIBLE_DEVICES names it."


def matching_names(name: str, known_names: Iterable[str]) -> list[str]:
    """The devices that `--backend name` may mean: it is in either case, and `CUDA` is `CUDA0`."""
    return [known for known in known_names if known.lower() in (name.lower(), f"{name.lower()}0")]


def device_named(name: str, devices: Mapping[str, Device]) -> Device:
    if matches := matching_names(name, devices):
        return devices[matches[0]]
    advice = VULKAN_ADVICE if name.lower().startswith("vulkan") else ""
    if added := os.environ.get(BACKEND_PATH_VARIABLE):
        advice += (
            f" {BACKEND_PATH_VARIABLE} names {added}; "
            "ggml ignores one that was built for another version of its interface."
        )
    raise ParityError(f"--backend: this llama.cpp has no device {name!r}. It has: {', '.join(devices)}.{advice}")


class Backend(GgmlLibrary):
    """The device of one libggml-cpu."""

    def __init__(self, name: str, library: Path, timeout: float) -> None:
        super().__init__(name, library)
        self.timeout = timeout * GRAPH_SLOWDOWN * (1 if self.build.ran == "native" else EMULATION_SLOWDOWN)

    def _new_worker(self) -> Worker:
        is_native = self.build.ran == "native"
        return Worker(self.build.runtime, preload=helper_library(SHARED_CORES) if is_native else None)

    def _load(self, worker: Worker) -> None:
        # More threads than free cores would spin at each of ggml's barriers.
        name, value = worker.put("name", b"OMP_WAIT_POLICY\0"), worker.put_text("passive")
        worker.call(worker.symbol("setenv"), name, value, 0)
        super()._load(worker)
        if self.thread_setter and (share_cores := worker.symbol("parity_share_cores")):
            worker.call(share_cores)
        if self.release.has_device_api:
            self.description = worker.read_text(self.api("ggml_backend_dev_description", self._device))
        else:
            self.description = worker.read_text(self.api("ggml_backend_name", self.backend))

    @cached_property
    def is_gpu(self) -> bool:
        if not self.release.has_device_api:
            return not self.thread_setter
        return bool(self.worker) and self.api("ggml_backend_dev_type", self._device, returns="i") in GPU_TYPES

    @cached_property
    def libm(self) -> dict[str, str]:
        return probe_runtime_libm(self.build.runtime)

    @cached_property
    def packed_buffers(self) -> tuple[str, ...]:
        """A device's further buffer types for weights. The CPU's are paths."""
        return () if self.is_cpu else tuple(self.extra_buffers)

    def subjects(self, op: Op) -> list["BackendSubject"]:
        buffers = self.packed_buffers if matrix_of(op) else ()
        return [BackendSubject(self, op, path, buffer) for path in self.paths(op) for buffer in (None, *buffers)]

    def paths(self, op: Op) -> tuple[str, ...]:
        """The paths on which the device runs the op. Only the CPU has several: another device chooses its own, by the
        size of the whole case."""
        in_llama = InLlama.of(op)
        if self.is_cpu:
            return in_llama.paths
        return ("batch" if "batch" in in_llama.paths else "vec_dot",)


class NamedBackend(Backend):
    """A device that libggml has built in, or loads from `folder` or from GGML_BACKEND_PATH."""

    def __init__(self, name: str, registry: Path, folder: Path, timeout: float) -> None:
        super().__init__(name, registry, timeout)
        self._folder = folder

    def _find_device(self) -> int:
        if added := os.environ.get(BACKEND_PATH_VARIABLE):
            try:
                self.worker.open(added)  # ggml would go on without it
            except LoadError as error:
                raise ParityError(f"Cannot load what {BACKEND_PATH_VARIABLE} names: {error}") from error
        self.api("ggml_backend_load_all_from_path", self.worker.put_text(self._folder))
        handles = [self.api("ggml_backend_dev_get", index) for index in range(self.api("ggml_backend_dev_count"))]
        devices = {self.worker.read_text(self.api("ggml_backend_dev_name", handle)): handle for handle in handles}
        return device_named(self.build.label, devices)

    def _start_without_device(self) -> int:
        numbers = range(self.api("ggml_backend_reg_get_count"))
        backends = {self.worker.read_text(self.api("ggml_backend_reg_get_name", number)): number for number in numbers}
        return self.api("ggml_backend_reg_init_backend", device_named(self.build.label, backends), 0)


class NoGraph(Declined):
    """There is nothing to run: the op has no graph on this path."""


def is_assertion(crash: Crash) -> bool:
    return crash.kind == "SIGABRT" and bool(SOURCE_LINE.search(crash.output)) and not DRIVER_ERROR.search(crash.output)


def crash_cause(crash: Crash) -> str:
    return crash.kind.lower() if crash.kind in ("timeout", "exit", "SIGSEGV", "SIGABRT", "SIGILL") else "signal"


def last_words(crash: Crash) -> str:
    """The last two lines that a crashed worker printed."""
    # ggml's messages begin with the folder that it was built in, which says nothing and varies.
    return "; ".join(line.strip().rpartition("/ggml/")[2] for line in crash.output.splitlines()[-2:])


@dataclass(frozen=True)
class _Graphs:
    """What an op's `through` runs on."""

    backend: Backend
    layout: Layout
    fusion: Fusion | None
    buffer: str | None

    @property
    def is_cpu(self) -> bool:
        return self.backend.is_cpu

    def call(self, path: str, case: Case) -> None:
        return None

    def compute(self, path: str, case: Case, threads: int = 1) -> Array:
        if not self.backend.is_cpu and (why := InLlama.of(case.op).cpu_only(case)):
            raise Declined(why)
        path = self.buffer if self.buffer and matrix_of(case.op) else path
        followers, lines = (self.fusion.followers, self.fusion.lines) if self.fusion else ((), ())
        with GraphBuilder(self.backend, path) as builder:
            try:
                node = builder.add(case, lines=lines)
            except Crash as crash:
                if crash.kind != "SIGABRT" and self.backend.release.has_device_api:
                    raise
                # No kernel has run yet: the op takes other operands in that release. In the older API it may take
                # more of them, which arrive as NULL.
                raise Declined(f"this release builds no such node: {last_words(crash) or OTHER_OPERANDS}") from None
            for follower in followers:
                if CSignature.of(follower.op).updates:  # llama.cpp stores all of a token's heads as one row
                    node = builder.add(follower, builder.as_rows(node, follower))
                else:
                    node = builder.add(follower, node, lines)
            graph = builder.finish(node, 0 if self.layout.cleared else self.layout.poison)
            self.backend.set_threads(max(threads, self.layout.splits))
            return self.backend.result(graph, followers[-1] if followers else case)


def graph_roles(op: Op) -> list[str]:
    """The roles that a graph of the op is given: all of them, in the op's own form."""
    operands = (
        operand.role for operand in (*op.operands, *op.results()) if operand.role not in CSignature.of(op).forms
    )
    return list(dict.fromkeys([*operands, *op.settings, *op.sizes]))


class BackendSubject(Subject):
    """One op on one path. A layout's parts are threads. A run raises Declined if the backend cannot take it."""

    in_worker = False

    def __init__(self, backend: Backend, op: Op, path: str, buffer: str | None = None) -> None:
        """`buffer` is one of the backend's `packed_buffers`."""
        name = f"{op}/{buffer or path}" if buffer or len(backend.paths(op)) > 1 else str(op)
        self.buffer = buffer
        # Attention's mask is both a form and an operand, and a device's generated cases may have one.
        roles = dict.fromkeys(
            [*graph_roles(op), *(operand.role for operand in op.operands if operand.neutral is not None)]
        )
        call = Call(name, tuple(Parameter(role, "q") for role in roles))
        self.kernel = Kernel(
            name, op, F32 if CSignature.of(op).x_formats else None, call, in_c=False, on_device=not backend.is_cpu
        )
        self.backend, self.path, self.build, self.ran = backend, path, backend.build.label, backend.build.runtime.ran

    @property
    def is_gpu(self) -> bool:
        return self.backend.is_gpu

    @property
    def libm(self) -> dict[str, str]:
        return self.backend.libm

    def restart(self) -> None:
        self.backend.close()

    def run(self, case: Case, layout: Layout = GUARDED, fusion: Fusion | None = None) -> Outcome:
        try:
            output = InLlama.of(case.op).through(
                _Graphs(self.backend, layout, fusion, self.buffer), self.path, written_out(case)
            )
        except Crash as crash:
            message = last_words(crash)
            # In the older API, supports_op accepts nearly any node.
            if is_assertion(crash) and not self.backend.release.has_device_api:
                raise Declined(f"this build accepts the node, and then asserts: {message}") from None
            if is_assertion(crash) and self.kernel.on_device and (size := InLlama.of(case.op).unusual_size(case)):
                raise Declined(f"the backend accepts {size}, and then aborts") from None
            if crash.kind == "not-modelled":
                raise Declined(crash.what) from None
            what = f"{crash.what} on {case.name}"
            if message:
                what += f": {message}"
            return Outcome(None, Fault(crash_cause(crash), what))
        if output is None:
            raise NoGraph
        return Outcome(output)
