"""What a ggml CPU library's files say: where its base is, how it can run here, and which kernels it exports."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from parity.formats import FORMATS
from parity.native.elf import read_elf
from parity.native.process import Crash, LoadError, Worker
from parity.native.targets import HOST_ARCH, WASM, Runtime, Unavailable, emulated, row_for, trapping
from parity.ops import all_ops
from parity.ops.base import GgmlFunction, InLlama, Op
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.manifest import Manifest
from parity.subjects.signature import Call, Parameter, Struct, parse_arguments

CONTEXT_BYTES = 1 << 20  # for tensor and graph headers; data lives in backend buffers
# ggml_init takes its size, its memory and no_alloc by value, and no function sets them one by one.
NEW_CONTEXT = Call("ggml_init", (Parameter(Struct(tuple(Parameter(n, "q") for n in (CONTEXT_BYTES, 0, 1))), "s"),))
PLUMBING = re.compile(
    r"_init|_fini|ggml_(backend|cpu_(has|get|init|extra)|threadpool|graph|numa|is|barrier|[gs]et|new|tiled)(_.*)?"
)
KERNEL_NAME = re.compile(r"(\w+_)?(vec_dot|quantize_row|gemm|gemv)_")
_TYPE = f"(?i:{'|'.join(FORMATS)})"
# The parts that ggml's graph ops are made of.
IN_GRAPHS = re.compile(
    rf"_Z.*|llamafile_sgemm|ggml_compute_forward_.*|ggml_vec_(?!dot)\w+_f32|ggml_cpu_\w+_to_\w+"
    rf"|ggml_(gemm|gemv|quantize_mat)_{_TYPE}_\d+x\d+(_{_TYPE})?(_generic)?"
)


def is_ggml(library: Path) -> bool:
    """Whether the library holds ggml's CPU backend: a libggml-cpu, or the one libggml of an older API."""
    elf = read_elf(library)
    has_backend = "ggml_get_type_traits_cpu" in elf.functions or "ggml_backend_cpu_init" in elf.functions
    return has_backend and elf.arch != WASM  # its graphs need 64-bit structs


def init_calls(library: Path) -> tuple[Call, ...]:
    """The calls that fill ggml's tables, without which x86 dot products are silently 0. Before there was a
    ggml_cpu_init, the first context did that."""
    return (Call("ggml_cpu_init", ()) if "ggml_cpu_init" in read_elf(library).functions else NEW_CONTEXT,)


def base_library_of(cpu_library: Path) -> Path | None:
    """The libggml-base that was installed with a CPU library."""
    above = cpu_library.absolute().parents[:3]  # Debian has it two folders above its backends
    beside = above[0].parent / "lib", above[0].parent / "lib64", above[0].parent / f"lib/{HOST_ARCH}-linux-gnu"
    for name in read_elf(cpu_library).needed:
        for folder in (above[0], *beside, *above[1:]):
            if name.startswith("libggml-base") and (folder / name).exists():
                return folder / name
    return None


def exported_functions(path: Path) -> set[str]:
    """The names of the functions that a library exports. A ggml CPU library brings those of its base library with
    it."""
    return {name for library in (path, base_library_of(path)) if library for name in read_elf(library).functions}


def _accepts(library: Path, runtime: Runtime) -> bool:
    """Asks a variant whether it can run. One that fails to load says why later, when it is loaded for use."""
    with Worker(runtime) as worker:
        try:
            if base := base_library_of(library):
                worker.open(base)
            score = worker.symbol("ggml_backend_score", worker.open(library))
            return worker.call(score, returns="i") > 0
        except Crash:
            return False
        except LoadError:
            return True


@cache
def ggml_runtime(library: Path) -> Runtime:
    """How a ggml library can run here: natively where the CPU has what it needs, else modelled or under QEMU. Raises
    Unavailable."""
    elf = read_elf(library)
    runtime = Runtime() if elf.arch == HOST_ARCH else emulated(elf.arch)
    if "ggml_backend_score" not in elf.functions or _accepts(library, runtime):
        return runtime
    if elf.arch == HOST_ARCH:
        try:
            return trapping()
        except Unavailable:
            pass
    if not runtime.qemu_cpu and _accepts(library, runtime := emulated(elf.arch)):
        return runtime
    raise Unavailable(f"{library.name} needs instructions that neither this CPU nor QEMU has")


def labelled_runtime(label: str, library: Path) -> Runtime | None:
    """The runtime that a build's label asks for, or None if the library can say what it needs.

    A variant says what it needs. An Arm build that is no variant does not, and neither gives a vector length.
    """
    row = row_for(label, read_elf(library).arch, read_elf(library).port) if library.exists() else None
    return row.runtime() if row and (row.bits or row.llama_cmake) else None


def ggml_exports(library: Path) -> dict[str, str]:
    """A library's exported functions, by their names in lower case. ggml writes the K of K-quants in upper case."""
    return {name.lower(): name for name in exported_functions(library)}


def ggml_kernel(exports: Mapping[str, str], op: Op, functions: Iterable[GgmlFunction]) -> Kernel | None:
    """The kernel for the first of the functions that is exported, or None."""
    for function in functions:
        if symbol := exports.get(function.symbol.lower()):
            call = parse_arguments(symbol, function.args, roles_of(type(op)))
            return Kernel(symbol, op, function.x, call, fixed=function.tile)
    return None


def ggml_manifest(library: Path) -> Manifest:
    """A manifest for a ggml CPU library, made from its exports. ggml names its kernels after their types."""
    exports = ggml_exports(library)
    kernels = (
        ggml_kernel(
            exports, op, (function for function in InLlama.of(op).ggml_functions("vec_dot") if function.is_kernel)
        )
        for op in all_ops()
    )
    return Manifest(library, tuple(filter(None, kernels)), {}, init_calls(library), name=None, strict=False)


def unchecked_exports(library: Path) -> dict[str, list[str]]:
    """By reason, the functions that compute something and that no op calls by name."""
    own, exports = set(read_elf(library).functions), ggml_exports(library)
    if "ggml_init" in own:  # one library for all of ggml, most of whose functions compute nothing
        own = set(filter(KERNEL_NAME.match, own))
    checked = {kernel.name for kernel in ggml_manifest(library).kernels}
    known = {
        function.symbol.lower()
        for op in all_ops()
        for path in InLlama.of(op).paths
        for function in InLlama.of(op).ggml_functions(path)
    }
    # The base library has the dequantizers, among hundreds of functions that compute nothing.
    names = (name for name in sorted(exports.values()) if name in own or name.startswith("dequantize_row_"))
    left = [name for name in names if name not in checked and not PLUMBING.fullmatch(name)]
    inner = [name for name in left if name.lower().removesuffix("_generic") in known or IN_GRAPHS.fullmatch(name)]
    return {
        "exports that parity does not know": [name for name in left if name not in inner],
        "exports that ran only if a graph led to them": inner,
    }
