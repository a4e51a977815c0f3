"""Checks, from their disassembly, that the built libraries hold the vector code that they claim.

    python ci/check_asm.py BUILD_DIR [ISA ...]

A kernel's code is all that its symbol reaches, through calls and through tables of function pointers. It must
have the instructions that kernels_c/targets.toml lists and not reach a `_ref` twin; where the manifest says
`scalar_in`, it must have no vector arithmetic. No library may have a fused multiply-add.
"""

import argparse
import bisect
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection
from msgspec import Struct, convert

from parity.locate import KERNELS
from parity.native.elf import read_elf
from parity.native.targets import ARCHITECTURES, HOST_ARCH, isa_rows

LIBRARY = "libparity_kernels.so"
LANE_TYPES = {"Q4_K", "Q5_K", "Q6_K"}
HALVES_TYPES = {"Q3_K", "NVFP4", "IQ1_M", "IQ2_XS", "IQ2_S"}
UNSCALED_TYPES = {"F32", "F16", "BF16", "F8_E4M3"}


class Patterns(Struct, forbid_unknown_fields=True):
    """An architecture's `asm` keys. `registers` maps a width in bits to an operand of that width."""

    fused: str
    multiply: str
    arithmetic: str
    registers: dict[int, str]


class Expected(Struct, forbid_unknown_fields=True):
    """An ISA's `asm` keys."""

    bits: int
    dot: list[str]
    lane_dot: list[str] | None = None
    halves_dot: list[str] | None = None

    def dot_for(self, weights: str) -> list[str]:
        if weights in LANE_TYPES and self.lane_dot is not None:
            return self.lane_dot
        if weights in HALVES_TYPES and self.halves_dot is not None:
            return self.halves_dot
        return self.dot


PATTERNS = {name: convert(it.asm, Patterns, str_keys=True) for name, it in ARCHITECTURES.items() if it.asm}
EXPECTED = {name: convert(it.asm, Expected) for name, it in isa_rows().items() if it.asm}


def disassemble(path: Path, arch: str) -> Iterator[tuple[int, str]]:
    objdump = "objdump" if arch == HOST_ARCH else f"{ARCHITECTURES[arch].triple}-objdump"
    if not shutil.which(objdump):
        sys.exit(f"{objdump} is needed to read {path}: install binutils for {arch}")
    listing = subprocess.check_output([objdump, "-d", "--no-show-raw-insn", path], text=True)
    for address, instruction in re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
        yield int(address, 16), instruction.removeprefix("{vex} ").replace("\t", " ")


class Library:
    """A library's functions and data objects, keyed by address, with what each refers to."""

    def __init__(self, path: Path) -> None:
        self.arch = read_elf(path).arch
        with path.open("rb") as file:
            sections = list(ELFFile(file).iter_sections())
            symbols = [
                symbol
                for section in sections
                if isinstance(section, SymbolTableSection)
                for symbol in section.iter_symbols()
                if symbol["st_size"] and symbol["st_info"]["type"] in ("STT_FUNC", "STT_OBJECT")
            ]
            pointers = {
                relocation["r_offset"]: relocation["r_addend"]
                for section in sections
                if isinstance(section, RelocationSection)
                for relocation in section.iter_relocations()
            }
        self.addresses = {symbol.name: symbol["st_value"] for symbol in symbols}
        self.sizes = {symbol["st_value"]: symbol["st_size"] for symbol in symbols}
        self.starts = sorted(self.sizes)
        self.code: dict[int | None, list[str]] = {}
        self.targets: dict[int | None, set[int | None]] = {}
        for place, target in pointers.items():
            self.targets.setdefault(self.owner(place), set()).add(self.owner(target))
        for address, instruction in disassemble(path, self.arch):
            self.code.setdefault(self.owner(address), []).append(instruction)
        for start, code in self.code.items():
            # An address that holds a pointer and has no symbol is a slot of the global offset table.
            self.targets[start] = {
                self.owner(address) or self.owner(pointers.get(address, 0)) for address in addresses_in(code)
            }

    def owner(self, address: int) -> int | None:
        start: int = self.starts[bisect.bisect_right(self.starts, address) - 1]
        return start if start <= address < start + self.sizes[start] else None

    def reached_from(self, symbol: str) -> set[int]:
        reached: set[int] = set()
        waiting: list[int | None] = [self.addresses[symbol]]
        while waiting:
            if (start := waiting.pop()) is not None and start not in reached:
                reached.add(start)
                waiting.extend(self.targets.get(start, ()))
        return reached


def addresses_in(code: list[str]) -> Iterator[int]:
    """objdump spells out each target, except those that AArch64 builds from a page and an offset."""
    pages: dict[str, int] = {}
    for instruction in code:
        if page := re.match(r"adrp (x\d+), ([0-9a-f]+)", instruction):
            pages[page[1]] = int(page[2], 16)
        elif target := re.search(r"\b([0-9a-f]+) <", instruction):
            yield int(target[1], 16)
        elif (use := re.match(r"(?:add|ldr) (x\d+), \[?(x\d+)(?:, #(\w+))?", instruction)) and use[2] in pages:
            yield pages[use[2]] + int(use[3] or "0", 0)
            pages.pop(use[1], None)


def kernel_faults(library: Library, isa: str, symbol: str, kernel: dict[str, Any]) -> Iterator[str]:
    if symbol not in library.addresses:
        yield "is not in the library"
        return
    reached = library.reached_from(symbol)
    names = {name for name, address in library.addresses.items() if address in reached}
    code = "\n".join(instruction for start in reached for instruction in library.code.get(start, ()))
    patterns, expected = PATTERNS[library.arch], EXPECTED.get(isa)

    def find(mnemonic: str, operand: str = "") -> re.Match[str] | None:
        return re.search(rf"^{mnemonic} .*{operand}.*", code, re.MULTILINE)

    scalar_in = kernel.get("scalar_in", [])
    if not expected or {"all", isa} & set([scalar_in] if isinstance(scalar_in, str) else scalar_in):
        if found := find(patterns.arithmetic, f"({'|'.join(patterns.registers.values())})"):
            yield f"should be scalar, but has `{found[0]}`"
        return
    for name in sorted(names):
        if name.endswith("_ref"):
            yield f"calls the scalar {name}"
    scaled = kernel.get("w", kernel.get("type", "F32")) not in UNSCALED_TYPES
    if not find(patterns.multiply if scaled else patterns.arithmetic, patterns.registers[expected.bits]):
        yield f"has no {expected.bits}-bit vector {'multiply' if scaled else 'arithmetic'}"
    if "w" in kernel and scaled:
        for instruction in expected.dot_for(kernel["w"]):
            if instruction not in names and not find(instruction):
                yield f"has no {instruction}"


def library_faults(path: Path, isa: str, kernels: dict[str, dict[str, Any]]) -> Iterator[str]:
    library = Library(path)
    names = {address: name for name, address in library.addresses.items()}
    for start, code in library.code.items():
        if fused := re.search(rf"^{PATTERNS[library.arch].fused} .*", "\n".join(code), re.MULTILINE):
            yield f"{names.get(start, 'unnamed code')} has a fused multiply-add: `{fused[0]}`"
    for symbol, kernel in kernels.items():
        for fault in kernel_faults(library, isa, symbol, kernel):
            yield f"{symbol} {fault}"


def main() -> int:
    rows = isa_rows()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("isas", nargs="*", help="builds that must be there (default: whichever are)")
    arguments = parser.parse_args()
    if unknown := set(arguments.isas) - set(rows):
        parser.error(f"no row is called {', '.join(sorted(unknown))}; choose from {', '.join(rows)}")
    manifest = tomllib.loads((KERNELS / "kernels.toml").read_text())
    entries = (entry for table in manifest.values() if isinstance(table, dict) for entry in table.items())
    kernels = {keys.get("symbol", name): keys for name, keys in entries}
    checked = failed = 0
    for isa in arguments.isas or rows:
        path = arguments.build / isa / LIBRARY
        if not path.is_file():
            print(f"{isa}: not built, so not checked")
            failed += bool(arguments.isas)
            continue
        faults = list(library_faults(path, isa, kernels))
        for line in faults or [f"{len(kernels)} kernels as expected, no fused multiply-add"]:
            print(f"{isa}: {line}")
        checked += len(kernels)
        failed += len(faults)
    if not checked:
        print(f"nothing was checked: build the kernels into {arguments.build} first")
    return 1 if failed or not checked else 0


if __name__ == "__main__":
    sys.exit(main())
