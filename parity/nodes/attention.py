"""Softmax and flash attention. parity/ops has their bounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.arrays import Array
from parity.formats import BF16, F16, F32, FORMATS, I32, Q8_0, Format
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, Values, integers
from parity.numeric import alibi
from parity.numeric.bounded import ULP, Bounded, concatenate, exp, off_by, repeated, with_floor

HEAD_SIZE, KEYS = 64, 256  # devices have attention kernels only for such sizes
RAGGED_KEYS = 77  # ends within a tile


def _scattered_mask(noise: Noise, shape: Shape) -> Array:
    """A third of the keys are hidden, but never the first."""
    values = np.where(noise.integers(0, 2, *shape) > 0, noise.floats(*shape), -np.inf).astype(np.float32)
    values[..., 0] = 0
    return values


def _window_mask(noise: Noise, shape: Shape) -> Array:
    """Each query sees the half of the keys that ends at its own, so kernels can skip whole tiles."""
    *_, queries, keys = shape
    distance = np.linspace(keys // 4, keys - 1, queries).astype(int)[:, None] - np.arange(keys)
    return np.broadcast_to(np.where((distance >= 0) & (distance <= keys // 2), 0, -np.inf), shape)


def _sinks(heads: int) -> Source:
    return Source((1, 1, 1, heads), values=integers(-8, 24, step=0.25), is_dense=True)


def soft_max(
    x: Bounded, mask: Bounded | None = None, sinks: Bounded | None = None, *, scale: float, max_bias: float
) -> Bounded:
    """For the nodes that no C kernel takes, which have a mask for each head beside sinks or ALiBi."""
    sequences, heads, queries, keys = x.shape
    scores = x * scale
    if mask:
        slopes = alibi.slopes(max_bias, heads)
        by_head = off_by(slopes, slopes * alibi.slope_roundings(max_bias, heads) * ULP).reshape(heads, 1, 1)
        scores = scores + by_head * repeated(mask[:, :, :queries], x.shape)
    if sinks:  # a sink is one more key, whose weight is dropped
        scores = concatenate([scores, repeated(sinks.reshape(1, heads, 1, 1), (sequences, heads, queries, 1))], axis=3)
    powers = exp(scores - scores.value.max(axis=3, keepdims=True))
    return with_floor(powers / powers.sum())[..., :keys]


def _softmaxes(shape: Shape) -> Iterator[Sample]:
    """No mask, one for each sequence, one for each head, and masks that repeat and have rows to spare."""
    sequences, heads, queries, keys = shape
    yield Sample(shape, None, None, shape=shape, scale=0.7, max_bias=0.0)
    for format in (F32, F16):
        by_sequence = Source((sequences, 1, queries, keys), format, _scattered_mask, is_dense=True)
        yield Sample(shape, by_sequence, _sinks(heads), shape=shape, scale=0.7, max_bias=8.0)
    by_head = Source((1, heads, queries, keys), F16, _scattered_mask, is_dense=True)
    yield Sample(shape, by_head, None, shape=shape, scale=0.7, max_bias=0.0)
    yield Sample(shape, by_head, _sinks(heads), shape=shape, scale=0.7, max_bias=8.0)
    doubled, shared = (2 * sequences, 2 * heads, queries, keys), (sequences, heads, queries + 3, keys)
    yield Sample(
        doubled, Source(shared, F32, _scattered_mask, is_dense=True), None, shape=doubled, scale=3.0, max_bias=0.0
    )


def _build_softmax(ggml: Any, x: int, mask: int, sinks: int, scale: float, max_bias: float) -> Any:
    node = ggml.soft_max_ext(x, mask, scale, max_bias)
    return ggml.with_setter("soft_max_add_sinks", node, sinks) if sinks else node


def _attention(
    x: Shape,
    kv_heads: int,
    keys: int,
    format: Format = F16,
    masks: tuple[int, int] | None = (1, 1),
    mask_values: Values = _scattered_mask,
    value_size: int | None = None,
    has_sinks: bool = False,
    max_bias: float = 0.0,
    softcap: float = 0.0,
) -> Sample:
    """`x` is the shape of the queries, and `masks` says for how many sequences and heads there is a mask."""
    sequences, heads, queries, head_size = x
    value_size = value_size or head_size
    return Sample(
        x,
        Source((sequences, kv_heads, keys, head_size), format),
        Source((sequences, kv_heads, keys, value_size), format),
        Source((*masks, queries, keys), F16, mask_values, is_dense=True) if masks else None,
        _sinks(heads) if has_sinks else None,
        None,
        shape=(sequences, queries, heads, value_size),
        scale=2 * head_size**-0.5,  # a few keys then stand out, so that a result is not small beside its bound
        max_bias=max_bias,
        softcap=softcap,
    )


def _attentions(shape: Shape) -> Iterator[Sample]:
    """Two heads share each head of the cache."""
    sequences, kv_heads, queries, _ = shape
    heads = 2 * kv_heads
    x = (sequences, heads, queries, HEAD_SIZE)
    yield _attention(x, kv_heads, KEYS, masks=(sequences, 1))
    yield _attention(x, kv_heads, KEYS, Q8_0, mask_values=_window_mask)
    yield _attention(x, kv_heads, RAGGED_KEYS, masks=None, softcap=1.5, value_size=32)
    yield _attention((*x[:3], 40), kv_heads, RAGGED_KEYS, F32, has_sinks=True, max_bias=8.0, value_size=44)
    yield _attention((sequences, 4, queries, HEAD_SIZE), 1, RAGGED_KEYS, masks=(1, 2))
    yield _attention_to_listed_rows(x, kv_heads)


def _attention_to_listed_rows(x: Shape, kv_heads: int) -> Sample:
    """All sequences share one cache, and each lists the rows of it that it attends to. The lists end in -1, which is
    no row, and which the mask must hide."""
    sequences, heads, queries, _ = x
    is_listed = np.arange(RAGGED_KEYS) < RAGGED_KEYS - 5

    def row_numbers(noise: Noise, shape: Shape) -> Array:
        return np.where(is_listed, noise.integers(0, KEYS - 1, *shape), -1)

    def mask_values(noise: Noise, shape: Shape) -> Array:
        return np.where(is_listed, _scattered_mask(noise, shape), -np.inf)

    cache = Source((1, kv_heads, KEYS, HEAD_SIZE), F16)
    rows = Source((1, 1, sequences, RAGGED_KEYS), I32, row_numbers, is_dense=True)
    mask = Source((sequences, 1, queries, RAGGED_KEYS), F16, mask_values, is_dense=True)
    result = (sequences, queries, heads, HEAD_SIZE)
    return Sample(x, cache, cache, mask, None, rows, shape=result, scale=0.25, max_bias=0.0, softcap=0.0)


def _large_attentions() -> Iterator[Sample]:
    yield _attention((1, 8, 512, 128), 2, 512, mask_values=_window_mask)  # a prompt
    yield _attention((1, 32, 1, 128), 8, 4096, mask_values=_window_mask)  # decoding in an 8B model
    yield _attention((1, 6, 1, 64), 2, 515, F32, has_sinks=True, max_bias=8.0, softcap=1.5)  # threads split the keys
    yield _attention((1, 64, 65, 64), 8, 256, has_sinks=True)
    yield _attention((2, 4, 130, 128), 2, 256, softcap=1.5, mask_values=_window_mask)
    for format in (BF16, FORMATS["Q4_0"]):
        yield _attention((2, 4, 3, 128), 2, 256, format, masks=(2, 1), has_sinks=True)


def _build_attention(ggml: Any, x: int, k: int, v: int, mask: int, sinks: int, rows: int, **settings: float) -> Any:
    floats = settings["scale"], settings["max_bias"], settings["softcap"]
    if rows:
        return ggml.flash_attn_ext_rows(x, k, v, mask, rows, *floats)
    node = ggml.flash_attn_ext(x, k, v, mask, *floats)
    return ggml.with_setter("flash_attn_ext_add_sinks", node, sinks) if sinks else node


SCORES = (1, 8, 512, 512)
SOFT_MAX = NodeOp(
    "SOFT_MAX",
    soft_max,
    {"scale": float, "max_bias": float},
    _softmaxes,
    _build_softmax,
    real_sizes=[
        Sample(
            SCORES,
            Source((1, 1, 512, 512), F32, _window_mask, is_dense=True),
            None,
            shape=SCORES,
            scale=0.7,
            max_bias=0.0,
        )
    ],
)
FLASH_ATTN_EXT = NodeOp(
    "FLASH_ATTN_EXT",
    None,
    {"scale": float, "max_bias": float, "softcap": float},
    _attentions,
    _build_attention,
    real_sizes=tuple(_large_attentions()),
)
