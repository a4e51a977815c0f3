"""The sigmoid 1 / (1 + exp(-x)), and the curves that are x times a sigmoid: SiLU and quick GELU."""

from typing import ClassVar

import numpy as np

from parity.nodes import unary
from parity.nodes.unary import QUICK
from parity.numeric.bounded import Bounded
from parity.ops.activation import BY_A_COARSE_EXP, Activation, ActivationInLlama, CurveDomain, CurveMistakes, Numbers
from parity.ops.base.floats import EXP_EDGES, libm

SLOPE = "the factor of x under the exp"
POLYNOMIAL = "with libm, where llama.cpp has a polynomial"


class Sigmoid(Activation):
    name = "sigmoid"
    cheap_method = BY_A_COARSE_EXP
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

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.sigmoid(x)


class SigmoidInLlama(ActivationInLlama, of=Sigmoid):
    has_vector_exp = False
    nodes = ("SIGMOID",)
    libm = ("expf",)


class Silu(Activation):
    name = "silu"
    cheap_method = BY_A_COARSE_EXP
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

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.silu(x)


class SiluInLlama(ActivationInLlama, of=Silu):
    nodes = ("SILU",)
    libm = ("expf",)


class GeluQuick(Activation):
    name = "gelu_quick"
    cheap_method = BY_A_COARSE_EXP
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

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.gelu_quick(x, slope=numbers[SLOPE])


class GeluQuickInLlama(ActivationInLlama, of=GeluQuick):
    nodes = ("GELU_QUICK",)
    libm = ("expf",)
