"""Prototypes from C++ symbols. Reads the part of the Itanium ABI's mangling that plain functions use."""

import re
from dataclasses import replace

from parity.init.prototypes import CParameter, CType, Prototype

INTEGERS = {
    "b": ("bool", 1),
    "c": ("char", 1),
    "a": ("int8_t", 1),
    "h": ("uint8_t", 1),
    "s": ("short", 2),
    "t": ("uint16_t", 2),
    "i": ("int", 4),
    "j": ("unsigned", 4),
    "l": ("long", 8),
    "m": ("size_t", 8),
    "x": ("long long", 8),
    "y": ("unsigned long long", 8),
}
BUILTINS = {
    "v": CType("void", "void"),
    "f": CType("float", "float", 4),
    "d": CType("float", "double", 8),
    **{code: CType("integer", name, size) for code, (name, size) in INTEGERS.items()},
}


class _Reader:
    def __init__(self, text: str) -> None:
        self.rest = text
        self.seen: list[CType] = []  # what S_, S0_, S1_ and so on stand for

    def take(self, pattern: str) -> str:
        taken = found[0] if (found := re.match(pattern, self.rest)) else ""
        self.rest = self.rest[len(taken) :]
        return taken

    def remember(self, c_type: CType) -> CType:
        self.seen.append(c_type)
        return c_type

    def identifier(self) -> CType:
        length = int(self.take(r"[0-9]+"))
        name, self.rest = self.rest[:length], self.rest[length:]
        return self.remember(CType("other", name))

    def name(self) -> CType:
        """Without its namespaces."""
        if code := self.take(r"S[0-9A-Z]*_"):
            return self.seen[int(code[1:-1], 36) + 1 if code[1:-1] else 0]
        if not self.take("N"):
            return self.identifier()
        last = self.name()
        while not self.take("E"):
            last = self.identifier()
        return last

    def type(self) -> CType:
        if self.take("[PR]"):
            return self.remember(CType("pointer", target=self.type()))
        if qualifiers := self.take("[rVK]+"):
            return self.remember(replace(self.type(), const="K" in qualifiers))
        return BUILTINS[code] if (code := self.take("[a-z]")) else self.name()


def demangle(symbol: str) -> Prototype | None:
    """None for a C symbol, and for templates, operators and the like."""
    if not symbol.startswith("_Z"):
        return None
    reader, types = _Reader(symbol[2:]), []
    try:
        name = reader.name().name
        reader.seen.pop()  # a function's own name is never referred to
        while reader.rest:
            types.append(reader.type())
    except (ValueError, LookupError, RecursionError):
        return None
    return Prototype(name, tuple(CParameter(c_type) for c_type in types if c_type.kind != "void")) if types else None
