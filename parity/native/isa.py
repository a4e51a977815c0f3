"""The ISA table, and how this host can run each of its rows."""

import platform
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from parity.locate import KERNELS

Ran = Literal["native", "qemu", "modelled"]
HOST_ARCH = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())


@dataclass(frozen=True)
class Runtime:
    """How a library is run on this host."""

    arch: str = HOST_ARCH
    qemu_cpu: str | None = None
    traps: bool = False  # instructions that the CPU lacks are trapped and modelled

    @property
    def ran(self) -> Ran:
        return "qemu" if self.qemu_cpu else "modelled" if self.traps else "native"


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


def compiler_packages(arch: str) -> tuple[str, ...]:
    if arch == HOST_ARCH:
        return ("build-essential",)
    debian_arch = {"aarch64": "arm64", "x86_64": "amd64"}.get(arch, arch)
    return (f"gcc-{arch.replace('_', '-')}-linux-gnu", f"libc6-dev-{debian_arch}-cross")


def emulated(arch: str, qemu_cpu: str = "max") -> Runtime:
    """QEMU runs a small C runner, so it needs a compiler for the architecture too."""
    missing = {}
    if arch != HOST_ARCH and not shutil.which(f"{arch}-linux-gnu-gcc"):
        missing[f"{arch}-linux-gnu-gcc"] = compiler_packages(arch)
    if not shutil.which(f"qemu-{arch}"):
        missing[f"qemu-{arch}"] = ("qemu-user",)
    if missing:
        raise Unavailable(f"needs {' and '.join(missing)}", *(name for names in missing.values() for name in names))
    return Runtime(arch, qemu_cpu)


def trapping() -> Runtime:
    """The trap handler models what AVX-512 CPUs have gained since Skylake, so it needs that much."""
    if "avx512bw" not in host_features():
        raise Unavailable("this CPU lacks AVX-512, and QEMU does not emulate it")
    return Runtime(traps=True)


@dataclass(frozen=True)
class Isa:
    name: str
    arch: str
    features: frozenset[str]
    qemu_cpu: str | None
    model: str | None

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
    rows = {}
    for line in (KERNELS / "isas.txt").read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            name, arch, features, qemu_cpu, model = (cell.strip().removeprefix("-") for cell in line.split("|")[:5])
            arch = HOST_ARCH if arch == "any" else arch
            rows[name] = Isa(name, arch, frozenset(features.split()), qemu_cpu or None, model or None)
    return rows


def isas() -> dict[str, Isa]:
    """The rows that users name: all but the models that stand in for them."""
    models = {isa.model for isa in isa_rows().values()}
    return {name: isa for name, isa in isa_rows().items() if name not in models}


def best_isa() -> Isa:
    """Rows are listed from the oldest ISA to the newest."""
    return [isa for isa in isas().values() if isa.is_native][-1]
