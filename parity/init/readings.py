"""The manifest lines that a function may have, the likeliest first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from parity.errors import ParityError
from parity.init.choices import EVERY_BUFFER, KINDS, Chooser
from parity.init.entry import Entry, Export
from parity.init.names import Name, Resemblance
from parity.init.op_names import Spelling
from parity.init.pointers import is_const, may_hold
from parity.init.prototypes import CParameter, CType, Prototype
from parity.init.typings import Typing, typings
from parity.ops.base import CSignature, Op
from parity.subjects.kernel import Kernel
from parity.subjects.manifest import parse_kernel
from parity.subjects.manifest_values import setting_value
from parity.subjects.role_search import HINTED, NAMED, Choice, Options, cheapest, needs_of
from parity.subjects.storage import buffers_of

Helpers = Callable[[Export, Op, Sequence[str]], dict[str, str]]  # the keys that name other functions, for these roles
About = tuple[Resemblance, Typing, Prototype]
MOST_INVALID = 400
UNKNOWN = {
    "pointer": CParameter(CType("pointer", target=CType("void", "void"))),
    "integer": CParameter(CType("integer", "int")),
    "float": CParameter(CType("float", "float", 4)),
}


@dataclass(frozen=True)
class Reading:
    export: Export
    resemblance: Resemblance
    typing: Typing
    prototype: Prototype  # made up, where the export has none
    choices: tuple[Choice, ...]
    cost: float
    keys: dict[str, Any]
    kernel: Kernel

    @property
    def words(self) -> list[str]:
        return _spelt_out(self.typing.op, self.choices)

    @property
    def leaps(self) -> list[int]:
        return [at for at, choice in enumerate(self.choices) if choice.is_leap]

    def called(self, at: int) -> str:
        return self.prototype.parameters[at].name or f"argument {at + 1}"

    def guesses(self, places: Iterable[int]) -> list[str]:
        return [f"{self.called(at)} is {self.words[at]}" for at in places]

    def having(self, **keys: Any) -> "Reading":
        """None takes a key away."""
        keys = {key: value for key, value in (self.keys | keys).items() if value is not None}
        return replace(self, keys=keys, kernel=parse_kernel(self.resemblance.op, self.kernel.name, keys))

    def transposed(self) -> Iterator[tuple[int, "Reading"]]:
        """With two axes of some buffers in the other order, and how many such choices that takes. Buffers of one
        shape mostly go together. An op with one axis besides K is left alone: there it would be the wrong axis."""
        op, flips = self.kernel.op, {}
        free = self.kernel.axes | (op.sizes.keys() - {axis for axis, to in self.kernel.ties if to == 1}) | {"k"}
        for role, operand in buffers_of(type(op)).items():
            order, first = list(operand.axes), -2 if len(operand.axes) != 3 else 0
            pair = order[first : first + 2 or None]
            if role in self.words and not operand.optional and len(pair) == 2 and set(pair) <= free:
                order[first : first + 2 or None] = pair[::-1]
                flips[role] = frozenset(pair), ", ".join(order)
        subsets = (roles for count in range(len(flips)) for roles in combinations(flips, count + 1))
        for roles in subsets if len(op.axes) + len(op.sizes) > 1 else ():
            pairs = {flips[role][0] for role in roles}
            apart = any(role not in roles and pair in pairs for role, (pair, _) in flips.items())
            with suppress(ParityError):
                yield len(pairs) + apart, self.having(axes={role: flips[role][1] for role in roles})

    @property
    def entry(self) -> Entry:
        return Entry(self.kernel.name, self.kernel.op.name, self.export.declaration, self.keys)


def _made_up(export: Export, resemblance: Resemblance) -> Iterator[tuple[float, Prototype]]:
    """With nothing but a name: as many arguments of each kind as such a function usually has, or a few more or less.
    Floats go in registers of their own, so their places among the others do not matter."""
    op, spelling = resemblance.op, resemblance.spelling
    buffers = {operand.role for operand in (*op.operands, *op.results())}
    usual = spelling.args.split(", ")
    floats = sum(isinstance(op.settings[role].default, float) for role in usual if role in op.settings)
    pointers = sum(role in buffers for role in usual)
    integers = len(usual) - floats - pointers
    for more in product((0, -1, 1), (0, 1, -1, 2), (0, 1, -1)):
        counts = [count + step for count, step in zip((pointers, integers, floats), more, strict=True)]
        if min(counts) >= 0 and counts[0] and counts[1]:
            first, second, last = ([UNKNOWN[kind]] * count for kind, count in zip(KINDS, counts, strict=True))
            # An argument more costs a choice more, which is no reason to try it later.
            cost = 2.5 * sum(map(abs, more)) - 2 * more[0] - more[1] - 2 * more[2]
            yield cost, Prototype(export.title, (*first, *second, *last))
            yield cost + 3, Prototype(export.title, (*second, *first, *last))


def _one_block(prototype: Prototype, op: Op) -> bool:
    return op.format.block_size > 1 and all(parameter.type.kind == "pointer" for parameter in prototype.parameters)


def _has_room_for(typing: Typing, prototype: Prototype) -> bool:
    """Most of the ops and types that a name leaves open end here, at little cost."""
    op = typing.op
    c_signature = CSignature.of(op)
    optional = {role for meant in c_signature.forms.values() for role in meant}
    buffers = sum(
        operand.passed and not (operand.optional or operand.by_value or operand.role in optional)
        for operand in op.operands
    )
    if sum(parameter.type.kind == "pointer" for parameter in prototype.parameters) < buffers + (
        not c_signature.without_out
    ):
        return False
    formats = [fmt for fmt in (op.format, typing.x) if fmt and typing.cost > HINTED]
    return all(any(may_hold(parameter, fmt) for parameter in prototype.parameters) for fmt in formats)


def args_in_ggml(export: Export, spelling: Spelling) -> str | None:
    name = Name.of(f"ggml_{export.title}") if export.is_in_ggml else export.name
    return next((args for pattern, args in spelling.in_ggml.items() if name.has(pattern)), None)


def _as_in_ggml(export: Export, resemblance: Resemblance) -> Iterator[Options[About]]:
    """Its conventions have constants, which no made-up prototype does."""
    if args := args_in_ggml(export, resemblance.spelling):
        words, buffers = args.split(", "), buffers_of(resemblance.op)
        prototype = Prototype(
            export.title, tuple(UNKNOWN["pointer" if word in buffers else "integer"] for word in words)
        )
        choices = tuple((Choice(word, NAMED, repeats=word.isdigit()),) for word in words)
        yield from (
            Options((resemblance, typing, prototype), typing.cost, choices)
            for typing in typings(export, resemblance.op)
        )


def _options(export: Export, resemblance: Resemblance, only_roles: bool) -> Iterator[Options[About]]:
    yield from () if export.prototype else _as_in_ggml(export, resemblance)
    prototypes = [(0.0, export.prototype.flattened)] if export.prototype else list(_made_up(export, resemblance))
    for typing, (cost, prototype) in product(typings(export, resemblance.op), prototypes):
        if not _has_room_for(typing, prototype):
            continue
        choices = Chooser(prototype, typing, resemblance.spelling).choices()
        if only_roles:
            choices = tuple(
                tuple(choice for choice in each if not (choice.repeats or choice.word.startswith(EVERY_BUFFER)))
                for each in choices
            )
        needs = (need for need in needs_of(resemblance.op) if "k" not in need or not _one_block(prototype, typing.op))
        yield Options((resemblance, typing, prototype), cost + typing.cost, choices, tuple(needs))


def _require_sense(op: Op, prototype: Prototype, choices: Sequence[Choice]) -> None:
    """What a manifest would take, but no function means."""
    words = [choice.word for choice in choices]
    written = [operand.overwrites for operand in op.pieces if operand.role not in words]
    c_signature = CSignature.of(op)
    if "out" not in words and not op.pieces:
        if c_signature.without_out == "returns" and prototype.returns and prototype.returns.kind != "float":
            raise ParityError("it neither writes nor returns a float")
        written += ["x"] if c_signature.without_out == "overwrites x" else []
    if any(role not in words or is_const(prototype.parameters[words.index(role)]) for role in filter(None, written)):
        raise ParityError("it has no argument for its output" + (" or its new state" if op.pieces else ""))
    for role in (operand.role for operand in op.operands if not (operand.optional or operand.is_index)):
        if sum(word == role or role in c_signature.forms.get(word, ()) for word in words) > 1:
            raise ParityError(f"it would get {role} twice")
    # An input that is held at NULL, or a size at 1, would hide every fault in its use.
    nulls = [
        parameter
        for word, parameter in zip(words, prototype.parameters, strict=True)
        if word == "null" and is_const(parameter)
    ]
    unused = [
        op.format_of(operand) for operand in op.operands if operand.neutral is not None and operand.role not in words
    ]
    if len(nulls) > 1 or any(may_hold(role, fmt) for role in nulls for fmt in unused):
        raise ParityError("it has more inputs than the op")
    if any(choice.is_held_size for choice in choices) and not set(op.axes) <= set(words):
        raise ParityError("no role fits one of its sizes")
    if {"k", "blocks"} <= set(words) and any(
        choice.word in ("k", "blocks") and choice.cost > NAMED for choice in choices
    ):
        raise ParityError("no role fits one of its sizes")


def _spelt_out(op: Op, choices: Sequence[Choice]) -> list[str]:
    words = [choice.word for choice in choices]
    buffers = [buffer for role, buffer in buffers_of(type(op)).items() if role in words]

    def joined(spacing: str) -> str:
        axis = spacing.removesuffix("_capacity").partition("_stride")[0]
        return " = ".join(f"{buffer.role}.{spacing}" for buffer in buffers if axis in buffer.axes[:-1])

    return [joined(word.partition(".")[2]) if word.startswith(EVERY_BUFFER) else word for word in words]


def _width(c_type: CType, is_field: bool) -> str:
    if c_type.kind != "integer":
        return ":f64" if c_type.kind == "float" and c_type.size == 8 else ""
    if "bool" in c_type.name.lower() and c_type.size == 1:
        return ":bool" if is_field else ""
    is_unsigned = c_type.name.startswith("u") or "unsigned" in c_type.name
    return f":{'iu'[is_unsigned]}{8 * c_type.size}" if is_field or 0 < c_type.size < 4 else ""


def args_text(prototype: Prototype, words: Sequence[str]) -> str:
    fields = {at for struct in prototype.structs for at in struct}
    texts = [word + _width(prototype.parameters[at].type, at in fields) for at, word in enumerate(words)]
    for struct in prototype.structs:
        texts[struct[0]] = "&{" + texts[struct[0]]
        texts[struct[-1]] += "}"
    return ", ".join(texts)


def _keys(export: Export, typing: Typing, prototype: Prototype, words: Sequence[str]) -> dict[str, Any]:
    op, buffers = typing.op, buffers_of(type(typing.op))
    keys = typing.keys | {"args": args_text(prototype, words)}
    held = {
        word: typing.held_as(parameter, buffers[word])
        for word, parameter in zip(words, prototype.parameters, strict=True)
        if word in buffers
    }
    if types := {
        role: fmt.name for role, fmt in held.items() if fmt and fmt is not op.format_of(buffers[role], typing.x)
    }:
        keys["types"] = types
    if _one_block(prototype, op):
        keys["fixed"] = {"k": op.format.block_size}
    if (
        CSignature.of(op).without_out == "returns"
        and "out" not in words
        and prototype.returns
        and prototype.returns.size == 8
    ):
        keys["returns"] = "f64"
    if any(operand.null and operand.neutral is not None and operand.role in words for operand in op.operands):
        keys["takes_null"] = False  # nothing says that the function tests for NULL
    for name, setting in op.settings.items():
        if name not in words and (word := next(filter(export.name.has, setting.names), None)):
            keys[name] = word
        elif name not in words and set(setting.usual) == {0, 1} and export.name.has(name):
            keys[name] = setting_value(setting, int(not export.name.has(f"(non?|not)_{name}")))
    return keys


def readings(
    export: Export, name: str, resemblances: Sequence[Resemblance], helpers: Helpers, only_roles: bool
) -> Iterator[Reading]:
    """Raises ParityError, with the reason, if there is none. `only_roles` allows no literal, and no role twice."""
    for parameter in export.prototype.parameters if export.prototype else ():
        if parameter.type.kind not in KINDS:
            raise ParityError(f"no role fits `{parameter}`")
    options: list[Options[About]] = []
    errors, invalid, found = [], 0, False
    for resemblance in resemblances:
        try:
            options += _options(export, resemblance, only_roles)
        except ParityError as error:
            errors.append(error)
    for cost, (resemblance, typing, prototype), choices in cheapest(options):
        words = _spelt_out(typing.op, choices)
        try:
            _require_sense(typing.op, prototype, choices)
            keys = _keys(export, typing, prototype, words) | helpers(export, typing.op, words)
            keys |= {"symbol": export.symbol} if name != export.symbol else {}
            kernel = parse_kernel(resemblance.op, name, keys)
        except ParityError as error:
            # What is wrong with a far-fetched line says nothing of the function.
            errors += [] if any(choice.is_leap for choice in choices) else [error]
            if (invalid := invalid + 1) > MOST_INVALID:
                break
        else:
            found = True
            yield Reading(export, resemblance, typing, prototype, tuple(choices), cost, keys, kernel)
            for axis, size in typing.op.sizes.items():
                if size.or_else and axis not in words:
                    tied = keys | {"fixed": {**dict(kernel.fixed), axis: size.or_else}}
                    other = parse_kernel(resemblance.op, name, tied)
                    yield Reading(export, resemblance, typing, prototype, tuple(choices), cost, tied, other)
    if not found:
        raise errors[0] if errors else ParityError(_what_is_missing(resemblances, options))


def _what_is_missing(resemblances: Sequence[Resemblance], options: Sequence[Options[About]]) -> str:
    if not options:
        return f"it looks like [{resemblances[0].op.name}], but lacks a buffer of that op" if resemblances else ""
    nearest = min(options, key=lambda option: (sum(not each for each in option.choices), option.cost))
    resemblance, _, prototype = nearest.about
    lead = f"it looks like [{resemblance.op.name}], but"
    if stray := [
        parameter for parameter, choices in zip(prototype.parameters, nearest.choices, strict=True) if not choices
    ]:
        return f"{lead} no role fits `{stray[0]}`"
    if lacking := [need for need in nearest.needs if not need & nearest.outlook[0][1]]:
        return f"{lead} no argument can be {' or '.join(sorted(lacking[0]))}"
    return f"{lead} its arguments are not that op's"
