"""The usual test, for comparison: a normalized mean squared error below 5e-4, on uniform inputs.

That is the limit that llama.cpp's test-backend-ops sets for a matmul.
Buffers are aligned and have room around them. A crash or a write outside them counts as caught.
"""

from functools import cache

import numpy as np

from parity.formats import Activation, Plain
from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker, Layout
from parity.ops.matmul.bound import bound_of
from parity.ops.matmul.cases import matmul_case

LIMIT = 5e-4
ROWS, TOKENS, K = 16, range(1, 10), 256


def _in_steps(values, most):
    """A half-precision scale for each block, and whole multiples of it for its groups."""
    d = (np.abs(values).max(axis=-1) / most).astype(np.float16).astype(np.float32)
    return d, np.rint(values / np.where(d == 0, 1, d)[..., None]).clip(-most, most)


def quantized(fmt, values):
    """Rounds to nearest, without llama.cpp's search for better scales."""
    if isinstance(fmt, Plain | Activation):
        return fmt.encode(values) if isinstance(fmt, Plain) else fmt.quantize(values)
    x, levels = values.reshape(len(values), -1, fmt.groups, fmt.block_size // fmt.groups), np.array(fmt.levels)
    low = x.min(axis=-1) * bool(fmt.min_field)
    peak = np.take_along_axis(x, np.abs(x).argmax(axis=-1)[..., None], axis=-1)[..., 0]
    steps = (x.max(axis=-1) - low) / levels.max() if fmt.min_field else peak / levels.min()
    if fmt.groups == 1:
        d, fields = np.abs(steps[..., 0]) if fmt.has_field("e") else steps[..., 0], {"dmin": low[..., 0]}
    else:
        (d, scales), (dmin, mins) = (_in_steps(it, max(fmt.scale_levels)) for it in (steps, -low))
        fields = {"dmin": dmin, "mins": mins, "scale_codes": (scales[..., None] == fmt.scale_levels).argmax(axis=-1)}
    shape = (*d.shape, fmt.block_size)
    choices = np.stack([fmt.exact_values(fmt.pack(np.full(shape, code), d, **fields)) for code in range(len(levels))])
    return fmt.pack(np.abs(choices - values).argmin(axis=0).reshape(shape), d, **fields)


@cache
def _weights(fmt):
    return quantized(fmt, Noise("uniform").floats(ROWS, K))


def _trials(subject):
    """Each case, the right values, and how to get values from the kernel's output."""
    op, noise = subject.kernel.op, Noise("uniform")
    fmt, values = op.format, noise.floats(ROWS, K)
    if op.name == "matmul":
        w = _weights(fmt)
        for tokens in TOKENS:
            case = matmul_case(op, "uniform", w, noise.floats(tokens, K))
            case = case.having(bias=noise.floats(ROWS) if "bias" in subject.kernel.roles else None)
            yield case, bound_of(case).exact, np.asarray
    elif op.name == "dequantize":
        yield op.case("uniform", x=_weights(fmt)), fmt.exact_values(_weights(fmt)), np.asarray
    elif op.name == "quantize":
        yield op.case("uniform", x=values), fmt.exact_values(_weights(fmt)), fmt.exact_values
    else:
        for case in CaseMaker.of(op).cases(Noise(str(op))):
            if "real" in case.name and subject.takes(case):
                case = case.having(**{role: noise.floats(*case[role].shape) for role in ("y", "x") if role in case})
                yield case, op.arithmetic(case).exact.reshape(case.out_shape), np.asarray


def passes(subject):
    errors = []
    for case, want, values_of in _trials(subject):
        outcome = subject.run(case, Layout("roomy"))
        if outcome.output is None or (outcome.fault and outcome.fault.what.startswith("wrote")):
            return False
        with np.errstate(all="ignore"):
            errors.append(np.sum((values_of(outcome.output).astype(float) - want) ** 2) / np.sum(want**2))
        if not errors[-1] < LIMIT:
            return False
    return bool(errors)
