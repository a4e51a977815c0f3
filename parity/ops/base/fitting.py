"""The experiments that suit any op: they try its known faults on a kernel's outputs, and fit its settings."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from parity.arrays import Array, differing, unwritten
from parity.faults.fit_value import WIDE_SCAN, fit_value, roundest_first
from parity.faults.rewrite import Kind, Rewrite, with_setting
from parity.faults.settings import with_factor
from parity.ops.base.causes import Diagnosis
from parity.ops.base.faults import KnownFaults
from parity.ops.base.lab import Experiments, Lab, close, require
from parity.ops.base.op import Case
from parity.ops.base.runs import Finding
from parity.ops.base.search import explains, first_that_fits, first_that_fits_in_part, is_ordinary
from parity.ops.base.witnesses import Run, Witness, all_witnesses, runs_of, wrong_witnesses
from parity.ops.base.wording import marked_places, size_text, wrong_places
from parity.words import axis_noun, listed, ranges

MOST_VALUES_BY_FORMULA = 1200  # a formula calls libm for each
MOST_FITTED_OUTPUTS = 256  # more make a fit no better


def ordinary_runs(lab: Lab) -> list[Run]:
    """The deciding run, and the cases of real or mild random values, on which two formulas are told apart."""
    return [(case, got) for case, got in runs_of(lab) if is_ordinary(lab, case)]


def faults_of_kind(lab: Lab, kind: Kind) -> list[Rewrite]:
    """The op's faults of one kind. If it has none, the experiment that asks does not apply."""
    faults = KnownFaults.of(lab.op).of_kind(kind, lab.case)
    require(faults)
    return faults


def unwritten_tail(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "unwritten tail"))


def dropped_tail(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "tail"))


def other_inputs(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "input"))


def wrong_formula(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "formula"))


def misread_inputs(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "misread"))


def fault_in_one_path(lab: Lab) -> Diagnosis | None:
    """One of the op's wrong formulas, in only some calls or some lines of the output.

    A formula leaves floats that nothing else gives. A lost or misread line is not tried: where only a few are wrong,
    many faults have the same effect."""
    require(lab.got.dtype.kind == "f")
    return first_that_fits_in_part(lab, faults_of_kind(lab, "formula"))


def not_written(lab: Lab) -> Diagnosis | None:
    if not unwritten(lab.got)[lab.bad].all():
        return None
    if lab.op.pieces:
        role, places = marked_places(lab.case, lab.bad)
        where = ", ".join(ranges(axis_noun(axis), np.unique(indices)) for axis, indices in places.items())
        return Diagnosis("not-written", f"with {size_text(lab.case)}, {role} is not written for {where}")
    if not lab.bad.any(axis=1).all():
        return Diagnosis("not-written", wrong_places(lab.case, lab.got, lab.bad))
    noun = "byte" if lab.got.itemsize == 1 else axis_noun(lab.op.out.axes[-1])
    columns = ranges(noun, np.flatnonzero(lab.bad.any(axis=0)))
    return Diagnosis("not-written", f"the output is not written at K = {lab.case.k}, for {columns}")


def fitted_values(case: Case, got: Array, name: str) -> Iterator[float]:
    """Values of one setting that bring the exact result closest to the output, the roundest first."""

    def error(value: float) -> Array:
        return np.asarray(got - case.op.arithmetic(case.having(**{name: value})).bounds[0].exact)

    return roundest_first(fit_value(error, WIDE_SCAN))


def fitted_setting(lab: Lab) -> Diagnosis | None:
    """One value of a setting, or one multiple of what it is given, that explains every run that is wrong."""
    names = [name for name, setting in lab.op.settings.items() if isinstance(setting.default, float)]
    wrong = wrong_witnesses(lab)
    require(names and len(wrong) > 2 and lab.op.arithmetic(lab.case).bounds)
    case, got, *_ = max(wrong, key=lambda witness: min(witness.got.size, MOST_FITTED_OUTPUTS))
    for name in names:
        values, own = list(fitted_values(case, got, name)), case.settings[name]
        given = listed(sorted({f"{witness.case.settings[name]:g}" for witness in wrong}), "or")
        faults = [
            with_setting(name, value, f"acts as if {name} were {value:g} where it is {given}") for value in values
        ]
        faults += (with_factor(name, factor) for factor in roundest_first(values[-1] / own)) if own else ()
        if fault := next((fault for fault in faults if explains(lab, fault, wrong)), None):
            if explains(lab, fault, all_witnesses(lab)):
                return Diagnosis(fault.cause, fault.detail)
            return Diagnosis(fault.cause, f"in the cases that fail, it {fault.detail}", is_partial=True)
    return None


def constant_factor(lab: Lab, failures: Sequence[Finding] | None = None) -> Diagnosis | None:
    """A diagnosis if every wrong output is the right one times the same factor, and else None."""
    others: list[Witness] = []
    if failures is None:
        # A norm or a soft_max with any fault in its sum is off by one factor within each row, so all cases must agree.
        failures = sorted(
            (finding for finding in lab.history.findings if finding.verdict == "wrong"),
            key=lambda finding: -finding.case.x.size,
        )
        require(not lab.case.generated)  # the fixed cases were right, so no factor holds throughout
        others = all_witnesses(lab)
    runs = [
        (finding.case, finding.output, finding.ideal)
        for finding in failures
        if finding.output is not None and finding.ideal is not None
    ]
    if not runs:
        return None
    _, got, ideal = runs[0]
    usable = np.isfinite(ideal) & (ideal != 0)
    require(usable.sum() >= 8)
    factor = float(np.median(got[usable] / ideal[usable].astype(np.float64)))
    if not np.isfinite(factor) or factor == 0 or abs(factor - 1) < 2**-20:
        return None
    runs += [(other.case, other.got, other.ideal) for other in others if other.ideal is not None]
    for case, got, ideal in runs:
        is_scaled = close(got, factor * ideal)[np.isfinite(got)].all()
        if not (is_scaled or lab.explains(case, (got / factor).astype(got.dtype))):
            return None
    ratio = Fraction(factor).limit_denominator(256)
    shown = str(ratio) if abs(ratio / Fraction(factor) - 1) < 2**-20 else f"{factor:.7g}"
    detail = f"every value is {shown} times the right one"
    if any(other.bad is None and other.got.any() for other in others):
        return Diagnosis("constant-factor", f"in the cases that fail, {detail}", is_partial=True)
    return Diagnosis("constant-factor", detail)


def formulas_with_its_bits(lab: Lab) -> list[Rewrite]:
    """The usual ways to write the op that give the kernel's bits in every run."""
    runs = [run for run in runs_of(lab) if run[0].x.size <= MOST_VALUES_BY_FORMULA]

    def gives_its_bits(fault: Rewrite) -> bool:
        outputs = ((case.canonical(np.asarray(fault.apply(case)).reshape(got.shape)), got) for case, got in runs)
        return not any(differing(want, got).any() for want, got in outputs)

    return [fault for fault in KnownFaults.of(lab.op).of_kind("sound", lab.case) if runs and gives_its_bits(fault)]


def other_formula(lab: Lab) -> Diagnosis | None:
    """Finds which of the usual ways to write the op in float32 gives a sound kernel's bits."""
    if lab.finding.cause:
        return None
    fitting = formulas_with_its_bits(lab)
    if lab.history.matches and not fitting:
        return Diagnosis("other-formula", f"computes it as {lab.history.matches[0]} does, not as {lab.history.closest}")
    if not fitting:
        detail = "is the right function within float32 rounding, but none of the usual ways to write it gives its bits"
        return Diagnosis("other-order", detail, "follow llama.cpp's steps, or pass --accept rounding")
    twins = f". These inputs cannot tell that from: {fitting[1].detail}" if fitting[1:] else ""
    return Diagnosis(fitting[0].cause, fitting[0].detail + twins)


EXPERIMENTS: Experiments = {
    "a dropped tail": unwritten_tail,
    "unwritten output": not_written,
    "its settings and operands": other_inputs,
    "a constant factor": constant_factor,
    "common slips in the formula": wrong_formula,
    "misread settings and operands": misread_inputs,
    "any one value of a setting": fitted_setting,
}
