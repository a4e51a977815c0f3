"""What a kernel is timed against: every path of one llama.cpp build, or else our scalar code."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from parity.errors import ParityError, nearest
from parity.jobs.bench.stopwatch import Side, Step
from parity.jobs.bench.timed_kernel import Quantizer, TimedKernel
from parity.jobs.bench.workload import Shape, Workload
from parity.native.targets import HOST_ARCH, Unavailable, isas
from parity.ops.base import BATCHED_PATHS, CSignature, InLlama
from parity.reference.llama import Llama, LlamaBuild, fingerprint_of
from parity.subjects.ggml import GgmlSubject
from parity.subjects.ggml_files import ggml_runtime
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import our_manifest

# The widest first. A generic build is many times slower than llama.cpp at its best, so a report says which it met.
VECTOR_FEATURES = ("amx_int8", "avx512_vnni", "avx512", "avx2", "avx", "dotprod", "neon")
MOST_SCALAR_WORK = 1 << 26


class Peer(ABC):
    description: str
    close: Callable[[], None]

    @abstractmethod
    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        """Each way to do the work, verified. They last until `cleanup` closes."""


def _runs_natively(build: LlamaBuild) -> bool:
    try:
        return build.arch == HOST_ARCH and ggml_runtime(build.cpu_library).ran == "native"
    except Unavailable:
        return False


def peer_build(llama: Llama, label: str, against: str | None) -> LlamaBuild:
    """The build of llama.cpp to time against: the one asked for, else the one for the label's ISA, else the best that
    runs here."""
    if against and against not in llama.builds:
        raise ParityError(f"{llama.folder} has no build {against!r}. {nearest(against, llama.builds)}")
    own = isas()[label].peers if label in isas() else ()
    best_first = [name for isa in reversed(isas().values()) for name in isa.peers]
    for name in [against] if against else [*own, *best_first, *llama.builds]:
        if name in llama.builds and _runs_natively(llama.builds[name]):
            return llama.builds[name]
    raise ParityError(
        f"This CPU cannot run {against or 'any build'} of {llama.folder}, and an emulated build is never timed. "
        "Name a llama.cpp that was built for it."
    )


class LlamaPeer(Peer):
    def __init__(self, build: LlamaBuild) -> None:
        self.ggml = build.open()
        found = fingerprint_of(self.ggml)
        features = (name for name in VECTOR_FEATURES if self.ggml.api(f"ggml_cpu_has_{name}", returns="i"))
        vectors = next(features, "no AVX or NEON, so far from llama.cpp's best")
        self.description = f"llama.cpp {found.short_commit} {found.build} (built with {vectors}), {found.compiler}"
        self.close = self.ggml.close

    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        if not self.ggml.has_type(workload.op.format):
            return []
        if not InLlama.of(workload.op).ggml_graph(workload.case):
            return [self.function(workload).side]
        sides = (self._graph(workload, path, cleanup) for path in ("batch", *self.ggml.extra_buffers))
        return [side for side in sides if side]

    def _graph(self, workload: Workload, path: str, cleanup: ExitStack) -> Side | None:
        ggml, case, subject = self.ggml, workload.case, GgmlSubject(self.ggml, workload.op, path)
        if (graph := cleanup.enter_context(ggml.graph(path, case))) is None:
            return None
        # KleidiAI quantizes the weights again, so it does other work than the one that is compared.
        if workload.verify(subject, ggml.result(graph, case)) == "wrong":
            if path in BATCHED_PATHS:
                raise ParityError(f"The {path} path of {self.description} is wrong for {case.op}. Try another build.")
            return None
        compute = Step(ggml.address("ggml_backend_graph_compute"), "qq", [ggml.backend, graph.handle])
        side = Side(subject.kernel.name, workload.work, ggml.worker, [compute])
        if path in ggml.extra_buffers and (role := CSignature.of(case.op).packs):
            upload = [graph.tensors[role], ggml.worker.put("x", case[role]), 0, case[role].nbytes]
            pack = Side("pack", 0, ggml.worker, [Step(ggml.address("ggml_backend_tensor_set"), "qqqq", upload)])
            side.timing.pack_seconds = pack.run()[0]
        return side

    def function(self, workload: Workload) -> TimedKernel:
        kernel = self.ggml.kernel(workload.op, "vec_dot")
        if kernel is None or (timed := TimedKernel(self.ggml, kernel, workload)).verdict() == "wrong":
            raise ParityError(f"{self.description} gives unexpected bytes for {workload.op}. Try another build.")
        timed.side.timing.name = f"{self.ggml.build.label}/vec_dot"
        return timed


class ScalarPeer(Peer):
    description = "our scalar code, since no llama.cpp was given (--llama DIR)"

    def __init__(self) -> None:
        self._library = Library(our_build("scalar"))
        self._kernels = {kernel.op: kernel for kernel in our_manifest().kernels if kernel.scalar_in}
        self.close = self._library.close

    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        if not (kernel := self._kernels.get(workload.op)):
            return []
        # Its rate is the same for any count of rows, and all of them would take minutes.
        rows, k = workload.shape
        fewer = replace(workload, shape=Shape(min(rows, 1 + rows * MOST_SCALAR_WORK // workload.work), k))
        preparation = CSignature.of(fewer.op).preparation(fewer.pool.small, kernel.x)
        quantize = self._kernels.get(preparation.op) if preparation else None
        quantizer = Quantizer(quantize, str(self._library.path)) if quantize else None
        scalar = TimedKernel(self._library, kernel, fewer, quantizer)
        if scalar.verdict() == "wrong":
            raise ParityError(f"{kernel.name} is wrong, so nothing can be compared with it. Run `parity check`.")
        scalar.side.timing.name = "scalar"
        return [scalar.side]
