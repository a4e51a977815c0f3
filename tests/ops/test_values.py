"""An op's arithmetic gives a value that its own judge accepts."""

import numpy as np
import pytest

from parity.formats import Activation, Plain
from parity.inputs.noise import Noise
from parity.ops import OPS
from parity.ops.base import CaseMaker


@pytest.mark.parametrize("name", OPS)
def test_the_value_is_a_right_output(name):
    for op in OPS[name].variants():
        case = next(CaseMaker.of(op).cases(Noise(str(op))))
        with np.errstate(all="ignore"):
            arithmetic = op.arithmetic(case)
            if name == "quantize" and not isinstance(op.format, Activation | Plain):
                assert arithmetic.value is None
                continue
            assert arithmetic.value.shape == case.out_shape
            output = case.canonical(arithmetic.value.astype(op.out_dtype))
            assert arithmetic.judge(output).verdict == "rounding"
            assert arithmetic.widest_bound is None or not arithmetic.widest_bound.outside(output).any()
