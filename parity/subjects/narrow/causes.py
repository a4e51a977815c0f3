"""Experiments for a kernel whose output is rounded. Those that read a fault from its last bits would misread it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from parity.arrays import Array
from parity.formats import F32
from parity.ops import OPS
from parity.ops.base import Case, CSignature, Diagnosis, Formula, KnownFaults, Lab, Op, fitting, require
from parity.ops.base.witnesses import runs_of
from parity.subjects.narrow.arithmetic import MANY_OUTPUTS, NarrowArithmetic, first_bound

MIN_FACTOR_FROM_1 = 2.0**-8  # a median of rounded values says nothing of one that is nearer


def _is_near(formula: Formula, case: Case, got: Array) -> bool:
    """Whether `formula`, computed in the kernel's narrow types, may have given the output `got` for the case."""
    arithmetic = case.op.arithmetic(case)
    return isinstance(arithmetic, NarrowArithmetic) and arithmetic.is_near(got, formula)


def _truncation(lab: Lab) -> Diagnosis | None:
    """Reports truncation if any case found it. Only a case with many outputs can, and the deciding one may be small."""
    return next(
        (Diagnosis("truncation", finding.detail) for finding in lab.history.findings if finding.cause == "truncation"),
        None,
    )


def _constant_factor(lab: Lab) -> Diagnosis | None:
    """Finds one factor by which the outputs of every case are off."""
    runs = [(case, got, case.op.arithmetic(case).judge(got)) for case, got in runs_of(lab)]
    wrong = [(got, judged.ideal) for _, got, judged in runs if judged.ideal is not None]
    require(2 * len(wrong) > len(runs))
    got, ideal = max(wrong, key=lambda run: run[0].size)
    usable = np.isfinite(ideal) & (ideal != 0)
    require(usable.sum() >= MANY_OUTPUTS)
    factor = float(np.median(got[usable] / ideal[usable]))

    def scaled(case: Case) -> Array:
        return factor * first_bound(case.op.arithmetic(case, lab.x_format), case).exact

    if abs(factor - 1) < MIN_FACTOR_FROM_1 or not all(_is_near(scaled, case, output) for case, output, _ in runs):
        return None
    return Diagnosis("constant-factor", f"every value is about {factor:.3g} times the right one")


def _other_ops(op: Op) -> Iterator[tuple[str, Formula]]:
    """The formulas of the other elementwise ops that take the same buffers, each with the words for computing it."""

    def exact(other: Op, case: Case) -> Array:
        return first_bound(other.arithmetic(replace(case, op=other)), case).exact

    if CSignature.of(op).along_k != "apart" or op.formats != (F32,):
        return
    for name, kind in OPS.items():
        has_same_buffers = (kind.operands, kind.formats) == (op.operands, op.formats)
        if name != op.name and has_same_buffers and CSignature.of(kind).along_k == "apart":
            yield f"computes the op {name}", partial(exact, kind())


def _wrong_formulas_of_op(case: Case) -> Iterator[tuple[str, Formula]]:
    """The op's known wrong formulas that give plain values, each with the words that describe it.

    `is_near` puts a tolerance for the narrow types around such values. A fault that answers with a `Case` or an
    `Arithmetic` has a bound of its own, which does not allow for narrow types, so it is left out.
    """
    float32_op = OPS[case.op.name](case.op.format, case.op.second_format)  # as registered, without the narrow types
    float32_case = replace(case, op=float32_op)
    for fault in KnownFaults.of(float32_op).of_kind("formula", float32_case):
        gives_plain_values = isinstance(fault.apply(float32_case), np.ndarray)
        if gives_plain_values:
            yield fault.detail, cast(Formula, fault.apply)


def _wrong_formula(lab: Lab) -> Diagnosis | None:
    """Finds a common wrong formula, or another op, that gives the kernel's outputs."""
    formulas = dict(_wrong_formulas_of_op(lab.case)) | dict(_other_ops(lab.op))
    require(formulas)
    runs = fitting.ordinary_runs(lab)
    fitted = [detail for detail, formula in formulas.items() if all(_is_near(formula, *run) for run in runs)]
    return Diagnosis("wrong-formula", ", or ".join(fitted)) if 0 < len(fitted) <= 2 else None


EXPERIMENTS = {
    "the rounding of its output": _truncation,
    "a dropped tail": fitting.unwritten_tail,
    "unwritten output": fitting.not_written,
    "its settings and operands": fitting.other_inputs,
    "common slips in the formula": _wrong_formula,
    "a constant factor": _constant_factor,
}
