"""The runs of a kernel against which a suspected fault is tested. One failing case fits too many faults."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from parity.arrays import Array, unwritten
from parity.inputs.noise import Noise
from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.extremes import Extremes
from parity.ops.base.lab import Lab, require
from parity.ops.base.op import Case, Sizes
from parity.ops.base.pool import Pool

Run = tuple[Case, Array]
SIBLING_CASES, MOST_SIBLING_WORK = 8, 1 << 18
GROWN_CASES, MOST_GROWN_WORK = 8, 1 << 23
LONG_AXIS = 127  # every width of a vector or a tile leaves another tail of it
ENOUGH_WRONG_OUTPUTS = 48
MOST_CRASHES = 3  # each costs a new worker


class Witness(NamedTuple):
    case: Case
    got: Array
    bad: Array | None  # where it is wrong
    ideal: Array | None  # the right values, if it is wrong


def _optional_roles(case: Case) -> list[str]:
    return [operand.role for operand in case.op.operands if operand.neutral is not None and operand.role in case]


def _siblings(lab: Lab) -> Iterator[Case]:
    """A generated case may be the only one with its features, and too small to refute anything. These are like it."""
    case = lab.case
    case_maker = CaseMaker.of(case.op)
    if case.generated and case_maker.has_own_pools and case.work <= MOST_SIBLING_WORK:
        sizes = {axis: case.sizes[axis] for axis in case_maker.pool_axes}
        for number in range(SIBLING_CASES):
            pool = case_maker.pool(Noise(f"sibling {number}"), sizes, _optional_roles(case), case.given)
            if all(array.shape == case[role].shape for role, array in pool.operands.items() if role in case):
                yield case.having(**pool.operands)


def _other_cases(lab: Lab) -> Iterator[Case]:
    cases = (*CaseMaker.of(lab.op).cases(Noise(str(lab.op))), *_siblings(lab))
    return (case for case in cases if lab.kernel.takes(case) and not case.advisory)


@lru_cache(maxsize=1)
def runs_of(lab: Lab) -> list[Run]:
    """The deciding run, which may be too small to tell hypotheses apart, and the op's other cases."""
    return [(lab.case, lab.got), *((case, case.canonical(lab.output(case))) for case in _other_cases(lab))]


def case_like(like: Case, sizes: Sizes, noise: Noise) -> Case:
    """A case of these sizes with ordinary, distinct values, and with the settings and optional operands of `like`."""
    case_maker, optional = CaseMaker.of(like.op), _optional_roles(like)
    case = replace(case_maker.random(noise, sizes), name="like", given=like.given, fixed=False, generated=True)
    if not optional:
        return case
    pool = case_maker.pool(noise, {axis: sizes[axis] for axis in case_maker.pool_axes}, optional, like.given)
    extents = like.op.implied_sizes(case) | case.sizes
    added = (operand for operand in like.op.operands if operand.role in optional)
    return case.having(**{operand.role: np.resize(pool[operand.role], operand.extents(extents)) for operand in added})


def _steps(lab: Lab) -> dict[str, int]:
    case_maker = CaseMaker.of(lab.op)
    return dict.fromkeys(case_maker.largest, 1) | {"k": case_maker.k_unit(lab.x_format)}


def _lowered_sizes(lab: Lab) -> Iterator[Sizes]:
    """The failing sizes with one axis a step or two shorter. A fault that starts at some size is absent there."""
    sizes = lab.case.sizes
    for axis, step in _steps(lab).items():
        yield from (sizes | {axis: size} for size in (sizes[axis] - step, sizes[axis] - 2 * step) if size > 0)


def _grown_sizes(lab: Lab) -> Iterator[Sizes]:
    """The failing sizes, then larger ones on several axes at once, and then a long one on each axis."""
    sizes, choose, steps = lab.case.sizes, random.Random(0), _steps(lab)
    yield sizes
    for _ in range(GROWN_CASES):
        # Half of the axes stay, since the fault may need their remainders.
        grown = [axis for axis in steps if choose.random() < 0.5 or sizes[axis] == 1]
        yield sizes | {axis: sizes[axis] + steps[axis] * choose.choice((1, 2, 3, 4, 8)) for axis in grown}
    for axis, step in steps.items():
        yield sizes | {axis: max(LONG_AXIS // step, 3) * step}


def grown_cases(lab: Lab) -> Iterator[Case]:
    """Cases like the failing one, but larger. Where an axis has one or two lines, or as many as another, different
    faults give the same output."""
    return _cases_like(lab, _grown_sizes(lab))


def _cases_like(lab: Lab, all_sizes: Iterable[Sizes]) -> Iterator[Case]:
    case_maker = CaseMaker.of(lab.op)
    for number, sizes in enumerate(map(lab.kernel.fitted, all_sizes)):
        is_usual = all(sizes[axis] <= max(most, lab.case.sizes[axis]) for axis, most in case_maker.largest.items())
        if is_usual and case_maker.fitted(sizes) == sizes and lab.op.work(sizes) * case_maker.cost <= MOST_GROWN_WORK:
            case = case_like(lab.case, sizes, Noise(f"grown {number}"))
            if lab.op.is_valid(case) and lab.kernel.takes(case):
                yield case


def _with_other_indices(case: Case) -> Iterator[Case]:
    """A shrunk case reads one line of a long table. These read others, which tells 8 lost bits from 16."""
    for operand in case.op.operands:
        if operand.points_into and operand.role in case and (length := case.sizes[operand.points_into]) > LONG_AXIS:
            for shift in (length // 3, 2 * length // 3):
                # The table moves too, since its other lines may all be zeros.
                moved = case.take(**{operand.points_into: np.roll(np.arange(length), shift)})
                yield moved.having(**{operand.role: (case[operand.role] + shift) % length})


def _aimed(cases: Iterable[Case]) -> Iterator[Case]:
    """The cases with values under which the last line of an axis counts. On others, its loss may not show."""
    for case in cases:
        for hard in Extremes.of(case.op).hard_inputs():
            if hard.aims_at_end and hard.suits(case.sizes):
                yield hard.apply(Pool.of(case, {})).small


def _judged(lab: Lab, cases: Iterable[Case]) -> Iterator[Witness]:
    """The kernel's runs on those of the cases that it survives."""
    crashes = 0
    for case in cases:
        got = lab.finding.output if case is lab.case else None
        got = lab.kernel.attempt(case) if got is None else got
        if got is not None:
            judged = lab.judge(case, got)
            yield Witness(case, case.canonical(got), judged.bad, judged.ideal)
        elif (crashes := crashes + 1) == MOST_CRASHES:
            return


def _in_order(witnesses: Iterable[Witness]) -> list[Witness]:
    """The wrong ones first, and among them the cheapest, since most suspected faults are refuted by the first."""
    return sorted(witnesses, key=lambda witness: (witness.bad is None, witness.case.work))


@lru_cache(maxsize=1)
def witnesses_of(lab: Lab) -> list[Witness]:
    """The kernel's runs on the failing case and on the op's other cases."""
    return _in_order(_judged(lab, (lab.case, *_other_cases(lab))))


@lru_cache(maxsize=1)
def all_witnesses(lab: Lab) -> list[Witness]:
    """The kernel's runs on the failing case, on the op's other cases and on grown ones."""
    # A NaN may come from the unset rows of a table, of which a larger case reaches more.
    larger = list(grown_cases(lab))
    cases = chain(larger, _with_other_indices(lab.case))
    grown = (witness for witness in _judged(lab, cases) if not np.isnan(witness.got).any())
    smaller = list(_cases_like(lab, _lowered_sizes(lab))) if lab.case.generated else []
    # Too many faults fit a wrong output in these, so only the right ones are kept.
    refuting = (witness for witness in _judged(lab, [*smaller, *_aimed(larger + smaller)]) if witness.bad is None)
    return _in_order([*witnesses_of(lab), *grown, *refuting])


def telling_witness(lab: Lab) -> Witness:
    """The wrong run to read a fault from: the smallest that has enough wrong outputs, or else the one with most."""
    # What the output held before the call says nothing of what the kernel computes.
    wrong = [witness for witness in wrong_witnesses(lab) if not unwritten(witness.got)[witness.bad].any()]
    require(wrong)
    return max(wrong, key=lambda witness: min(np.asarray(witness.bad).sum(), ENOUGH_WRONG_OUTPUTS))


def wrong_witnesses(lab: Lab) -> list[Witness]:
    return [witness for witness in all_witnesses(lab) if witness.bad is not None]
