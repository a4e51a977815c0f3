"""The sigmoid 1 / (1 + exp(-x)), and the curves that are x times a sigmoid: SiLU and quick GELU."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.nodes import unary
from parity.nodes.unary import QUICK
from parity.numeric.bounded import Bounded
from parity.numeric.precision import F16_LARGEST
from parity.ops.activation import (
    BY_A_COARSE_EXP,
    Activation,
    ActivationInLlama,
    CurveDomain,
    CurveMistakes,
    Numbers,
    factor_of,
)
from parity.ops.base import Case, Estimate
from parity.ops.base.floats import EXP_EDGES, libm
from parity.ops.base.soundness import Soundness

SLOPE = "the factor of x under the exp"
POLYNOMIAL = "with libm, where llama.cpp has a polynomial"
BY_HALF_TABLE = "looks it up in an F16 table, as older releases of ggml do, which gives Inf or NaN beyond 65,504"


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


def _from_half_table(x: Array) -> Array:
    with np.errstate(all="ignore"):
        x = x.astype(np.float16).astype(np.float32)
        return np.asarray(x * (1 / (1 + libm("expf", -QUICK * x))), np.float16).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class _OrHalfTable(Estimate):
    """Also admits the table's very Inf and NaN, at every x that F16 cannot hold."""

    overflows: Array  # where
    lost_values: Array

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        overflows = self.overflows.reshape(got.shape)
        if not np.array_equal(got[overflows], self.lost_values, equal_nan=True):
            return super().judge(got, want)
        elsewhere = super().judge(np.where(overflows, self.exact.reshape(got.shape).astype(got.dtype), got), want)
        return elsewhere if elsewhere.verdict == "wrong" else Soundness("approximate", "half-precision", BY_HALF_TABLE)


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
            BY_HALF_TABLE: _from_half_table,
        },
    )

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return unary.gelu_quick(x, slope=numbers[SLOPE])

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        estimate = super().arithmetic(case, x_format)
        if not (overflows := np.isfinite(case.x) & (np.abs(case.x) > F16_LARGEST)).any():
            return estimate
        lost_values = (_from_half_table(case.x) * factor_of(case))[overflows]
        return _OrHalfTable(
            estimate.exact, estimate.rounding, estimate.coarse, overflows=overflows, lost_values=lost_values
        )


class GeluQuickInLlama(ActivationInLlama, of=GeluQuick):
    nodes = ("GELU_QUICK",)
    libm = ("expf",)
