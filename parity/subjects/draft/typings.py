"""The types that a function may work on, by its name and by what its pointers point to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from parity.errors import ParityError
from parity.formats import F32, Activation, Format, Plain, by_name
from parity.ops.base import Op
from parity.subjects.draft.choices import pointed_format
from parity.subjects.draft.entry import Export
from parity.subjects.draft.search import HINTED, NAMED, OPEN, UNLIKELY
from parity.subjects.manifest import type_keys


@dataclass(frozen=True)
class Typing:
    op: Op
    x: Format | None
    cost: float
    guesses: tuple[str, ...] = ()

    @property
    def keys(self) -> dict[str, Any]:
        op, formats = self.op, (self.op.format, self.x)
        keys = {key: fmt.name for key, fmt in zip(type_keys(type(op)), formats, strict=False) if fmt}
        return keys | ({op.second_key: op.second_format.name} if op.second_key and op.second_format else {})


def _stated(export: Export) -> list[Format]:
    """In its name, and then in its pointers' types. A float pointer may be any buffer, so it states nothing."""
    parameters = export.prototype.parameters if export.prototype else ()
    named = [fmt for fmt, bare in zip(export.name.types, export.name.bare, strict=True) if not bare]
    return named + [fmt for it in parameters if (fmt := pointed_format(it)) and fmt is not F32 and fmt not in named]


def _own_formats(export: Export, op: type[Op]) -> Iterator[tuple[Format, float, tuple[str, ...]]]:
    stated = [fmt for fmt in _stated(export) if fmt is not F32]
    short = next(filter(None, export.name.bare), None)
    if op.x_formats and short not in (None, "q8") and all(isinstance(fmt, Activation | Plain) for fmt in stated):
        stated = []  # as in dot_q4_q8_0, where only x has its whole name
    if stated:
        if len(set(stated)) > 1 and not (op.x_formats or op.second_key):
            raise ParityError("it has two types, and neither is F32")
        # The weights have the type that is least like an activation's.
        ranks = [(isinstance(fmt, Plain), not fmt.dot_type, isinstance(fmt, Activation)) for fmt in stated]
        yield stated[ranks.index(min(ranks)) if op.x_formats else 0], NAMED, ()
        return
    for fmt in op.formats:
        if short and fmt.name.lower().startswith(short):
            yield fmt, HINTED + (fmt not in export.name.types) / 2, (f"{short} is {fmt}",)
        elif not short and fmt is F32:
            yield fmt, NAMED if F32 in export.name.types else HINTED, ()
        elif not short:
            yield fmt, OPEN + (not isinstance(fmt, Activation)) / 4, (f"{op.format_key} is {fmt}",)


def _x_formats(export: Export, op: type[Op], w: Format) -> Iterator[tuple[Format, float, tuple[str, ...]]]:
    others, usual = _stated(export), by_name(w.dot_type or w.name)
    if w in others:
        others.remove(w)
    if stated := [fmt for fmt in others if fmt is not F32]:
        yield stated[0], NAMED, ()
        return
    pointed = list(map(pointed_format, export.prototype.parameters if export.prototype else ()))
    for x in op.x_formats:
        if x is F32:  # in the name, that may be the output's type
            yield x, NAMED if others or x is w else OPEN + 0.25, ()
        elif x is usual or x is w:
            is_sure = x is usual and isinstance(x, Activation)
            is_typed = pointed.count(x) > (x is w)
            yield x, NAMED if is_sure or is_typed else OPEN, () if is_typed else (f"x is {x}",)
        elif isinstance(x, Activation) == isinstance(usual, Activation) and w is not F32:
            yield x, UNLIKELY, (f"x is {x}",)


def typings(export: Export, op: type[Op]) -> Iterator[Typing]:
    if not op.format_key:
        if {*export.name.types, *_stated(export)} - {F32}:
            raise ParityError(f"[{op.name}] is only for F32")
        yield Typing(op(), None, NAMED)
        return
    for fmt, cost, guesses in _own_formats(export, op):
        if fmt not in op.formats:
            raise ParityError(f"llama.cpp has no {op(fmt)} to compare with")
        if op.x_formats:
            yield from (
                Typing(op(fmt), x, cost + more, guesses + also) for x, more, also in _x_formats(export, op, fmt)
            )
        else:
            second = next((it for it in _stated(export) if op.second_key and it not in (fmt, F32)), None)
            yield Typing(op(fmt, second), None, cost, guesses)
