"""GELU. llama.cpp computes the erf form, and looks the tanh form up in a table from halves to halves."""

import math
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Doubles
from parity.numeric.precision import F16_ULP
from parity.ops.activation import Activation, ActivationInLlama, CurveDomain, CurveMistakes, Numbers
from parity.ops.base import ULP, UNDERFLOW, Coarse, Estimate
from parity.ops.base.floats import both_signs, libm
from parity.ops.base.soundness import HALF_TABLE

SQRT_2_OVER_PI, CUBIC, SQRT_HALF = 0.7978845608028654, 0.044715, 0.7071067811865476
OF_TANH, OF_CUBE, OF_ERF = "sqrt(2 / pi)", "the cubic term's factor", "the factor of x under the erf"
ERF_DISTANCE = 2.0**-10  # twice the most by which the two forms differ
# The table ends at 10, and halves at 65,504.
EXTREMES = both_signs(0, 2.0**-149, 2.0**-25, 2.0**-14, 9.999, 10, 50, 7e4, 1e12)
_erfc = np.frompyfunc(math.erfc, 1, 1)


def _by_tanh(x: Array, outer: float = SQRT_2_OVER_PI, cubic: float = CUBIC) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(outer * x * (1 + cubic * x * x))))


def _with_table(x: Doubles, exact: Doubles, outer: float = SQRT_2_OVER_PI, cubic: float = CUBIC) -> Doubles:
    """How far the tanh form may land from `exact`."""
    # The table rounds its input, which moves the result along the curve, and then its output.
    moved = np.maximum(*(np.abs(_by_tanh(x * (1 + side * F16_ULP), outer, cubic) - exact) for side in (1, -1)))
    # 1 + tanh cancels for a negative x, which leaves a few ulp of 1; subnormal halves are 2^-24 apart.
    return np.asarray(moved + np.abs(exact) * F16_ULP * (1 + HALF_TABLE) + (4 * np.abs(x) + 1) * ULP)


def _between_forms(x: Doubles) -> Doubles:
    return np.asarray(np.minimum(np.abs(x), 1) * ERF_DISTANCE)


class GeluErf(Activation):
    name = "gelu_erf"
    constants: ClassVar = {OF_ERF: SQRT_HALF}
    domain = CurveDomain(spread=4, sweep=(12, 32), extremes=EXTREMES)
    mistakes = CurveMistakes(
        title="GELU in its erf form",
        tame=9,
        sound_curves={
            "divides x by sqrt(2), where llama.cpp multiplies by the reciprocal": lambda x: (
                0.5 * x * (1 + libm("erff", x / math.sqrt(2)))
            ),
            "computes 0.5 * x * erfcf(-x / sqrt(2)), where llama.cpp adds 1 to erff": lambda x: (
                0.5 * x * libm("erfcf", -x * SQRT_HALF)
            ),
        },
    )

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        exact = x / 2 * np.asarray(_erfc(-x * numbers[OF_ERF]), np.float64)
        # 1 + erf cancels for a negative x. The usual erf of vector code, Abramowitz and Stegun's, leaves 16 ulp of 1.
        rounding = (8 * np.abs(x) + 4 * np.abs(exact)) * ULP + UNDERFLOW
        other = "is close to GELU's erf form, but is its tanh form or has a coarser erf"
        return Estimate(exact, rounding, Coarse(_between_forms(x) + _with_table(x, _by_tanh(x)), "coarse-exp", other))


class GeluErfInLlama(ActivationInLlama, of=GeluErf):
    nodes = ("GELU_ERF",)
    libm = ("erff",)


class Gelu(Activation):
    name = "gelu"
    constants: ClassVar = {OF_CUBE: CUBIC, OF_TANH: SQRT_2_OVER_PI}
    domain = CurveDomain(spread=4, sweep=(12, 32), extremes=EXTREMES)
    mistakes = CurveMistakes(
        title="GELU in its tanh form",
        tame=9,
        against_overflow="compute tanh(u) as 1 - 2 / (exp(2 u) + 1), or clamp u to 9 on both sides",
        wrong_curves={
            "leaves out the cubic term": lambda x: _by_tanh(x, cubic=0),
            "multiplies only x by sqrt(2 / pi), and not the cubic term": lambda x: _by_tanh(
                x, cubic=CUBIC / SQRT_2_OVER_PI
            ),
            "has x^2 in place of x^3": lambda x: x / 2 * (1 + np.tanh(SQRT_2_OVER_PI * x * (1 + CUBIC * x))),
        },
        sound_curves={
            "computes it in float32 with libm's tanhf, where llama.cpp has a half-precision table": lambda x: (
                0.5 * x * (1 + libm("tanhf", SQRT_2_OVER_PI * x * (1 + CUBIC * x * x)))
            )
        },
    )

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        constants = numbers[OF_TANH], numbers[OF_CUBE]
        exact = np.where(x == -np.inf, 0, _by_tanh(x, *constants))
        other = "is close to GELU's tanh form, but is its erf form or has a coarser tanh"
        return Estimate(exact, _with_table(x, exact, *constants), Coarse(_between_forms(x), "coarse-exp", other))


class GeluInLlama(ActivationInLlama, of=Gelu):
    nodes = ("GELU",)
    libm = ("tanhf",)
