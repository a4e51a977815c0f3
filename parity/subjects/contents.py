"""What each buffer of a C kernel's call starts with, and the strides with which it is laid out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.native.call_table import Argument
from parity.ops.base import Case, CSignature, Operand, neutral_values, picks_for, size_text
from parity.subjects.kernel import Kernel
from parity.subjects.narrow import stored
from parity.subjects.storage import Arrangement

MAX_STRIDE_ROUNDS = 8  # of making shared strides agree


class Content(NamedTuple):
    """What a buffer starts with."""

    extents: tuple[int, ...]  # the last counts blocks
    values: Array | None = None
    picks: Mapping[str, Array] = {}  # by axis, the line of `values` that each line of the buffer copies


def contents_of(
    kernel: Kernel, case: Case, indices: Mapping[str, Array | int]
) -> tuple[dict[str, Content], dict[str, Argument]]:
    """By role, the content of each buffer, and the arguments that stand in for a buffer: NULL, or a value of it.

    `indices` has, for each axis that the caller loops over, the line at which each call starts.
    """
    op, c_signature = case.op, CSignature.of(case.op)
    forms = c_signature.in_forms(case, kernel.knows)
    passed = {
        **c_signature.passed(case, kernel.x),
        **{role: form for role, form in forms.items() if isinstance(form, np.ndarray)},
    }
    scalars: dict[str, Argument] = {role: form for role, form in forms.items() if role not in passed}
    contents = {}
    for operand in op.operands:
        if not kernel.roles & {operand.role, operand.by_value}:
            continue
        if operand.role in passed:
            values, picks = passed[operand.role], picks_for(case, operand)
        elif kernel.buffers.gets_null_for(operand):
            scalars[operand.role] = 0
            continue
        else:
            values, picks = neutral_values(case, operand), {}
        if operand.by_value:
            each = values[picks[operand.axes[0]]] if picks else values
            scalars[operand.by_value] = each[indices.get(operand.axes[0], 0)]
        contents[operand.role] = _operand_content(kernel, case, operand, values, picks)
    for result in op.results():
        if result.role in kernel.buffers.holders:
            contents[result.role] = _result_content(case, result)
    return contents, scalars


def _operand_content(
    kernel: Kernel, case: Case, operand: Operand, values: Array, picks: Mapping[str, Array]
) -> Content:
    """The operand's values, in the type in which the kernel takes them."""
    fmt = kernel.buffers.storages[operand.role].format
    if fmt is not (own := case.op.format_of(operand, kernel.x)):
        values = stored(values, fmt, own)
    shape = *values.shape[:-1], values.shape[-1] * values.itemsize // fmt.block_bytes
    extents = (len(picks[axis]) if axis in picks else size for axis, size in zip(operand.axes, shape, strict=True))
    return Content(tuple(extents), values, picks)


def _result_content(case: Case, result: Operand) -> Content:
    """The content of a result's buffer. It has no values, unless the op updates an operand in it."""
    op = case.op
    *outer, last = result.extents(case.sizes) if op.pieces else case.out_extents
    extents = (*outer, last * op.out_dtype.itemsize // op.format_of(result).block_bytes)
    if updated := CSignature.of(op).updates:
        return Content(
            extents, case[updated], {axis: case.picks[axis] for axis in result.axes[:1] if axis in case.picks}
        )
    return Content(extents)


def arrange(
    kernel: Kernel, case: Case, contents: Mapping[str, Content], padded: bool
) -> tuple[dict[str, Arrangement], dict[str, int]]:
    """By role, how each buffer is laid out, and the value of each stride and capacity.

    Buffers that share a stride get the largest that any of them needs.
    """
    least: dict[str, int] = {}
    for _ in range(MAX_STRIDE_ROUNDS):
        found = {
            role: Arrangement(kernel.buffers.storages[role], content.extents, padded, least)
            for role, content in contents.items()
        }
        values = {role: value for arrangement in found.values() for role, value in arrangement.values.items()}
        for roles in kernel.buffers.shared_spacings:
            least |= dict.fromkeys(roles, max(values.get(role, 0) for role in roles))
        if all(values.get(role, value) == value for role, value in least.items()):
            return found, values | least
    shared = ", ".join(map("=".join, kernel.buffers.shared_spacings))
    raise ParityError(f"{kernel.name}: no layout with {size_text(case)} has {shared}.")
