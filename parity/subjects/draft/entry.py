"""One line of a draft, and the guesses at its types."""

from dataclasses import dataclass, field

from parity.errors import ParityError
from parity.formats import F32, Activation, Format, Plain, by_name
from parity.subjects.draft.names import Name
from parity.subjects.draft.prototypes import CParameter, Prototype
from parity.subjects.draft.roles import pointed_format


@dataclass(frozen=True)
class Export:
    symbol: str
    name: Name
    prototype: Prototype | None

    @property
    def declaration(self) -> str | None:
        return str(self.prototype) if self.prototype else None

    @property
    def title(self) -> str:
        return self.prototype.name if self.prototype else self.symbol


@dataclass
class Entry:
    name: str  # the symbol, unless `keys` has that
    section: str
    prototype: str | None
    keys: dict[str, str] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)


def formats_of(export: Export, entry: Entry) -> list[Format]:
    """Those that its pointers' types give, and then those in its name."""
    parameters = export.prototype.parameters if export.prototype else ()
    typed = [fmt for it in parameters if (fmt := pointed_format(it)) and fmt is not F32]
    named = list(zip(export.name.types, export.name.bare, strict=True))
    if short := next((f"{bare} is {fmt}" for fmt, bare in named[:1] if bare and not typed), None):
        entry.guesses.append(short)
    return [*(fmt for fmt, bare in named if not bare), *typed, *(fmt for fmt, bare in named if bare)]


def paired_formats(export: Export, entry: Entry, inputs: list[CParameter]) -> tuple[Format, Format]:
    """Of weights and of x, for an op that has both."""
    formats = formats_of(export, entry)
    if not formats:
        raise ParityError(f"it looks like a {entry.section}, but names no weight type")
    # The weights have the type that is least like an activation's.
    w = min(
        formats, key=lambda fmt: (fmt is F32, isinstance(fmt, Plain), not fmt.dot_type, isinstance(fmt, Activation))
    )
    usual = by_name(w.dot_type or w.name)
    others = [usual if bare == "q8" else fmt for fmt, bare in zip(export.name.types, export.name.bare, strict=True)]
    if w in others:
        others.remove(w)
    pointed = [pointed_format(it, (w, usual)) for it in inputs]
    if typed := [fmt for fmt in pointed if fmt and (fmt is not w or pointed == [w, w])]:
        return w, typed[0]
    if inputs and usual is not F32:  # neither points to floats, so an f32 in the name is the output's
        others = [fmt for fmt in others if fmt is not F32]
    if others:
        return w, min(others, key=lambda fmt: fmt is F32)
    x = w if isinstance(w, Plain) and not export.prototype else usual
    entry.guesses.append(f"x is {x}" + ", not F32" * (x is not F32))
    return w, x
