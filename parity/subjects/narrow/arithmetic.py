"""Whether an output is right for inputs and outputs of a narrow type."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Coded, Format
from parity.ops.base import SOUND, ULP, Arithmetic, Bound, Case, Formula, Soundness
from parity.subjects.narrow.values import F32_POISON, PRECISIONS, reach

if TYPE_CHECKING:
    from parity.subjects.narrow.op import Narrowed

NARROW_STEPS = "half-precision"  # the cause
# What narrow intermediates may cost, in roundings: of the result's size, and of its spread when the inputs move.
OF_RESULT, OF_SPREAD = 4, 8
# The inputs move by several roundings, since after an exp a small move does not show what a larger one does.
TRIALS, MOVE = 16, 3
# Roundings do not all fall one way, so over many outputs the mean error is a small share of what one may be.
MEAN_SHARE, MANY = 0.2, 32


def _outside(bound: Bound, values: Array) -> Array:
    """No distance covers Inf and NaN."""
    is_same = (values == bound.exact) | (np.isnan(values) & np.isnan(bound.exact))
    return np.asarray(bound.outside(values) & ~is_same)


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def first_bound(arithmetic: Arithmetic, case: Case) -> Bound:
    """Where there is one right value, a kernel may still round straight to its type, which differs near a tie."""
    if arithmetic.bounds:
        return arithmetic.bounds[0]
    ideal = arithmetic.judge(np.full(case.out_shape, F32_POISON)).ideal
    assert ideal is not None
    exact = ideal.astype(np.float64)
    return Bound(exact, np.abs(_finite(exact)) * ULP, np.ones(exact.shape, bool))


class NarrowArithmetic(Arithmetic):
    """An output is sound if some value that rounds to it is. The one nearest to the exact value decides."""

    def __init__(self, op: "Narrowed", case: Case, x_format: Format | None) -> None:
        """`case` is of the op as llama.cpp has it, with its inputs rounded."""
        self._op, self._case, self._x_format = op, case, x_format
        self._wide = case.op.arithmetic(case, x_format)
        self._precision = min(PRECISIONS[it] for it in op.narrow_types)

    def _half_step(self, size: Array) -> Array:
        def half_step(size: Array, fmt: Format) -> Array:
            it = PRECISIONS.get(fmt)
            return np.maximum(size * it.rounding, it.smallest / 2) if it else np.zeros(size.shape)

        return self._op.by_result(self._case, size, half_step)

    def _with_rounding(self, bound: Bound) -> Bound:
        return replace(bound, allowed=bound.allowed + self._half_step(np.abs(bound.exact) + bound.allowed))

    @cached_property
    def bounds(self) -> Sequence[Bound]:
        return [self._with_rounding(it) for it in self._wide.bounds or [self._first]]

    @cached_property
    def _first(self) -> Bound:
        return first_bound(self._wide, self._case)

    @cached_property
    def _floats(self) -> list[str]:
        case = self._case
        return [it.role for it in case.op.operands if it.passed and it.role in case and case[it.role].dtype == "f4"]

    def _spread(self) -> Doubles:
        """To round an intermediate is much as to move the inputs that it came from, so the op's own arithmetic shows
        how far that goes, through any cancellation or exp."""
        case, exact, random = self._case, self._first.exact, np.random.default_rng(0)
        move, squares = MOVE * self._precision.rounding, np.zeros(exact.shape)
        for _ in range(TRIALS if self._floats else 0):
            factors = {role: 1 + move * random.standard_normal(case[role].shape, np.float32) for role in self._floats}
            moved = case.having(**{role: case[role] * it for role, it in factors.items()})
            squares += _finite(first_bound(moved.op.arithmetic(moved, self._x_format), moved).exact - exact) ** 2
        spread = OF_SPREAD / MOVE * np.sqrt(squares / TRIALS)
        # Where that rivals a line's largest value, as among scores far from 0, so few trials miss some that may win.
        widest, peak = spread.max(axis=1, keepdims=True), np.abs(_finite(exact)).max(axis=1, keepdims=True)
        is_open = (widest > peak / 2) & (self._case.op.along_k != "apart")
        return np.where(is_open, widest, spread)

    def _term_sizes(self) -> Doubles:
        """The size of each result, or of the larger terms that may cancel in it."""
        case, op, size = self._case, self._case.op, np.abs(_finite(self._first.exact))
        if op.along_k == "apart" and self._floats and self._wide.bounds:  # as in x / 2 * (1 + tanh)
            product = np.prod([case.doubles(role) for role in self._floats], axis=0).reshape(size.shape)
            return np.asarray(np.maximum(size, np.abs(_finite(product)) / 2))
        if isinstance(op.format, Coded) and op.format.min_field and op.out.axes[-1] == "k":  # a scaled code and a min
            peaks = size.reshape(len(size), -1, op.format.block_size).max(axis=-1)
            return np.asarray(peaks.repeat(op.format.block_size, axis=1))
        return size

    @cached_property
    def _of_steps(self) -> Doubles:
        """What it may cost to keep intermediates in the narrow type; nothing, if the op has none."""
        op, it = self._op, self._precision
        rounds_inputs = op.rounds_output and not op.inputs.keys() >= set(self._floats)
        if not (self._wide.bounds or op.format.block_size > 1 or rounds_inputs):
            return np.zeros(self._case.out_shape)
        return OF_RESULT * (it.rounding * self._term_sizes() + it.smallest) + self._spread()

    def is_near(self, got: Floats, formula: Formula) -> bool:
        """Whether another formula, in narrow steps, may have given it."""
        want, it = formula(self._case).reshape(got.shape), self._precision
        allowed = (
            self._first.allowed + OF_RESULT * (it.rounding * np.abs(want) + it.smallest) + MEAN_SHARE * self._of_steps
        )
        finite = np.isfinite(want + got) & (got != F32_POISON)
        return bool(finite.any() and (np.abs(got - want) <= allowed)[finite].all())

    def _reach(self, got: Floats, end: int) -> Array:
        return self._op.by_result(self._case, got, lambda values, fmt: reach(values, fmt)[end])

    def _is_cut(self, got: Floats, is_off: Array, step: Array) -> bool:
        """Whether it is the exact value cut toward zero, so often that no chance would do that."""
        exact, allowed = self._first.exact, self._first.allowed
        short = np.abs(exact) - np.abs(got)
        # At a power of two, `step` is the mean of the steps on its two sides.
        is_cut = (short >= -allowed) & (short <= step * 4 / 3 + allowed)
        return len(np.unique(exact[is_off])) >= MANY and bool(is_cut[np.isfinite(short)].all())

    def _as_the_op_judges(self, values: Array) -> Soundness | None:
        """None if they are wrong."""
        sound = self._wide.judge(values.astype(np.float32))
        return None if sound.bad is not None else replace(sound, bound=sound.bound and self._with_rounding(sound.bound))

    def _in_narrow_steps(self, bound: Bound, values: Array) -> Bound:
        """The bound that decides, for such a kernel."""
        loose, usual = (replace(bound, allowed=bound.allowed + self._of_steps * it) for it in (1, MEAN_SHARE))
        counted = bound.applies & np.isfinite(values - bound.exact) & (bound.exact != 0)
        is_biased = counted.sum() >= MANY and replace(usual, applies=counted).misfit(values) > 1
        return usual if is_biased and not _outside(loose, values).any() else loose

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        low, high, first, names = self._reach(got, 0), self._reach(got, 1), self._first, self._op.type_names

        def nearest(bound: Bound) -> Array:
            return np.asarray(np.where(np.isnan(bound.exact) | ~bound.applies, got, bound.exact.clip(low, high)))

        def within(bounds: Iterable[Bound]) -> Soundness | None:
            fitting = (nearest(it) for it in bounds if not _outside(it, nearest(it)).any())
            return next(filter(None, map(self._as_the_op_judges, fitting)), None)

        is_off = _outside(first, nearest(first))
        if not (is_off.any() or self._wide.bounds):
            return SOUND
        # Other activations explain an output better than narrow steps do, and a coarser exp does not.
        if sound := within([first]) or within(it for it in self._wide.every_bound if it.exact is not first.exact):
            return sound
        ideal = self._op.rounded_output(self._case, first.exact)
        if self._is_cut(got, is_off, high - low):
            method = f"cuts its output to {names}, and does not round it to nearest"
            return Soundness("wrong", "truncation", method, bad=is_off, ideal=ideal, bound=self._with_rounding(first))
        for bound in (first, *(it for it in self._wide.bounds[1:] if it.exact is first.exact)):
            if bound is not first and (sound := within([bound])):
                return sound
            deciding = self._in_narrow_steps(bound, values := nearest(bound))
            bad = _outside(deciding, values)
            if bound is not first and not bad.any():  # an op may ask more of a coarse method, such as a sum of 1
                closer = bound.exact.clip(values - self._of_steps, values + self._of_steps)
                if not self._as_the_op_judges(np.where(np.isfinite(closer), closer, values)):
                    bad = is_off
            if not bad.any():
                method = f"is off by a few roundings to {names}, as when intermediate values are kept in it"
                return Soundness("approximate", NARROW_STEPS, method, undecided=~bound.applies)
        wrong = Soundness("wrong", bad=bad, ideal=ideal, undecided=~first.applies, bound=self._with_rounding(deciding))
        return self._as_the_op_judges(nearest(first)) or wrong  # it may know methods that it gives no bound for
