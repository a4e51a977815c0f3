"""check_function takes every op, in any layout and with narrow floats, from nothing but its declaration."""

import inspect
from itertools import cycle

import numpy as np
import pytest

import parity
from parity.formats import BF16, F16, F32
from parity.inputs.noise import Noise
from parity.ops import OPS
from parity.ops.base import Case, CaseMaker, CSignature

# The others have many right answers, or no floats to round.
ON_FLOATS = [
    name for name, it in OPS.items() if F32 in it.formats and not CSignature.of(it).x_formats and it().out_dtype == "f4"
]


def in_float64(name, fmt=F32, factor=1.0):
    """The op's own arithmetic as a function that takes and returns every array with its axes reversed."""
    op = OPS[name]()
    c_signature = CSignature.of(op)
    operands = [it for it in op.operands if it.role not in c_signature.forms or it.neutral is not None]
    operands = [it for it in operands if it.passed and (not it.optional or it.neutral is not None)]
    roles = [*(it.role for it in operands), *op.settings, *filter(None, [c_signature.updates])]
    dtype = fmt.dtype["value"]

    def function(x, **given):
        arrays = {role: it for role, it in {"x": x, **given}.items() if isinstance(it, np.ndarray)}
        arrays = {
            role: np.ascontiguousarray(it if role == c_signature.updates else it.T) for role, it in arrays.items()
        }
        for it in operands:
            if it.role in arrays and (it.format is None or arrays[it.role].dtype == dtype):
                array, own = arrays[it.role], next(CaseMaker.of(op).cases(Noise(str(op)))).operands.get(it.role)
                arrays[it.role] = fmt.dequantize(array.view(np.uint8)) if it.format else array.view(own.dtype)
        case = Case(op, "", arrays, {name: given[name] for name in op.settings})
        arithmetic = op.arithmetic(case)
        exact = arithmetic.bounds[0].exact if arithmetic.bounds else arithmetic.exact
        results = zip(op.results(), case.split((exact * factor).astype(np.float32)), strict=True)
        results = [fmt.encode(values).view(dtype).T if it.format else values.T for it, values in results]
        return tuple(results) if op.pieces else results[0]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(role, kind) for role in roles])
    axes = {it.role: ", ".join(it.axes[::-1]) for it in (*operands, *op.results())}
    (result,) = parity.check_function(function, op=f"{name} F32", axes=axes, floats=fmt.name).results
    return result


@pytest.mark.parametrize(("name", "fmt"), list(zip(ON_FLOATS, cycle([F16, BF16]))), ids=str)
def test_the_rounded_exact_value_is_sound(name, fmt):
    result = in_float64(name, fmt)
    assert result.verdict in ("exact", "unchecked", "rounding"), (result.detail, result.smallest)
    assert result.generated


@pytest.mark.parametrize("name", ["add", "clamp", "layer_norm", "rope", "ssm_conv", "sum_rows"])
def test_one_percent_shows_through_f16(name):
    result = in_float64(name, F16, factor=1.01)
    assert (result.verdict, result.cause) == ("wrong", "constant-factor"), result.detail
