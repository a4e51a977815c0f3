"""The manifest: which functions of a library are kernels, and how to call them."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from parity.errors import ParityError, unsupported
from parity.files import read_at_most
from parity.formats import Format, TypeName, by_name
from parity.locate import KERNELS
from parity.ops import OPS
from parity.ops.base import CSignature, Number, Op, Setting
from parity.subjects.buffer_keys import with_buffer_keys
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.signature import Call, parse_arguments, parse_call, parse_width
from parity.subjects.storage import spacings_of

OUR_MANIFEST = KERNELS / "kernels.toml"
LARGEST_MANIFEST = 1 << 20
QUERY_ROLES = ("k", "blocks", "rows", "tokens", "nth")
COMMENTED_LINE = re.compile(r"^[ \t]*#+(?P<line>[^=#\n]+=[ \t]*\{[^#\n]*)(#(?P<why>.*))?$", re.MULTILINE)
RENAMED_KEYS = {"null_bias": "takes_null"}
LARGEST_SETTING = {int: 2**24, float: 3e38}


class Key(NamedTuple):
    type: Any
    words: str  # for a message


TEXT, TEXTS = Key(str, "a string without NUL"), Key(str | list[str], "a string or a list of strings")
FLAG, TABLE = Key(bool, "true or false"), Key(dict[str, Any], "a table")
ARGS = Key(str | list[str | int | float], "a comma list or an array")
SIZE = Annotated[int, Meta(ge=1, lt=1 << 31)]
BUFFER_KEYS = {
    "limits": Key(dict[str, Annotated[int, Meta(ge=1)]], "a table of whole numbers"),
    "fixed": Key(dict[str, SIZE | str], "a table of whole numbers, or of the axes that they equal"),
    "axes": Key(dict[str, str | list[str]], 'a table of comma lists, such as { x = "heads, tokens, k" }'),
    "types": Key(dict[str, str], 'a table of types, such as { x = "F16" }'),
    "floats": TEXT,
}
SETTINGS = {"against": TEXTS, "init": TEXTS, "name": TEXT, "strict": FLAG}
TOP_KEYS = {**SETTINGS, "builds": TABLE, **dict.fromkeys(OPS, TABLE)}


@dataclass(frozen=True)
class CommentedOut:
    """A kernel's line that is a comment, as `parity init` leaves one that it doubts."""

    kernel: str
    symbol: str
    why: str  # the remark beside it


@dataclass(frozen=True)
class Manifest:
    path: Path
    kernels: tuple[Kernel, ...]
    builds: Mapping[str, Path]
    init: tuple[Call, ...]
    name: str | None  # a function that returns the build's own name for itself
    strict: bool  # advisory cases count like any other
    commented_out: tuple[CommentedOut, ...] = ()


@contextmanager
def _inside(place: object) -> Iterator[None]:
    try:
        yield
    except ParityError as error:
        raise ParityError(f"{place}: {error}") from None


def _is_valid(value: Any, key: Key) -> bool:
    try:
        msgspec.convert(value, key.type)
    except msgspec.ValidationError:
        return False
    # C would end the text at a NUL. This is no Meta(pattern=...), which in a union corrupts memory before msgspec 0.23.
    return not any(isinstance(item, str) and "\0" in item for item in (value if isinstance(value, list) else [value]))


def _validate(table: Mapping[str, Any], keys: Mapping[str, Key], required: Iterable[str] = ()) -> None:
    """Raises ParityError for an unknown, mistyped or missing key of a table. It goes key by key, so that each message
    can say in words what is wanted."""
    for name, value in table.items():
        if RENAMED_KEYS.get(name) in keys:
            raise ParityError(f"the key {name!r} is now called {RENAMED_KEYS[name]!r}. Rename it, and keep its value.")
        if name not in keys:
            raise ParityError(unsupported("key", name, keys))
        if not _is_valid(value, keys[name]):
            raise ParityError(f"{name!r} must be {keys[name].words}, not {value!r}.")
    if missing := [name for name in required if name not in table]:
        raise ParityError(f"the key {missing[0]!r} is missing.")


def _strings(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    return tuple(map(str, value)) if isinstance(value, list) else (value,)


def _against(table: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name.strip() for text in _strings(table, "against") for name in text.split(","))


def _setting_key(setting: Setting) -> Key:
    if setting.names:
        pattern = rf"(?i)\A({'|'.join(setting.names)})\Z"
        return Key(Annotated[str, Meta(pattern=pattern)], " or ".join(map(repr, setting.names)))
    if setting.is_flag:
        return Key(bool | Literal[0, 1], "true or false")
    kind = type(setting.default)
    number = "a whole number" if kind is int else "a number"
    most = LARGEST_SETTING[kind]
    least = -most if setting.signed else 0
    return Key(Annotated[kind, Meta(ge=least, lt=most)], f"{number} from {least} to {most}")


def type_keys(op: type[Op]) -> list[str]:
    c_signature = CSignature.of(op)
    return [key for key in (c_signature.format_key, c_signature.x_formats and "x") if isinstance(key, str)]


def keys_of(op: type[Op]) -> dict[str, Key]:
    """Every key that a line in the op's section may have."""
    texts = [*type_keys(op), "symbol", "scratch"]
    c_signature = CSignature.of(op)
    if c_signature.second_key:
        texts.append(c_signature.second_key)
    if c_signature.packs:
        texts += ["pack", "packed_size"]
    if c_signature.without_out == "returns":
        texts.append("returns")
    flags = ["takes_null"] if any(operand.neutral is not None for operand in op.operands) else []
    keys = (
        {"args": ARGS, "against": TEXTS, "scalar_in": TEXTS} | dict.fromkeys(texts, TEXT) | dict.fromkeys(flags, FLAG)
    )
    return keys | BUFFER_KEYS | {name: _setting_key(setting) for name, setting in op.settings.items()}


def parse_op(
    kind: type[Op], format_name: TypeName, x_name: TypeName, second_name: TypeName | None = None
) -> tuple[Op, Format | None]:
    first, second = by_name(format_name), by_name(second_name or format_name)
    op = kind(first, None if second is first else second)
    c_signature = CSignature.of(kind)
    if first not in kind.formats or second not in kind.formats or (op.second_format and not c_signature.second_key):
        raise ParityError(f"llama.cpp has no {op} to compare with.")
    if not c_signature.x_formats:
        return op, None
    if (x := by_name(x_name)) not in c_signature.x_formats:
        raise ParityError(f"{x} is no activation type. llama.cpp multiplies {op.format} by {op.format.dot_type}.")
    return op, x


def check_roles(kernel: Kernel) -> None:
    """Raises ParityError unless the kernel's arguments and keys are enough to call it, and agree with each other."""
    op, roles = kernel.op, kernel.told | dict(kernel.ties + kernel.fixed).keys()
    needed = [
        (operand.role, operand.by_value) for operand in op.operands if operand.passed and not operand.optional
    ] + [("k", "blocks")]
    needed += [(axis, None) for axis, size in op.sizes.items() if size.needed]
    needed += [(piece.role, None) for piece in op.pieces if not piece.overwrites]
    c_signature = CSignature.of(op)
    if not (c_signature.without_out or op.pieces):
        needed.append(("out", None))
    for role, alternative in needed:
        if role not in roles and alternative not in roles:
            message = f"args must have {role!r} or {alternative!r}." if alternative else f"args must have {role!r}."
            if role in (*op.sizes, "k"):
                message += f" For a size that is built in, write fixed = {{ {role} = ... }}."
            raise ParityError(message)
    if "out" not in roles and c_signature.without_out == "returns" and kernel.axes:
        raise ParityError("args must have 'out': a return value holds one dot product.")
    tables = {operand.points_into for operand in op.operands}
    for operand in op.operands:
        outer = next((axis for axis in operand.axes if axis in op.axes), None)
        for wider, inner in (
            kernel.buffers.storages[operand.role].miscounted if operand.role in kernel.buffers.roles else ()
        ):
            if wider in kernel.steps or inner in dict(kernel.fixed):
                continue
            if wider in tables:
                raise ParityError(f"args must have {inner!r}: they lie inside the {wider} of {operand.role!r}.")
            if wider in op.axes or operand.role in dict(kernel.orders):
                raise ParityError(f"args has {wider!r}, so it must have {inner!r} too, or a stride of {operand.role}.")
        if outer in kernel.axes and operand.by_value in roles:
            raise ParityError(f"{operand.by_value!r} is one value, but args has {outer!r}. Use {operand.role!r}.")
    for role, spacing in kernel.buffers.spacings.items():
        if spacing.buffer not in kernel.buffers.roles and spacing.axis:
            raise ParityError(f"args has {role!r}, so it must have {spacing.buffer!r} too.")
    if odd := [
        role for shared in kernel.buffers.shared_spacings for role in shared if role not in kernel.buffers.spacings
    ]:
        raise ParityError(f"only strides and capacities can be joined by '=', and {odd[0]!r} is neither.")
    for role, partner in (("ith", "nth"), ("row_begin", "row_end")):
        if (role in roles) != (partner in roles):
            raise ParityError(f"args must have both {role!r} and {partner!r}, or neither.")
    if "ith" in roles and not kernel.axes:
        raise ParityError(f"'ith' splits {op.axes[-1]}, so args must have {op.axes[-1]!r}.")
    if ("scratch" in roles) != bool(kernel.scratch):
        raise ParityError("the role 'scratch' and the key scratch = \"size_function(tokens, k)\" go together.")
    if bool(kernel.pack) != bool(kernel.packed_size):
        raise ParityError("the keys 'pack' and 'packed_size' go together.")
    if kernel.pack and not ({c_signature.packs, "packed"} <= kernel.pack.roles and "rows" in kernel.axes):
        raise ParityError(f"pack must take {c_signature.packs!r} and 'packed', and args must have 'rows'.")
    for name, _ in kernel.built_in:
        if name in kernel.roles:
            raise ParityError(f"{name!r} is in args, so the cases choose it. Remove the key {name!r}.")
    stated = {name for name, value in kernel.built_in if value != op.settings[name].default}
    if conflict := c_signature.conflict(kernel.roles | stated | dict(kernel.fixed).keys()):
        raise ParityError(conflict)
    if kernel.returns not in "fd":
        raise ParityError("returns must be f32 or f64.")


def parse_kernel(kind: type[Op], name: str, keys: Mapping[str, Any]) -> Kernel:
    _validate(keys, keys_of(kind), required=[*type_keys(kind), "args"])

    def helper(key: str, *roles: str) -> Call | None:
        with _inside(key):
            return parse_call(keys[key], (*QUERY_ROLES, *kind.axes, *kind.sizes, *roles), kind) if key in keys else None

    roles, of_packed = (*roles_of(kind), *spacings_of(kind)), spacings_of(kind).items()
    c_signature = CSignature.of(kind)
    kernel = Kernel(
        name,
        *parse_op(
            kind,
            keys.get(c_signature.format_key or "", "F32"),
            keys.get("x", ""),
            keys.get(c_signature.second_key or ""),
        ),
        call=parse_arguments(keys.get("symbol", name), ", ".join(_strings(keys, "args")), roles, kind),
        against=_against(keys),
        returns=parse_width(keys.get("returns", "f32")),
        scratch=helper("scratch"),
        pack=helper(
            "pack",
            "packed",
            str(c_signature.packs),
            *(role for role, spacing in of_packed if spacing.buffer == c_signature.packs),
        ),
        packed_size=helper("packed_size"),
        scalar_in=_strings(keys, "scalar_in"),
        takes_null=keys.get("takes_null"),
        built_in=_built_in(kind, keys),
    )
    kernel = with_buffer_keys(kernel, keys)
    check_roles(kernel)
    return kernel


def described(kernel: Kernel, keys: Mapping[str, Any]) -> Kernel:
    """A Python function's kernel, with the buffer keys and the built-in settings in `keys` applied."""
    kind = type(kernel.op)
    _validate(keys, {name: key for name, key in keys_of(kind).items() if name in (*BUFFER_KEYS, *kind.settings)})
    return with_buffer_keys(replace(kernel, built_in=_built_in(kind, keys)), keys)


def _built_in(kind: type[Op], keys: Mapping[str, Any]) -> tuple[tuple[str, Number], ...]:
    stated = ((name, setting.names, keys[name]) for name, setting in kind.settings.items() if name in keys)
    return tuple((name, names[value.lower()] if names else value) for name, names, value in stated)


def check_label(label: str) -> None:
    if label != label.strip() or label in ("", "all") or "," in label:
        raise ParityError(f"A build cannot be called {label!r}: --isa and --require could not name it.")


def _builds(table: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    for label in table:
        with _inside(f"[builds] {label}"):
            if label in SETTINGS:
                raise ParityError("this key belongs above the first [section].")
            check_label(label)
            _validate({label: table[label]}, {label: TEXT})
            if not table[label]:
                raise ParityError("the library's path is empty.")
    return {label: folder / path for label, path in table.items()}


def _commented_out(text: str) -> Iterator[CommentedOut]:
    for found in COMMENTED_LINE.finditer(text):
        with suppress(ValueError, RecursionError):  # any other comment
            ((name, keys),) = tomllib.loads(found["line"]).items()
            if "args" in keys:
                yield CommentedOut(name, str(keys.get("symbol", name)), (found["why"] or "").strip())


def parse_manifest(document: Mapping[str, Any], path: Path, commented_out: tuple[CommentedOut, ...] = ()) -> Manifest:
    with _inside(path):
        if section := next(
            (name for name, value in document.items() if isinstance(value, dict) and name not in TOP_KEYS), ""
        ):
            raise ParityError(unsupported("op", section, [*OPS, "builds"]).replace(", builds.", "."))
        _validate(document, TOP_KEYS)
        kernels: dict[str, Kernel] = {}
        for section, kind in OPS.items():
            for name, line in document.get(section, {}).items():
                with _inside(f"[{section}] {name}"):
                    if name in SETTINGS and not isinstance(line, dict):
                        raise ParityError("this key belongs above the first [section].")
                    if name in kernels:
                        raise ParityError("listed twice. Give each use its own name, and the function as symbol = ...")
                    _validate({name: line}, {name: TABLE})
                    kernels[name] = parse_kernel(kind, name, line)
        if not kernels and commented_out:
            names = ", ".join(line.kernel for line in commented_out)
            raise ParityError(f"every kernel is commented out: {names}. Enable the lines that describe their function.")
        if not kernels:
            raise ParityError(f"no kernel is listed. Add one under {', '.join(f'[{name}]' for name in OPS)}.")
        return Manifest(
            path,
            tuple(replace(kernel, against=kernel.against or _against(document)) for kernel in kernels.values()),
            builds=_builds(document.get("builds", {}), path.parent),
            init=tuple(parse_call(text, ()) for text in _strings(document, "init")),
            name=document.get("name") or None,
            strict=document.get("strict", False),
            commented_out=commented_out,
        )


def read_manifest(path: Path) -> Manifest:
    text = ""
    try:
        if (content := read_at_most(path, LARGEST_MANIFEST)) is None:
            raise ParityError(f"{path} is over 1 MiB, which no manifest is. A library goes after --lib.")
        document = tomllib.loads(text := TextIOWrapper(BytesIO(content), "utf-8-sig").read())
    except OSError as error:
        raise ParityError(f"Cannot read the manifest {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        # Quoted, so that a no-break space or a curly quote from a web page can be seen.
        found = re.search(r"at line ([0-9]+), column [0-9]+\)$", str(error))
        line = ": " + ascii(text.split("\n")[int(found[1]) - 1][:200]) if found else ""
        raise ParityError(f"{path} is not TOML in UTF-8: {error}{line}. `parity init` drafts a manifest.") from error
    return parse_manifest(document, path, tuple(_commented_out(text)))


@cache
def our_manifest() -> Manifest:
    """The manifest of our own kernels. It is long, so a process reads it once."""
    return read_manifest(OUR_MANIFEST)
