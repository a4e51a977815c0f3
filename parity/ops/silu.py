"""x / (1 + exp(-x))"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Case, Diagnosis, Formula, Lab, Op, Spelling, fitting, floats
from parity.ops.base.floats import LENGTHS, NOT_FINITE, libm
from parity.ops.base.soundness import HALF_TABLE, ULP, UNDERFLOW, Arithmetic, Coarse, Estimate


def _overflows(lab: Lab) -> Diagnosis | None:
    if np.isnan(lab.got).any() and lab.is_right(lab.case.having(x=lab.case.x.clip(-80, 80))):
        return Diagnosis("not-stabilized", "gives NaN where exp overflows", "compute x / (1 + exp(-x))")
    return None


class Silu(Op):
    """With a `y`, as in swiglu, the result is multiplied by it."""

    name = "silu"
    spread = 12
    nodes = ("SILU",)
    libm = ("expf",)
    spellings = (Spelling(name, "silu", precedence=6),)
    experiments: ClassVar = {"an exp that overflows": _overflows, **fitting.EXPERIMENTS}

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, x: Floats) -> Case:
            return self.case(name, x=x, **{it.role: noise.floats(*x.shape) * 3 for it in self.operands[1:]})

        yield case("real", real_activations(1, 576))
        yield case("sweep", (np.arange(-256, 256, dtype=np.float32) + noise.floats(1, 512)) / 16)
        for k in LENGTHS:
            yield replace(case(f"length-{k}", noise.floats(3, k) * 12), probed=k > 3)
        yield case("extremes", floats.EXP_EDGES[None])
        yield replace(case("not-finite", np.resize(floats.EDGES[-4:], (1, 16))), advisory=NOT_FINITE)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        x, y = case.doubles("x"), case.doubles("y")
        exact = x / (1 + np.exp(-x)) * y
        size, floor = np.abs(exact), np.maximum(np.abs(y), 1)
        share = 1 / (1 + np.exp(x))  # of exp's relative error, that which reaches the result
        # An exp is good to a few ulp, and to three more for each unit of an argument that it rounds on the way.
        rounding = size * (8 + (8 + 3 * np.abs(x)) * share) * ULP + UNDERFLOW * floor
        coarse = size * (floats.COARSE_EXP_ERROR * share + HALF_TABLE) + floats.COARSE_UNDERFLOW * floor
        return Estimate(exact, rounding, Coarse(coarse, "coarse-exp", floats.COARSE_EXP))

    def slips(self) -> Mapping[str, Formula]:
        def gated(function: Callable[[Array], Array]) -> Formula:
            return lambda case: function(case.doubles("x")) * case.doubles("y")

        return {
            "computes the sigmoid, without the factor x": gated(lambda x: 1 / (1 + np.exp(-x))),
            "has exp(x) in place of exp(-x)": gated(lambda x: x / (1 + np.exp(x))),
            "computes quick GELU, x * sigmoid(1.702 x)": gated(lambda x: x / (1 + np.exp(-1.702 * x))),
            "computes GELU": gated(lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        }

    def formulas(self) -> Mapping[str, Formula]:
        def by_libm(case: Case, divides: bool) -> Array:
            below = 1 + libm("expf", -case.x)
            return np.asarray((case.x / below if divides else case.x * (1 / below)) * case.operands.get("y", 1))

        return {
            "computes x / (1 + expf(-x)) with libm, where llama.cpp has a polynomial": partial(by_libm, divides=True),
            "computes x * (1 / (1 + expf(-x))) with libm, where llama.cpp divides": partial(by_libm, divides=False),
        }
