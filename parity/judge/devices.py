"""Judges a device's output. A device has further sound methods, and may take subnormal floats to be zero."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.ops.base import Arithmetic, Case, Soundness

LEAST_NORMAL = np.finfo(np.float32).smallest_normal


def _flushed(case: Case) -> Case | None:
    """The case with its subnormal operands as zeros, or None if it has none."""
    changed = {}
    for role, values in case.operands.items():
        if values.dtype == np.float32 and (tiny := (abs(values) < LEAST_NORMAL) & (values != 0)).any():
            changed[role] = values * ~tiny
    return case.having(**changed) if changed else None


def judge_on_device(case: Case, x_format: Format | None, arithmetic: Arithmetic, output: Array) -> Soundness:
    """`arithmetic` is the op's for this case and `x_format`. `output` is canonical."""
    sound = arithmetic.on_a_device().judge(output)
    if sound.bad is None or sound.ideal is None or output.dtype != np.float32:
        return sound
    bad = sound.bad & ~((output == 0) & (abs(sound.ideal) < LEAST_NORMAL))
    if bad.any() and (flushed := _flushed(case)):
        of_flushed = judge_on_device(flushed, x_format, flushed.op.arithmetic(flushed, x_format), output).bad
        bad &= False if of_flushed is None else of_flushed
    if bad.any():
        return replace(sound, bad=bad)
    return Soundness("approximate", "flush-to-zero", "takes subnormal floats to be zero", bound=sound.bound)
