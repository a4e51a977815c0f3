"""Which source lines begin at which instructions of a library, from its DWARF line table and its symbols."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elftools.dwarf.compileunit import CompileUnit
from elftools.dwarf.lineprogram import LineProgram, LineState
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

# Uncompressed sizes. pyelftools takes 3 to 4 s for a megabyte of line table, and reads every debug section whole.
MOST_LINE_TABLE_BYTES = 512 << 10
MOST_DEBUG_BYTES = 64 << 20
MOST_SYMBOLS = 20_000
SET_ADDRESS = 2  # DW_LNE_set_address, which versions of pyelftools name differently
BREAKPOINT_BYTES = {"EM_X86_64": 1, "EM_AARCH64": 4}
# The files of the system, the compiler and Rust's standard library.
FOREIGN_FILE = re.compile(
    r"^/usr/(local/|[^/]+-linux-[^/]+/)?include/|/sysroot/usr/include/|/include/c\+\+/"
    r"|/lib(64)?/(gcc|gcc-cross|clang)/|^/rustc/|^/rust/deps/|/rustlib/|<[^/]*>$"
)
# What a compiler appends to the pieces and copies that it makes of a function.
PIECE_SUFFIX = re.compile(r"(\.(cold|part|isra|constprop|lto_priv|llvm|localalias|_omp_fn|omp_outlined|\d+))+$")


class SourceLine(NamedTuple):
    file: str
    number: int


class Function(NamedTuple):
    name: str
    unit: int  # static functions of two files may share a name


@dataclass(frozen=True)
class Site:
    """An instruction at which a function or some lines begin. An inlined line counts for the function that holds it."""

    address: int
    code: int  # the bytes that a breakpoint would replace
    function: Function
    lines: frozenset[SourceLine]


class _Extent(NamedTuple):
    start: int
    end: int
    name: str


class _Code:
    """Where the symbols say that instructions are."""

    def __init__(self, elf: ELFFile, symbols: SymbolTableSection) -> None:
        self._width = BREAKPOINT_BYTES[elf["e_machine"]]
        self._sections = {
            index: (section["sh_addr"], section.data())
            for index, section in enumerate(elf.iter_sections())
            if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        }
        functions: dict[int, _Extent] = {}
        marks: dict[int, bool] = {}  # AArch64 marks where data begins with $d, and where code does with $x
        self._data: set[int] = set()
        for symbol in symbols.iter_symbols():
            if symbol["st_shndx"] not in self._sections:
                continue
            start, size, kind = symbol["st_value"], symbol["st_size"], symbol["st_info"]["type"]
            if kind == "STT_FUNC" and size:  # of two aliases the later wins, and global symbols come last
                functions[start] = _Extent(start, start + size, PIECE_SUFFIX.sub("", symbol.name))
            elif kind == "STT_OBJECT":
                self._data.update(range(start, start + min(max(size, 1), MOST_LINE_TABLE_BYTES)))
            elif symbol.name.startswith(("$d", "$x")):
                marks[start] = symbol.name.startswith("$d")
        self._functions = sorted(functions.values())
        self._starts = sorted(functions)
        self._marks = sorted(marks.items())

    def function_at(self, address: int) -> _Extent | None:
        index = bisect_right(self._starts, address)
        return self._functions[index - 1] if index and address < self._functions[index - 1].end else None

    def ends_function(self, address: int) -> bool:
        last = self.function_at(address - 1)
        return last is not None and last.end == address

    def instruction_at(self, address: int) -> int | None:
        mark = bisect_right(self._marks, (address, True))
        if address % self._width or address in self._data or (mark and self._marks[mark - 1][1]):
            return None
        for start, content in self._sections.values():
            if 0 <= (offset := address - start) < len(content):
                return int.from_bytes(content[offset : offset + self._width], "little")
        return None


def _own_files(unit: CompileUnit, program: LineProgram) -> dict[int, str | None]:
    """The unit's source files by their numbers in the line table, with None for a foreign file."""
    compiled_in = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    base = Path(os.fsdecode(compiled_in.value) if compiled_in else "")
    first = 0 if program["version"] >= 5 else 1  # before DWARF 5, entry 0 of both lists is implied
    folders = [""] * first + [os.fsdecode(folder) for folder in program["include_directory"] or ()]
    files: dict[int, str | None] = {}
    for number, entry in enumerate(program["file_entry"] or (), first):
        path = os.path.normpath(base / folders[entry.dir_index] / os.fsdecode(entry.name))
        files[number] = None if FOREIGN_FILE.search(path) else path
    return files


def _sequences(program: LineProgram, code: _Code) -> Iterator[tuple[list[LineState], int]]:
    """The rows for each stretch of code, and the address at which it ends."""
    rows: list[LineState] = []
    for entry in program.get_entries():
        # The assembler restates the address only after a row that ends a function. Anywhere else, a step was wrong.
        restates = entry.is_extended and entry.command == SET_ADDRESS
        if rows and restates and rows[-1].address != entry.args[0] and not code.ends_function(rows[-1].address):
            raise ValueError("the line table contradicts itself")
        if entry.state and not entry.state.end_sequence:
            rows.append(entry.state)
        elif entry.state and rows:
            yield rows, entry.state.address
            rows = []


def _unit_sites(unit: CompileUnit, program: LineProgram, code: _Code, taken: set[int]) -> Iterator[Site]:
    """The places for breakpoints in one compilation unit. `taken` holds the start addresses of the sequences that were
    already read, and gains this unit's."""
    files = _own_files(unit, program)
    lines: defaultdict[int, set[SourceLine]] = defaultdict(set)
    for rows, end in _sequences(program, code):
        # A breakpoint inside an instruction would change the kernel. Rows give their addresses as steps, so damage
        # shows at the end. Code that the linker dropped keeps its rows too: at address 0, or on a copy that it kept.
        start = rows[0].address
        if start in taken or not (code.function_at(start) and code.ends_function(end)):
            continue
        taken.add(start)
        for row, row_end in zip(rows, [*(row.address for row in rows[1:]), end], strict=True):
            # An empty row that marks a statement may be all that is left of a line that calls an inlined function.
            # Other empty rows trail their code, and often fall on an instruction that other paths reach too.
            counts = row.address < row_end or (row.is_stmt and row.address < end)
            if counts and row.line > 0 and (file := files[row.file]):
                lines[row.address].add(SourceLine(file, row.line))
    for function in set(filter(None, map(code.function_at, lines))):
        lines.setdefault(function.start, set())  # to learn that it ran, even if it opens with a foreign line
    for address, beginning in lines.items():
        extent, instruction = code.function_at(address), code.instruction_at(address)
        if extent and instruction is not None:
            yield Site(address, instruction, Function(extent.name, unit.cu_offset), frozenset(beginning))


def _units(elf: ELFFile) -> Iterator[tuple[CompileUnit, LineProgram]]:
    dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
    for unit in dwarf.iter_CUs():
        if program := dwarf.line_program_for_CU(unit):
            yield unit, program


def _is_too_large(elf: ELFFile, symbols: SymbolTableSection) -> bool:
    sizes = {section.name: section.data_size for section in elf.iter_sections() if section.name.startswith(".debug_")}
    return (
        sizes.get(".debug_line", 0) > MOST_LINE_TABLE_BYTES
        or sum(sizes.values()) > MOST_DEBUG_BYTES
        or symbols.num_symbols() > MOST_SYMBOLS
    )


def _read(elf: ELFFile, files: Set[str] | None) -> list[Site]:
    symbols = elf.get_section_by_name(".symtab")
    if not (isinstance(symbols, SymbolTableSection) and elf.get_section_by_name(".debug_line")):
        return []
    if files is None and _is_too_large(elf, symbols):
        return []
    code = _Code(elf, symbols)
    sites: dict[int, Site] = {}
    taken: set[int] = set()
    for unit, program in _units(elf):
        if files is None or not files.isdisjoint(_own_files(unit, program).values()):
            sites.update((site.address, site) for site in _unit_sites(unit, program, code, taken))
    return [sites[address] for address in sorted(sites)]


def read_sites(path: Path, files: Set[str] | None = None) -> list[Site]:
    """A library's places for breakpoints, in the order of their addresses. There are none if the line table is missing,
    too large or damaged. With `files`, only the compilation units that use one of them are read, however large."""
    try:
        with path.open("rb") as file:
            return _read(ELFFile(file), files)
    except Exception:  # on damaged input pyelftools raises nearly every built-in kind
        return []


def source_files(path: Path) -> set[str]:
    """The source files that a library's line table names, without the system's. Empty if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            return {name for unit in _units(ELFFile(file)) for name in _own_files(*unit).values() if name}
    except Exception:  # as in read_sites
        return set()
