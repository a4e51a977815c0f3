"""Experiments for any op that read a fault off its wrong outputs, where no rewrite gives them all."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from parity.arrays import Array, first_place
from parity.faults.rewrite import Rewrite
from parity.formats import BF16, F16
from parity.numeric.precision import rounded_to
from parity.ops.base import fitting
from parity.ops.base.causes import Diagnosis
from parity.ops.base.lab import Experiments, Inconclusive, Lab, close, require
from parity.ops.base.op import Case
from parity.ops.base.search import prediction
from parity.ops.base.witnesses import Witness, telling_witness, wrong_witnesses
from parity.ops.base.wording import case_text, position_text, size_text, wrong_places
from parity.words import axis_noun, listed

LEAST_WRONG_OUTPUTS = 8  # fewer may match something by chance
MOST_LINES_TRIED = 16
MOST_RUNS_TO_CONFIRM = 3
ALIKE = 2.0**-12  # relative; looser than float32 sums, and far tighter than chance


def _wrong_floats(lab: Lab) -> tuple[Case, Array, Array, Array]:
    """A wrong run's case, its output, where that is wrong, and the right values."""
    case, got, bad, ideal = telling_witness(lab)
    if got.dtype != np.float32 or bad is None or ideal is None:
        raise Inconclusive
    return case, got, bad, ideal


def _only_line(places: Mapping[str, int], line: int, case: Case) -> Case:
    """The case with one line in place of all the others, along one axis of these operands."""
    return case.having(
        **{role: case[role].take(np.full(case[role].shape[place], line), place) for role, place in places.items()}
    )


def _line_read(
    lab: Lab, witness: Witness, places: Mapping[str, int], length: int
) -> tuple[int, tuple[int, ...]] | None:
    """If the wrong outputs are those of other lines of one axis: one such line, and an output that has it."""
    assert witness.bad is not None
    rewrites = (Rewrite("misread", "operand", "", partial(_only_line, places, line)) for line in range(length))
    found = (prediction(lab, rewrite, witness) for rewrite in rewrites)
    accounted = np.array([one.accounted & (witness.got != 0) for one in found if one])
    # Some outputs may come from outside the operand. One that suits several lines does not depend on them.
    covered, is_certain = accounted.any(axis=0), accounted.sum(axis=0) == 1
    if covered.sum() < max(LEAST_WRONG_OUTPUTS, 0.75 * witness.bad.sum()) or 2 * is_certain.sum() < covered.sum():
        return None
    first = first_place(is_certain)
    return int(accounted[:, first[0], first[1]].argmax()), first


def _holds_elsewhere(lab: Lab, first: Witness, axis: str, places: Mapping[str, int]) -> bool:
    """Whether other lines of these operands also give the wrong outputs of another run, where there is one to try."""
    others = [
        other
        for other in wrong_witnesses(lab)
        if other.case is not first.case
        and all(role in other.case for role in places)
        and other.case.sizes[axis] <= MOST_LINES_TRIED
        and np.count_nonzero(other.got[other.bad]) >= 2 * LEAST_WRONG_OUTPUTS
    ][:MOST_RUNS_TO_CONFIRM]
    return not others or any(_line_read(lab, other, places, other.case.sizes[axis]) for other in others)


def misread_lines(lab: Lab) -> Diagnosis | None:
    """Finds an axis whose index the kernel gets wrong, by whatever rule, in one operand or in all that have it."""
    witness = Witness(*_wrong_floats(lab))
    case = witness.case
    operands = [operand for operand in case.op.operands if operand.role in case]
    # On an axis that is summed over, one line may outweigh the others for any number of reasons.
    axes = [axis for result in case.op.results() for axis in result.axes if axis in case.sizes]
    for axis in dict.fromkeys([*axes, *(axis for axis, size in case.op.sizes.items() if size.shared_by)]):
        length = case.sizes[axis]
        places = {
            operand.role: operand.axes.index(axis)
            for operand in operands
            if axis in operand.axes[: -1 if case[operand.role].dtype == np.uint8 else None]
        }
        choices = [{role: place} for role, place in places.items()] + ([places] if len(places) > 1 else [])
        for chosen in choices if 1 < length <= MOST_LINES_TRIED else ():
            if (found := _line_read(lab, witness, chosen, length)) and _holds_elsewhere(lab, witness, axis, chosen):
                noun, output = axis_noun(axis), position_text(case, *found[1])
                detail = f"reads {listed(chosen)} at the wrong {noun}"
                if chosen == places and axis in axes:
                    detail += ", or writes to the wrong one"
                example = f"with {case_text(case)}, the output at {output} has the value that {noun} {found[0]} gives"
                return Diagnosis("operand", f"{detail}: {example}", is_partial=True)
    return None


def misplaced_outputs(lab: Lab) -> Diagnosis | None:
    """Finds wrong outputs that are the right values of other places."""
    case, got, bad, ideal = _wrong_floats(lab)
    values, order = got[bad & (got != 0)], np.argsort(ideal, axis=None)
    require(values.size >= LEAST_WRONG_OUTPUTS and ideal.size <= 1 / ALIKE)
    in_order = ideal.ravel()[order]
    above = np.searchsorted(in_order, values).clip(1, ideal.size - 1)
    nearest = above - (np.abs(in_order[above - 1] - values) < np.abs(in_order[above] - values))
    # Among many values some are near by chance, so nearly all must be, and they must be many different ones.
    is_found = close(values, in_order[nearest], within=ALIKE / 16)
    if is_found.mean() < 0.9 or np.unique(nearest[is_found]).size < LEAST_WRONG_OUTPUTS:
        return None
    first = int(is_found.argmax())
    here, there = np.flatnonzero(bad & (got != 0))[first], order[nearest[first]]
    place, source = (position_text(case, *divmod(int(index), got.shape[1])) for index in (here, there))
    detail = f"puts right values in wrong places: with {size_text(case)}, {place} has the value of {source}"
    return Diagnosis("misplaced-output", detail, is_partial=True)


def rounded_output(lab: Lab) -> Diagnosis | None:
    _, got, bad, ideal = _wrong_floats(lab)
    require(np.unique(got[bad]).size >= LEAST_WRONG_OUTPUTS)
    for narrow, most_error in ((BF16, 2.0**-4), (F16, 2.0**-6)):
        # The right values may be as narrow, as when they are copies from an F16 cache.
        is_narrow, should_be = ((rounded_to(narrow, values) == values)[bad].all() for values in (got, ideal))
        if is_narrow and not should_be and np.abs(got - ideal).max() <= most_error * np.abs(ideal).max():
            return Diagnosis("half-precision", f"computes or stores its output in {narrow}")
    return None


def _amounts_by_line(witness: Witness) -> dict[str, Array]:
    """The factor, and the added term, of each wrong line, if one of these is all that is wrong with the lines."""
    _, got, bad, ideal = witness
    assert bad is not None
    assert ideal is not None
    lines, right = (values[bad.any(axis=1)].astype(np.float64) for values in (got, ideal))
    errors = np.abs(lines - right).max(axis=1, keepdims=True)
    factors = (lines * right).sum(axis=1, keepdims=True) / (right * right).sum(axis=1, keepdims=True)
    terms = (lines - right).mean(axis=1, keepdims=True)
    fits = (("factor", factors, factors * right), ("added term", terms, right + terms))
    return {
        what: amounts for what, amounts, fit in fits if amounts.all() and (np.abs(lines - fit) <= errors / 32).all()
    }


def factor_of_each_line(lab: Lab) -> Diagnosis | None:
    """Finds lines of the output that are right but for one factor, or one term."""
    case, got, bad, ideal = _wrong_floats(lab)
    require(not case.op.pieces and got.shape[1] >= 3 and bad.sum() >= LEAST_WRONG_OUTPUTS)
    require((np.count_nonzero(ideal[bad.any(axis=1)], axis=1) >= 3).any())
    # One case may have values under which any fault looks like a factor.
    others = [other for other in wrong_witnesses(lab) if other.case is not case and other.got.shape[1] >= 3]
    for what, amounts in _amounts_by_line(Witness(case, got, bad, ideal)).items():
        if 2 * sum(what in _amounts_by_line(other) for other in others if other.ideal is not None) >= len(others):
            low, high = (f"{amount:.5g}" for amount in (amounts.min(), amounts.max()))
            size = low if low == high else f"from {low} to {high}"
            detail = f"each wrong row is right but for one {what} ({size})"
            return Diagnosis("row-factor", f"{detail}: {wrong_places(case, got, bad)}", is_partial=True)
    return None


LINES_READ: Experiments = {"the lines that it reads": misread_lines}
IN_ONE_PATH: Experiments = {"a formula in only some calls or lines": fitting.fault_in_one_path, **LINES_READ}
OF_OUTPUTS: Experiments = {
    "the places of its outputs": misplaced_outputs,
    "a narrow output": rounded_output,
    "a factor for each row": factor_of_each_line,
}
