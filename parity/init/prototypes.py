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
POINTER_BYTES, MOST_FIELDS = 8, 24
TRANSPARENT = ("DW_TAG_restrict_type", "DW_TAG_volatile_type", "DW_TAG_atomic_type")
POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type")


@dataclass(frozen=True)
class CType:
    kind: Literal["void", "integer", "float", "pointer", "other"]
    name: str = ""
    size: int = 0  # in bytes; 0 if unknown
    const: bool = False
    target: "CType | None" = None  # of a pointer
    fields: "tuple[CParameter, ...]" = ()  # of a struct that an argument points to, if they are all scalars

    def __str__(self) -> str:
        if self.target:
            return self.name or f"{self.target}*"
        return ("const " if self.const else "") + self.name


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
    structs: tuple[range, ...] = ()  # the places of parameters that are really fields of one

    def __str__(self) -> str:
        return f"{self.returns or ''} {self.name}({', '.join(map(str, self.parameters))})".strip()

    @property
    def flattened(self) -> "Prototype":
        """With the fields of each struct of arguments in its place."""
        parameters: list[CParameter] = []
        structs = []
        for parameter in self.parameters:
            if fields := parameter.type.target.fields if parameter.type.target else ():
                structs.append(range(len(parameters), len(parameters) + len(fields)))
            parameters += fields or [parameter]
        return replace(self, parameters=tuple(parameters), structs=tuple(structs))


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


def _children(parent: DIE) -> Iterator[DIE]:
    """pyelftools follows a damaged link to an earlier sibling for ever, also where it only skips a subtree."""
    last = parent.offset
    for child in parent.iter_children():
        if child.offset <= last:
            raise ValueError("a sibling lies before the entry that links to it")
        last = child.offset
        yield child
        if "DW_AT_sibling" not in child.attributes:
            for _ in _children(child):
                pass


def _fields(struct: DIE) -> tuple[CParameter, ...]:
    """None unless each lies where a manifest's `&{...}` would put it."""
    fields, end = [], 0
    for member in (member for member in _children(struct) if member.tag in ("DW_TAG_member", "DW_TAG_inheritance")):
        field = CParameter(_type_of(member), _text(member))
        size = POINTER_BYTES if field.type.kind == "pointer" else field.type.size
        is_scalar = field.type.kind != "other" and size and not _attribute(member, "DW_AT_bit_size")
        if not is_scalar or _attribute(member, "DW_AT_data_member_location") != end + -end % size:
            return ()
        fields.append(field)
        end += -end % size + size
    return tuple(fields) if len(fields) <= MOST_FIELDS else ()


def _type_of(user: DIE, depth: int = 0) -> CType:
    """Each pointer takes one from `depth`, and a struct's fields are read where that is 1."""
    if not (owner := _owner(user, "DW_AT_type")):
        return CType("void", "void")
    die = owner.get_DIE_from_attribute("DW_AT_type")
    name, size = _text(die), _attribute(die, "DW_AT_byte_size")
    size = size if isinstance(size, int) else 0  # it may be an expression, or damaged
    if die.tag in TRANSPARENT:
        return _type_of(die, depth)
    if die.tag == "DW_TAG_const_type":
        return replace(_type_of(die, depth), const=True)
    if die.tag == "DW_TAG_typedef":
        return replace(_type_of(die, depth), name=name)
    if die.tag in POINTERS:
        target = _type_of(die, depth - 1)
        is_const = target.const or name.startswith(("*const ", "[*]const "))  # Rust and Zig say it only here
        return CType("pointer", name, target=replace(target, const=is_const))
    if die.tag in ("DW_TAG_base_type", "DW_TAG_enumeration_type"):
        return CType("float" if _attribute(die, "DW_AT_encoding") == FLOAT_ENCODING else "integer", name, size)
    is_read = depth == 1 and die.tag == "DW_TAG_structure_type"
    return CType("other", name or "?", size, fields=_fields(die) if is_read else ())


def _definitions(scope: DIE) -> Iterator[DIE]:
    for die in _children(scope):
        if die.tag == "DW_TAG_namespace":
            yield from _definitions(die)
        elif die.tag == "DW_TAG_subprogram" and "DW_AT_declaration" not in die.attributes:
            yield die


def _units(elf: Any, symbols: Collection[str]) -> Iterator[CompileUnit]:
    """Without those known to hold none of the symbols: Rust links in megabytes that describe its own library."""
    dwarf = elf.get_dwarf_info(follow_links=False)
    ranges = dwarf.get_aranges()
    addresses = (
        symbol["st_value"] for symbol in elf.get_section_by_name(".dynsym").iter_symbols() if symbol.name in symbols
    )
    barren = (
        {entry.info_offset for entry in ranges.entries} - set(map(ranges.cu_offset_at_addr, addresses))
        if ranges
        else ()
    )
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
                    formals = (child for child in _children(die) if child.tag == "DW_TAG_formal_parameter")
                    parameters = tuple(CParameter(_type_of(formal, depth=2), _text(formal)) for formal in formals)
                    if parameters or is_described:
                        found[symbol] = Prototype(_text(die), parameters, _type_of(die))
            if len(found) == len(symbols):
                break
    return found
