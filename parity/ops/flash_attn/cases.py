"""Attention's inputs. Among many like scores no one key shows, so the scores are spread and some keys stand out."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import BF16, F16, F32, Format, Plain, activations_of
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.precision import rounded_to
from parity.ops.base import Case, Number, Op, Sizes
from parity.ops.flash_attn.scores import cache_format, cache_rows

AXES = ("tokens", "heads", "kv_heads", "keys", "v_size", "k")
DISTINCT_BLOCKS = 2039
SCORE_SPREAD = 3  # of ordinary scores
OVERFLOW_FACTOR = 64  # times that, exp overflows or underflows unless the largest score is taken off
NO_KEY = "a query that sees no key has no softmax; llama.cpp gives zeros"


def _cache(fmt: Format, noise: Noise, keys: int, kv_heads: int, size: int) -> Array:
    """Numbers where NumPy has the type, and otherwise bytes."""
    if isinstance(fmt, Plain):
        data = fmt.encode(noise.floats(keys, kv_heads, size) * 2)
        return data if fmt is BF16 else data.view(fmt.dtype["value"])
    count = keys * kv_heads * size // fmt.block_size
    blocks = noise.weights(fmt, min(count, DISTINCT_BLOCKS), fmt.block_size, spread=0)
    chosen = noise.integers(0, len(blocks) - 1, count) if count > len(blocks) else np.arange(count)
    return np.asarray(blocks[chosen].reshape(keys, kv_heads, -1))


def _queries(case: Case, noise: Noise, hazards: bool) -> Floats:
    """Every other one leans toward one key, until that is about as strong as its best: the first, the last, its own
    or any. Only float32 operations that IEEE 754 fixes are used, since dumps know a case by its bytes."""
    tokens, heads, kv_heads, keys, _, k = (case.sizes[axis] for axis in AXES)
    x, places = noise.floats(tokens, heads, k), noise.integers(0, 7, tokens, heads)
    own = np.arange(keys - tokens, keys)[:, None].clip(0)
    anywhere = noise.integers(0, 65535, tokens, heads).astype(np.int64) * keys >> 16
    favourites = np.choose(places % 4, [0, keys - 1, own, anywhere])
    lean = np.float32(math.sqrt(keys.bit_length() / k) * 0.8) * (places < 4)
    for kv_head, sharing in enumerate(np.split(np.arange(heads), kv_heads)):
        rows = cache_rows(case, "k_cache", kv_head)
        x[:, sharing] += np.sign(rows[favourites[:, sharing]]).astype(np.float32) * lean[:, sharing, None]
        x[:, sharing] *= np.float32(3 * SCORE_SPREAD / max(np.abs(rows).max(), 2.0**-10))
    if hazards:
        x[noise.integers(0, 7, tokens, heads) == 0] *= OVERFLOW_FACTOR
    # Values that llama.cpp's conversion keeps, so that a kernel is held to the same scores with or without it.
    return rounded_to(activations_of(case.op.format), x)


def random_case(op: Op, noise: Noise, sizes: Sizes, hazards: bool = False) -> Case:
    case = op.case("random", x=np.zeros([sizes[axis] for axis in ("tokens", "heads", "k")], np.float32))
    caches = {
        role: _cache(cache_format(case, role), noise, sizes["keys"], sizes["kv_heads"], sizes[size])
        for role, size in (("k_cache", "k"), ("v_cache", "v_size"))
    }
    return case.having(**caches, x=_queries(case.having(**caches), noise, hazards))


def random_mask(case: Case, noise: Noise) -> Floats:
    """Biases that F16 holds, with keys hidden as by other sequences: at the start, in the middle, at the end, or
    here and there. A query's own key stays, so that no causal setting leaves it with none."""
    tokens, keys = case.tokens, case.sizes["keys"]
    mask, key = noise.integers(-64, 64, tokens, keys) / np.float32(32), np.arange(keys)
    stretches = [key < keys * 2 // 3, abs(2 * key - keys) < keys // 2, key > keys // 3, key < 0]
    patterns = np.array([*stretches, noise.integers(0, 1, keys) > 0])
    is_hidden = patterns[noise.integers(0, len(patterns) - 1, tokens)]
    is_hidden[np.arange(tokens), np.arange(keys - tokens, keys).clip(0)] = False
    return np.asarray(np.where(is_hidden, -np.inf, mask), np.float32)


def random_sinks(case: Case, noise: Noise) -> Floats:
    """Around the largest score, on either side."""
    return np.asarray((noise.floats(case.sizes["heads"]) + 1) * 2 * SCORE_SPREAD, np.float32)


def fixed_cases(op: Op, noise: Noise) -> Iterator[Case]:
    def case(name: str, *shape: int, **given: Number) -> Case:
        return replace(random_case(op, noise, dict(zip(AXES, shape, strict=True))), name=name, given=given)

    def masked(plain: Case) -> Case:
        return plain.having(mask=random_mask(plain, noise))

    def with_sinks(plain: Case) -> Case:
        return plain.having(sinks=random_sinks(plain, noise))

    # A kernel may be causal or not, and may have one query, one head or one size built in. Each has some case here.
    for kind, causal in (("plain", 0), ("causal", 1)):
        unrounded = case(f"{kind}-real", 1, 1, 1, 45, 64, 64, causal=causal)
        yield unrounded.having(x=real_activations(1, 64)[None] * np.float32(4 * SCORE_SPREAD))
        yield replace(case(f"{kind}-grouped", 2, 4, 2, 9, 32, 32, causal=causal), probed=True)
        if op.second_format or (op.format not in (F32, F16, BF16) and op.format.name not in ("Q8_0", "Q4_0")):
            continue
        for size in (32, 128, 256):
            yield case(f"{kind}-size-{size}", 1, 1, 1, 67, size, size, causal=causal)
        yield replace(case(f"{kind}-heads", 3, 2, 2, 7, 32, 32, causal=causal), probed=True)
        yield case(f"{kind}-decode", 1, 4, 2, 130, 32, 32, causal=causal)
        yield case(f"{kind}-long", 1, 1, 1, 515, 32, 32, causal=causal)
    yield with_sinks(masked(case("all-at-once", 2, 3, 1, 70, 32, 64, scale=0.2, max_bias=8, softcap=5)))
    if op.second_format or op.format not in (F32, F16):
        return
    yield masked(case("masked", 5, 1, 1, 200, 32, 32))
    yield case("window", 7, 1, 1, 9, 32, 32, window=4)
    yield case("scaled", 2, 1, 1, 9, 32, 32, causal=1, scale=0.3)
    yield case("unequal-sizes", 2, 2, 1, 9, 24, 40, causal=1)
    yield case("soft-capped", 3, 1, 1, 9, 32, 32, causal=1, softcap=1.5)
    yield case("far-window", 2, 1, 1, 140, 16, 16, window=4)
    loud = case("large-scores", 2, 2, 2, 9, 16, 16, causal=1)
    yield loud.having(x=loud.x * OVERFLOW_FACTOR)
    yield case("alibi", 2, 6, 6, 40, 16, 16, causal=1, max_bias=8)
    yield with_sinks(case("sinks", 2, 4, 4, 9, 16, 16, causal=1))
    yield with_sinks(masked(case("long-masked", 1, 4, 2, 777, 16, 16)))
    yield case("prompt", 66, 1, 1, 70, 8, 8, causal=1)
    hidden = np.full((1, 9), -np.inf, np.float32)
    yield replace(case("all-masked", 1, 1, 1, 9, 32, 32).having(mask=hidden), advisory=NO_KEY)
