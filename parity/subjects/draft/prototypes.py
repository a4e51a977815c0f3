"""C prototypes of a library's exports, from its DWARF debug info."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from elftools.dwarf.compileunit import CompileUnit
from elftools.dwarf.die import DIE
from elftools.elf.elffile import ELFFile

FLOAT_ENCODING = 4  # DW_ATE_float
TRANSPARENT = ("DW_TAG_restrict_type", "DW_TAG_volatile_type", "DW_TAG_atomic_type")
POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type")


@dataclass(frozen=True)
class CType:
    kind: Literal["void", "integer", "float", "pointer", "other"]
    name: str = ""
    size: int = 0  # in bytes; 0 if unknown
    const: bool = False
    target: "CType | None" = None  # of a pointer

    def __str__(self) -> str:
        return self.name or f"{self.target}*" if self.target else "const " * self.const + self.name


@dataclass(frozen=True)
class CParameter:
    type: CType
    name: str = ""

    def __str__(self) -> str:
        return f"{self.type} {self.name}".strip()


@dataclass(frozen=True)
class Prototype:
    name: str
    parameters: tuple[CParameter, ...]
    returns: CType | None = None  # a mangled name does not say

    def __str__(self) -> str:
        return f"{self.returns or ''} {self.name}({', '.join(map(str, self.parameters))})".strip()


def _attribute(die: DIE, name: str) -> Any:
    """A C++ definition leaves most to its declaration, and a copy of an inlined function to the original."""
    return owner.attributes[name].value if (owner := _owner(die, name)) else None


def _owner(die: DIE, name: str) -> DIE | None:
    if name in die.attributes:
        return die
    links = (link for link in ("DW_AT_specification", "DW_AT_abstract_origin") if link in die.attributes)
    return next((_owner(die.get_DIE_from_attribute(link), name) for link in links), None)


def _text(die: DIE, name: str = "DW_AT_name") -> str:
    return bytes(_attribute(die, name) or b"").decode(errors="replace")


def _type_of(user: DIE) -> CType:
    if not (owner := _owner(user, "DW_AT_type")):
        return CType("void", "void")
    die = owner.get_DIE_from_attribute("DW_AT_type")
    name, size = _text(die), _attribute(die, "DW_AT_byte_size") or 0
    if die.tag in TRANSPARENT:
        return _type_of(die)
    if die.tag == "DW_TAG_const_type":
        return replace(_type_of(die), const=True)
    if die.tag == "DW_TAG_typedef":
        return replace(_type_of(die), name=name)
    if die.tag in POINTERS:
        target = _type_of(die)
        is_const = target.const or name.startswith(("*const ", "[*]const "))  # Rust and Zig say it only here
        return CType("pointer", name, target=replace(target, const=is_const))
    if die.tag in ("DW_TAG_base_type", "DW_TAG_enumeration_type"):
        return CType("float" if _attribute(die, "DW_AT_encoding") == FLOAT_ENCODING else "integer", name, size)
    return CType("other", name or "?", size)


def _definitions(scope: DIE) -> Iterator[DIE]:
    for die in scope.iter_children():
        if die.tag == "DW_TAG_namespace":
            yield from _definitions(die)
        elif die.tag == "DW_TAG_subprogram" and "DW_AT_declaration" not in die.attributes:
            yield die


def _units(elf: Any, symbols: Collection[str]) -> Iterator[CompileUnit]:
    """Without those known to hold none of the symbols: Rust links in megabytes that describe its own library."""
    dwarf = elf.get_dwarf_info(follow_links=False)
    ranges = dwarf.get_aranges()
    addresses = (it["st_value"] for it in elf.get_section_by_name(".dynsym").iter_symbols() if it.name in symbols)
    barren = {it.info_offset for it in ranges.entries} - set(map(ranges.cu_offset_at_addr, addresses)) if ranges else ()
    return (unit for unit in dwarf.iter_CUs() if unit.cu_offset not in barren)


def read_prototypes(path: Path, symbols: Collection[str]) -> dict[str, Prototype]:
    found: dict[str, Prototype] = {}
    # Debug info only improves the guesses, and pyelftools raises many kinds of error on forms that it does not know.
    with path.open("rb") as file, suppress(Exception):
        for unit in _units(ELFFile(file), symbols):
            for die in _definitions(unit.get_top_DIE()):
                symbol = _text(die, "DW_AT_linkage_name") or _text(die)
                # With -g1, and in assembly, a function has a name and nothing else.
                is_described = _owner(die, "DW_AT_prototyped") or _owner(die, "DW_AT_type")
                if symbol in symbols and symbol not in found and _attribute(die, "DW_AT_external"):
                    formals = (it for it in die.iter_children() if it.tag == "DW_TAG_formal_parameter")
                    parameters = tuple(CParameter(_type_of(it), _text(it)) for it in formals)
                    if parameters or is_described:
                        found[symbol] = Prototype(_text(die), parameters, _type_of(die))
            if len(found) == len(symbols):
                break
    return found
