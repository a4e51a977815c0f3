"""Experiments for an `Activation`: overflow on the way, another curve, and mistyped constants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, cast

import numpy as np

from parity.arrays import Array
from parity.faults.fit_value import fit_value, roundest_first
from parity.numeric.bounded import ULP
from parity.ops.activation import Activation, factor_of, with_constants
from parity.ops.base import Case, Diagnosis, Diagnostics, Estimate, Experiments, KnownFaults, Lab, fitting, require
from parity.ops.base.causes import ACCEPT
from parity.ops.base.witnesses import Run, runs_of

MAGNITUDES = 10 ** np.arange(-4, 2.01, 0.125)  # where a mistyped constant is first looked for


def _op(lab: Lab) -> Activation:
    return cast(Activation, lab.op)


def _is_float32_of(exact: Array, case: Case, got: Array) -> bool:
    """Tighter than a bound that allows a table. 1 + tanh and 1 + erf cancel, which leaves some ulp of x."""
    terms = np.abs(case.x * factor_of(case))
    allowed = (16 * np.abs(exact) + 4 * terms) * ULP + 2.0**-100
    return bool(((np.abs(got - exact) <= allowed) | (got == exact.astype(got.dtype))).all())


def _is_rounding_of(estimate: Estimate, got: Array) -> bool:
    return estimate.judge(got).verdict == "rounding"


def _tamed(lab: Lab, case: Case) -> Case:
    tame = _op(lab).mistakes.tame
    assert tame
    return case.having(x=case.x.clip(-tame, tame))


def _ordinary_runs(lab: Lab) -> list[Run]:
    """Cases without extreme values, with the kernel's outputs, so that a second fault that only large values meet does
    not hide the first."""
    cases = [
        _tamed(lab, case) if _op(lab).mistakes.tame else case for case, _ in runs_of(lab) if "extremes" not in case.name
    ]
    return [(case, case.canonical(lab.output(case))) for case in cases]


def overflows(lab: Lab) -> Diagnosis | None:
    require(_op(lab).mistakes.tame)
    lost = lab.bad & ~np.isfinite(lab.got)
    if not (lost.any() and lab.is_right(_tamed(lab, lab.case))):
        return None
    at = np.abs(lab.case.x[lost]).argmin()
    what = "NaN" if np.isnan(lab.got[lost][at]) else "Inf"
    detail = f"gives {what} where exp overflows, as at x = {lab.case.x[lost][at]:g}"
    return Diagnosis("not-stabilized", detail, _op(lab).mistakes.against_overflow)


def wrong_far_out(lab: Lab) -> Diagnosis | None:
    require(_op(lab).mistakes.tame)
    if not all(lab.is_right(_tamed(lab, case)) for case, _ in runs_of(lab)):
        return None
    detail = f"is right while |x| is at most {_op(lab).mistakes.tame:g}, and wrong further out"
    return Diagnosis("value-dependent", detail)


def other_op(lab: Lab) -> Diagnosis | None:
    runs = _ordinary_runs(lab)
    for fault in fitting.faults_of_kind(lab, "other op"):
        if all(_is_rounding_of(cast(Estimate, fault.apply(case)), got) for case, got in runs):
            return Diagnosis(fault.cause, fault.detail, fault.fix)
    return None


def _fitted(op: Activation, name: str, case: Case, got: Array) -> Iterator[float]:
    """Values of one constant that bring the curve closest to the output, the roundest first."""

    def error(value: float) -> Array:
        return np.asarray(got - with_constants(op, case, {name: value}).exact)

    return roundest_first(fit_value(error, [*MAGNITUDES, *-MAGNITUDES]))


def _mistyped(op: Activation, runs: Sequence[Run], fits: Callable[[Estimate, Case, Array], bool]) -> str | None:
    def all_fit(constants: dict[str, float]) -> bool:
        return all(fits(with_constants(op, case, constants), case, got) for case, got in runs)

    if all_fit({}):
        return None
    for name, right in op.constants.items():
        for value in _fitted(op, name, *max(runs, key=lambda run: min(run[1].size, 1024))):
            if all_fit({name: value}):
                return f"has {value:.7g} in place of {right:.7g} for {name}"
    return None


def _mistyped_in_float32(op: Activation, runs: Sequence[Run]) -> str | None:
    return _mistyped(op, runs, lambda estimate, case, got: _is_float32_of(estimate.exact, case, got))


def mistyped_constant(lab: Lab) -> Diagnosis | None:
    op = _op(lab)
    require(op.constants)
    runs = _ordinary_runs(lab)
    # A kernel with a table of halves shows fewer of the constant's digits.
    detail = _mistyped_in_float32(op, runs) or _mistyped(
        op, runs, lambda estimate, _, got: _is_rounding_of(estimate, got)
    )
    return Diagnosis("wrong-formula", detail, "correct that constant") if detail else None


def harmless_mistake(lab: Lab) -> Diagnosis | None:
    """A kernel that is within a bound, though what it computes to float32's precision is another function."""
    op, runs = _op(lab), _ordinary_runs(lab)
    if all(_is_float32_of(op.arithmetic(case).exact, case, got) for case, got in runs):
        return None
    for fault in KnownFaults.of(op).of_kind("formula", lab.case):
        if all(_is_float32_of(np.asarray(fault.apply(case)), case, got) for case, got in runs):
            return Diagnosis(fault.cause, fault.detail, fault.fix)
    mistyped = _mistyped_in_float32(op, runs)
    return Diagnosis("wrong-formula", mistyped, "correct that constant") if mistyped else None


class ActivationDiagnostics(Diagnostics, of=Activation):
    experiments: ClassVar[Experiments] = {
        "an exp that overflows": overflows,
        **fitting.EXPERIMENTS,
        "the other activations": other_op,
        "any one value of a constant": mistyped_constant,
        "large values alone": wrong_far_out,
    }

    def explain_sound(self, lab: Lab) -> Diagnosis | None:
        if lab.finding.verdict == "approximate" and (formulas := fitting.formulas_with_its_bits(lab)):
            return Diagnosis(
                formulas[0].cause, formulas[0].detail, "compute it in float32, or pass --accept approximate"
            )
        return harmless_mistake(lab) or super().explain_sound(lab)

    def amend(self, lab: Lab, found: Diagnosis) -> Diagnosis:
        if found.cause != "signed-zero":
            return found
        return replace(
            found, fix="0 times a negative number is -0, and 0 - 0 is +0: select as llama.cpp does, " + ACCEPT
        )
