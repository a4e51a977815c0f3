"""The table of targets, and how this host can run each. kernels_c/targets.toml says what the keys mean."""

import platform
import shutil
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from parity.locate import KERNELS

Ran = Literal["native", "qemu", "modelled", "wasmtime"]
WASM = "wasm32"
HOST_ARCH = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
ASK_FOR_TILES = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which Linux wants before AMX


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    triple: str
    cross_packages: tuple[str, ...] = ()
    port_packages: tuple[str, ...] = ()
    elf_machine: str = ""
    cross_cxx_package: str = ""
    ci_runner: str = ""
    default_port: str = ""
    asm: dict[str, object] | None = None  # ci/check_asm.py validates these, here and in an Isa
    llama_cmake: str = ""
    llama_folder: str = ""


_TABLE = tomllib.loads((KERNELS / "targets.toml").read_text())
ARCHITECTURES = convert(_TABLE["architecture"], dict[str, Architecture])


@dataclass(frozen=True)
class Runtime:
    """How a library is run on this host."""

    arch: str = HOST_ARCH
    qemu_cpu: str | None = None
    traps: bool = False  # instructions that the CPU lacks are trapped and modelled
    module: Path | None = None  # a WebAssembly worker lives in its module's memory, so it serves no other

    @property
    def ran(self) -> Ran:
        if self.module:
            return "wasmtime"
        if self.qemu_cpu:
            return "qemu"
        return "modelled" if self.traps else "native"

    @property
    def compiler(self) -> str:
        if self.arch == WASM:
            return "clang"
        return "cc" if self.arch == HOST_ARCH else f"{ARCHITECTURES[self.arch].triple}-gcc"

    @property
    def emulator(self) -> list[str]:
        root = [] if self.arch == HOST_ARCH else ["-L", f"/usr/{ARCHITECTURES[self.arch].triple}"]
        return [f"qemu-{self.arch}", "-cpu", self.qemu_cpu, *root] if self.qemu_cpu else []


class Unavailable(Exception):
    """Something cannot run on this host. The message says why; `packages` would mend it."""

    def __init__(self, reason: str, *packages: str) -> None:
        super().__init__(f"{reason}; run: {install_line(packages)}" if packages else reason)
        self.reason, self.packages = reason, packages


def install_line(packages: tuple[str, ...]) -> str:
    return f"sudo apt-get install {' '.join(packages)}"


@cache
def host_features() -> frozenset[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return frozenset(next(line for line in lines if line.startswith(("flags", "Features"))).split(":")[1].split())


def host_has_tiles() -> bool:
    return "amx_tile" in host_features()


def compiler_packages(arch: str) -> tuple[str, ...]:
    target = ARCHITECTURES[arch]
    return ("build-essential",) if arch == HOST_ARCH else target.cross_packages + target.port_packages


def emulated(arch: str, qemu_cpu: str = "max") -> Runtime:
    """QEMU runs a small C runner, so it needs a compiler for the architecture too."""
    runtime = Runtime(arch, qemu_cpu)
    packages = {} if arch == HOST_ARCH else {runtime.compiler: compiler_packages(arch)}
    packages[runtime.emulator[0]] = ("qemu-user",)
    if missing := [tool for tool in packages if not shutil.which(tool)]:
        raise Unavailable(f"needs {' and '.join(missing)}", *(name for tool in missing for name in packages[tool]))
    return runtime


def in_wasmtime(module: Path) -> Runtime:
    if not find_spec("wasmtime"):
        raise Unavailable("needs wasmtime, which the `wasm` extra adds; run: pip install wasmtime")
    return Runtime(WASM, module=module)


def trapping() -> Runtime:
    """The trap handler models what AVX-512 CPUs have gained since Skylake, so it needs that much."""
    if "avx512bw" not in host_features():
        raise Unavailable("this CPU lacks AVX-512, and QEMU does not emulate it")
    return Runtime(traps=True)


class Isa(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    title: str
    sources: tuple[str, ...] = ()
    arch: str = HOST_ARCH
    flags: str = ""
    features: frozenset[str] = frozenset()
    needs_tiles: bool = False
    qemu_cpu: str | None = None
    model: str | None = None
    peers: tuple[str, ...] = ()
    llama_cmake: str = ""
    asm: dict[str, object] | None = None
    encoding: tuple[int, int] | None = None
    vector_lengths: tuple[int, ...] = ()
    length_file: str = ""
    bits: int = 0  # the one of those lengths at which this row runs

    @property
    def entry(self) -> str:
        """The name without its vector length, as the table and Make know it."""
        return self.name.removesuffix(f"-{self.bits}")

    @property
    def at_each_length(self) -> list["Isa"]:
        cpu, lengths = self.qemu_cpu or "", () if self.bits else self.vector_lengths
        rows = [
            replace(self, name=f"{self.name}-{bits}", qemu_cpu=cpu.format(bits=bits), bits=bits) for bits in lengths
        ]
        return rows or [self]

    @property
    def is_native(self) -> bool:
        if self.arch != HOST_ARCH or not self.features <= host_features():
            return False
        return not self.bits or (bool(self.length_file) and 8 * int(Path(self.length_file).read_text()) == self.bits)

    def runtime(self) -> Runtime:
        if self.is_native:
            return Runtime()
        if self.qemu_cpu:
            return emulated(self.arch, self.qemu_cpu)
        lacking = " ".join(sorted(self.features - host_features()))
        raise Unavailable(f"this CPU lacks {lacking}, which QEMU does not emulate")


@cache
def isa_rows() -> dict[str, Isa]:
    return {name: convert({"name": name, **keys}, Isa) for name, keys in _TABLE["isa"].items()}


@cache
def port_entries() -> dict[str, Isa]:
    return {name: convert({"name": name, **keys}, Isa) for name, keys in _TABLE["port"].items()}


@cache
def ports() -> dict[str, Isa]:
    """A row for each port and vector length."""
    return {row.name: row for port in port_entries().values() for row in port.at_each_length}


def all_rows() -> dict[str, Isa]:
    return isa_rows() | ports()


def build_labels(label: str, arch: str | None = None, own_port: str = "") -> list[str]:
    """The builds that one library is: `sve` is `sve-128` and `sve-256`. `own_port` is the one that its code needs."""
    if label in ports() or (label in isa_rows() and arch in (None, isa_rows()[label].arch)):
        return [label]
    port = port_entries().get(label)
    if arch and not (port and port.arch == arch):
        port = port_entries().get(own_port)
    return [f"{label}-{bits}" for bits in (port.vector_lengths if port else ())] or [label]


def row_for(label: str, arch: str, own_port: str) -> Isa | None:
    """The row that says how a library of that label runs."""
    if (named := all_rows().get(label)) and named.arch == arch:
        return named
    defaults = [row for row in ports().values() if row.entry == own_port]
    return next((row for row in defaults if label.endswith(f"-{row.bits}")), next(iter(defaults), None))


def isas() -> dict[str, Isa]:
    """The rows that users name: all but the models that stand in for them."""
    models = {isa.model for isa in isa_rows().values()}
    return {name: isa for name, isa in isa_rows().items() if name not in models}


def best_isa() -> Isa:
    """Rows are listed from the oldest ISA to the newest."""
    return [isa for isa in isas().values() if isa.is_native][-1]
