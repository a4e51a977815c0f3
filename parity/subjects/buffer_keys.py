"""The keys of a manifest's line that describe its buffers: their sizes, the order of their axes, and their types."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from parity.errors import ParityError, unsupported
from parity.formats import BF16, F16, F32, I32, I64, Format, by_name
from parity.ops.base import CaseMaker, CSignature, Operand
from parity.subjects.kernel import Kernel, Ties
from parity.subjects.narrow import Types, narrowed
from parity.subjects.signature import largest_of
from parity.subjects.storage import buffers_of
from parity.words import listed

FLOATS, INDICES = (F32, F16, BF16), (I32, I64)


def _require_known(key: str, kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ParityError(f"{key}: {unsupported(kind, name, known)}")


def _limits(kernel: Kernel, stated: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    """The largest size on each axis: those that the key `limits` states, and those of sizes passed in 8 or 16 bits."""
    op, limits = kernel.op, dict(stated)
    case_maker = CaseMaker.of(op)
    _require_known("limits", "axis", limits, case_maker.largest)
    for axis, width in kernel.call.narrow_integers:
        if axis in case_maker.largest and largest_of(width) < case_maker.largest[axis]:
            limits[axis] = min(limits.get(axis, case_maker.largest[axis]), largest_of(width))
    least = {**case_maker.pool_lines, "k": case_maker.k_unit(kernel.x)}
    for axis, most in limits.items():
        if most < least.get(axis, 1):
            advice = "" if axis == "k" else f" For a kernel that takes one at a time, leave {axis} out of args."
            raise ParityError(f"limits: {axis} must be {least[axis]} or more, for the smallest cases.{advice}")
    return tuple(limits.items())


def _fixed(kernel: Kernel, stated: Mapping[str, int | str]) -> Ties:
    """The sizes that the key `fixed` states, once they are validated."""
    op = kernel.op
    axes = [*op.axes, *op.sizes, "k"]
    _require_known("fixed", "axis", [*stated, *(to for to in stated.values() if isinstance(to, str))], axes)
    for axis, to in stated.items():
        if isinstance(to, str) and (axis not in op.sizes or isinstance(stated.get(to), str)):
            raise ParityError(f"fixed: {axis} must be a whole number.")
    if int(stated.get("k", 0)) % (unit := CaseMaker.of(op).k_unit(kernel.x)):
        raise ParityError(f"fixed: k must be a multiple of {unit}.")
    return tuple(stated.items())


def _goes_in_stretches(kernel: Kernel) -> bool:
    """Whether a longer row keeps its meaning when it is cut into calls of the kernel's fixed K."""
    if "k" not in dict(kernel.fixed) or kernel.axes or kernel.pack:
        return False
    c_signature = CSignature.of(kernel.op)
    if c_signature.along_k == "summed":  # what has no K, such as a bias, would be added by every call
        return all(
            "k" in kernel.buffers.storages[role].axes
            for role in kernel.buffers.roles
            if role in kernel.buffers.storages
        )
    # A form, such as two inputs in one buffer, may not lie along K.
    return c_signature.along_k == "apart" and not kernel.roles & c_signature.forms.keys()


def _buffers(kernel: Kernel) -> dict[str, Operand]:
    returned = CSignature.of(kernel.op).without_out == "returns" and "out" not in kernel.roles and kernel.in_c
    passed = {*kernel.buffers.roles, *(() if returned else kernel.buffers.holders)}
    return {role: operand for role, operand in buffers_of(type(kernel.op)).items() if role in passed}


def _orders(kernel: Kernel, stated: Mapping[str, str | list[str]]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The order of axes of each buffer for which the key `axes` states another than the op's."""
    buffers, orders = _buffers(kernel), {}
    _require_known("axes", "buffer", stated, buffers)
    for role, text in stated.items():
        order = tuple(axis.strip() for axis in (text.split(",") if isinstance(text, str) else text))
        own, fmt = buffers[role].axes, kernel.op.format_of(buffers[role], kernel.x)
        if sorted(order) != sorted(own) or (order != own and len(set(own)) < len(own)):
            raise ParityError(f"axes: {role} must have {listed(own)} in some order, not {', '.join(order)!r}.")
        if order[-1] != own[-1] and fmt.block_size > 1:
            raise ParityError(f"axes: the {fmt} blocks of {role} run along {own[-1]}, so that must come last.")
        if order != own:
            orders[role] = order
    return tuple(orders.items())


def _choices(kernel: Kernel, operand: Operand) -> tuple[Format, ...]:
    """The types that the key `types` may give an operand. Empty where another key chooses its type."""
    op = kernel.op
    if operand.format is None or (operand.role == "x" and CSignature.of(op).x_formats):
        return ()
    if operand.role in kernel.buffers.holders and operand.format in (F16, BF16):
        return ()
    return next((family for family in (FLOATS, INDICES) if operand.format in family), ())


def _types(kernel: Kernel, stated: Mapping[str, str], floats: str | None) -> Types:
    """The type of each buffer for which the keys `types` and `floats` state another than the op's."""
    buffers = _buffers(kernel)
    _require_known("types", "buffer", stated, buffers)
    types = {role: by_name(name) for role, name in stated.items()}
    if floats is not None:
        if by_name(floats) not in FLOATS:
            raise ParityError(f"floats must be F32, F16 or BF16, not {floats!r}.")
        types = {
            role: by_name(floats) for role, operand in buffers.items() if _choices(kernel, operand) is FLOATS
        } | types
    for role, fmt in types.items():
        if not (choices := _choices(kernel, buffers[role])):
            raise ParityError(f"types: the line's other keys give the type of {role}.")
        if fmt not in choices:
            raise ParityError(f"types: {role} must be {listed(map(str, choices), 'or')}, not {fmt}.")
    return tuple((role, fmt) for role, fmt in types.items() if fmt is not buffers[role].format)


def with_buffer_keys(kernel: Kernel, keys: Mapping[str, Any]) -> Kernel:
    """The kernel with the keys `limits`, `fixed`, `axes`, `types` and `floats` of its line applied."""
    types = _types(kernel, keys.get("types", {}), keys.get("floats"))
    kernel = replace(
        kernel,
        op=narrowed(kernel.op, dict(types), kernel.buffers.holders),
        limits=_limits(kernel, keys.get("limits", {})),
        fixed=_fixed(kernel, keys.get("fixed", {})),
        orders=_orders(kernel, keys.get("axes", {})),
        types=types,
    )
    return replace(kernel, in_stretches=kernel.in_c and _goes_in_stretches(kernel))
