"""Turns each export that looks like a kernel into a line of a manifest."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from parity.errors import ParityError
from parity.formats import F32
from parity.init.choices import KINDS, Chooser
from parity.init.doubts import drafted
from parity.init.entry import Draft, Entry, Export, Unplaced
from parity.init.mangled import demangle
from parity.init.names import Name, Resemblance
from parity.init.op_names import Spelling
from parity.init.pointers import pointed_format
from parity.init.prototypes import Prototype, read_prototypes
from parity.init.readings import Reading, args_in_ggml, readings
from parity.init.typings import Typing, typings
from parity.native.elf import read_elf
from parity.ops.base import CSignature, InLlama, Op
from parity.subjects.manifest import QUERY_ROLES, parse_kernel
from parity.subjects.role_search import NAMED, Options, cheapest
from parity.subjects.signature import parse_call

# For each key that names a helper: the kind of its name, and its usual arguments.
HELPERS = {
    "scratch": ("scratch_size", ("tokens", "k")),
    "pack": ("pack", ("w", "packed", "rows", "k")),
    "packed_size": ("packed_size", ("rows", "k")),
}
SHARING_A_PREFIX = 5


def _helper_kind(export: Export) -> str | None:
    name, prototype = export.name, export.prototype
    is_query = prototype and all(parameter.type.kind == "integer" for parameter in prototype.parameters)
    if is_query and name.has("scratch|workspace"):
        return "scratch_size"
    return name.kind or ("pack" if name.has("(pre|re)?pack") else None)


class Drafter:
    def __init__(self, exports: list[Export]) -> None:
        self.titles = Counter(export.title for export in exports)  # C++ may overload one
        self.is_ggml = any(export.symbol.startswith("ggml_") for export in exports)
        self.exports = [replace(export, is_in_ggml=self.is_ggml) for export in exports]
        self.symbols = {export.symbol for export in exports}
        self._helper_calls: dict[tuple[str, Export, Op], str] = {}

    @cached_property
    def _first_words(self) -> Counter[str]:
        return Counter(export.name.text.partition("_")[0] for export in self.exports)

    @cached_property
    def _helpers(self) -> dict[str | None, list[Export]]:
        found: dict[str | None, list[Export]] = {kind: [] for kind, _ in HELPERS.values()}
        for export in self.exports:
            found.get(_helper_kind(export), []).append(export)
        return found

    def helper(self, key: str, user: Export) -> Export | None:
        """Of the functions that could serve a kernel, the one whose name is most like its own, and then its type."""
        return max(
            (
                candidate
                for candidate in self._helpers[HELPERS[key][0]]
                if set(candidate.name.types) <= set(user.name.types)
            ),
            key=lambda candidate: (candidate.name.likeness(user.name), candidate.name.types[:1] == user.name.types[:1]),
            default=None,
        )

    def _helper_call(self, key: str, user: Export, op: Op) -> str:
        if not (helper := self.helper(key, user)):
            raise ParityError(f"no export looks like the `{key}` function that it needs")
        usual = HELPERS[key][1]
        if not helper.prototype:
            return f"{helper.symbol}({', '.join(usual)})"
        kinds = [parameter.type.kind for parameter in helper.prototype.parameters]
        sizes = (*op.axes, "k") if kinds.count("integer") > 2 else usual[-2:]
        spelling = Spelling("", ", ".join(usual), sizes=sizes)
        if set(kinds) <= set(KINDS):
            choices = Chooser(
                helper.prototype, Typing(op, None, NAMED), spelling, (*QUERY_ROLES, *op.axes, *op.sizes, *usual)
            ).choices()
            plain = tuple(tuple(choice for choice in each if not choice.is_leap) for each in choices)
            for _, _, chosen in cheapest([Options(None, NAMED, plain)]):
                return f"{helper.symbol}({', '.join(choice.word for choice in chosen)})"
        raise ParityError(f"the arguments of its `{key}` function, {helper.prototype}, cannot be placed")

    def helper_keys(self, export: Export, op: Op, roles: Sequence[str]) -> dict[str, str]:
        parameters = export.prototype.parameters if export.prototype else ()
        takes_packed = export.name.has("(pre|re)?packed") or any(
            "packed" in parameter.name.lower() for parameter in parameters
        )
        # Plain GGUF blocks get called packed too, so it takes a size function to tell.
        keys = (
            ["pack", "packed_size"]
            if CSignature.of(op).packs and takes_packed and self.helper("packed_size", export)
            else []
        )
        keys += ["scratch"] if "scratch" in roles else []
        for key in (key for key in keys if (key, export, op) not in self._helper_calls):
            self._helper_calls[key, export, op] = self._helper_call(key, export, op)
        return {key: self._helper_calls[key, export, op] for key in keys}

    def resemblances(self, export: Export) -> list[Resemblance]:
        """Raises ParityError for what is surely no kernel."""
        name, prototype = export.name, export.prototype
        if name.kind:
            raise ParityError("it is a backward pass" if name.kind == "backward" else "")
        if export in self._helpers["pack"]:  # it may pack floats into blocks, or blocks for a kernel
            takes_floats = prototype and F32 in map(pointed_format, prototype.parameters)
            if not takes_floats and (prototype or self.helper("packed_size", export)):
                raise ParityError("")
        if not prototype and f"{export.symbol}_row" in self.symbols:  # it converts one value
            raise ParityError("")
        if not prototype and export.symbol.startswith("_Z"):  # a template or the like, whose arguments are unknown
            raise ParityError("")
        first = name.text.partition("_")[0]
        is_prefix = self._first_words[first] >= min(SHARING_A_PREFIX, max(2, len(self.exports) / 2))
        found = name.resemblances()
        if is_prefix and found and first in found[0].strange and not found[0].is_decided_by(first):
            found = name.resemblances(first)
        if found and name.has("[0-9]+x[0-9]+") and self.is_ggml:
            raise ParityError("it works on ggml's interleaved blocks")
        if self.is_ggml and not prototype:  # its functions for the other ops build a graph
            return [
                resemblance
                for resemblance in found
                if name.types and any(InLlama.of(resemblance.op()).ggml_functions("vec_dot"))
            ]
        return found

    def line_name(self, export: Export) -> str:
        return export.title if self.titles[export.title] == 1 else export.symbol

    def readings(
        self, export: Export, resemblances: Sequence[Resemblance], only_roles: bool = False
    ) -> Iterator[Reading]:
        return readings(
            export, self.line_name(export), resemblances, self.helper_keys, only_roles or not export.prototype
        )

    def _by_name_alone(self, export: Export, resemblance: Resemblance) -> Entry:
        op, spelling = resemblance.op, resemblance.spelling
        typing = min(typings(export, op), key=lambda reading: reading.cost)
        c_signature = CSignature.of(op)
        if c_signature.format_key and not export.name.types:
            raise ParityError(f"it looks like [{op.name}], but names no type")
        as_in_ggml = args_in_ggml(export, spelling)
        keys = typing.keys | {"args": as_in_ggml or spelling.args}
        keys |= {"floats": typing.narrow.name} if typing.narrow and not c_signature.format_key else {}
        keys |= self.helper_keys(export, typing.op, ())
        parse_kernel(op, export.symbol, keys)
        if as_in_ggml and self.is_ggml and not resemblance.strange:
            return Entry(export.symbol, op.name, None, keys, [*typing.guesses, "args, as in ggml"])
        return Entry(export.symbol, op.name, None, keys, why="only its name is known, so its args are a guess")

    def entry(self, export: Export) -> Entry:
        """Raises ParityError, with the reason if it did look like a kernel."""
        found, errors = self.resemblances(export), []
        if found and (word := found[0].other_function):
            raise ParityError(f"`{word}` in its name makes it another function than [{found[0].op.name}]")
        for _, group in groupby(
            (candidate for candidate in found if not candidate.other_function),
            lambda resemblance: len(resemblance.strange),
        ):
            alike = list(group)
            try:
                if not export.prototype:
                    return self._by_name_alone(export, alike[0])
                return drafted(self.readings(export, alike))
            except ParityError as error:
                errors.append(error)
        raise errors[0] if errors else ParityError("")

    def _init_call(self, export: Export) -> str | None:
        if self.is_ggml:
            return export.symbol if export.symbol == "ggml_cpu_init" else None
        parameters = export.prototype.parameters if export.prototype else ()
        if export.name.kind != "init" or any(parameter.type.kind != "integer" for parameter in parameters):
            return None
        call = export.symbol + (f"({', '.join('1' for _ in parameters)})" if parameters else "")
        with suppress(ParityError):
            return call if parse_call(call, ()).symbol == export.symbol else None
        return None

    @property
    def init_calls(self) -> dict[Export, str]:
        return {export: call for export in self.exports if (call := self._init_call(export))}


def exports_of(libraries: Mapping[str, Path]) -> list[Export]:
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
    return [Export(symbol, Name.of(why.name if why else symbol), why) for symbol, why in sorted(known.items())]


def assemble(
    drafter: Drafter,
    libraries: Mapping[str, Path],
    folder: Path | None,
    init: Mapping[Export, str],
    place: Callable[[Export], Entry],
) -> Draft:
    """Paths are relative to `folder`, where the manifest will lie, or else absolute."""
    entries, reasons = [], {}
    for export in (export for export in drafter.exports if export not in init):
        try:
            entries.append(place(export))
        except ParityError as error:
            reasons[export] = str(error).removesuffix(".")
    helpers = {entry.keys[key].partition("(")[0] for entry in entries for key in HELPERS if key in entry.keys}
    unplaced = [
        Unplaced(reason.symbol, reason.declaration, why)
        for reason, why in reasons.items()
        if reason.symbol not in helpers
    ]
    if not entries:
        listed = "".join(
            f"\n  {entry.prototype or entry.symbol}{(': ' if entry.why else '')}{entry.why}" for entry in unplaced[:20]
        )
        raise ParityError(
            f"No export looks like a kernel that parity can call.{listed}\nWrite the manifest by hand, as in\n"
            '  [matmul]\n  my_dot = { w = "Q4_0", x = "Q8_0", args = "w, x, k" }'
        )
    # Only the folders are resolved: libmine.so may be a link to whichever version was built last.
    paths = {label: path.parent.resolve() / path.name for label, path in libraries.items()}
    builds = {label: os.path.relpath(path, folder.resolve()) if folder else str(path) for label, path in paths.items()}
    active, commented = [entry for entry in entries if not entry.why], [entry for entry in entries if entry.why]
    return Draft(builds, list(init.values()), active, commented, unplaced)


def draft_manifest(libraries: Mapping[str, Path], folder: Path | None = None) -> Draft:
    """It runs nothing."""
    drafter = Drafter(exports_of(libraries))
    return assemble(drafter, libraries, folder, drafter.init_calls, drafter.entry)
