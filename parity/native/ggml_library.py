"""What is particular to loading a ggml CPU library, as a reference or as the library under test."""

from functools import cache
from pathlib import Path

from parity.formats import FORMATS
from parity.native.elf import read_elf
from parity.native.isa import HOST_ARCH, Runtime, Unavailable, emulated, trapping
from parity.native.manifest import Manifest, parse_manifest
from parity.native.process import Crash, LoadError, Worker

GGML_DOT_ARGUMENTS = "k, out, 0, w, 0, x, 0, 1"


def is_ggml(library: Path) -> bool:
    return "ggml_get_type_traits_cpu" in read_elf(library).functions


def base_library_of(cpu_library: Path) -> Path | None:
    """The libggml-base that was installed with a CPU library."""
    here = cpu_library.parent
    for name in read_elf(cpu_library).needed:
        for folder in (here, here.parent / "lib", here.parent / "lib64", here.parent):
            if name.startswith("libggml-base") and (folder / name).exists():
                return folder / name
    return None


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
    """Native where the CPU has what the variant needs; else modelled or under QEMU. Raises Unavailable."""
    elf = read_elf(library)
    runtime = Runtime() if elf.arch == HOST_ARCH else emulated(elf.arch)
    if "ggml_backend_score" not in elf.functions or _accepts(library, runtime):
        return runtime
    if elf.arch == HOST_ARCH == "x86_64":
        try:
            return trapping()
        except Unavailable:
            pass
    if not runtime.qemu_cpu and _accepts(library, runtime := emulated(elf.arch)):
        return runtime
    raise Unavailable(f"{library.name} needs instructions that neither this CPU nor QEMU has")


def ggml_manifest(library: Path) -> Manifest:
    """ggml names its kernels after their types, so the exports are manifest enough."""
    base = base_library_of(library)
    exports = {name.lower(): name for path in (library, base) if path for name in read_elf(path).functions}
    sections: dict[str, dict[str, dict[str, str]]] = {"matmul": {}, "dequantize": {}, "quantize": {}}

    def add(section: str, name: str, **keys: str) -> None:
        if name.lower() in exports:
            sections[section][exports[name.lower()]] = keys

    for name, fmt in FORMATS.items():
        if fmt.dot_type:
            add("matmul", f"ggml_vec_dot_{name}_{fmt.dot_type}", w=name, x=fmt.dot_type, args=GGML_DOT_ARGUMENTS)
        add("dequantize", f"dequantize_row_{name}", type=name, args="x, out, k")
        add("quantize", f"quantize_row_{name}", type=name, args="x, out, k")
    for name, short in (("F16", "fp16"), ("BF16", "bf16")):
        add("dequantize", f"ggml_cpu_{short}_to_fp32", type=name, args="x, out, k")
        add("quantize", f"ggml_cpu_fp32_to_{short}", type=name, args="x, out, k")
    # A version with an F16 x F32 dot no longer uses its F16 x F16 one for matmuls.
    for name in ("F32", "BF16") if "ggml_vec_dot_f16_f32" in exports else ("F32", "BF16", "F16"):
        add("matmul", f"ggml_vec_dot_{name}", w=name, x=name, args=GGML_DOT_ARGUMENTS)
    return parse_manifest({"init": ["ggml_cpu_init"], **sections}, library)
