"""Comparing bits, and saying where they differ."""

import numpy as np

from parity.arrays import Array
from parity.inputs.case import Case
from parity.judge.result import Mismatch
from parity.native.placement import POISON

MAP_SIZE = (16, 64)
ULP_BUCKETS = 33


def bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def differing(got: Array, want: Array) -> Array:
    """Of canonical outputs, so +0 is not -0 and all NaNs are one."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), "outputs are never trimmed or broadcast"
    return np.asarray(bits(got) != bits(want))


def unwritten(output: Array) -> Array:
    return np.asarray(bits(output) == int.from_bytes(bytes([POISON]) * output.itemsize))


def ulp_distance(got: Array, want: Array) -> Array:
    """How many values of their type apart; NaN counts as lying beyond infinity."""

    def in_order(values: Array) -> Array:
        magnitude = bits(np.abs(values)).astype(np.int64)
        return np.where(np.signbit(values), -magnitude, magnitude)

    return np.asarray(np.abs(in_order(got) - in_order(want)))


def ulp_histogram(distances: Array) -> Array:
    return np.bincount(np.frexp(distances)[1], minlength=ULP_BUCKETS)


def show_float(value: np.float32) -> str:
    return f"0x{value.tobytes()[::-1].hex()} ({value!s})"


def mismatch_map(mask: Array) -> tuple[str, ...]:
    for axis, most in enumerate(MAP_SIZE):
        length = mask.shape[axis]
        mask = np.logical_or.reduceat(mask, np.arange(min(length, most)) * length // min(length, most), axis=axis)
    return tuple("".join(".x"[cell] for cell in line) for line in mask.tolist())


def describe_position(case: Case, line: int, column: int) -> str:
    def row(index: int) -> int:
        return index if case.row_numbers is None else int(case.row_numbers[index])

    if case.op.section == "matmul":
        return f"token {line}, row {row(column)}"
    if case.op.section != "quantize":
        return f"row {row(line)}, element {column}"
    block, offset = divmod(column, case.op.format.block_bytes)
    return f"row {row(line)}, block {block}, {case.op.format.field_at(offset)}"


def first_mismatch(case: Case, got: Array, want: Array, mask: Array) -> Mismatch:
    line, column = (int(index) for index in np.unravel_index(mask.argmax(), mask.shape))
    ours, theirs, position = got[line, column], want[line, column], describe_position(case, line, column)
    if got.dtype == np.uint8:
        shown = (f"0x{byte:02x} ({byte.view(np.int8)})" for byte in (ours, theirs))
        return Mismatch(case.name, position, next(shown), next(shown), None, mismatch_map(mask))
    ulp = int(ulp_distance(ours, theirs))
    return Mismatch(case.name, position, show_float(ours), show_float(theirs), ulp, mismatch_map(mask))
