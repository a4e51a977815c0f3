"""x / max(sqrt(sum(x * x)), eps)"""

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
    Arithmetic,
    Case,
    CaseMaker,
    Estimate,
    InLlama,
    KnownFaults,
    Op,
    Rewrite,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import LENGTHS, SUMS, sum_in_order
from parity.ops.rms_norm import BY_A_COARSE_SQRT, EPS


def _divided(length: Callable[[Array, int, float], Array], case: Case) -> Array:
    """`length` takes the sum of the squares, k and eps."""
    x = case.doubles("x")
    return np.asarray(x / length((x * x).sum(axis=-1, keepdims=True), case.k, case.settings["eps"]))


class L2Norm(Op):
    name = "l2_norm"
    settings: ClassVar = {"eps": replace(EPS, default=1e-6, tried=(1e-12, 1e-5, 0.5))}

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate.of(rows.l2_norm(Bounded.exact(case.x), case.settings["eps"]), BY_A_COARSE_SQRT)


class L2NormCases(CaseMaker, of=L2Norm):
    def cases(self, noise: Noise) -> Iterator[Case]:
        # Rows on both sides of each eps, and of its square root.
        sizes = np.array([0, *2.0 ** np.array([-100, -44, -40, -24, -21, -18, -12, 0, 50])], np.float32)[:, None]
        for eps in (1e-6, 1e-5, 1e-12):
            given = {"eps": eps}
            yield self.op.case(f"real-eps-{eps}", given, x=real_activations(2, 128))
            yield self.op.case(f"sizes-eps-{eps}", given, x=noise.floats(len(sizes), 32) * sizes)
            for k in LENGTHS:
                yield replace(self.op.case(f"length-{k}-eps-{eps}", given, x=noise.floats(3, k)), probed=k > 3)
        yield self.op.case("long", x=real_activations(1, 2045))


class L2NormInLlama(InLlama, of=L2Norm):
    nodes = ("L2_NORM",)


class L2NormFaults(KnownFaults, of=L2Norm):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        theirs = "where llama.cpp takes the larger of the root and eps"
        lengths: dict[str, Callable[[Array, int, float], Array]] = {
            f"adds eps under the square root, {theirs}": lambda total, k, eps: np.sqrt(total + eps),
            f"adds eps to the square root, {theirs}": lambda total, k, eps: np.sqrt(total) + eps,
            f"compares eps with the sum, {theirs}": lambda total, k, eps: np.sqrt(np.maximum(total, eps)),
            "takes the mean of the squares, as an RMS norm does": lambda total, k, eps: np.sqrt(total / k + eps),
            "takes no square root": lambda total, k, eps: np.maximum(total, eps),
        }
        yield from wrong_formulas({detail: partial(_divided, length) for detail, length in lengths.items()})

        def norm(case: Case, kind: type, divides: bool) -> Array:
            length = np.maximum(np.sqrt(sum_in_order(case.x * case.x, kind).astype(np.float32)), case.settings["eps"])
            return np.asarray(case.x / length if divides else case.x * (1 / length))

        endings = {"multiplies by the reciprocal": False, "divides": True}
        theirs = "llama.cpp sums in double precision and multiplies by the reciprocal"
        yield from sound_formulas(
            {
                f"sums the squares {how} and {ending}; {theirs}": partial(norm, kind=SUMS[how], divides=endings[ending])
                for how, ending in product(SUMS, endings)
            }
        )
