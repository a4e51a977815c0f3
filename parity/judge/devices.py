"""The sound methods that devices use, and that no CPU kernel should."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity.arrays import Array, unwritten
from parity.ops.base import Case, Soundness
from parity.ops.half_sums import half_sum_bounds

LEAST_NORMAL = np.finfo(np.float32).smallest_normal
Judge = Callable[[Case], Soundness]  # of the same output, as an answer to another case


def _flushed(case: Case) -> Case | None:
    """None if it has no subnormal operand."""
    floats = {role: it for role, it in case.operands.items() if it.dtype == np.float32}
    changed = {role: it * ~tiny for role, it in floats.items() if (tiny := (abs(it) < LEAST_NORMAL) & (it != 0)).any()}
    return case.having(**changed) if changed else None


def _beyond_flushing(case: Case, output: Array, wrong: Soundness, judge: Judge) -> Array | None:
    """The wrong values that remain if subnormal operands and results may be zero."""
    if wrong.bad is None or wrong.ideal is None or output.dtype != np.float32:
        return wrong.bad
    bad = np.ones(output.shape, bool)
    for sound in (wrong, *map(judge, filter(None, [_flushed(case)]))):
        if sound.bad is None or sound.ideal is None:
            return np.zeros_like(bad)
        bad &= sound.bad & ~((output == 0) & (abs(sound.ideal) < LEAST_NORMAL))
    return bad


def on_a_device(case: Case, output: Array, wrong: Soundness, judge: Judge) -> Soundness:
    """Looks again at an output that would be wrong on a CPU."""
    for bound in half_sum_bounds(case):
        if (outside := bound.outside(output) | unwritten(output)).any():
            return Soundness("wrong", bad=outside, ideal=bound.exact, bound=bound)
        return Soundness("approximate", "half-precision", "multiplies and sums in F16")
    bad = _beyond_flushing(case, output, wrong, judge)
    if bad is None or bad.any():
        return replace(wrong, bad=bad)
    return Soundness("approximate", "flush-to-zero", "takes subnormal floats to be zero")
