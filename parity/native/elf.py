"""What a shared library or a WebAssembly module says about itself, read without loading it."""

import hashlib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from parity.errors import ParityError
from parity.native.targets import ARCHITECTURES, WASM, port_entries
from parity.native.wasm_file import MAGIC, exported_functions
from parity.words import listed


@dataclass(frozen=True)
class Elf:
    arch: str
    functions: tuple[str, ...]  # exported
    imports: tuple[str, ...]  # without the weak ones
    needed: tuple[str, ...]
    compiler: str
    port: str  # the one that its code needs, if any


def read_elf(path: Path) -> Elf:
    try:
        status = path.stat()
        if path.is_fifo():  # to open it would be to wait for a writer
            raise ELFError("it is a pipe")
        return _read(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise ParityError(f"Cannot read the library {path}: {error.strerror}.") from error
    except ParityError:
        raise
    except Exception as error:  # on damaged input pyelftools raises nearly every built-in kind
        raise ParityError(f"{path} is not an ELF shared library ({error}). Link it with -shared -fPIC.") from error


@lru_cache(maxsize=64)
def _read(path: Path, *_version: int) -> Elf:
    """Parses an ELF or WebAssembly library. `_version` only makes a changed file miss the cache."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return Elf(WASM, exported_functions(path), (), (), "unknown", ARCHITECTURES[WASM].default_port)
        elf = ELFFile(file)
        table, dynamic, comment = (elf.get_section_by_name(name) for name in (".dynsym", ".dynamic", ".comment"))
        if not (isinstance(table, SymbolTableSection) and isinstance(dynamic, DynamicSection)):
            raise ELFError("it has no dynamic symbols")
        if not (arch := next((name for name, row in ARCHITECTURES.items() if row.elf_machine == elf["e_machine"]), "")):
            known = listed([row.title for row in ARCHITECTURES.values()], "and")
            raise ParityError(f"{path} is built for {elf.get_machine_arch()}; only {known} can be run.")
        if elf.elfclass != 64:
            raise ParityError(f"{path} is a 32-bit library for {ARCHITECTURES[arch].title}; only 64 bits can be run.")
        # By section, since assembly often leaves its functions without a type.
        code = {at for at, section in enumerate(elf.iter_sections()) if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR}
        functions, imports = [], []
        for symbol in table.iter_symbols():
            if symbol["st_shndx"] == "SHN_UNDEF":
                if symbol["st_info"]["bind"] == "STB_GLOBAL":
                    imports.append(symbol.name)
            elif symbol["st_shndx"] in code and symbol["st_info"]["type"] not in ("STT_OBJECT", "STT_SECTION"):
                functions.append(symbol.name)
        notes = comment.data().decode(errors="replace").split("\0") if comment else []
        return Elf(
            arch=arch,
            functions=tuple(sorted(functions)),
            imports=tuple(sorted(imports)),
            needed=tuple(tag.needed for tag in dynamic.iter_tags("DT_NEEDED")),  # type: ignore[attr-defined]
            compiler="; ".join(filter(None, notes)) or "unknown",
            port=_port_of(elf, arch, code),
        )


def _port_of(elf: ELFFile, arch: str, code: set[int]) -> str:
    for port in port_entries().values():
        if port.arch == arch and port.encoding:
            mask, value = port.encoding
            sections = (elf.get_section(at).data() for at in code)
            if any((np.frombuffer(code, "<u4", len(code) // 4) & mask == value).any() for code in sections):
                return port.name
    return ARCHITECTURES[arch].default_port


@cache
def code_digest(path: Path) -> str:
    """Equal for two builds of the same code, whose files still differ in the folders that their messages name."""
    with path.open("rb") as file:
        code = (
            section.data() for section in ELFFile(file).iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        )
        return hashlib.sha256(b"".join(code)).hexdigest()
