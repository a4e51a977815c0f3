"""What a kernel is timed against: every path of one llama.cpp build, or else our scalar code."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.bench.contender import Contender, Quantizer
from parity.bench.stopwatch import Side, Step
from parity.bench.workload import Shape, Workload
from parity.errors import ParityError, nearest
from parity.formats import Format
from parity.formats.plain import F32
from parity.inputs.case import Op
from parity.native.ggml_library import ggml_runtime
from parity.native.isa import HOST_ARCH, Unavailable
from parity.native.library import Library, our_build
from parity.native.manifest import OUR_MANIFEST, read_manifest
from parity.reference.ggml import Ggml
from parity.reference.llama import Llama, LlamaBuild

# For each ISA, llama.cpp's builds that use no newer instructions for integer dots, the best first.
SAME_ISA = {
    "amx": ("sapphirerapids",),
    "avx512vnni": ("zen4", "cooperlake", "icelake", "cascadelake"),
    "avx512": ("cannonlake", "skylakex"),
    "avx2": ("haswell",),
    "avx": ("sandybridge",),
    "neon-dotprod": ("neon-dotprod", "armv8.2_2", "armv8.2_1"),
    "neon": ("neon", "armv8.0_1"),
    "scalar": ("x64",),
}
# The widest first. A generic build is many times slower than llama.cpp at its best, so a report says which it met.
VECTOR_FEATURES = ("amx_int8", "avx512_vnni", "avx512", "avx2", "avx", "dotprod", "neon")
FIRST_SOURCE_OFFSET = 152  # of src[0] in a ggml_tensor
MOST_SCALAR_WORK = 1 << 26


class Peer(ABC):
    description: str

    @abstractmethod
    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        """Each way to do the work, verified. They last until `cleanup` closes."""

    @abstractmethod
    def close(self) -> None: ...


def _runs_natively(build: LlamaBuild) -> bool:
    try:
        return build.arch == HOST_ARCH and ggml_runtime(build.cpu_library).ran == "native"
    except Unavailable:
        return False


def peer_build(llama: Llama, label: str, against: str | None) -> LlamaBuild:
    """The one asked for; else the one for the label's ISA; else the best that runs here."""
    if against and against not in llama.builds:
        raise ParityError(f"{llama.folder} has no build {against!r}. {nearest(against, llama.builds)}")
    best_first = [name for names in SAME_ISA.values() for name in names]
    for name in [against] if against else [*SAME_ISA.get(label, ()), *best_first, *llama.builds]:
        if name in llama.builds and _runs_natively(llama.builds[name]):
            return llama.builds[name]
    raise ParityError(
        f"This CPU cannot run {against or 'any build'} of {llama.folder}, and an emulated build is never timed. "
        "Name a llama.cpp that was built for it."
    )


class LlamaPeer(Peer):
    def __init__(self, build: LlamaBuild) -> None:
        self.ggml = Ggml(build)
        found = self.ggml.fingerprint
        features = (name for name in VECTOR_FEATURES if self.ggml.call(f"ggml_cpu_has_{name}", returns="i"))
        vectors = next(features, "no AVX or NEON, so far from llama.cpp's best")
        self.description = f"llama.cpp {found.short_commit} {found.build} (built with {vectors}), {found.compiler}"
        self._extra_buffers = self._list_extra_buffers()

    def close(self) -> None:
        self.ggml.worker.close()

    def _list_extra_buffers(self) -> dict[str, int]:
        """The buffer types that rearrange weights: CPU_REPACK, and AMX or KleidiAI where they are built in."""
        ggml, worker, found = self.ggml, self.ggml.worker, {}
        registry, name = ggml.call("ggml_backend_cpu_reg"), worker.put("name", b"ggml_backend_dev_get_extra_bufts\0")
        lister = ggml.call("ggml_backend_reg_get_proc_address", registry, name)
        entry = lister and worker.call(lister, ggml.call("ggml_backend_reg_dev_get", registry, 0))
        while entry and (buffer_type := int.from_bytes(worker.read(entry, 8), "little")):
            found[worker.read_text(ggml.call("ggml_backend_buft_name", buffer_type))] = buffer_type
            entry += 8
        return {name.lower().removeprefix("cpu_"): buffer_type for name, buffer_type in found.items()}

    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        if self.ggml.traits(workload.op.format) is None:
            return []
        if workload.op.section != "matmul":
            return [self.conversion(workload)[0]]
        sides = (self._mul_mat(workload, *path, cleanup) for path in {"batch": 0, **self._extra_buffers}.items())
        return [side for side in sides if side]

    def _mul_mat(self, workload: Workload, path: str, buffer_type: int, cleanup: ExitStack) -> Side | None:
        ggml, worker, case = self.ggml, self.ggml.worker, workload.case
        assert case.w is not None
        assert case.x_float is not None
        ggml.repack_buffer_type = buffer_type
        operands: list[tuple[Format, Array]] = [(case.op.format, case.w), (F32, case.x_float)]
        graph = cleanup.enter_context(ggml.graph("ggml_mul_mat", operands, repack=bool(buffer_type)))
        if graph is None:
            return None
        traits = ggml.traits(case.op.format)
        # KleidiAI quantizes the weights again, so it does other work than the one that is compared.
        if workload.verify(graph.compute(case.out_shape), traits.dot_format if traits else None) == "wrong":
            if path in ("batch", "repack"):
                raise ParityError(f"The {path} path of {self.description} is wrong for {case.op}. Try another build.")
            return None
        compute = Step(ggml.address("ggml_backend_graph_compute"), "qq", [ggml.backend, graph.handle])
        side = Side(f"{ggml.build.name}/{path}", workload.work, worker, [compute])
        if buffer_type:
            weights = int.from_bytes(worker.read(graph.result + FIRST_SOURCE_OFFSET, 8), "little")
            upload = [weights, worker.put("x", case.w), 0, case.w.nbytes]
            pack = Side("pack", 0, worker, [Step(ggml.address("ggml_backend_tensor_set"), "qqqq", upload)])
            side.timing.pack_seconds = pack.run()[0]
        return side

    def conversion(self, workload: Workload) -> tuple[Side, Array]:
        """The verified side, and a view of its output."""
        worker, case, traits = self.ggml.worker, workload.case, self.ggml.traits(workload.op.format)
        assert traits
        function = traits.from_float if case.op.section == "quantize" else traits.to_float
        if case.op.section == "dequantize":  # the CPU library has vector code of its own for these two
            short = {"F16": "fp16", "BF16": "bf16"}.get(case.op.format.name)
            function = self.ggml.exported(f"ggml_cpu_{short}_to_fp32") or function
        row, row_bytes = np.arange(case.rows), case.out_shape[1] * case.out_dtype.itemsize
        out = worker.region("out", case.rows * row_bytes)
        arguments = [worker.put("x", case.x) + row * case.x[0].nbytes, out.address + row * row_bytes]
        step = Step(function, "qqq", [*arguments, case.k])
        side = Side(f"{self.ggml.build.name}/vec_dot", workload.work, worker, [step])
        side.run()
        output = out.memory[: case.rows * row_bytes].view(case.out_dtype).reshape(case.out_shape)
        if workload.verify(output) == "wrong":
            raise ParityError(f"{self.description} gives unexpected bytes for {case.op}. Try another build.")
        return side, output


class ScalarPeer(Peer):
    description = "our scalar code, since no llama.cpp was given (--llama DIR)"

    def __init__(self) -> None:
        self._library = Library(our_build("scalar"))
        self._kernels = {kernel.op: kernel for kernel in read_manifest(OUR_MANIFEST).kernels if kernel.scalar_in}

    def close(self) -> None:
        self._library.close()

    def paths(self, workload: Workload, cleanup: ExitStack) -> list[Side]:
        if not (kernel := self._kernels.get(workload.op)):
            return []
        # Its rate is the same for any count of rows, and all of them would take minutes.
        rows, k = workload.shape
        fewer = replace(workload, shape=Shape(min(rows, 1 + rows * MOST_SCALAR_WORK // workload.work), k))
        quantize = self._kernels.get(Op("quantize", kernel.x)) if kernel.x else None
        scalar = Contender(
            self._library, kernel, fewer, Quantizer(quantize, str(self._library.path)) if quantize else None
        )
        if fewer.verify(scalar.output(scalar.side)) == "wrong":
            raise ParityError(f"{kernel.name} is wrong, so nothing can be compared with it. Run `parity check`.")
        scalar.side.timing.name = "scalar"
        return [scalar.side]
