"""The sigmoid 1 / (1 + exp(-x)), and the curves that are x times a sigmoid: SiLU and quick GELU."""

from typing import ClassVar

import numpy as np

from parity.arrays import Doubles
from parity.ops.activation import Activation, ActivationInLlama, CurveDomain, CurveMistakes, Numbers
from parity.ops.base.floats import COARSE_EXP, COARSE_EXP_ERROR, COARSE_UNDERFLOW, EXP_EDGES, libm
from parity.ops.base.soundness import HALF_TABLE, ULP, UNDERFLOW, Coarse, Estimate

QUICK, SLOPE = 1.702, "the factor of x under the exp"
POLYNOMIAL = "with libm, where llama.cpp has a polynomial"


def times_sigmoid(times: Doubles | float, x: Doubles, slope: float = 1) -> Estimate:
    """times * sigmoid(slope * x)"""
    exact = times / (1 + np.exp(-slope * x))
    size, share = np.abs(exact), 1 / (1 + np.exp(slope * x))  # of exp's relative error, that which reaches the result
    # An exp is good to a few ulp, and to three more for each unit of an argument that it rounds on the way.
    # A slope is rounded, and so is its product with x.
    of_exp = 8 + (3 if slope == 1 else 5) * np.abs(slope * x)
    coarse = size * (COARSE_EXP_ERROR * share + HALF_TABLE) + COARSE_UNDERFLOW
    return Estimate(exact, size * (8 + of_exp * share) * ULP + UNDERFLOW, Coarse(coarse, "coarse-exp", COARSE_EXP))


class Sigmoid(Activation):
    name = "sigmoid"
    domain = CurveDomain(spread=12, extremes=EXP_EDGES)
    mistakes = CurveMistakes(
        title="the sigmoid, without the factor x",
        tame=80,
        against_overflow="compute 1 / (1 + exp(-x))",
        wrong_curves={
            "has exp(x) in place of exp(-x)": lambda x: 1 / (1 + np.exp(x)),
            "computes the hard sigmoid, (x + 3) / 6 between 0 and 1": lambda x: np.clip((x + 3) / 6, 0, 1),
        },
    )

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        return times_sigmoid(1, x)


class SigmoidInLlama(ActivationInLlama, of=Sigmoid):
    has_vector_exp = False
    nodes = ("SIGMOID",)
    libm = ("expf",)


class Silu(Activation):
    name = "silu"
    domain = CurveDomain(spread=12, extremes=EXP_EDGES)
    mistakes = CurveMistakes(
        title="SiLU",
        tame=80,
        against_overflow="compute x / (1 + exp(-x))",
        wrong_curves={"has exp(x) in place of exp(-x)": lambda x: x / (1 + np.exp(x))},
        sound_curves={
            f"computes x / (1 + expf(-x)) {POLYNOMIAL}": lambda x: x / (1 + libm("expf", -x)),
            "computes x * (1 / (1 + expf(-x))) with libm, where llama.cpp divides": lambda x: (
                x * (1 / (1 + libm("expf", -x)))
            ),
        },
    )

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        return times_sigmoid(x, x)


class SiluInLlama(ActivationInLlama, of=Silu):
    nodes = ("SILU",)
    libm = ("expf",)


class GeluQuick(Activation):
    name = "gelu_quick"
    constants: ClassVar = {SLOPE: QUICK}
    domain = CurveDomain(spread=8, extremes=EXP_EDGES / np.float32(QUICK))
    mistakes = CurveMistakes(
        title="quick GELU, x * sigmoid(1.702 x)",
        tame=45,
        against_overflow="compute x / (1 + exp(-1.702 x))",
        sound_curves={
            f"computes x / (1 + expf(-1.702 x)) {POLYNOMIAL}": lambda x: x / (1 + libm("expf", -QUICK * x)),
            f"computes x * (1 / (1 + expf(-1.702 x))) {POLYNOMIAL}": lambda x: x * (1 / (1 + libm("expf", -QUICK * x))),
        },
    )

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        return times_sigmoid(x, x, numbers[SLOPE])


class GeluQuickInLlama(ActivationInLlama, of=GeluQuick):
    nodes = ("GELU_QUICK",)
    libm = ("expf",)
