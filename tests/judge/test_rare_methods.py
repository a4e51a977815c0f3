"""A large output is first held to the rare methods on a few of its values, which must change no verdict."""

import numpy as np
import pytest

from parity.formats import F32, Q8_0, by_name
from parity.inputs.noise import Noise
from parity.ops import OPS
from parity.ops.matmul import arithmetic
from parity.ops.matmul.cases import matmul_case


@pytest.mark.parametrize("x_format", [Q8_0, F32, None])
def test_the_sample_rules_out_no_method_that_fits(monkeypatch, x_format):
    fmt, noise = by_name("Q4_0"), Noise("rare")
    case = matmul_case(OPS["matmul"](fmt), "rare", noise.weights(fmt, 12, 32), noise.floats(3, 32))
    judge = arithmetic.MatmulArithmetic(case, x_format)
    sound = [method.bound.exact.astype(np.float32) for method in judge.methods]
    outputs = [*sound, sound[0] + np.eye(3, 12, dtype=np.float32)]

    def judged(threshold):
        monkeypatch.setattr(arithmetic, "MIN_WORK_TO_SAMPLE", threshold)
        return [(it.verdict, it.cause, it.method) for it in map(judge.judge, outputs)]

    whole = judged(case.work + 1)
    assert judged(0) == whole
    assert [verdict == "wrong" for verdict, *_ in whole] == [*[False] * len(sound), True]
