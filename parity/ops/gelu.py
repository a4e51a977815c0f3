"""GELU. llama.cpp computes the erf form, and looks the tanh form up in a table from halves to halves."""

import math
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.nodes import unary
from parity.nodes.unary import CUBIC, SQRT_2_OVER_PI, SQRT_HALF
from parity.numeric.bounded import Bounded
from parity.ops.activation import Activation, ActivationInLlama, CurveDomain, CurveMistakes, Numbers
from parity.ops.base.floats import both_signs, libm
from parity.ops.base.soundness import CheapMethod

OF_TANH, OF_CUBE, OF_ERF = "sqrt(2 / pi)", "the cubic term's factor", "the factor of x under the erf"
# The table ends at 10, and halves at 65,504.
EXTREMES = both_signs(0, 2.0**-149, 2.0**-25, 2.0**-14, 9.999, 10, 50, 7e4, 1e12)


def _by_tanh(x: Array, outer: float = SQRT_2_OVER_PI, cubic: float = CUBIC) -> Array:
    return unary.gelu_by_tanh(Bounded.exact(x), outer, cubic).value


class GeluErf(Activation):
    name = "gelu_erf"
    cheap_method = CheapMethod("coarse-exp", "is close to GELU's erf form, but is its tanh form or has a coarser erf")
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

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.gelu_erf(x, slope=numbers[OF_ERF])


class GeluErfInLlama(ActivationInLlama, of=GeluErf):
    nodes = ("GELU_ERF",)
    libm = ("erff",)


class Gelu(Activation):
    name = "gelu"
    cheap_method = CheapMethod("coarse-exp", "is close to GELU's tanh form, but is its erf form or has a coarser tanh")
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

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.gelu(x, outer=numbers[OF_TANH], cubic=numbers[OF_CUBE])


class GeluInLlama(ActivationInLlama, of=Gelu):
    nodes = ("GELU",)
    libm = ("tanhf",)
