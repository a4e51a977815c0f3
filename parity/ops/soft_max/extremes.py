"""A softmax of scores that are all very low."""

from collections.abc import Sequence

import numpy as np

from parity.ops.base import Extremes, HardInput, Pool
from parity.ops.base.extremes import LOW_SCORE
from parity.ops.soft_max.rows import SoftMax
from parity.ops.soft_max.scores import ScoresSoftMax


def _with_low_scores(pool: Pool) -> Pool:
    small = pool.small
    return Pool.of(small.having(x=small.x + np.float32(LOW_SCORE / small.settings["scale"])), pool.case.picks)


LOW_SCORES = HardInput("when all of a row's scores are far below 0", lambda sizes: sizes["k"] > 1, _with_low_scores)


class SoftMaxExtremes(Extremes, of=SoftMax):
    def hard_inputs(self) -> Sequence[HardInput]:
        return [LOW_SCORES]


class ScoresSoftMaxExtremes(SoftMaxExtremes, of=ScoresSoftMax):
    pass
