"""The fixed cases of the decoder's ops. A case whose inputs change needs a new name.

A kernel that lacks a role takes only the cases that do without it, so each op has plain cases too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from parity.arrays import Array, Floats
from parity.inputs.case import Case, Op
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import ROPE_MODES, Number
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations, real_weights

LENGTHS = (1, 3, 7, 37)
NOT_FINITE = "Inf and NaN are outside the input domain"


def _signed(*sizes: float) -> Floats:
    return np.array([sign * size for size in sizes for sign in (1, -1)], np.float32)


EDGES = _signed(0.0, 2.0**-149, 2.0**-126, 2.0**-24, 1, 1 + 2.0**-23, 3.4028234e38, np.inf, np.nan)
# Around the places where exp leaves the normal floats, and where llama.cpp's changes its method.
EXP_EDGES = _signed(0.0, 2.0**-149, 1e-30, 1e-7, 17, 86.9, 87.4, 87.8, 88.3, 88.5, 88.8, 95, 103.9, 133, 134, 1e30)
# Ties between halves, the borders of the subnormal ones, and the last value that stays finite.
HALF_EDGES = _signed(1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-14 - 2.0**-26, 65519.996, 65520)


def _case(op: Op, name: str, x: Array, given: dict[str, Number] | None = None, **others: Array) -> DecoderCase:
    return DecoderCase(op, name, x, others=others, given=given or {})


def _get_rows(op: Op, noise: Noise) -> Iterator[Case]:
    fmt, indices = op.format, partial(np.array, dtype=np.int32)
    yield _case(op, "real", real_weights(fmt)[:, : fmt.row_bytes(256)].copy(), indices=indices([15, 0]))
    k = {1: 37, 32: 96}.get(fmt.block_size, fmt.block_size)
    yield replace(_case(op, "repeated", noise.weights(fmt, 7, k), indices=indices([5, 2, 5])), probed=True)


def _set_rows(op: Op, noise: Noise) -> Iterator[Case]:
    def case(name: str, x: Floats, indices: Array | list[int], cache_rows: int) -> DecoderCase:
        cache = noise.floats(cache_rows, x.shape[1]).astype(op.format.dtype["value"])
        return _case(op, name, x, indices=np.array(indices, np.int64), cache=cache)

    yield case("real", real_activations(3, 192), [1, 2, 3], 5)
    yield replace(case("scattered", noise.floats(4, 37), [7, 0, 4, 2], 8), probed=True)
    # llama.cpp stores V transposed, as rows of one element.
    yield case("transposed", noise.floats(24, 1), (np.arange(8) * 16 + np.arange(5, 8)[:, None]).ravel(), 128)
    yield case("edges", np.concatenate([EDGES, HALF_EDGES])[None], [1], 2)


def _binary(op: Op, noise: Noise) -> Iterator[Case]:
    yield _case(op, "real", real_activations(1, 576), y=real_activations(2, 576)[1:])
    for k in LENGTHS:
        yield replace(_case(op, f"length-{k}", noise.floats(3, k), y=noise.floats(3, k) * 3), probed=k > 3)
    x, y = np.meshgrid(EDGES, EDGES)
    yield _case(op, "edges", x, y=y)


def _rms_norm(op: Op, noise: Noise) -> Iterator[Case]:
    sizes = np.array([0, 2.0**-100, 2.0**-12, 2.0**-8, 1, 2.0**50], np.float32)[:, None]
    for eps in (1e-5, 1e-6):
        given: dict[str, Number] = {"eps": eps}
        yield _case(op, f"real-eps-{eps}", real_activations(2, 576), given)
        yield _case(op, f"sizes-eps-{eps}", noise.floats(6, 64) * sizes, given)
        yield _case(op, f"weighted-eps-{eps}", noise.floats(16, 32), given, weight=1 + noise.floats(32))
        for k in LENGTHS:
            yield replace(_case(op, f"length-{k}-eps-{eps}", noise.floats(3, k), given), probed=k > 3)
    yield _case(op, "long", real_activations(1, 4093))


def _gated(op: Op, noise: Noise) -> Iterator[Case]:
    def case(name: str, x: Floats) -> DecoderCase:
        return _case(op, name, x, y=noise.floats(*x.shape) * 3) if op.section == "swiglu" else _case(op, name, x)

    yield case("real", real_activations(1, 576))
    yield case("sweep", (np.arange(-256, 256, dtype=np.float32) + noise.floats(1, 512)) / 16)
    for k in LENGTHS:
        yield replace(case(f"length-{k}", noise.floats(3, k) * 12), probed=k > 3)
    yield case("extremes", EXP_EDGES[None])
    yield replace(case("not-finite", np.resize(EDGES[-4:], (1, 16))), advisory=NOT_FINITE)


def _soft_max(op: Op, noise: Noise) -> Iterator[Case]:
    causal = np.where(np.arange(256) <= np.array([[0], [9], [130]]), 0, -np.inf).astype(np.float32)
    yield _case(op, "real", real_activations(1, 576))
    yield _case(op, "causal", noise.floats(3, 256) * 64, {"scale": 0.125}, mask=causal)
    scaled: dict[str, Number] = {"scale": 0.08838834764}
    yield _case(op, "scaled", noise.floats(8, 32) * 64, scaled)
    yield replace(_case(op, "biased", noise.floats(4, 45) * 64, scaled, mask=noise.floats(4, 45) * 8), probed=True)
    for k in LENGTHS:
        yield replace(_case(op, f"length-{k}", noise.floats(3, k) * 8), probed=k > 3)
    yield _case(op, "far-from-zero", noise.floats(2, 32) * 8 + _signed(1000)[:, None])
    yield _case(op, "underflow", -np.abs(EXP_EDGES)[None])
    hidden = np.full((1, 16), -np.inf, np.float32)
    yield replace(_case(op, "all-masked", noise.floats(1, 16), mask=hidden), advisory=NOT_FINITE)


def _rope(op: Op, noise: Noise) -> Iterator[Case]:
    def case(name: str, mode: str, x: Floats, positions: list[int], **given: Number) -> DecoderCase:
        given["mode"] = ROPE_MODES[mode]
        return _case(op, f"{mode}-{name}", x, given, positions=np.array(positions, np.int32))

    for mode, base in product(ROPE_MODES, (10000, 100000, 500000, 1000000)):
        yield case(f"real-base-{base}", mode, real_activations(2, 128).reshape(2, 2, 64), [1, 45], freq_base=base)
    for mode in ROPE_MODES:
        yield case("one-pair", mode, noise.floats(4, 1, 2), [0, 1, 2, 3])
        yield replace(case("odd-pairs", mode, noise.floats(3, 3, 22), [9, 0, 300]), probed=True)
        yield case("far", mode, noise.floats(2, 1, 64), [8191, 131071])
        yield case("wide", mode, noise.floats(1, 2, 160), [17])
        yield replace(case("partial", mode, noise.floats(2, 2, 40), [3, 70], dims=20), probed=True)
        yield case("scaled", mode, noise.floats(2, 1, 64), [5, 1000], freq_scale=0.3, attn_factor=1.1)
        plain = case("factors", mode, noise.floats(2, 1, 64), [2, 900], freq_base=500000)
        factors = np.clip(np.arange(32, dtype=np.float32) * np.float32(1.7) - 24, 1, 8)
        yield replace(plain, others={**plain.others, "factors": factors})


CASES: dict[str, Callable[[Op, Noise], Iterator[Case]]] = {
    "get_rows": _get_rows,
    "set_rows": _set_rows,
    "add": _binary,
    "mul": _binary,
    "rms_norm": _rms_norm,
    "silu": _gated,
    "swiglu": _gated,
    "soft_max": _soft_max,
    "rope": _rope,
}


def decoder_cases(op: Op) -> Iterator[Case]:
    return CASES[op.section](op, Noise(str(op)))
