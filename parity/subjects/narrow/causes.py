"""Experiments for a kernel whose output is rounded. Those that read a fault from its last bits would misread it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.formats import F32
from parity.ops import OPS
from parity.ops.base import Case, Diagnosis, Formula, Lab, Op, fitting, require
from parity.subjects.narrow.arithmetic import MANY, NarrowArithmetic, first_bound

LEAST_FACTOR = 2.0**-8  # from 1; a median of rounded values says nothing of one that is nearer


def _is_near(formula: Formula, case: Case, got: Array) -> bool:
    arithmetic = case.op.arithmetic(case)
    return isinstance(arithmetic, NarrowArithmetic) and arithmetic.is_near(got, formula)


def _truncation(lab: Lab) -> Diagnosis | None:
    """Only a case with many outputs shows it."""
    return next((Diagnosis("truncation", it.detail) for it in lab.history.findings if it.cause == "truncation"), None)


def _factor(lab: Lab) -> Diagnosis | None:
    runs = [(case, got, case.op.arithmetic(case).judge(got)) for case, got in fitting.runs_of(lab)]
    wrong = [(got, it.ideal) for _, got, it in runs if it.ideal is not None]
    require(2 * len(wrong) > len(runs))
    got, ideal = max(wrong, key=lambda run: run[0].size)
    usable = np.isfinite(ideal) & (ideal != 0)
    require(usable.sum() >= MANY)
    factor = float(np.median(got[usable] / ideal[usable]))
    scaled = (
        _is_near(lambda it: factor * first_bound(it.op.arithmetic(it, lab.x_format), it).exact, *run[:2])
        for run in runs
    )
    if abs(factor - 1) < LEAST_FACTOR or not all(scaled):
        return None
    return Diagnosis("constant-factor", f"every value is about {factor:.3g} times the right one")


def _other_ops(op: Op) -> Iterator[tuple[str, Formula]]:
    """The elementwise ones that take the same buffers."""

    def exact(other: Op, case: Case) -> Array:
        return first_bound(other.arithmetic(replace(case, op=other)), case).exact

    for name, kind in OPS.items() if op.along_k == "apart" and op.formats == (F32,) else ():
        if name != op.name and (kind.along_k, kind.operands, kind.formats) == ("apart", op.operands, op.formats):
            yield f"computes the op {name}", partial(exact, kind())


def _slip(lab: Lab) -> Diagnosis | None:
    slips = {**lab.op.slips(), **dict(_other_ops(lab.op))}
    require(slips)
    runs = [run for run in fitting.runs_of(lab) if run[0] is lab.case or re.search("real|length-37", run[0].name)]
    fitted = [detail for detail, slip in slips.items() if all(_is_near(slip, *run) for run in runs)]
    return Diagnosis("wrong-formula", ", or ".join(fitted)) if 0 < len(fitted) <= 2 else None


EXPERIMENTS = {
    "the rounding of its output": _truncation,
    "a dropped tail": fitting.dropped_tail,
    "unwritten output": fitting.not_written,
    "its settings and operands": fitting.other_inputs,
    "common slips in the formula": _slip,
    "a constant factor": _factor,
}
