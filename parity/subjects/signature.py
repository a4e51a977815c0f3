"""A C function's arguments, listed by role, so that nobody writes a shim."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError, nearest, unsupported
from parity.native.call_table import MOST_ARGUMENTS, Argument
from parity.ops import OPS
from parity.ops.base import Op

# Each one's kind in a worker's signatures. A narrow integer fills its register, extended as its callee may assume.
WIDTHS = {"i32": "i", "u32": "i", "i64": "q", "u64": "q", "f32": "f", "f64": "d"}
WIDTHS |= dict.fromkeys(("bool", "i8", "u8", "i16", "u16"), "i")
MOST_FLOATS, MAX_STRUCT_DEPTH = 8, 8
INTEGER = re.compile(r"[-+]?(0x[0-9a-f]{1,16}|0|[1-9][0-9]{0,19})", re.IGNORECASE)
REAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?", re.IGNORECASE)
CALL = re.compile(r"\s*([^\s(),]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
STRUCT = re.compile(r"(&?)\s*\{(.*)\}", re.DOTALL)
POINTER_ROLES = {
    "out",
    "scratch",
    "packed",
    *(operand.role for op in OPS.values() for operand in (*op.operands, *op.pieces)),
}
FLOAT_ROLES = {
    name for op in OPS.values() for name, setting in op.settings.items() if isinstance(setting.default, float)
}

Put = Callable[[Array], int]  # copies into the callee's memory, and gives the address


class Vocabulary(NamedTuple):
    """The roles that a call may name."""

    roles: Collection[str]
    pointers: Collection[str]
    floats: Collection[str]

    @classmethod
    def of(cls, roles: Collection[str], op: type[Op] | None) -> Self:
        """The vocabulary of these roles in one op, or in any. One op's setting may have the name of another's
        buffer."""
        if op is None:
            return cls(roles, POINTER_ROLES, FLOAT_ROLES)
        pointers = {"out", "scratch", "packed", *(operand.role for operand in (*op.operands, *op.pieces))}
        integers = {
            *op.axes,
            *op.sizes,
            *(name for name, setting in op.settings.items() if isinstance(setting.default, int)),
        }
        return cls(roles, pointers, FLOAT_ROLES - pointers - integers)


def dtype_of(width: str) -> np.dtype[Any]:
    return np.dtype(bool if width == "bool" else f"{width[0]}{int(width[1:]) // 8}")


def largest_of(width: str) -> int:
    return 1 if width == "bool" else int(np.iinfo(dtype_of(width)).max)


@dataclass(frozen=True)
class Parameter:
    value: "str | int | float | Struct"  # a role, a literal, or a struct
    kind: str  # as in a worker's signatures
    width: str = "i64"
    also: tuple[str, ...] = ()  # the other roles that it stands for, which must then have its value
    is_pointer: bool = False  # to one of the buffers

    def renamed(self, names: Mapping[str, str]) -> Self:
        if isinstance(self.value, Struct):
            return replace(
                self, value=replace(self.value, fields=tuple(field.renamed(names) for field in self.value.fields))
            )
        return replace(self, value=names.get(str(self.value), self.value))

    @property
    def leaves(self) -> Iterator["Parameter"]:
        if isinstance(self.value, Struct):
            yield from (leaf for field in self.value.fields for leaf in field.leaves)
        else:
            yield self

    @property
    def dtype(self) -> np.dtype[Any]:
        """The parameter's type as a field of a struct."""
        return self.value.dtype if isinstance(self.value, Struct) and self.value.is_member else dtype_of(self.width)

    def argument(self, values: Mapping[str, Argument], put: Put | None = None) -> Argument:
        if not isinstance(self.value, Struct):
            return values[self.value] if isinstance(self.value, str) else self.value
        assert put
        # Each call gets a struct of its own, so loops and threads need nothing more.
        fields = [np.asarray(field.argument(values, put)) for field in self.value.fields]
        records = np.zeros(np.broadcast_shapes(*(column.shape for column in fields)), self.value.dtype)
        for place, column in enumerate(fields):
            records[f"f{place}"] = column
        if self.value.is_member:
            return records
        first = put(records.reshape(-1))
        return first + records.itemsize * np.arange(records.size).reshape(records.shape) if records.ndim else first


@dataclass(frozen=True)
class Struct:
    fields: tuple[Parameter, ...]
    is_member: bool = False  # it lies inside another; any other is passed by its address

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(f"f{place}", field.dtype) for place, field in enumerate(self.fields)], align=True)


@dataclass(frozen=True)
class Call:
    symbol: str
    parameters: tuple[Parameter, ...]

    @cached_property
    def leaves(self) -> list[Parameter]:
        """The parameters, with each struct replaced by its fields."""
        return [leaf for parameter in self.parameters for leaf in parameter.leaves]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(
            role for leaf in self.leaves if isinstance(leaf.value, str) for role in (leaf.value, *leaf.also)
        )

    @cached_property
    def narrow_integers(self) -> list[tuple[str, str]]:
        """The role and the width of each integer argument of under 32 bits."""
        narrow = (leaf for leaf in self.leaves if leaf.width in ("bool", "i8", "u8", "i16", "u16"))
        return [(leaf.value, leaf.width) for leaf in narrow if isinstance(leaf.value, str)]

    @property
    def kinds(self) -> str:
        return "".join(parameter.kind for parameter in self.parameters)

    def arguments(self, values: Mapping[str, Argument], put: Put | None = None) -> list[Argument]:
        return [parameter.argument(values, put) for parameter in self.parameters]


def parse_width(width: str) -> str:
    if width not in WIDTHS:
        raise ParityError(f"unknown width {width!r}. {nearest(width, WIDTHS)}")
    return WIDTHS[width]


def _integer(word: str, width: str) -> int:
    """The value of an integer literal at this width. It may be written in either sign, and wraps as C converts it."""
    value, dtype = int(word, 0), dtype_of(width)
    half = 1 << (8 * dtype.itemsize - 1)
    if not (value in (0, 1) if width == "bool" else -half <= value < 2 * half):
        raise ParityError(f"{word} does not fit in {width}.")
    return value % (2 * half) if width in ("u8", "u16") else (value + half) % (2 * half) - half


def _known_role(word: str, roles: Collection[str]) -> str:
    if word not in roles:
        alike = [role for role in roles if ("." in role) == ("." in word)]
        raise ParityError(unsupported("role", word, [*alike, "null"]))
    return word


def _scalar(text: str, known: Vocabulary, is_field: bool) -> Parameter:
    word, _, stated = (part.strip() for part in text.partition(":"))
    if word.lower() in ("true", "false"):
        word, stated = str(int(word.lower() == "true")), stated or "bool"
    width = stated or ("f32" if REAL.fullmatch(word) or word in known.floats else "i64")
    kind = parse_width(width)
    if word in known.floats and word in known.roles:
        if kind not in "fd":
            raise ParityError(f"{word!r} is a float, and cannot be passed as {width}.")
        return Parameter(word, kind, width)
    if kind in "fd" and word not in known.floats:
        if not (REAL.fullmatch(word) or word.removeprefix("-").isdecimal()):
            raise ParityError(f"{word!r} cannot be passed as {width}; only a number can.")
        return Parameter(float(word), kind, width)
    if REAL.fullmatch(word):
        raise ParityError(f"{word} is a float, and cannot be passed as {width}.")
    if word.lower() in ("null", "nullptr"):
        return Parameter(0, "q")
    if INTEGER.fullmatch(word):
        parameter = Parameter(_integer(word, width), kind, width)
    else:
        first, *others = (_known_role(role.strip(), known.roles) for role in word.split("="))
        parameter = Parameter(first, kind, width, tuple(others), first in known.pointers)
    if word in known.pointers and kind != "q":
        raise ParityError(f"{word!r} is a pointer, which takes no width.")
    if is_field and not stated and word not in known.pointers:
        raise ParityError(f"in a struct, an integer's width decides the layout. Write {word}:i32 or {word}:i64.")
    return parameter


def _words(text: str) -> list[str]:
    """Splits a list of arguments at the commas that are outside all braces."""
    text, words, depth, start = text.strip().removesuffix(","), list[str](), 0, 0
    for mark in re.finditer("[{},]", text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if not 0 <= depth <= MAX_STRUCT_DEPTH:
            break
        if mark[0] == "," and not depth:
            words, start = [*words, text[start : mark.start()]], mark.end()
    if depth:
        raise ParityError(f"braces must pair up, at most {MAX_STRUCT_DEPTH} deep.")
    return [*words, text[start:]] if text else []


def _parameter(text: str, known: Vocabulary, is_field: bool = False) -> Parameter:
    if not (found := STRUCT.fullmatch(text.strip())):
        return _scalar(text, known, is_field)
    if not (found[1] or is_field):
        raise ParityError("a struct by value is not supported. For a pointer to one, write &{...}.")
    if not (fields := tuple(_parameter(word, known, is_field=True) for word in _words(found[2]))):
        raise ParityError("a struct needs a field.")
    return Parameter(Struct(fields, is_member=not found[1]), "q")


def parse_arguments(symbol: str, text: str, roles: Collection[str], op: type[Op] | None = None) -> Call:
    words = _words(text)
    if len(words) > MOST_ARGUMENTS:
        raise ParityError(f"{len(words)} arguments are more than the limit of {MOST_ARGUMENTS}.")
    call = Call(symbol, tuple(_parameter(word, Vocabulary.of(roles, op)) for word in words))
    if sum(kind in "fd" for kind in call.kinds) > MOST_FLOATS:
        raise ParityError(f"more than {MOST_FLOATS} float arguments are not supported.")
    return call


def parse_call(text: str, roles: Collection[str], op: type[Op] | None = None) -> Call:
    """Parses `symbol` or `symbol(arguments)`, whose arguments may name `roles`."""
    if not (found := CALL.fullmatch(text)):
        raise ParityError(f"{text!r} is not a call. Write it as name(argument, ...).")
    return parse_arguments(found[1], found[2] or "", roles, op)
