"""(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.nodes import rows
from parity.numeric.bounded import Bounded
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    Estimate,
    Graph,
    InLlama,
    KnownFaults,
    Op,
    Operand,
    Rewrite,
    wrong_formulas,
)
from parity.ops.base.floats import LENGTHS, both_signs
from parity.ops.rms_norm import BY_A_COARSE_SQRT, EPS, WEIGHT


def _normalized(case: Case, centre: float = 1, fewer: int = 0, eps_outside: bool = False) -> Array:
    """The case's layer norm in float64. The keywords turn on the usual mistakes."""
    x, eps = case.doubles("x"), case.settings["eps"]
    centred = x - centre * x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).sum(axis=-1, keepdims=True) / (case.k - fewer)
    deviation = np.sqrt(variance) + eps if eps_outside else np.sqrt(variance + eps)
    return np.asarray(centred / deviation * case.doubles("weight") + case.doubles("bias", 0))


class LayerNorm(Op):
    name = "layer_norm"
    # Adding +0 would turn a result of -0 into +0.
    operands = (Operand("x"), WEIGHT, Operand("bias", ("k",), optional=True, neutral=-0.0))
    settings: ClassVar = {"eps": EPS}

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        normed = rows.layer_norm(Bounded.exact(case.x), case.settings["eps"])
        return Estimate.of(normed * case.doubles("weight") + case.doubles("bias", 0), BY_A_COARSE_SQRT)


class LayerNormCases(CaseMaker, of=LayerNorm):
    def cases(self, noise: Noise) -> Iterator[Case]:
        sizes = np.array([0, 2.0**-100, 2.0**-12, 2.0**-8, 1, 2.0**50], np.float32)[:, None]
        for eps in (1e-5, 1e-6, 1e-12):
            given, weight, bias = {"eps": eps}, 1 + noise.floats(45), noise.floats(45)
            yield self.op.case(f"real-eps-{eps}", given, x=real_activations(2, 576))
            yield self.op.case(f"sizes-eps-{eps}", given, x=noise.floats(6, 64) * sizes)
            yield self.op.case(f"off-centre-eps-{eps}", given, x=noise.floats(2, 64) + both_signs(4)[:, None])
            yield self.op.case(f"weighted-eps-{eps}", given, x=noise.floats(4, 45), weight=weight)
            yield self.op.case(f"biased-eps-{eps}", given, x=noise.floats(4, 45), weight=weight, bias=bias)
            for k in LENGTHS:
                yield replace(self.op.case(f"length-{k}-eps-{eps}", given, x=noise.floats(3, k)), probed=k > 3)
        yield self.op.case("long", x=real_activations(1, 4093))


class LayerNormInLlama(InLlama, of=LayerNorm):
    nodes = ("NORM",)

    def ggml_graph(self, case: Case) -> Graph:
        graph = Graph("ggml_norm", "x", case.settings["eps"])
        graph = Graph("ggml_mul", graph, "weight") if "weight" in case else graph
        return Graph("ggml_add", graph, "bias") if "bias" in case else graph


class LayerNormFaults(KnownFaults, of=LayerNorm):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from wrong_formulas(
            {
                "does not subtract the mean, as an RMS norm does not": partial(_normalized, centre=0),
                "divides the variance's sum by k - 1": partial(_normalized, fewer=1),
                "adds eps after the square root, not under it": partial(_normalized, eps_outside=True),
            }
        )
