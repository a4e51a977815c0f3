"""Turns each export that looks like a kernel into a line of a manifest."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from parity.errors import ParityError
from parity.formats import F32
from parity.native.elf import read_elf
from parity.ops import OPS
from parity.ops.base import Op, Spelling
from parity.subjects.draft.entry import Entry, Export, formats_of, paired_formats
from parity.subjects.draft.mangled import demangle
from parity.subjects.draft.names import OP_KINDS, Name
from parity.subjects.draft.prototypes import Prototype, read_prototypes
from parity.subjects.draft.roles import (
    Assignment,
    assign_helper,
    assign_operands,
    assign_pair,
    paired_inputs,
    pointed_format,
)
from parity.subjects.kernel import roles_of
from parity.subjects.manifest import QUERY_ROLES, parse_kernel, type_keys
from parity.subjects.signature import parse_call

# For each key that names a helper: the kind of its name, and its usual arguments.
HELPERS = {
    "scratch": ("scratch_size", ("tokens", "k")),
    "pack": ("pack", ("w", "packed", "rows", "k")),
    "packed_size": ("packed_size", ("rows", "k")),
}


@dataclass(frozen=True)
class Unplaced:
    symbol: str
    prototype: str | None
    why: str


@dataclass(frozen=True)
class Draft:
    builds: dict[str, str]
    init: list[str]
    kernels: list[Entry]
    unplaced: list[Unplaced]


class Drafter:
    def __init__(self, exports: list[Export]) -> None:
        self.exports, self.symbols = exports, {it.symbol for it in exports}
        self.titles = Counter(it.title for it in exports)  # C++ may overload one
        self.is_ggml = any(it.symbol.startswith("ggml_") for it in exports)

    def helper(self, key: str, user: Export) -> Export | None:
        """Of the functions that could serve a kernel, the one whose name is most like its own."""
        fitting = (
            it for it in self.exports if it.name.kind == HELPERS[key][0] and set(it.name.types) <= set(user.name.types)
        )
        return max(
            fitting,
            key=lambda it: (it.name.types[:1] == user.name.types[:1], it.name.likeness(user.name)),
            default=None,
        )

    def _add_helper(self, entry: Entry, key: str, user: Export) -> None:
        if not (helper := self.helper(key, user)):
            raise ParityError(f"no export looks like the `{key}` function that it needs")
        args = ", ".join(usual := HELPERS[key][1])
        if helper.prototype:
            assignment = Assignment(helper.prototype, OPS[entry.section], (*QUERY_ROLES, *usual))
            assign_helper(assignment, ("tokens", "rows", "k") if len(assignment.open("integer")) > 2 else usual[-2:])
            args, _ = assignment.finish()
        entry.keys[key] = f"{helper.symbol}({args})"
        entry.guesses.append(key)

    def _op(self, export: Export) -> tuple[type[Op], Spelling]:
        kind, prototype = export.name.kind, export.prototype
        if kind in HELPERS:  # a function that packs may pack floats into blocks, or blocks for a kernel
            takes_floats = prototype and F32 in map(pointed_format, prototype.parameters)
            kind = kind if takes_floats or not (prototype or self.helper("packed_size", export)) else None
        converts_one_value = not prototype and f"{export.symbol}_row" in self.symbols
        if kind not in OP_KINDS or converts_one_value:
            raise ParityError("")
        if export.name.has("[0-9]+x[0-9]+") and self.is_ggml:
            raise ParityError("it works on ggml's interleaved blocks")
        op, spelling = OP_KINDS[kind]
        if self.is_ggml and not prototype and not any(op().ggml_functions("vec_dot")):  # there it builds a graph
            raise ParityError("")
        return op, spelling

    def _usual_args(self, export: Export, spelling: Spelling) -> tuple[str, list[str]]:
        name = Name.of(f"ggml_{export.title}") if self.is_ggml else export.name
        as_in_ggml = next((args for pattern, args in spelling.in_ggml.items() if name.has(pattern)), None)
        return (as_in_ggml, ["args, as in ggml"]) if as_in_ggml else (spelling.args, ["args"])

    def _add_type(self, entry: Entry, export: Export, op: type[Op]) -> None:
        formats = formats_of(export, entry)
        if not op.format_key:
            if set(formats) - {F32}:
                raise ParityError(f"[{op.name}] is only for F32")
        elif not formats:
            raise ParityError(f"it looks like [{op.name}], but names no type")
        elif len(set(formats) - {F32}) > 1:
            raise ParityError("it has two types, and neither is F32")
        else:
            entry.keys[op.format_key] = min(formats, key=lambda fmt: fmt is F32).name

    def entry(self, export: Export) -> Entry:
        """Raises ParityError, with the reason if it did look like a kernel."""
        op, spelling = self._op(export)
        entry = Entry(export.symbol, op.name, export.declaration)
        assignment = export.prototype and Assignment(export.prototype, op, roles_of(op))
        if op.x_formats:
            w, x = paired_formats(export, entry, paired_inputs(assignment) if assignment else [])
            entry.keys |= dict(zip(type_keys(op), (w.name, x.name), strict=True))
            if assignment:
                assign_pair(assignment, spelling.sizes, w, x)
        else:
            self._add_type(entry, export, op)
            if assignment:
                assign_operands(assignment, spelling.sizes)
        entry.keys["args"], guesses = assignment.finish() if assignment else self._usual_args(export, spelling)
        entry.guesses += guesses
        self._add_the_rest(entry, export)
        if self.titles[export.title] == 1 and export.title != export.symbol:
            entry.name, entry.keys["symbol"] = export.title, export.symbol
        parse_kernel(op, entry.name, entry.keys)
        return entry

    def _add_the_rest(self, entry: Entry, export: Export) -> None:
        op, roles, prototype = OPS[entry.section], entry.keys["args"].split(", "), export.prototype
        if op.without_out == "returns" and "out" not in roles and prototype:
            if prototype.returns is None:
                entry.guesses.append("it returns a float")
            elif prototype.returns.kind != "float":
                raise ParityError("it neither writes nor returns a float")
            elif prototype.returns.size == 8:
                entry.keys["returns"] = "f64"
        takes_packed = export.name.has("(pre|re)?packed") or any(
            "packed" in it.name.lower() for it in (prototype.parameters if prototype else ())
        )
        # Plain GGUF blocks get called packed too, so it takes a size function to tell.
        if op.packs and takes_packed and self.helper("packed_size", export):
            self._add_helper(entry, "pack", export)
            self._add_helper(entry, "packed_size", export)
        if "scratch" in roles:
            self._add_helper(entry, "scratch", export)
        if built_in := [name for name in op.settings if name not in (role.partition(":")[0] for role in roles)]:
            entry.guesses.append(f"it has the default {', '.join(built_in)}")

    def init_call(self, export: Export) -> str | None:
        if self.is_ggml:
            return export.symbol if export.symbol == "ggml_cpu_init" else None
        parameters = export.prototype.parameters if export.prototype else ()
        if export.name.kind != "init" or any(it.type.kind != "integer" for it in parameters):
            return None
        return export.symbol + f"({', '.join('1' for _ in parameters)})" * bool(parameters)


def _exports(libraries: Mapping[str, Path]) -> list[Export]:
    known: dict[str, Prototype | None] = {}
    for path in libraries.values():
        symbols = set(read_elf(path).functions) - {"_init", "_fini"}
        if not symbols:
            raise ParityError(
                f"{path} exports no function. In C, a kernel must be neither static nor hidden by "
                '-fvisibility; in Rust it needs #[no_mangle] and extern "C".'
            )
        wanted = {symbol for symbol in symbols if not known.get(symbol)}
        described = read_prototypes(path, wanted) if wanted else {}
        known |= {symbol: described.get(symbol) or demangle(symbol) for symbol in wanted}
    return [Export(symbol, Name.of(it.name if it else symbol), it) for symbol, it in sorted(known.items())]


def draft_manifest(libraries: Mapping[str, Path], folder: Path | None = None) -> Draft:
    """Paths are relative to `folder`, where the manifest will lie, or else absolute."""
    drafter, kernels, init, reasons = Drafter(_exports(libraries)), [], [], {}
    for export in drafter.exports:
        try:
            if call := drafter.init_call(export):
                parse_call(call, ())
                init.append(call)
            else:
                kernels.append(drafter.entry(export))
        except ParityError as error:
            reasons[export] = str(error).removesuffix(".")
    helpers = {entry.keys[key].partition("(")[0] for entry in kernels for key in HELPERS if key in entry.keys}
    unplaced = [Unplaced(it.symbol, it.declaration, why) for it, why in reasons.items() if it.symbol not in helpers]
    if not kernels:
        listed = "".join(f"\n  {it.prototype or it.symbol}{': ' * bool(it.why)}{it.why}" for it in unplaced[:20])
        raise ParityError(
            f"No export looks like a kernel that parity can call.{listed}\nWrite the manifest by hand, as in\n"
            '  [matmul]\n  my_dot = { w = "Q4_0", x = "Q8_0", args = "w, x, k" }'
        )
    # Only the folders are resolved: libmine.so may be a link to whichever version was built last.
    paths = {label: path.parent.resolve() / path.name for label, path in libraries.items()}
    builds = {label: os.path.relpath(path, folder.resolve()) if folder else str(path) for label, path in paths.items()}
    return Draft(builds, init, kernels, unplaced)
