"""The types that a function may work on, by its name and by what its pointers point to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from parity.errors import ParityError
from parity.formats import F16, F32, I32, I64, Activation, Format, Plain, by_name
from parity.init.entry import Export
from parity.init.pointers import NARROW, may_hold, pointed_format
from parity.init.prototypes import CParameter
from parity.ops.base import CSignature, Op, Operand
from parity.subjects.manifest import type_keys
from parity.subjects.role_search import HINTED, NAMED, OPEN, UNLIKELY


@dataclass(frozen=True)
class Typing:
    op: Op
    x: Format | None
    cost: float
    guesses: tuple[str, ...] = ()
    narrow: Format | None = None  # of the float buffers that have 16 bits

    def held_as(self, parameter: CParameter, operand: Operand) -> Format | None:
        """The type in which this pointer would hold the operand."""
        own, target = self.op.format_of(operand, self.x), parameter.type.target
        formats: list[Format | None] = [own]
        if operand.is_index:
            formats += [I32, I64]
        elif operand.format is F32 and not (operand.role == "x" and self.x):
            is_open = (
                target and not target.size and not CSignature.of(self.op).format_key
            )  # so the name's type is that of a void*
            formats = [self.narrow, own] if is_open else [own, self.narrow, pointed_format(parameter)]
        return next(
            (fmt for fmt in formats if fmt in (own, I32, I64, *NARROW) and fmt and may_hold(parameter, fmt)), None
        )

    @property
    def keys(self) -> dict[str, Any]:
        op, formats = self.op, (self.op.format, self.x)
        keys = {key: fmt.name for key, fmt in zip(type_keys(type(op)), formats, strict=False) if fmt}
        c_signature = CSignature.of(op)
        return keys | (
            {c_signature.second_key: op.second_format.name} if c_signature.second_key and op.second_format else {}
        )


def _stated(export: Export) -> list[Format]:
    """In its name, and then in its pointers' types. A float pointer may be any buffer, so it states nothing."""
    parameters = export.prototype.flattened.parameters if export.prototype else ()
    named = [fmt for fmt, bare in zip(export.name.types, export.name.bare, strict=True) if not bare]
    return named + [
        fmt for parameter in parameters if (fmt := pointed_format(parameter)) and fmt is not F32 and fmt not in named
    ]


def _own_formats(export: Export, op: type[Op]) -> Iterator[tuple[Format, float, tuple[str, ...]]]:
    stated = [fmt for fmt in _stated(export) if fmt is not F32]
    short = next(filter(None, export.name.bare), None)
    c_signature = CSignature.of(op)
    if (
        c_signature.x_formats
        and short not in (None, "q8")
        and all(isinstance(fmt, Activation | Plain) for fmt in stated)
    ):
        stated = []  # as in dot_q4_q8_0, where only x has its whole name
    if stated:
        if not (c_signature.x_formats or c_signature.second_key):  # beside blocks, a narrow type is that of the floats
            stated = [fmt for fmt in stated if fmt not in NARROW] or stated
        if len(set(stated)) > 1 and not (c_signature.x_formats or c_signature.second_key):
            raise ParityError("it has two types, and neither is F32")
        # The weights have the type that is least like an activation's.
        ranks = [(isinstance(fmt, Plain), not fmt.dot_type, isinstance(fmt, Activation)) for fmt in stated]
        yield stated[ranks.index(min(ranks)) if c_signature.x_formats else 0], NAMED, ()
        return
    for fmt in op.formats:
        if short and fmt.name.lower().startswith(short):
            yield fmt, HINTED + (fmt not in export.name.types) / 2, (f"{short} is {fmt}",)
        elif not short and fmt is F32:
            yield fmt, NAMED if F32 in export.name.types else HINTED, ()
        elif not short:
            yield fmt, OPEN + (not isinstance(fmt, Activation)) / 4, (f"{c_signature.format_key} is {fmt}",)


def _x_formats(export: Export, op: type[Op], w: Format) -> Iterator[tuple[Format, float, tuple[str, ...]]]:
    others, usual = _stated(export), by_name(w.dot_type or w.name)
    if w in others:
        others.remove(w)
    if stated := [fmt for fmt in others if fmt is not F32]:
        yield stated[0], NAMED, ()
        return
    pointed = list(map(pointed_format, export.prototype.parameters if export.prototype else ()))
    for x in CSignature.of(op).x_formats:
        if x is F32:  # in the name, that may be the output's type
            yield x, NAMED if others or x is w else OPEN + 0.25, ()
        elif x is usual or x is w:
            is_sure = x is usual and isinstance(x, Activation)
            is_typed = pointed.count(x) > (x is w)
            yield x, NAMED if is_sure or is_typed else OPEN, () if is_typed else (f"x is {x}",)
        elif isinstance(x, Activation) == isinstance(usual, Activation) and w is not F32:
            yield x, UNLIKELY, (f"x is {x}",)


def _op_typings(export: Export, op: type[Op]) -> Iterator[Typing]:
    c_signature = CSignature.of(op)
    if not c_signature.format_key:
        if {*export.name.types, *_stated(export)} - {F32, *NARROW}:
            raise ParityError(f"[{op.name}] is only for floats")
        yield Typing(op(), None, NAMED)
        return
    for fmt, cost, guesses in _own_formats(export, op):
        if fmt not in op.formats:
            raise ParityError(f"llama.cpp has no {op(fmt)} to compare with")
        if c_signature.x_formats:
            yield from (
                Typing(op(fmt), x, cost + more, guesses + also) for x, more, also in _x_formats(export, op, fmt)
            )
        else:
            second = next(
                (stated for stated in _stated(export) if c_signature.second_key and stated not in (fmt, F32)), None
            )
            yield Typing(op(fmt, second), None, cost, guesses)


def typings(export: Export, op: type[Op]) -> Iterator[Typing]:
    stated = next((fmt for fmt in _stated(export) if fmt in NARROW), None)
    pointed = (
        parameter.type.target for parameter in (export.prototype.flattened.parameters if export.prototype else ())
    )
    has_16_bits = any(fmt and fmt.size == F16.block_bytes for fmt in pointed)
    for typing in _op_typings(export, op):
        if stated or typing.op.format in NARROW or not has_16_bits:
            yield replace(typing, narrow=stated or (typing.op.format if typing.op.format in NARROW else None))
            continue
        for fmt in NARROW:
            yield replace(
                typing,
                narrow=fmt,
                cost=typing.cost + UNLIKELY,
                guesses=(*typing.guesses, f"its 16-bit floats are {fmt}"),
            )
