"""x / sqrt(mean(x * x) + eps) * weight"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.nodes import rows
from parity.numeric.bounded import Bounded
from parity.ops.base import (
    Case,
    CaseMaker,
    Formula,
    Graph,
    InLlama,
    KnownFaults,
    Op,
    Operand,
    Rewrite,
    Setting,
    misreadings,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import LENGTHS, SUMS, sum_in_order
from parity.ops.base.soundness import Arithmetic, CheapMethod, Estimate

EPS = Setting(1e-5, usual=(0, 1e-5, 1e-6, 1e-7, 1e-8, 1e-12), tried=(1e-6,), nudge=30)
WEIGHT = Operand("weight", ("k",), optional=True, neutral=1)
BY_A_COARSE_SQRT = CheapMethod(
    "coarse-sqrt", "is close to the true norm, but by an estimated or half-precision reciprocal square root"
)
ENDINGS: dict[str, Callable[[Array, Array, Array | int], Array]] = {
    "(x * (1 / rms)) * weight": lambda x, rms, weight: x * (1 / rms) * weight,
    "(x / rms) * weight": lambda x, rms, weight: x / rms * weight,
    "x * (weight * (1 / rms))": lambda x, rms, weight: x * (1 / rms * weight),
    "(x * weight) * (1 / rms)": lambda x, rms, weight: x * weight * (1 / rms),
}


class RmsNorm(Op):
    name = "rms_norm"
    operands = (Operand("x"), WEIGHT)
    settings: ClassVar = {"eps": EPS}

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        normed = rows.rms_norm(Bounded.exact(case.x), case.settings["eps"])
        return Estimate.of(normed * case.doubles("weight"), BY_A_COARSE_SQRT)


class RmsNormCases(CaseMaker, of=RmsNorm):
    def cases(self, noise: Noise) -> Iterator[Case]:
        sizes = np.array([0, 2.0**-100, 2.0**-12, 2.0**-8, 1, 2.0**50], np.float32)[:, None]
        for eps in (1e-5, 1e-6):
            given = {"eps": eps}
            yield self.op.case(f"real-eps-{eps}", given, x=real_activations(2, 576))
            yield self.op.case(f"sizes-eps-{eps}", given, x=noise.floats(6, 64) * sizes)
            yield self.op.case(f"weighted-eps-{eps}", given, x=noise.floats(16, 32), weight=1 + noise.floats(32))
            for k in LENGTHS:
                yield replace(self.op.case(f"length-{k}-eps-{eps}", given, x=noise.floats(3, k)), probed=k > 3)
        yield self.op.case("long", x=real_activations(1, 4093))


class RmsNormInLlama(InLlama, of=RmsNorm):
    nodes = ("RMS_NORM",)

    def ggml_graph(self, case: Case) -> Graph:
        norm = Graph("ggml_rms_norm", "x", case.settings["eps"])
        return Graph("ggml_mul", norm, "weight") if "weight" in case else norm


class RmsNormFaults(KnownFaults, of=RmsNorm):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def with_weight_plus_one(case: Case) -> Case:
            return case.having(weight=case.operands.get("weight", np.ones(case.k, np.float32)) + 1)

        yield from misreadings({"multiplies by 1 + weight": with_weight_plus_one})

        def norm(rms: Callable[[Array, int, float], Array], centred: bool = False) -> Formula:
            def formula(case: Case) -> Array:
                x = case.doubles("x") - case.doubles("x").mean(axis=1, keepdims=True) * centred
                squares = (x * x).sum(axis=1, keepdims=True)
                return np.asarray(x / rms(squares, case.k, case.settings["eps"]) * case.doubles("weight"))

            return formula

        yield from wrong_formulas(
            {
                "adds eps after the square root, not under it": norm(lambda total, k, eps: np.sqrt(total / k) + eps),
                "divides the sum of squares by k - 1": norm(lambda total, k, eps: np.sqrt(total / (k - 1) + eps)),
                "takes the sum of the squares, not their mean": norm(lambda total, k, eps: np.sqrt(total + eps)),
                "takes no square root": norm(lambda total, k, eps: total / k + eps),
                "subtracts the mean, as a layer norm does": norm(lambda total, k, eps: np.sqrt(total / k + eps), True),
            }
        )

        def in_float32(case: Case, kind: type, ending: str) -> Array:
            mean = (sum_in_order(case.x * case.x, kind) / kind(case.k)).astype(np.float32)
            rms = np.sqrt(mean + np.float32(case.settings["eps"]))
            return ENDINGS[ending](case.x, rms, case.operands.get("weight", 1))

        theirs = f"llama.cpp sums in double precision and computes {next(iter(ENDINGS))}"
        yield from sound_formulas(
            {
                f"sums the squares {how} and computes {ending}; {theirs}": partial(
                    in_float32, kind=SUMS[how], ending=ending
                )
                for how, ending in product(SUMS, ENDINGS)
            }
        )
