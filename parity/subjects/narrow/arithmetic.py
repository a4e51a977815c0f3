"""Whether an output is right for inputs and outputs of a narrow type."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Coded, Format
from parity.numeric.bounded import ULP
from parity.numeric.precision import NARROW_FLOATS
from parity.ops.base import SOUND, Arithmetic, Bound, Case, CSignature, Formula, Soundness
from parity.subjects.narrow.kernel_types import KernelTypes
from parity.subjects.narrow.values import F32_POISON, rounding_interval

NARROW_STEPS = "half-precision"  # the cause
# What narrow intermediates may cost, in roundings: of the result's size, and of its spread when the inputs move.
RESULT_ROUNDINGS, SPREAD_ROUNDINGS = 4, 8
# The inputs move by several roundings, since after an exp a small move does not show what a larger one does.
PERTURBED_RUNS, PERTURBATION = 16, 3
# Roundings do not all fall one way, so over many outputs the mean error is a small share of what one may be.
MEAN_SHARE, MANY_OUTPUTS = 0.2, 32


def _outside(bound: Bound, values: Array) -> Array:
    """Where the values lie outside the bound. An Inf or NaN that equals the exact value is inside."""
    is_same = (values == bound.exact) | (np.isnan(values) & np.isnan(bound.exact))
    return np.asarray(bound.outside(values) & ~is_same)


def _finite(values: Array) -> Array:
    """The values with 0 for each Inf and NaN."""
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def first_bound(arithmetic: Arithmetic, case: Case) -> Bound:
    """The op's usual bound, or one ULP for an op that has one right value.

    A kernel may round that value straight to its type, which differs near a tie from rounding it through float32."""
    if arithmetic.bounds:
        return arithmetic.bounds[0]
    value = arithmetic.value
    assert value is not None
    exact = value.astype(np.float32).astype(np.float64).reshape(case.out_shape)
    return Bound(exact, np.abs(_finite(exact)) * ULP, np.ones(exact.shape, bool))


class NarrowArithmetic(Arithmetic):
    """An output is sound if some value that rounds to it is. The one nearest to the exact value decides."""

    def __init__(self, types: KernelTypes, case: Case, x_format: Format | None) -> None:
        """`case` is of the op as llama.cpp has it, with its inputs rounded."""
        self._types, self._case, self._x_format = types, case, x_format
        self._wide = case.op.arithmetic(case, x_format)
        self._precision = max(NARROW_FLOATS[fmt] for fmt in types.narrow)  # the coarsest

    def _half_step(self, size: Array) -> Array:
        """The most that rounding to each result's type changes outputs of this size."""

        def half_step(size: Array, fmt: Format) -> Array:
            precision = NARROW_FLOATS.get(fmt)
            return np.maximum(size * precision.roundoff, precision.smallest / 2) if precision else np.zeros(size.shape)

        return self._types.by_result(self._case, size, half_step)

    def _with_rounding(self, bound: Bound) -> Bound:
        """The bound, widened by the last rounding of the output."""
        return replace(bound, allowed=bound.allowed + self._half_step(np.abs(bound.exact) + bound.allowed))

    @cached_property
    def bounds(self) -> Sequence[Bound]:
        return [self._with_rounding(bound) for bound in self._wide.bounds or [self._first]]

    @property
    def widest_bound(self) -> Bound:
        bound = self._wide.widest_bound or self._first
        return self._with_rounding(replace(bound, allowed=bound.allowed + self._intermediate_error))

    @cached_property
    def _first(self) -> Bound:
        return first_bound(self._wide, self._case)

    @cached_property
    def _float_roles(self) -> list[str]:
        case = self._case
        return [
            operand.role
            for operand in case.op.operands
            if operand.passed and operand.role in case and case[operand.role].dtype == "f4"
        ]

    def _spread(self) -> Doubles:
        """How far rounded intermediates may move each output.

        To round an intermediate is much like perturbing the inputs that it came from. So the op is recomputed on
        perturbed inputs, which shows the effect through any cancellation or exp."""
        case, exact, random = self._case, self._first.exact, np.random.default_rng(0)
        perturbation, squares = PERTURBATION * self._precision.roundoff, np.zeros(exact.shape)
        if not self._float_roles:
            return squares
        for _ in range(PERTURBED_RUNS):
            factors = {
                role: 1 + perturbation * random.standard_normal(case[role].shape, np.float32)
                for role in self._float_roles
            }
            perturbed = case.having(**{role: case[role] * factor for role, factor in factors.items()})
            squares += (
                _finite(first_bound(perturbed.op.arithmetic(perturbed, self._x_format), perturbed).exact - exact) ** 2
            )
        spread = SPREAD_ROUNDINGS / PERTURBATION * np.sqrt(squares / PERTURBED_RUNS)
        # Where that rivals a line's largest value, as among scores far from 0, so few trials miss some that may win.
        widest, peak = spread.max(axis=1, keepdims=True), np.abs(_finite(exact)).max(axis=1, keepdims=True)
        is_open = (widest > peak / 2) & (CSignature.of(self._case.op).along_k != "apart")
        return np.where(is_open, widest, spread)

    def _term_sizes(self) -> Doubles:
        """The size of each result, or of the larger terms that may cancel in it."""
        case, op, size = self._case, self._case.op, np.abs(_finite(self._first.exact))
        if CSignature.of(op).along_k == "apart" and self._float_roles and self._wide.bounds:  # as in x / 2 * (1 + tanh)
            product = np.prod([case.doubles(role) for role in self._float_roles], axis=0).reshape(size.shape)
            return np.asarray(np.maximum(size, np.abs(_finite(product)) / 2))
        if isinstance(op.format, Coded) and op.format.min_field and op.out.axes[-1] == "k":  # a scaled code and a min
            peaks = size.reshape(len(size), -1, op.format.block_size).max(axis=-1)
            return np.asarray(peaks.repeat(op.format.block_size, axis=1))
        return size

    @cached_property
    def _intermediate_error(self) -> Doubles:
        """What it may cost to keep intermediates in the narrow type; nothing, if the op has none."""
        types, precision = self._types, self._precision
        rounds_inputs = types.rounds_output and not types.inputs.keys() >= set(self._float_roles)
        if not (self._wide.bounds or self._case.op.format.block_size > 1 or rounds_inputs):
            return np.zeros(self._case.out_shape)
        return RESULT_ROUNDINGS * (precision.roundoff * self._term_sizes() + precision.smallest) + self._spread()

    def is_near(self, got: Floats, formula: Formula) -> bool:
        """Whether `formula`, computed with narrow intermediates, may have given `got`."""
        want, precision = formula(self._case).reshape(got.shape), self._precision
        allowed = (
            self._first.allowed
            + RESULT_ROUNDINGS * (precision.roundoff * np.abs(want) + precision.smallest)
            + MEAN_SHARE * self._intermediate_error
        )
        finite = np.isfinite(want + got) & (got != F32_POISON)
        return bool(finite.any() and (np.abs(got - want) <= allowed)[finite].all())

    def _rounding_interval_end(self, got: Floats, end: int) -> Array:
        """The least (`end` 0) or greatest (`end` 1) value that rounds to each output."""
        return self._types.by_result(self._case, got, lambda values, fmt: rounding_interval(values, fmt)[end])

    def _is_truncated(self, got: Floats, is_off: Array, step: Array) -> bool:
        """Whether the output is the exact value cut toward zero, in more places than chance would explain."""
        exact, allowed = self._first.exact, self._first.allowed
        short = np.abs(exact) - np.abs(got)
        # At a power of two, `step` is the mean of the steps on its two sides.
        is_cut = (short >= -allowed) & (short <= step * 4 / 3 + allowed)
        return len(np.unique(exact[is_off])) >= MANY_OUTPUTS and bool(is_cut[np.isfinite(short)].all())

    def _judged_in_float32(self, values: Array) -> Soundness | None:
        """What the float32 op says of these unrounded values. None if they are wrong."""
        sound = self._wide.judge(values.astype(np.float32))
        return None if sound.bad is not None else replace(sound, bound=sound.bound and self._with_rounding(sound.bound))

    def _bound_with_narrow_intermediates(self, bound: Bound, values: Array) -> Bound:
        """The bound, widened for narrow intermediates. It is widened less if the errors are too large on average."""
        loose, usual = (
            replace(bound, allowed=bound.allowed + self._intermediate_error * share) for share in (1, MEAN_SHARE)
        )
        counted = bound.applies & np.isfinite(values - bound.exact) & (bound.exact != 0)
        is_biased = counted.sum() >= MANY_OUTPUTS and replace(usual, applies=counted).misfit(values) > 1
        return usual if is_biased and not _outside(loose, values).any() else loose

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        low, high = self._rounding_interval_end(got, 0), self._rounding_interval_end(got, 1)
        first, names = self._first, self._types.names

        def nearest(bound: Bound) -> Array:
            """Of the values that round to each output, the one nearest to the exact value."""
            return np.asarray(np.where(np.isnan(bound.exact) | ~bound.applies, got, bound.exact.clip(low, high)))

        def within(bounds: Iterable[Bound]) -> Soundness | None:
            fitting = (nearest(bound) for bound in bounds if not _outside(bound, nearest(bound)).any())
            return next(filter(None, map(self._judged_in_float32, fitting)), None)

        is_off = _outside(first, nearest(first))
        if not (is_off.any() or self._wide.bounds):
            return SOUND
        # Other activations explain an output better than narrow steps do, and a coarser exp does not.
        if sound := within([first]) or within(
            bound for bound in self._wide.every_bound if bound.exact is not first.exact
        ):
            return sound
        ideal = self._types.rounded_output(self._case, first.exact)
        if self._is_truncated(got, is_off, high - low):
            method = f"cuts its output to {names}, and does not round it to nearest"
            return Soundness("wrong", "truncation", method, bad=is_off, ideal=ideal, bound=self._with_rounding(first))
        for bound in (first, *(bound for bound in self._wide.bounds[1:] if bound.exact is first.exact)):
            if bound is not first and (sound := within([bound])):
                return sound
            deciding = self._bound_with_narrow_intermediates(bound, values := nearest(bound))
            bad = _outside(deciding, values)
            if bound is not first and not bad.any():  # an op may ask more of a coarse method, such as a sum of 1
                closer = bound.exact.clip(values - self._intermediate_error, values + self._intermediate_error)
                if not self._judged_in_float32(np.where(np.isfinite(closer), closer, values)):
                    bad = is_off
            if not bad.any():
                method = f"is off by a few roundings to {names}, as when intermediate values are kept in it"
                return Soundness("approximate", NARROW_STEPS, method, undecided=~bound.applies)
        wrong = Soundness("wrong", bad=bad, ideal=ideal, undecided=~first.applies, bound=self._with_rounding(deciding))
        return self._judged_in_float32(nearest(first)) or wrong  # it may know methods that it gives no bound for
