"""Values in float64 that carry a bound on the error of computing them in float32.

Write an op's formula on `Bounded` values, and the result says how far from it a sound kernel may land. Each step here
passes on the errors of its operands, to first order, and adds its own. Arrays have NumPy's order of axes, and
reductions run along the last one, which is ggml's row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from parity.arrays import Array, Doubles
from parity.numeric.precision import F16_SMALLEST, F16_ULP, ROUNDOFF, narrowest_type

ULP = 2.0**-24  # the most that one float32 operation is off by, as a share of its result
SMALLEST_FLOAT, SMALLEST_NORMAL = 2.0**-149, 2.0**-126
UNDERFLOW = 2.0**-115  # an exp may flush its subnormals, and silu multiplies those by up to 128
# The errors of the cheap methods that kernels use on purpose.
HALF_TABLE = 2.0**-9  # a half-precision input and output, or a reciprocal estimate
COARSE_EXP_ERROR, COARSE_UNDERFLOW = 2.0**-4, 2.0**-20
MANY_ROUNDINGS = 2

_erfc = np.frompyfunc(math.erfc, 1, 1)
_NO_ERROR = np.zeros(())


@dataclass(frozen=True, eq=False)
class Bounded:
    value: Doubles
    error: Doubles  # the most that float32 rounding can move the value. It broadcasts against `value`
    coarse: Doubles  # how much further a cheap exp, square root or reciprocal can move it
    roundings: int  # up to one, IEEE 754 allows a single result

    __array_ufunc__ = None  # so that `array * bounded` calls our operator

    @classmethod
    def exact(cls, values: Array | float) -> Self:
        return cls(np.asarray(values, np.float64), _NO_ERROR, _NO_ERROR, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Bounded":
        """Applies a NumPy function that only selects, repeats or reorders values, such as a reshape."""
        parts = self.error, self.coarse
        error, coarse = (move(np.broadcast_to(part, self.shape)) if part.ndim else part for part in parts)
        return Bounded(move(self.value), error, coarse, self.roundings)

    def reshape(self, *shape: int) -> "Bounded":
        return self.rearranged(lambda array: array.reshape(shape))

    def swapaxes(self, first: int = -2, second: int = -1) -> "Bounded":
        return self.rearranged(lambda array: array.swapaxes(first, second))

    def __getitem__(self, index: Any) -> "Bounded":
        return self.rearranged(lambda array: array[index])

    def __neg__(self) -> "Bounded":
        return replace(self, value=-self.value)

    def __abs__(self) -> "Bounded":
        return replace(self, value=np.abs(self.value))

    def __add__(self, other: "Operand") -> "Bounded":
        other = bounded(other)
        value = self.value + other.value
        return _step(value, [(self, 1), (other, 1)], np.abs(value) * ULP, is_ieee=True)

    def __sub__(self, other: "Operand") -> "Bounded":
        return self + -bounded(other)

    def __rsub__(self, other: "Operand") -> "Bounded":
        return -self + other

    def __mul__(self, other: "Operand") -> "Bounded":
        other = bounded(other)
        value = self.value * other.value
        slopes = [(self, other.value), (other, self.value)]
        return _step(value, slopes, np.abs(value) * ULP + SMALLEST_FLOAT, is_ieee=True)

    def __truediv__(self, other: "Operand") -> "Bounded":
        is_constant, other = not isinstance(other, Bounded), bounded(other)
        value = self.value / other.value
        slopes = [(self, 1 / other.value), (other, value / other.value)]
        if is_constant:  # its reciprocal is rounded, and then the product
            return _step(value, slopes, 2 * np.abs(value) * ULP + SMALLEST_FLOAT)
        # A reciprocal estimate that has had a Newton step is good to a few ulp, and the product is rounded once more.
        return _step(value, slopes, 6 * np.abs(value) * ULP + _if_flushed(value), np.abs(value) * HALF_TABLE)

    def __rtruediv__(self, other: "Operand") -> "Bounded":
        return bounded(other) / self

    def __matmul__(self, other: "Bounded") -> "Bounded":
        """As NumPy's, with the products summed in any order."""
        left, right = np.abs(self.value), np.abs(other.value)
        error = (self.error + left * ((self.shape[-1] + 2) * ULP)) @ right + SMALLEST_NORMAL
        coarse = np.broadcast_to(self.coarse, self.shape) @ right if self.coarse.any() else _NO_ERROR
        if other.roundings:
            error = error + left @ np.broadcast_to(other.error, other.shape)
        if other.coarse.any():
            coarse = coarse + left @ np.broadcast_to(other.coarse, other.shape)
        return Bounded(self.value @ other.value, error, coarse, MANY_ROUNDINGS)

    __radd__ = __add__
    __rmul__ = __mul__

    def sum(self) -> "Bounded":
        """Along the last axis, which keeps a length of 1."""
        return self._summed(lambda array: array.sum(axis=-1, keepdims=True), self.shape[-1])

    def cumsum(self) -> "Bounded":
        """The running sums along the last axis."""
        return self._summed(lambda array: array.cumsum(axis=-1), np.arange(1, self.shape[-1] + 1))

    def summed_into(self, shape: tuple[int, ...], places: Array) -> "Bounded":
        """Adds each value to its place, a flat index into zeros of this shape. One whose place is -1 is dropped."""
        bins = np.broadcast_to(places, self.shape).ravel() + 1

        def add_up(array: Array) -> Array:
            return np.bincount(bins, array.ravel(), math.prod(shape) + 1)[1:].reshape(shape)

        return self._summed(add_up, add_up(np.ones(self.shape)))

    def mean(self) -> "Bounded":
        return self.sum() / self.shape[-1]

    def max(self) -> "Bounded":
        """Along the last axis, which keeps a length of 1."""
        return self.rearranged(lambda array: array.max(axis=-1, keepdims=True))

    def _summed(self, add_up: Callable[[Array], Array], terms: Array | int) -> "Bounded":
        error, coarse = (add_up(np.broadcast_to(part, self.shape)) for part in (self.error, self.coarse))
        # In whatever order the terms are added, each meets fewer roundings than there are terms.
        own = add_up(np.abs(self.value)) * terms * ULP
        return Bounded(add_up(self.value), error + own, coarse, MANY_ROUNDINGS)


Operand = Bounded | Array | float


def bounded(operand: Operand) -> Bounded:
    """A plain number is a constant, which a kernel holds rounded to float32."""
    if isinstance(operand, Bounded):
        return operand
    constant = Bounded.exact(operand)
    with np.errstate(over="ignore"):
        if np.array_equal(constant.value.astype(np.float32), constant.value):
            return constant
    return replace(constant, error=np.abs(constant.value) * ULP, roundings=1)


def _finite(errors: Doubles) -> Doubles:
    """Where an operand overflows, the result stops following it, and its error is 0 times infinity."""
    return errors if np.isfinite(errors).all() else np.nan_to_num(errors, posinf=0)


def _if_flushed(value: Doubles) -> Doubles:
    """The error of a kernel that gives zero for a subnormal result."""
    return np.where(np.abs(value) < SMALLEST_NORMAL, np.abs(value), 0)


def _step(
    value: Doubles,
    slopes: Sequence[tuple[Bounded, Doubles | float]],
    error: Doubles,
    coarse: Doubles = _NO_ERROR,
    is_ieee: bool = False,
) -> Bounded:
    """A result with the errors of this step itself. `slopes` has each operand, with how fast the result follows it."""
    for operand, slope in slopes:
        if operand.roundings:
            steepness = np.abs(slope)
            error = error + _finite(steepness * operand.error)
            if operand.coarse is not _NO_ERROR:
                coarse = coarse + _finite(steepness * operand.coarse)
    is_first = is_ieee and not any(operand.roundings for operand, _ in slopes)
    return Bounded(value, error, coarse, 1 if is_first else MANY_ROUNDINGS)


def where(condition: Array, chosen: Operand, other: Operand) -> Bounded:
    a, b = bounded(chosen), bounded(other)
    value, error, coarse = (np.where(condition, *pair) for pair in zip(_parts(a), _parts(b), strict=True))
    return Bounded(value, error, coarse, max(a.roundings, b.roundings))


def _parts(x: Bounded) -> tuple[Doubles, Doubles, Doubles]:
    return x.value, x.error, x.coarse


def maximum(a: Operand, b: Operand) -> Bounded:
    """`b` where `a` is NaN, as C's `a > b ? a : b` gives."""
    return _one_of(bounded(a).value > bounded(b).value, bounded(a), bounded(b))


def minimum(a: Operand, b: Operand) -> Bounded:
    return _one_of(bounded(a).value < bounded(b).value, bounded(a), bounded(b))


def _one_of(is_first: Array, a: Bounded, b: Bounded) -> Bounded:
    """Where two values are within rounding of each other, a kernel may choose the other one."""
    chosen = where(is_first, a, b)
    if not (a.roundings or b.roundings):
        return chosen
    other, gap = where(is_first, b, a), np.abs(a.value - b.value)
    error = np.fmax(chosen.error, other.error - gap)
    total = np.fmax(chosen.error + chosen.coarse, other.error + other.coarse - gap)
    return replace(chosen, error=error, coarse=_finite(total - error))


def repeated(x: Bounded, shape: tuple[int, ...]) -> Bounded:
    """As ggml broadcasts, which repeats the whole of each shorter axis."""
    repeats = [whole // part for whole, part in zip(shape, x.shape, strict=True)]
    return x.rearranged(lambda array: np.tile(array, repeats))


def concatenate(parts: Sequence[Bounded], axis: int) -> Bounded:
    whole = [[np.broadcast_to(array, part.shape) for array in _parts(part)] for part in parts]
    value, error, coarse = (np.concatenate(arrays, axis) for arrays in zip(*whole, strict=True))
    return Bounded(value, error, coarse, max(part.roundings for part in parts))


def product(x: Bounded, weights: Bounded) -> Bounded:
    """x @ weights, for an op that may be built on a matmul kernel.

    Such a kernel may round x to the weights' type, if that is F16 or BF16. As a cheap method, tensor cores round both
    operands to half precision whatever their types are.
    """
    result, sizes = x @ weights, np.abs(x.value) @ np.abs(weights.value)
    of_x = ROUNDOFF[narrowest_type(np.ascontiguousarray(weights.value, np.float32))]
    return replace(result, error=result.error + of_x * sizes, coarse=result.coarse + HALF_TABLE * sizes)


def sqrt(x: Bounded) -> Bounded:
    # x times a reciprocal root that has had a Newton step is good to a few ulp.
    value = np.sqrt(x.value)
    return _step(value, [(x, 0.5 / value)], 8 * ULP * value, HALF_TABLE * value)


def rsqrt(x: Bounded) -> Bounded:
    """1 / sqrt(x)"""
    value = 1 / np.sqrt(x.value)
    return _step(value, [(x, 0.5 * value / x.value)], 5 * ULP * value, HALF_TABLE * value)


def _by_an_exp(value: Doubles, x: Bounded, factor: float, slope: Doubles, ulp_of_1: int = 0) -> Bounded:
    """A function that kernels make of exp(factor * x). `slope` is its own, in x."""
    # An exp is good to a few ulp, and to three more for each unit of an argument that it rounds on the way.
    of_exp = np.abs(slope) / factor
    error = (_finite((8 + 3 * factor * np.abs(x.value)) * of_exp) + 4 * np.abs(value) + ulp_of_1) * ULP
    coarse = COARSE_EXP_ERROR * of_exp + HALF_TABLE * np.abs(value)
    return _step(value, [(x, slope)], error + _if_flushed(value), coarse)


def exp(x: Bounded) -> Bounded:
    value = np.exp(x.value)
    return _by_an_exp(value, x, 1, value)


def tanh(x: Bounded) -> Bounded:
    # 1 - 2 / (exp(2 x) + 1) cancels near 0, which leaves a few ulp of 1.
    return _by_an_exp(np.tanh(x.value), x, 2, 1 / np.cosh(x.value) ** 2, ulp_of_1=4)


def sigmoid(x: Bounded) -> Bounded:
    value = 1 / (1 + np.exp(-x.value))
    result = _by_an_exp(value, x, 1, value / (1 + np.exp(x.value)))
    return replace(result, error=result.error + 3 * ULP * value)  # for a division by a reciprocal estimate


def log(x: Bounded) -> Bounded:
    # Vector code reduces x to a range around 1, which leaves an ulp of 1.
    value = np.log(x.value)
    return _step(value, [(x, 1 / x.value)], (4 * np.abs(value) + 1) * ULP, HALF_TABLE * np.abs(value))


def sin(x: Bounded) -> Bounded:
    return _wave(np.sin(x.value), x)


def cos(x: Bounded) -> Bounded:
    return _wave(np.cos(x.value), x)


def _wave(value: Doubles, x: Bounded) -> Bounded:
    # Vector code leaves a few ulp of 1, and takes whole turns off its angle in float32.
    return _step(value, [(x, 1)], (4 + 2 * np.abs(x.value)) * ULP, np.asarray(HALF_TABLE))


def erfc(x: Bounded) -> Bounded:
    """1 - erf(x)"""
    # The usual erf of vector code, Abramowitz and Stegun's, leaves 16 ulp of 1.
    slope = 2 / math.sqrt(math.pi) * np.exp(-x.value * x.value)
    return _step(np.asarray(_erfc(x.value), np.float64), [(x, slope)], np.asarray(16 * ULP))


def either(usual: Bounded, *others: Bounded) -> Bounded:
    """For a function that kernels write in several ways. The result allows the errors of each way."""
    error, total = usual.error, usual.error + usual.coarse
    for other in others:
        own = _finite(np.abs(other.value - usual.value) + other.error)
        error, total = np.maximum(error, own), np.maximum(total, own + _finite(other.coarse))
    return Bounded(usual.value, error, np.maximum(total - error, 0), MANY_ROUNDINGS)


def off_by(values: Array | float, error: Array | float) -> Bounded:
    """Values whose bound does not follow from the steps that computed them."""
    return Bounded(np.asarray(values, np.float64), np.asarray(error, np.float64), _NO_ERROR, MANY_ROUNDINGS)


def without_cheap_methods(result: Bounded) -> Bounded:
    """For a result that a cheap exp or reciprocal would move so far that real faults would pass as well."""
    return replace(result, coarse=_NO_ERROR)


def or_roughly(result: Bounded, coarse: Doubles) -> Bounded:
    """For a function whose cheap methods are not those of its steps. They land within `coarse` of it."""
    return replace(result, coarse=coarse, roundings=MANY_ROUNDINGS)


def with_floor(result: Bounded, coarse: float = 0) -> Bounded:
    """Allows an error that is negligible beside ordinary values, however small the result is."""
    return replace(result, error=result.error + UNDERFLOW, coarse=result.coarse + coarse)


def from_half_table(function: Callable[[Bounded], Bounded], x: Bounded) -> Bounded:
    """A function that a kernel may look up in a table from float16 to float16."""
    result = function(x)
    # The table rounds its input, which moves the result along the curve, and then its output.
    below, above = (function(Bounded.exact(x.value * (1 + side * F16_ULP))).value for side in (-1, 1))
    moved = np.maximum(np.abs(below - result.value), np.abs(above - result.value))
    own = moved + np.abs(result.value) * F16_ULP * (1 + HALF_TABLE) + F16_SMALLEST
    return replace(result, error=result.error + own, roundings=MANY_ROUNDINGS)
