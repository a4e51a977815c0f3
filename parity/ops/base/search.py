"""The search for the rewrite that gives a C kernel's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.ops.base.causes import NO_FIX, Diagnosis
from parity.ops.base.faults import changed_roles
from parity.ops.base.lab import Lab, close, require
from parity.ops.base.op import Case
from parity.ops.base.soundness import Arithmetic
from parity.ops.base.witnesses import Witness, all_witnesses, wrong_witnesses
from parity.ops.base.wording import wrong_places

MOST_ALIKE = 2  # further faults that are named where they fit too
# A fault accounts for a wrong output if it leaves at most this share of the error. A wide bound alone proves nothing.
MOST_ERROR_LEFT = 0.25
LEAST_SHARE_ACCOUNTED = 0.25  # of the wrong outputs; the rest may come from outside an operand
LEAST_OUTPUTS_FOR_A_PART, LEAST_RUNS_FOR_A_PART, LEAST_SHARE_FOR_A_PART = 16, 2, 0.5
VISIBLE_CHANGE = 2.0**-12  # of the largest output; well above what float32 sums lose
NONSENSE = (ValueError, LookupError, ArithmeticError)  # from an op, for a case that no one could mean


class Prediction(NamedTuple):
    misfits: Array  # where the fault does not give the kernel's output
    accounted: Array  # where the output is wrong, and the fault shows why


def is_ordinary(lab: Lab, case: Case) -> bool:
    """Whether the case has real or mild random values, on which two formulas can be told apart."""
    return case is lab.case or "real" in case.name or "length-37" in case.name


def _has_new_nans(case: Case, answer: Case) -> bool:
    floats = (role for role in changed_roles(case, answer) if role in answer and answer[role].dtype.kind == "f")
    return any(np.isnan(answer[role]).any() and not np.isnan(case[role]).any() for role in floats if role in case)


def _reproduced(value: Array, witness: Witness) -> Array:
    """The wrong outputs that a fault's values give. To lie within the fault's bound is not enough."""
    _, got, bad, ideal = witness
    if bad is None or ideal is None:
        return _or_nowhere(bad, got)
    is_nearer = np.abs(got - value) <= MOST_ERROR_LEFT * np.abs(got - ideal.astype(np.float64))
    is_equal = (got == value.astype(got.dtype)) | (np.isnan(got) & np.isnan(value))
    return np.asarray(bad & ((is_nearer & np.isfinite(got)) | is_equal))


def _missing(lab: Lab, value: Array, witness: Witness) -> Array:
    """The outputs of a right run that a fault would change visibly, and that the kernel has unchanged. A wide bound
    would let both pass."""
    case, got, bad, _ = witness
    if bad is not None or (right := case.op.arithmetic(case, lab.x_format).value) is None:
        return np.zeros(got.shape, bool)
    right = right.reshape(got.shape).astype(np.float64)
    change = np.abs(value - right)
    # The whole run decides, since rounding leaves some single outputs on the right value by chance.
    is_visible = change > VISIBLE_CHANGE * np.abs(right).max()
    is_unchanged = np.abs(got - right)[is_visible].sum() < MOST_ERROR_LEFT / 4 * change[is_visible].sum()
    return np.asarray(is_visible & is_unchanged)


def _of_case(lab: Lab, answer: Case, witness: Witness) -> Prediction:
    case, got, bad, ideal = witness
    nowhere = np.zeros(got.shape, bool)
    if answer.out_shape != case.out_shape or not answer.op.is_valid(answer):
        return Prediction(~nowhere, nowhere)
    if answer.settings == case.settings and not changed_roles(case, answer):
        return Prediction(_or_nowhere(bad, got), nowhere)
    arithmetic = answer.op.arithmetic(answer, lab.x_format)
    if got.dtype.kind != "f" or arithmetic.value is None:
        misfits = _or_nowhere(lab.judge(answer, got).bad, got)
        return Prediction(misfits, _or_nowhere(bad, got) & ~misfits)
    value = arithmetic.value.reshape(got.shape)
    is_known = ~np.isnan(value) if _has_new_nans(case, answer) else ~nowhere
    agrees = nowhere
    if bad is not None and ideal is not None:
        agrees = is_known & _reproduced(value, witness)
        bound = arithmetic.widest_bound
        if not agrees.any() and bound and (misfits := bound.outside(got) & bad & is_known).any():
            return Prediction(misfits, nowhere)  # most end here, which spares the bounds of the op's other methods
    misfits = _or_nowhere(arithmetic.judge(got).bad, got) & is_known
    if not misfits.any():
        misfits = _missing(lab, value, witness)
    return Prediction(misfits, agrees & ~misfits)


def _or_nowhere(marked: Array | None, got: Array) -> Array:
    return np.zeros(got.shape, bool) if marked is None else marked


def prediction(lab: Lab, fault: Rewrite, witness: Witness) -> Prediction | None:
    """Compares one run with what the fault would give. None if the run says nothing about it."""
    case, got, bad, _ = witness
    if not fault.shows_on(case):
        return None
    nowhere = np.zeros(got.shape, bool)
    wrong = _or_nowhere(bad, got)
    try:
        answer = fault.apply(case)
        if isinstance(answer, Case):
            return _of_case(lab, answer, witness)
    except NONSENSE:
        return Prediction(~nowhere, nowhere)
    if answer is None:  # the output may be anything, but it is not right by chance
        return None if wrong.any() else Prediction(~nowhere, nowhere)
    if isinstance(answer, Arithmetic):
        misfits = _or_nowhere(answer.judge(got).bad, got)
        if got.dtype.kind == "f" and answer.value is not None:
            value = answer.value.reshape(got.shape)
            wrong, misfits = _reproduced(value, witness), misfits | _missing(lab, value, witness)
        return Prediction(misfits, wrong & ~misfits)
    if not is_ordinary(lab, case):  # values with no bound, which one tolerance suits only on ordinary inputs
        return None
    want = answer.reshape(got.shape)
    # Loose enough for float32 steps, and tighter than any two wrong formulas are apart.
    is_near = close(got, want, np.abs(want) + 1e-3, 2.0**-14) | ~np.isfinite(want + got)
    is_near &= np.isfinite(want).any() == np.isfinite(got).any()
    return Prediction(~is_near, wrong & is_near & (np.isfinite(want) == np.isfinite(got)))


def explains(lab: Lab, fault: Rewrite, witnesses: Sequence[Witness], in_part: bool = False) -> bool:
    """Whether the fault gives the kernel's outputs, and so accounts for the wrong ones.

    With `in_part` it need only give the wrong ones, as a fault does that lies in one of the kernel's paths.
    """
    accounted, wrong = [], 0
    for witness in witnesses:
        if (found := prediction(lab, fault, witness)) is None:
            continue
        if (found.misfits & witness.bad if in_part and witness.bad is not None else found.misfits).any():
            return False
        if witness.bad is not None:
            # Among hundreds of rewrites some give zeros, so those are no evidence.
            telling = witness.bad & (witness.got != 0) if fault.kind == "misread" else witness.bad
            accounted.append(int((found.accounted & telling).sum()))
            wrong += int(telling.sum())
    if in_part and (sum(accounted) < LEAST_OUTPUTS_FOR_A_PART or np.count_nonzero(accounted) < LEAST_RUNS_FOR_A_PART):
        return False
    return sum(accounted) > (LEAST_SHARE_FOR_A_PART if in_part else LEAST_SHARE_ACCOUNTED) * wrong


def _named(fitting: Iterable[Rewrite]) -> Diagnosis | None:
    """Names the first fault. General rewrites can have the same effect in different lines of a kernel, so where it is
    one of those, the next are named too."""
    fitting = iter(fitting)
    if (fault := next(fitting, None)) is None:
        return None
    others = islice(fitting, MOST_ALIKE) if fault.kind == "misread" else ()
    if alike := [
        detail
        for detail in dict.fromkeys(other.detail for other in others if other.cause == fault.cause)
        if detail != fault.detail
    ]:
        return Diagnosis(fault.cause, f"{fault.detail} (or, to the same effect in these cases, {'; or '.join(alike)})")
    return Diagnosis(fault.cause, fault.detail, fault.fix)


def first_that_fits(lab: Lab, faults: Iterable[Rewrite]) -> Diagnosis | None:
    """Names the first of the faults that gives the kernel's output in every run."""
    return _named(fault for fault in faults if explains(lab, fault, all_witnesses(lab)))


def first_that_fits_in_part(lab: Lab, faults: Iterable[Rewrite]) -> Diagnosis | None:
    """Names the first of the faults that gives every wrong output, though the kernel is free of it elsewhere."""
    wrong = wrong_witnesses(lab)
    require(len(wrong) >= LEAST_RUNS_FOR_A_PART)
    if not (found := _named(fault for fault in faults if explains(lab, fault, wrong, in_part=True))):
        return None
    detail = f"its wrong outputs match a kernel that {found.detail}"
    # A run that is only partly wrong shows which lines take the faulty path.
    for case, got, bad, _ in wrong:
        if bad is not None and bad.size >= LEAST_OUTPUTS_FOR_A_PART and not bad.all():
            detail += f": {wrong_places(case, got, bad)}"
            break
    return replace(found, detail=detail, fix=NO_FIX, is_partial=True)
