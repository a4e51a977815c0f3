"""The table of targets, and how this host can run each. kernels_c/targets.toml says what the keys mean."""

import platform
import shutil
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert

from parity.locate import KERNELS

Ran = Literal["native", "qemu", "modelled"]
HOST_ARCH = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
ASK_FOR_TILES = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which Linux wants before AMX


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    elf_machine: str
    triple: str
    cross_packages: tuple[str, ...]
    cross_cxx_package: str
    ci_runner: str
    asm: dict[str, object]  # ci/check_asm.py validates these, here and in an Isa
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

    @property
    def ran(self) -> Ran:
        if self.qemu_cpu:
            return "qemu"
        return "modelled" if self.traps else "native"

    @property
    def compiler(self) -> str:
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
    return ("build-essential",) if arch == HOST_ARCH else ARCHITECTURES[arch].cross_packages


def emulated(arch: str, qemu_cpu: str = "max") -> Runtime:
    """QEMU runs a small C runner, so it needs a compiler for the architecture too."""
    runtime = Runtime(arch, qemu_cpu)
    packages = {} if arch == HOST_ARCH else {runtime.compiler: compiler_packages(arch)}
    packages[runtime.emulator[0]] = ("qemu-user",)
    if missing := [tool for tool in packages if not shutil.which(tool)]:
        raise Unavailable(f"needs {' and '.join(missing)}", *(name for tool in missing for name in packages[tool]))
    return runtime


def trapping() -> Runtime:
    """The trap handler models what AVX-512 CPUs have gained since Skylake, so it needs that much."""
    if "avx512bw" not in host_features():
        raise Unavailable("this CPU lacks AVX-512, and QEMU does not emulate it")
    return Runtime(traps=True)


class Isa(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    title: str
    sources: tuple[str, ...]
    arch: str = HOST_ARCH
    flags: str = ""
    features: frozenset[str] = frozenset()
    needs_tiles: bool = False
    qemu_cpu: str | None = None
    model: str | None = None
    peers: tuple[str, ...] = ()
    llama_cmake: str = ""
    asm: dict[str, object] | None = None

    @property
    def is_native(self) -> bool:
        return self.arch == HOST_ARCH and self.features <= host_features()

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


def isas() -> dict[str, Isa]:
    """The rows that users name: all but the models that stand in for them."""
    models = {isa.model for isa in isa_rows().values()}
    return {name: isa for name, isa in isa_rows().items() if name not in models}


def best_isa() -> Isa:
    """Rows are listed from the oldest ISA to the newest."""
    return [isa for isa in isas().values() if isa.is_native][-1]
