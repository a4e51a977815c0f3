"""NumPy models of the arithmetic in llama.cpp's CUDA kernels, for tests that have no GPU. Each takes a case."""

import numpy as np

from parity.formats import F16
from parity.formats.plain import F8_E4M3
from parity.ops.flash_attn.scores import cache_rows, whole_mask


def half(values):
    return values.astype(np.float16).astype(np.float64)


def tf32(values):
    return (values.astype(np.float32).view(np.uint32) >> 13 << 13).view(np.float32).astype(np.float64)


def quantized(blocks):
    """The codes and the scale of each block along the last axis."""
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    return np.rint(blocks / np.where(scale > 0, scale, 1)).astype(np.float64), scale.astype(np.float64)


def integer_product(case, sums_the_floats=False):
    """MMVQ and MMQ on a type with a scale for every 32 weights. Older releases sum the floats for the offset."""
    fmt, parts = case.op.format, case.op.format.unpack(case["w"])
    floats = case["x_float"].reshape(case.tokens, 1, -1, 32)
    codes, scale = quantized(floats)
    sums = half(floats.sum(axis=-1) if sums_the_floats else codes.sum(axis=-1) * scale[..., 0])
    steps = half(parts.d[..., None] * parts.scales).reshape(case.rows, -1)
    offsets = half(parts.dmin[..., None] * parts.mins).reshape(case.rows, -1) + fmt.zero_point * steps
    dots = ((parts.q + fmt.zero_point).reshape(case.rows, -1, 32) * codes).sum(axis=-1)
    scales, offset_terms = steps * half(scale[..., 0]), offsets * sums
    if fmt.has_field("m"):
        scales, offset_terms = half(scales), half(offset_terms)
    return (scales * dots - offset_terms).sum(axis=-1)


def tf32_product(case):
    return tf32(case["x_float"]) @ tf32(case.op.format.dequantize(case["w"])).T


def half_product(case):
    x, w, total = half(case["x_float"]), half(case.op.format.dequantize(case["w"])), 0
    for first in range(0, case.k, 16):
        total = half(total + x[:, first : first + 16] @ w[:, first : first + 16].T)
    return total


def fp8_product(case):
    x, levels = case["x_float"], F8_E4M3.dequantize(np.arange(127, dtype=np.uint8))
    scale = np.abs(x).max() / 448
    nearest = levels[np.abs(np.abs(x / scale)[..., None] - levels).argmin(axis=-1)]
    return np.copysign(nearest * scale, x).astype(np.float64) @ F8_E4M3.dequantize(case["w"]).T


def _attention(case, scores_of):
    """Of one KV head, with the weights and the running sum in F16."""
    keys, values = (cache_rows(case, role, 0) for role in ("k_cache", "v_cache"))
    mask = whole_mask(case)
    scores = scores_of(keys) + (0 if mask is None else mask[:, None])
    weights, total = np.exp(scores - scores.max(axis=-1, keepdims=True)) / 8, 0
    for first in range(0, len(keys), 16):
        total = half(total + half(weights[..., first : first + 16]) @ half(values[first : first + 16]))
    return (total / weights.sum(axis=-1, keepdims=True)).reshape(case.out_shape)


def matrix_attention(case):
    queries = half(half(case.x) * half(np.float32(case.settings["scale"])))
    return _attention(case, lambda keys: queries @ F16.dequantize(F16.encode(keys)).T)


def vector_attention(case):
    """With a Q4_0 cache, whose offset is multiplied by the sum of the queries before they are quantized."""
    floats = (case.x * np.float32(case.settings["scale"])).reshape(*case.x.shape[:2], -1, 32)
    codes, scale = quantized(floats)
    offsets = 8 * case.op.format.unpack(case["k_cache"][:, 0]).d
    lost = (floats - codes * scale).sum(axis=-1)
    return _attention(case, lambda keys: (codes * scale).reshape(case.x.shape) @ keys.T - lost @ offsets.T)


def chunked_scan(case):
    """Mamba 2's scan of one sequence with one group, as one chunk of matrix products."""
    x, dt, b, c, state = (case.doubles(role)[0] for role in ("x", "dt", "b", "c", "state"))
    b, c, step = b[:, 0], c[:, 0], np.logaddexp(0, dt)
    logs = (np.cumsum(step, axis=0, dtype=np.float32) * case.doubles("a")[:, 0]).T
    inputs = half(x * step[..., None])
    mixing = half(np.tril(np.exp(np.minimum(logs[:, :, None] - logs[:, None], 0))) * (tf32(c) @ tf32(b).T))
    out = np.einsum("hts,shd->thd", mixing, inputs) + np.einsum("hdk,tk,ht->thd", state, c, np.exp(logs))
    added = np.einsum("hsk,shd->hdk", half(np.exp(logs[:, -1:] - logs)[..., None] * b), inputs)
    return case.joined([out, state * np.exp(logs[:, -1])[:, None, None] + added])
