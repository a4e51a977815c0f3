"""The experiments that suit any op: they try its known faults on a kernel's outputs, and fit its settings."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from parity.arrays import Array, differing, unwritten
from parity.inputs.noise import Noise
from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.causes import Diagnosis
from parity.ops.base.faults import Kind, KnownFault, KnownFaults, with_settings
from parity.ops.base.fit_value import WIDE_SCAN, fit_value, roundest_first
from parity.ops.base.lab import Experiments, Lab, close, require
from parity.ops.base.op import Case
from parity.ops.base.runs import Finding
from parity.ops.base.soundness import Arithmetic
from parity.ops.base.wording import axis_noun, marked_places, size_text
from parity.words import listed, ranges

Run = tuple[Case, Array]
SIBLING_CASES, MOST_SIBLING_WORK = 8, 1 << 18
MOST_VALUES_BY_FORMULA = 1200  # a formula calls libm for each


def _siblings(lab: Lab) -> Iterator[Case]:
    """A generated case may be the only one with its features, and too small to refute anything. These are like it."""
    case = lab.case
    case_maker = CaseMaker.of(case.op)
    if case.generated and case_maker.has_own_pools and case.work <= MOST_SIBLING_WORK:
        optional = [
            operand.role for operand in case.op.operands if operand.neutral is not None and operand.role in case
        ]
        for number in range(SIBLING_CASES):
            yield case.having(**case_maker.pool(Noise(f"sibling {number}"), case.sizes, optional, case.given).operands)


def runs_of(lab: Lab) -> list[Run]:
    """The deciding run, which may be too small to tell hypotheses apart, and the op's other cases."""
    cases = (
        case
        for case in (*CaseMaker.of(lab.op).cases(Noise(str(lab.op))), *_siblings(lab))
        if lab.kernel.takes(case) and not case.advisory
    )
    return [(lab.case, lab.got), *((case, case.canonical(lab.output(case))) for case in cases)]


def _is_ordinary(lab: Lab, case: Case) -> bool:
    return case is lab.case or "real" in case.name or "length-37" in case.name


def ordinary_runs(lab: Lab) -> list[Run]:
    """The deciding run, and the cases of real or mild random values, on which two formulas are told apart."""
    return [(case, got) for case, got in runs_of(lab) if _is_ordinary(lab, case)]


def _bad(case: Case, got: Array) -> Array | None:
    return case.op.arithmetic(case).judge(got).bad


def faults_of_kind(lab: Lab, kind: Kind) -> list[KnownFault]:
    """The op's known faults of one kind. If it has none, the experiment that asks does not apply."""
    faults = KnownFaults.of(lab.op).of_kind(kind, lab.case)
    require(faults)
    return faults


def _is_near(want: Array, got: Array) -> bool:
    # Loose enough for float32 steps, and tighter than any two wrong formulas are apart.
    near = close(got, want, np.abs(want) + 1e-3, 2.0**-14) | ~np.isfinite(want + got)
    return bool(near.all() and np.isfinite(want).any() == np.isfinite(got).any())


def explains_all(lab: Lab, fault: KnownFault, runs: Sequence[Run]) -> bool:
    """Whether the fault gives the kernel's output in every run, and in one at least where that is wrong."""
    predicted = []
    for case, got in runs:
        if not fault.shows_on(case):
            continue
        answer = fault.rewrite(case)
        if answer is None:  # the output may be anything, but it is not right by chance
            if lab.explains(case, got):
                return False
            continue
        if isinstance(answer, Case):
            fits = answer.op.is_valid(answer) and lab.explains(answer, got)
        elif isinstance(answer, Arithmetic):
            fits = answer.judge(got).bad is None
        else:  # values with no bound, which one tolerance suits only on ordinary inputs
            fits = not _is_ordinary(lab, case) or _is_near(answer.reshape(got.shape), got)
        if not fits:
            return False
        predicted.append((case, got))
    return any(case is lab.case or not lab.explains(case, got) for case, got in predicted)


def first_that_fits(lab: Lab, faults: Iterable[KnownFault], runs: Sequence[Run] = ()) -> Diagnosis | None:
    """Names the first of the faults that explains these runs, or by default all of `runs_of`."""
    runs = runs or runs_of(lab)
    return next((fault.diagnosis for fault in faults if explains_all(lab, fault, runs)), None)


def unwritten_tail(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "unwritten tail"))


def dropped_tail(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "tail"))


def other_inputs(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "input"))


def wrong_formula(lab: Lab) -> Diagnosis | None:
    return first_that_fits(lab, faults_of_kind(lab, "formula"))


def not_written(lab: Lab) -> Diagnosis | None:
    if not unwritten(lab.got)[lab.bad].all():
        return None
    if lab.op.pieces:
        role, places = marked_places(lab.case, lab.bad)
        where = ", ".join(ranges(axis_noun(axis), np.unique(indices)) for axis, indices in places.items())
        return Diagnosis("not-written", f"with {size_text(lab.case)}, {role} is not written for {where}")
    noun = "byte" if lab.got.itemsize == 1 else axis_noun(lab.op.out.axes[-1])
    columns = ranges(noun, np.flatnonzero(lab.bad.any(axis=0)))
    return Diagnosis("not-written", f"the output is not written at K = {lab.case.k}, for {columns}")


def fitted_values(case: Case, got: Array, name: str) -> Iterator[float]:
    """Values of one setting that bring the exact result closest to the output, the roundest first."""

    def error(value: float) -> Array:
        return np.asarray(got - case.op.arithmetic(with_settings(case, **{name: value})).bounds[0].exact)

    return roundest_first(fit_value(error, WIDE_SCAN))


def fitted_setting(lab: Lab) -> Diagnosis | None:
    """One value that explains every run that is wrong, and some run at least that is large enough to tell."""
    names = [name for name, setting in lab.op.settings.items() if isinstance(setting.default, float)]
    wrong = [(case, got) for case, got in runs_of(lab) if _bad(case, got) is not None]
    require(names and len(wrong) > 2 and lab.op.arithmetic(lab.case).bounds)
    case, got = max(wrong, key=lambda run: min(run[1].size, 256))
    for name in names:
        for value in fitted_values(case, got, name):
            if all(_bad(with_settings(other, **{name: value}), output) is None for other, output in wrong):
                given = listed(sorted({f"{other.settings[name]:g}" for other, _ in wrong}), "or")
                return Diagnosis("setting", f"acts as if {name} were {value:g} where it is {given}")
    return None


def constant_factor(lab: Lab, failures: Sequence[Finding] | None = None) -> Diagnosis | None:
    """A diagnosis if every wrong output is the right one times the same factor, and else None."""
    if failures is None:
        # A norm or a soft_max with any fault in its sum is off by one factor within each row, so all cases must agree.
        failures = sorted(
            (finding for finding in lab.history.findings if finding.verdict == "wrong"),
            key=lambda finding: -finding.case.x.size,
        )
        require(not lab.case.generated)  # the fixed cases were right, so no factor holds throughout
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
    for case, got, ideal in runs:
        is_scaled = close(got, factor * ideal)[np.isfinite(got)].all()
        if not (is_scaled or lab.explains(case, (got / factor).astype(got.dtype))):
            return None
    ratio = Fraction(factor).limit_denominator(256)
    shown = str(ratio) if abs(ratio / Fraction(factor) - 1) < 2**-20 else f"{factor:.7g}"
    return Diagnosis("constant-factor", f"every value is {shown} times the right one")


def other_formula(lab: Lab) -> Diagnosis | None:
    """Finds which of the usual ways to write the op in float32 gives a sound kernel's bits."""
    if lab.finding.cause:
        return None
    runs = [run for run in runs_of(lab) if run[0].x.size <= MOST_VALUES_BY_FORMULA]

    def gives_its_bits(fault: KnownFault) -> bool:
        outputs = ((case.canonical(np.asarray(fault.rewrite(case)).reshape(got.shape)), got) for case, got in runs)
        return not any(differing(want, got).any() for want, got in outputs)

    fitting = [fault for fault in KnownFaults.of(lab.op).of_kind("sound", lab.case) if runs and gives_its_bits(fault)]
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
    "any one value of a setting": fitted_setting,
}
