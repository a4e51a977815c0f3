"""The small ops on one float: those of libm, and those that are one or two IEEE 754 operations."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.nodes import unary
from parity.numeric import bounded
from parity.numeric.bounded import Bounded
from parity.ops.activation import (
    BY_A_COARSE_EXP,
    Activation,
    ActivationFaults,
    ActivationInLlama,
    ActivationSignature,
    CurveDomain,
    CurveMistakes,
    Numbers,
)
from parity.ops.add import Mul
from parity.ops.base import Case, Graph, Rewrite, Setting, sound_formulas, wrong_formulas
from parity.ops.base.floats import EDGES, EXP_EDGES, both_signs, libm
from parity.ops.base.fma import fma
from parity.ops.base.soundness import CheapMethod

LARGEST_EXP_INPUT = 88  # many a sound exp stops a little short of the largest float


class Exp(Activation):
    name = "exp"
    cheap_method = BY_A_COARSE_EXP
    domain = CurveDomain(spread=12, extremes=EXP_EDGES, in_domain=lambda x: np.minimum(x, LARGEST_EXP_INPUT))
    mistakes = CurveMistakes(tame=80, wrong_curves={"computes 2^x": np.exp2, "computes exp(-x)": lambda x: np.exp(-x)})

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.exp(x)


class ExpInLlama(ActivationInLlama, of=Exp):
    has_vector_exp = False
    nodes = ("EXP",)
    libm = ("expf",)


class Tanh(Activation):
    name = "tanh"
    cheap_method = BY_A_COARSE_EXP
    domain = CurveDomain(spread=4, sweep=(12, 32), extremes=EXP_EDGES / np.float32(2))
    mistakes = CurveMistakes(
        title="tanh",
        tame=9,
        against_overflow="compute 1 - 2 / (exp(2 x) + 1), or clamp x to 9 on both sides",
        wrong_curves={"has exp(x) in place of exp(2 x)": lambda x: np.tanh(x / 2)},
        sound_curves={
            "computes 1 - 2 / (expf(2 x) + 1), where llama.cpp calls tanhf": lambda x: 1 - 2 / (libm("expf", 2 * x) + 1)
        },
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.tanh(x)


class TanhInLlama(ActivationInLlama, of=Tanh):
    nodes = ("TANH",)
    libm = ("tanhf",)


class Softplus(Activation):
    """log(1 + exp(x))"""

    name = "softplus"
    cheap_method = BY_A_COARSE_EXP
    domain = CurveDomain(spread=12, sweep=(24, 16), extremes=np.concatenate([EXP_EDGES, both_signs(20, 20.000002)]))
    mistakes = CurveMistakes(
        title="softplus",
        tame=80,
        against_overflow="return x itself above 20",
        wrong_curves={
            "has exp(-x) in place of exp(x)": lambda x: np.logaddexp(0, -x),
            "takes the logarithm to base 2": lambda x: np.where(x > 20, x, np.logaddexp(0, x) / np.log(2)),
            "takes log1p of 1 + exp(x)": lambda x: np.where(x > 20, x, np.log(2 + np.exp(x))),
        },
        sound_curves={
            "computes logf(1 + expf(x)), where llama.cpp has log1pf": lambda x: np.where(
                x > 20, x, libm("logf", 1 + libm("expf", x))
            ),
            "computes max(x, 0) + log1pf(expf(-|x|)), where llama.cpp has log1pf(expf(x))": lambda x: (
                np.maximum(x, 0) + libm("log1pf", libm("expf", -np.abs(x)))
            ),
        },
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.softplus(x)


class SoftplusInLlama(ActivationInLlama, of=Softplus):
    has_vector_exp = False
    nodes = ("SOFTPLUS",)
    libm = ("expf", "log1pf")


class Relu(Activation):
    name = "relu"
    domain = CurveDomain(spread=12)
    mistakes = CurveMistakes(
        title="ReLU",
        wrong_curves={
            "computes ReLU6, which stops at 6": lambda x: x.clip(0, 6),
            "computes leaky ReLU, with a slope of 0.01": lambda x: np.maximum(x, x / 100),
            "squares the result": lambda x: np.maximum(x, 0) ** 2,
        },
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.relu(x)


class ReluInLlama(ActivationInLlama, of=Relu):
    nodes = ("RELU",)


class Neg(Activation):
    name = "neg"
    mistakes = CurveMistakes(wrong_curves={"sets the sign bit, and does not flip it": lambda x: -np.abs(x)})

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return -x


class NegInLlama(ActivationInLlama, of=Neg):
    nodes = ("NEG",)


class Sqr(Activation):
    name = "sqr"
    mistakes = CurveMistakes(
        wrong_curves={"takes the square root": np.sqrt, "keeps the sign of x": lambda x: x * np.abs(x)}
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return x * x


class SqrInLlama(ActivationInLlama, of=Sqr):
    nodes = ("SQR",)
    is_unary_node = False


class Sqrt(Activation):
    name = "sqrt"
    cheap_method = CheapMethod("coarse-sqrt", "is close to the true root, but by an estimate or in half precision")
    domain = CurveDomain(
        spread=12, extremes=np.array([0, 2.0**-126, 2.0**-24, 1, 1 + 2.0**-23, 2, 1e38], np.float32), in_domain=np.abs
    )
    mistakes = CurveMistakes(
        wrong_curves={
            "computes 1 / sqrt(x)": lambda x: 1 / np.sqrt(x),
            "computes the square": np.square,
        }
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return bounded.sqrt(x)


class SqrtInLlama(ActivationInLlama, of=Sqrt):
    nodes = ("SQRT",)
    is_unary_node = False


class Scale(Activation):
    """x * scale + shift. ggml calls the shift a bias, which here is the name of a buffer."""

    name = "scale"
    settings: ClassVar = {
        "scale": Setting(1.0, usual=(1,), tried=(0.125, 1 / 3, -2.5), signed=True),
        "shift": Setting(0.0, usual=(0,), tried=(1.0, -0.3), signed=True),
    }
    domain = CurveDomain(
        sweep=(4, 16),
        extremes=np.concatenate([EDGES[:-6], both_signs(1e37)]),
        fixed_settings=({"scale": 0.125}, {"scale": -3.3}, {"scale": 0.7, "shift": -1.1}),
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.scale(x, numbers["scale"], numbers["shift"])


class ScaleSignature(ActivationSignature, of=Scale):
    def equivalent(self, case: Case) -> Case | None:
        if case.settings["shift"]:
            return None
        return Mul().case(case.name, x=case.x, y=np.full_like(case.x, case.settings["scale"]))


class ScaleInLlama(ActivationInLlama, of=Scale):
    nodes = ("SCALE",)
    is_unary_node = False

    def ggml_graph(self, case: Case) -> Graph:
        return Graph("ggml_scale_bias", "x", *case.settings.values())


class ScaleFaults(ActivationFaults, of=Scale):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def shifted_first(case: Case) -> Array:
            return (case.doubles("x") + case.settings["shift"]) * case.settings["scale"]

        yield from wrong_formulas(
            {
                "adds the shift before it scales": shifted_first,
                "divides by the scale": lambda case: (
                    case.doubles("x") / case.settings["scale"] + case.settings["shift"]
                ),
            }
        )

        def fused(case: Case) -> Array:
            return fma(case.x, case.settings["scale"], case.settings["shift"] or -0.0)

        yield from sound_formulas({"fuses the multiply and the add (FMA)": fused}, "fused-multiply-add")
        yield from super().own_faults(case)


class Clamp(Activation):
    name = "clamp"
    settings: ClassVar = {
        "min": Setting(-np.inf, (-np.inf, 0), (-7.0, -0.5, 2.0**-14), signed=True),
        "max": Setting(np.inf, (np.inf,), (0.25, 6.0), signed=True),
    }
    domain = CurveDomain(
        spread=12, sweep=(8, 8), fixed_settings=({"min": 2.0**-14}, {"max": -0.5}, {"min": -1.5, "max": 6.0})
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.clamp(x, numbers["min"], numbers["max"])

    def is_valid(self, case: Case) -> bool:
        return case.settings["min"] <= case.settings["max"]


class ClampInLlama(ActivationInLlama, of=Clamp):
    nodes = ("CLAMP",)
    is_unary_node = False


class ClampFaults(ActivationFaults, of=Clamp):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from wrong_formulas(
            {
                "has min and max swapped, and gives min": lambda case: np.full(case.x.shape, case.settings["min"]),
                "has min and max swapped, and gives max": lambda case: np.full(case.x.shape, case.settings["max"]),
                "clamps below at -max": lambda case: case.doubles("x").clip(
                    -case.settings["max"], case.settings["max"]
                ),
            }
        )
        yield from super().own_faults(case)
