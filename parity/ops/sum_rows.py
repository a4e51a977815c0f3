"""out[row] = the sum of x[row]"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.bounded import Bounded
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Estimate,
    InLlama,
    KnownFaults,
    Op,
    Operand,
    Rewrite,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import LENGTHS, sum_in_order


def _in_lanes(case: Case, lanes: int) -> Array:
    whole = case.k // lanes * lanes
    sums = np.zeros((case.rows, lanes), np.float32)
    for start in range(0, whole, lanes):
        sums += case.x[:, start : start + lanes]
    return sum_in_order(np.hstack([sums, case.x[:, whole:]]), np.float32)


class SumRows(Op):
    name = "sum_rows"
    out = Operand("out", ("rows",))

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        total = Bounded.exact(case.x).sum()[:, 0]
        # With random values, the errors of the additions add up like a random walk.
        share = min(1, 4 / math.sqrt(case.k)) if case.generated else 1
        return Estimate(total.value, total.error * share)


class SumRowsSignature(CSignature, of=SumRows):
    without_out = "returns"


class SumRowsCases(CaseMaker, of=SumRows):
    # The weights of a token's experts, and activations.
    model_shapes = ((512, 8), (4096, 2), (1, 4096), (67, 8192))
    cost = 4

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield self.op.case("real", x=real_activations(2, 576))
        yield self.op.case("weights", x=np.abs(noise.floats(32, 8)))
        for k in LENGTHS:
            yield replace(self.op.case(f"length-{k}", x=noise.floats(9, k)), probed=k > 3)
        yield self.op.case("sizes", x=noise.floats(4, 64) * np.array([[0], [2.0**-100], [2.0**-20], [2.0**100]], "f"))


class SumRowsInLlama(InLlama, of=SumRows):
    nodes = ("SUM_ROWS",)


class SumRowsFaults(KnownFaults, of=SumRows):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from wrong_formulas(
            {
                "takes the mean, not the sum": lambda case: case.doubles("x").mean(axis=1),
                "leaves out a row's first element": lambda case: case.doubles("x")[:, 1:].sum(axis=1),
                "leaves out a row's last element": lambda case: case.doubles("x")[:, :-1].sum(axis=1),
                "carries each row's sum over into the next": lambda case: case.doubles("x").sum(axis=1).cumsum(),
                "sums the magnitudes": lambda case: np.abs(case.doubles("x")).sum(axis=1),
            }
        )
        ways = {1: "left to right", **{lanes: f"in {lanes} lanes" for lanes in (4, 8, 16)}}
        yield from sound_formulas(
            {
                f"sums in float32, {how}; llama.cpp sums in double precision": partial(_in_lanes, lanes=lanes)
                for lanes, how in ways.items()
            }
        )
