"""Rope, softmax and flash attention. parity/ops has their bounds."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.formats import F16, F32, Q8_0
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, indices, uniform

NORMAL, NEOX = 0, 2  # ggml's rope modes
PLAIN_ROPE = {
    "n_ctx_orig": 4096,
    "freq_base": 10000.0,
    "freq_scale": 1.0,
    "ext_factor": 0.0,
    "attn_factor": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
YARN = PLAIN_ROPE | {"freq_scale": 0.25, "ext_factor": 1.0}
HEAD_SIZE, KEYS = 64, 256  # devices have attention kernels only for such sizes


def _rotations(shape: Shape) -> Iterator[Sample]:
    sequences, tokens, heads, k = shape
    pairs = k // 2 + 1
    x, positions = (sequences, tokens, heads, 2 * pairs), indices((1, 1, 1, tokens), 512, is_dense=True)
    factors = Source((1, 1, 1, pairs), values=uniform(1, 8), is_dense=True)
    yield Sample(x, positions, None, shape=x, format=None, dims=2 * pairs, mode=NORMAL, **PLAIN_ROPE)
    yield Sample(x, positions, factors, shape=x, format=None, dims=2 * max(pairs // 2, 1), mode=NEOX, **YARN)


def _mask_values(noise: Noise, shape: Shape) -> Array:
    """A third of the keys are hidden, but never the first."""
    values = np.where(noise.integers(0, 2, *shape) > 0, noise.floats(*shape), -np.inf).astype(np.float32)
    values[..., 0] = 0
    return values


def _softmaxes(shape: Shape) -> Iterator[Sample]:
    """No mask, one for each sequence, and one for each head."""
    sequences, heads, queries, keys = shape
    yield Sample(shape, None, shape=shape, scale=0.7, max_bias=0.0)
    for masks, format, max_bias in (((sequences, 1), F32, 8.0), ((1, heads), F16, 0.0)):
        mask = Source((*masks, queries, keys), format, _mask_values, is_dense=True)
        yield Sample(shape, mask, shape=shape, scale=0.7, max_bias=max_bias)


def _attentions(shape: Shape) -> Iterator[Sample]:
    """Two heads share each head of the cache. There is a mask for each sequence, or one for all."""
    sequences, kv_heads, queries, _ = shape
    heads = 2 * kv_heads
    for format, masks, softcap in ((F16, (sequences, 1), 0.0), (F16, (1, 1), 5.0), (Q8_0, (1, 1), 0.0)):
        cache = Source((sequences, kv_heads, KEYS, HEAD_SIZE), format)
        yield Sample(
            (sequences, heads, queries, HEAD_SIZE),
            cache,
            cache,
            Source((*masks, queries, KEYS), F16, _mask_values, is_dense=True),
            shape=(sequences, queries, heads, HEAD_SIZE),
            scale=0.125,
            max_bias=0.0,
            softcap=softcap,
        )


ROPE = NodeOp(
    "ROPE",
    None,
    params={"n_past": int, "dims": int, "mode": int, "no_trunc": int} | {name: type(PLAIN_ROPE[name]) for name in YARN},
    samples=_rotations,
    builder="rope_ext",
)
SOFT_MAX = NodeOp("SOFT_MAX", None, {"scale": float, "max_bias": float}, _softmaxes, "soft_max_ext")
FLASH_ATTN_EXT = NodeOp("FLASH_ATTN_EXT", None, {"scale": float, "max_bias": float, "softcap": float}, _attentions)
