"""What a manifest may say of a kernel for an op of the decoder, and which cases such a kernel can take."""

from collections.abc import Collection, Mapping
from typing import Any

from parity.errors import ParityError
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import ROPE_MODES, DecoderOp, Number

Assumed = tuple[tuple[str, Number], ...]
LARGEST_SETTING = {int: 2**24, float: 3e38}


def decoder_keys(op: DecoderOp) -> tuple[str, ...]:
    optional = any(operand.neutral is not None for operand in op.operands)
    return (*["type"] * bool(op.types), *["takes_null"] * optional, *op.settings)


def check_decoder_roles(op: DecoderOp, roles: Collection[str]) -> None:
    needed = [(it.role, it.by_value) for it in op.operands if it.neutral is None] + [("k", None)]
    for role, alternative in needed + [("out", None)] * (not op.in_place):
        if role not in roles and alternative not in roles:
            raise ParityError(f"args must have {role!r}" + (f" or {alternative!r}." if alternative else "."))
    outer, inner = op.axes[0], op.axes[-1]
    if outer in roles and inner not in roles:
        raise ParityError(f"args has {outer!r}, so it must have {inner!r} too.")
    for operand in op.operands:
        if operand.by_value in roles and outer in roles:
            raise ParityError(f"{operand.by_value!r} is one value, but args has {outer!r}. Use {operand.role!r}.")


def parse_assumed(op: DecoderOp, keys: Mapping[str, Any], roles: Collection[str]) -> Assumed:
    """The settings that are built into the kernel, where the manifest states them."""
    assumed = []
    for name in filter(keys.__contains__, op.settings):
        value, kind = keys[name], type(op.settings[name])
        if name in roles:
            raise ParityError(f"{name!r} is in args, so the cases choose it. Remove the key {name!r}.")
        if name == "mode":
            if not isinstance(value, str) or value.lower() not in ROPE_MODES:
                raise ParityError(f"'mode' must be {' or '.join(map(repr, ROPE_MODES))}, not {value!r}.")
            value = ROPE_MODES[value.lower()]
        if type(value) not in (int, kind) or not 0 <= value < LARGEST_SETTING[kind]:
            number = "a whole number" if kind is int else "a number"
            raise ParityError(f"{name!r} must be {number} from 0 to {LARGEST_SETTING[kind]}, not {value!r}.")
        assumed.append((name, value))
    return tuple(assumed)


def refusal(case: DecoderCase, roles: Collection[str], assumed: Assumed) -> str | None:
    """Why a kernel with these roles cannot take the case."""
    for operand in case.spec.operands:
        if operand.neutral is not None and operand.role in case.others and operand.role not in roles:
            return f"takes no {operand.role}"
    built_in = case.resolve(dict(assumed))
    for name, value in case.settings.items():
        if name not in roles and built_in[name] != value:
            return f"has {name} = {built_in[name]:g} built in, not {value:g}"
    return None
