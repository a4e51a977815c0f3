"""The manifest: which functions of a library are kernels, and how to call them."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from parity.errors import ParityError, nearest
from parity.formats import FORMATS, Activation, Format, by_name
from parity.inputs.case import Case, Op, all_ops
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import DECODER_OPS
from parity.locate import KERNELS
from parity.native.decoder_manifest import Assumed, check_decoder_roles, decoder_keys, parse_assumed, refusal
from parity.native.signature import Call, parse_arguments, parse_call, parse_width

OUR_MANIFEST = KERNELS / "kernels.toml"
LARGEST_MANIFEST = 1 << 20
SIZE_ROLES = ("k", "blocks", "rows", "x_stride", "x_stride_blocks", "out_stride", "out_stride_bytes")
SPLIT_ROLES = ("ith", "nth", "row_begin", "row_end")
CONVERSION_ROLES = ("x", "out", *SIZE_ROLES, *SPLIT_ROLES, "scratch", "scratch_size")
ROLES = {
    "matmul": (*CONVERSION_ROLES, "w", "bias", "tokens", "w_stride", "w_stride_blocks"),
    "dequantize": CONVERSION_ROLES,
    "quantize": (*CONVERSION_ROLES, "importance"),
    **{section: op.roles for section, op in DECODER_OPS.items()},
}
QUERY_ROLES = ("k", "blocks", "rows", "tokens", "nth")
COMMON_KEYS = ("args", "against", "scratch", "scalar_in", "symbol")
MATMUL_KEYS = ("w", "x", "pack", "packed_size", "returns", "null_bias", *COMMON_KEYS)
SETTINGS = ("against", "init", "name", "strict")
TOP_KEYS = (*SETTINGS, "builds", *ROLES)
X_TYPES = tuple(it for it in FORMATS.values() if isinstance(it, Activation) or it.name in ("F32", "F16", "BF16"))
T = TypeVar("T")


@dataclass(frozen=True)
class Kernel:
    name: str  # the symbol, unless `symbol` gives that; it may be a glob
    op: Op
    x: Format | None = None  # the activation type that a matmul takes
    call: Call = field(default=Call("", ()))
    against: tuple[str, ...] = ()
    returns: str = "f"
    null_bias: bool = True
    scratch: Call | None = None
    pack: Call | None = None
    packed_size: Call | None = None
    scalar_in: tuple[str, ...] = ()
    takes_null: bool = False  # an absent mask, weight or factors is passed as NULL, not as neutral values
    assumed: Assumed = ()

    @property
    def symbols(self) -> list[str]:
        return [call.symbol for call in (self.call, self.scratch, self.pack, self.packed_size) if call]

    def takes(self, case: Case) -> bool:
        if isinstance(case, DecoderCase) and self.call.roles:  # a Python function gets every keyword
            return refusal(case, self.call.roles, self.assumed) is None
        x = self.x
        if x is None:
            return True
        if case.bias is not None and "bias" not in self.call.roles:
            return False
        if x is case.op.activations:
            return not case.floats_only
        return case.x_float is not None and case.k % x.block_size == 0


@dataclass(frozen=True)
class Manifest:
    path: Path
    kernels: tuple[Kernel, ...]
    builds: Mapping[str, Path]
    init: tuple[Call, ...]
    name: str | None  # a function that returns the build's own name for itself
    strict: bool  # advisory cases count like any other


@contextmanager
def _inside(place: object) -> Iterator[None]:
    try:
        yield
    except ParityError as error:
        raise ParityError(f"{place}: {error}") from None


def _check_keys(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise ParityError(f"unknown key {key!r}. {nearest(key, known)}")


def _value(table: Mapping[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    value = table.get(key, default)
    if value is None:
        raise ParityError(f"the key {key!r} is missing.")
    if not isinstance(value, kind):
        wanted = {str: "a string", bool: "true or false", dict: "a table"}[kind]
        raise ParityError(f"{key!r} must be {wanted}, not {value!r}.")
    if kind is str and "\0" in str(value):
        raise ParityError(f"{key!r} holds a NUL character.")
    return value


def _strings(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    return tuple(_value({key: item}, key, str) for item in (value if isinstance(value, list) else [value]))


def _against(table: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name.strip() for text in _strings(table, "against") for name in text.split(","))


def parse_op(section: str, keys: Mapping[str, Any]) -> tuple[Op, Format | None]:
    """The operation that `w` and `x`, or `type`, describe."""
    only_type = "F32" if section in DECODER_OPS and not DECODER_OPS[section].types else None
    op = Op(section, by_name(_value(keys, "w" if section == "matmul" else "type", str, only_type)))
    if op not in all_ops():
        raise ParityError(f"llama.cpp has no {op} to compare with.")
    if section != "matmul":
        return op, None
    x = by_name(_value(keys, "x", str))
    if x not in X_TYPES:
        raise ParityError(f"{x} is no activation type. llama.cpp multiplies {op.format} by {op.activations}.")
    return op, x


def _check_roles(kernel: Kernel) -> None:
    roles, is_matmul = kernel.call.roles, kernel.op.section == "matmul"
    for needed in (("x",), ("k", "blocks"), ("w",) if is_matmul else ("out",)):
        if not roles.intersection(needed):
            raise ParityError(f"args must have {needed[0]!r}.")
    if "out" not in roles and roles & {"rows", "tokens", "row_end"}:
        raise ParityError("args must have 'out': a return value holds one dot product.")
    for role, partner in (("ith", "nth"), ("row_begin", "row_end")):
        if (role in roles) != (partner in roles):
            raise ParityError(f"args must have both {role!r} and {partner!r}, or neither.")
    if "ith" in roles and not roles & {"rows", "tokens"}:
        raise ParityError("'ith' splits rows, so args must have 'rows'.")
    if ("scratch" in roles) != bool(kernel.scratch):
        raise ParityError("the role 'scratch' and the key scratch = \"size_function(tokens, k)\" go together.")
    if bool(kernel.pack) != bool(kernel.packed_size):
        raise ParityError("the keys 'pack' and 'packed_size' go together.")
    if kernel.pack and not ({"w", "packed"} <= kernel.pack.roles and roles & {"rows", "row_end"}):
        raise ParityError("pack must take 'w' and 'packed', and args must have 'rows'.")


def _decoder_kernel(section: str, name: str, keys: Mapping[str, Any]) -> Kernel:
    spec = DECODER_OPS[section]
    _check_keys(keys, (*decoder_keys(spec), *(key for key in COMMON_KEYS if key != "scratch")))
    call = _call(section, name, keys)
    check_decoder_roles(spec, call.roles)
    return Kernel(
        name,
        parse_op(section, keys)[0],
        call=call,
        against=_against(keys),
        scalar_in=_strings(keys, "scalar_in"),
        takes_null=_value(keys, "takes_null", bool, False),
        assumed=parse_assumed(spec, keys, call.roles),
    )


def _call(section: str, name: str, keys: Mapping[str, Any]) -> Call:
    if isinstance(args := keys.get("args"), list):
        args = ", ".join(map(str, args))
    text, symbol = _value({"args": args}, "args", str), _value(keys, "symbol", str, name)
    return parse_arguments(symbol, text, ROLES[section])


def parse_kernel(section: str, name: str, keys: Mapping[str, Any]) -> Kernel:
    if section in DECODER_OPS:
        return _decoder_kernel(section, name, keys)
    _check_keys(keys, MATMUL_KEYS if section == "matmul" else ("type", *COMMON_KEYS))

    def helper(key: str, *roles: str) -> Call | None:
        with _inside(key):
            return parse_call(_value(keys, key, str), (*QUERY_ROLES, *roles)) if key in keys else None

    op, x = parse_op(section, keys)
    kernel = Kernel(
        name,
        op,
        x,
        call=_call(section, name, keys),
        against=_against(keys),
        returns=parse_width(_value(keys, "returns", str, "f32")),
        null_bias=_value(keys, "null_bias", bool, True),
        scratch=helper("scratch"),
        pack=helper("pack", "w", "packed", "w_stride", "w_stride_blocks"),
        packed_size=helper("packed_size"),
        scalar_in=_strings(keys, "scalar_in"),
    )
    if kernel.returns not in "fd":
        raise ParityError("returns must be f32 or f64.")
    _check_roles(kernel)
    return kernel


def check_label(label: str) -> None:
    if label != label.strip() or label in ("", "all") or "," in label:
        raise ParityError(f"A build cannot be called {label!r}: --isa and --require could not name it.")


def _builds(table: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    for label in table:
        with _inside(f"[builds] {label}"):
            if label in SETTINGS:
                raise ParityError("this key belongs above the first [section].")
            check_label(label)
            if not _value(table, label, str):
                raise ParityError("the library's path is empty.")
    return {label: folder / path for label, path in table.items()}


def parse_manifest(document: Mapping[str, Any], path: Path) -> Manifest:
    with _inside(path):
        _check_keys(document, TOP_KEYS)
        kernels: dict[str, Kernel] = {}
        for section in ROLES:
            table = _value(document, section, dict, {})
            for name in table:
                with _inside(f"[{section}] {name}"):
                    if name in SETTINGS and not isinstance(table[name], dict):
                        raise ParityError("this key belongs above the first [section].")
                    if name in kernels:
                        raise ParityError(
                            "listed twice. Give each use its own name, and symbol = ... for the function."
                        )
                    kernels[name] = parse_kernel(section, name, _value(table, name, dict))
        if not kernels:
            raise ParityError(f"no kernel is listed. Add one under {', '.join(f'[{name}]' for name in ROLES)}.")
        return Manifest(
            path,
            tuple(replace(kernel, against=kernel.against or _against(document)) for kernel in kernels.values()),
            builds=_builds(_value(document, "builds", dict, {}), path.parent),
            init=tuple(parse_call(text, ()) for text in _strings(document, "init")),
            name=_value(document, "name", str, "") or None,
            strict=_value(document, "strict", bool, False),
        )


def read_manifest(path: Path) -> Manifest:
    text = ""
    try:
        if path.stat().st_size > LARGEST_MANIFEST:
            raise ParityError(f"{path} is over 1 MiB, which no manifest is. A library goes after --lib.")
        document = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ParityError(f"Cannot read the manifest {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        # Quoted, so that a no-break space or a curly quote from a web page can be seen.
        found = re.search(r"at line ([0-9]+), column [0-9]+\)$", str(error))
        line = ": " + ascii(text.split("\n")[int(found[1]) - 1][:200]) if found else ""
        raise ParityError(f"{path} is not TOML in UTF-8: {error}{line}. `parity init` drafts a manifest.") from error
    return parse_manifest(document, path)
