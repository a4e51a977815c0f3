"""A C function's arguments, listed by role, so that nobody writes a shim."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from parity.errors import ParityError, nearest
from parity.native.call_table import MOST_ARGUMENTS, Argument
from parity.ops import OPS

WIDTHS = {"i32": "i", "u32": "i", "i64": "q", "u64": "q", "f32": "f", "f64": "d"}
MOST_FLOATS = 8
INTEGER = re.compile(r"[-+]?(0x[0-9a-f]{1,16}|0|[1-9][0-9]{0,19})", re.IGNORECASE)
REAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?", re.IGNORECASE)
CALL = re.compile(r"\s*([^\s(),]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
POINTER_ROLES = {"out", "scratch", "packed", *(it.role for op in OPS.values() for it in (*op.operands, *op.pieces))}
FLOAT_ROLES = {name for op in OPS.values() for name, it in op.settings.items() if isinstance(it.default, float)}


@dataclass(frozen=True)
class Parameter:
    value: str | int | float  # a role, or a literal
    kind: str  # as in a worker's signatures


@dataclass(frozen=True)
class Call:
    symbol: str
    parameters: tuple[Parameter, ...]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(parameter.value for parameter in self.parameters if isinstance(parameter.value, str))

    @property
    def kinds(self) -> str:
        return "".join(parameter.kind for parameter in self.parameters)

    def arguments(self, values: Mapping[str, Argument]) -> list[Argument]:
        return [values[it.value] if isinstance(it.value, str) else it.value for it in self.parameters]


def parse_width(width: str) -> str:
    if width not in WIDTHS:
        raise ParityError(f"unknown width {width!r}. {nearest(width, WIDTHS)}")
    return WIDTHS[width]


def _parameter(text: str, roles: Collection[str]) -> Parameter:
    word, _, width = (part.strip() for part in text.partition(":"))
    kind = parse_width(width or ("f32" if REAL.fullmatch(word) or word in FLOAT_ROLES else "i64"))
    if word in FLOAT_ROLES and word in roles:
        if kind not in "fd":
            raise ParityError(f"{word!r} is a float, and cannot be passed as {width}.")
        return Parameter(word, kind)
    if kind in "fd" and word not in FLOAT_ROLES:
        if not (REAL.fullmatch(word) or word.removeprefix("-").isdecimal()):
            raise ParityError(f"{word!r} cannot be passed as {width}; only a number can.")
        return Parameter(float(word), kind)
    if INTEGER.fullmatch(word):
        limit = 1 << (31 if kind == "i" else 63)
        if not -limit <= int(word, 0) < 2 * limit:
            raise ParityError(f"{word} does not fit in {width or 'i64'}.")
        return Parameter((int(word, 0) + limit) % (2 * limit) - limit, kind)
    if REAL.fullmatch(word):
        raise ParityError(f"{word} is a float, and cannot be passed as {width}.")
    if word.lower() in ("null", "nullptr"):
        return Parameter(0, "q")
    if word not in roles:
        raise ParityError(f"unknown role {word!r}. {nearest(word, [*roles, 'null'])}")
    if word in POINTER_ROLES and kind != "q":
        raise ParityError(f"{word!r} is a pointer, which takes no width.")
    return Parameter(word, kind)


def parse_arguments(symbol: str, text: str, roles: Collection[str]) -> Call:
    words = text.strip().removesuffix(",").split(",") if text.strip() else []
    if len(words) > MOST_ARGUMENTS:
        raise ParityError(f"{len(words)} arguments are more than the limit of {MOST_ARGUMENTS}.")
    call = Call(symbol, tuple(_parameter(word, roles) for word in words))
    if sum(kind in "fd" for kind in call.kinds) > MOST_FLOATS:
        raise ParityError(f"more than {MOST_FLOATS} float arguments are not supported.")
    return call


def parse_call(text: str, roles: Collection[str]) -> Call:
    """`symbol` or `symbol(arguments)`."""
    if not (found := CALL.fullmatch(text)):
        raise ParityError(f"{text!r} is not a call. Write it as name(argument, ...).")
    return parse_arguments(found[1], found[2] or "", roles)
