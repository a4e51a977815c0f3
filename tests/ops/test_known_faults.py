"""Every op's declared faults can be applied to its cases, and a setting's true value is found from an output."""

import numpy as np
import pytest

from parity.faults.fit_value import fit_value
from parity.inputs.noise import Noise
from parity.ops import OPS
from parity.ops.base import FIXES, Arithmetic, Case, CaseMaker, KnownFaults
from parity.ops.base.fitting import fitted_values


def first_case(name):
    op = OPS[name].variants()[0]
    return next(CaseMaker.of(op).cases(Noise(str(op))))


@pytest.mark.parametrize("name", OPS)
def test_each_fault_has_a_known_cause_and_an_answer_of_the_right_size(name):
    case = first_case(name)
    for fault in KnownFaults.of(case.op).faults(case):
        assert fault.cause in FIXES
        if not fault.shows_on(case) or (fault.cause == "setting" and fault.kind == "misread"):
            continue
        with np.errstate(all="ignore"):
            answer = fault.apply(case)
        if isinstance(answer, Case):
            assert answer.out_shape == case.out_shape, fault.detail
        elif isinstance(answer, np.ndarray):
            assert answer.size == np.prod(case.out_shape), fault.detail
        else:
            assert isinstance(answer, Arithmetic) or not fault.in_audit, fault.detail


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("rms_norm", "eps", 0.0125), ("rope", "freq_base", 12345.0), ("swiglu_oai", "alpha", 1.72)],
)
def test_a_setting_is_fitted_from_a_float32_output(name, setting, value):
    case = first_case(name)
    with np.errstate(all="ignore"):
        output = case.op.arithmetic(case.having(**{setting: value})).value.astype(np.float32)
        assert value in fitted_values(case, output, setting)


def test_one_guess_takes_few_calls():
    x, calls = np.linspace(0.1, 2, 50), []

    def error(value):
        calls.append(value)
        return np.exp(-0.37 * x) - np.exp(-value * x)

    assert fit_value(error, [1.0]) == pytest.approx(0.37, rel=1e-6)
    assert len(calls) <= 25
