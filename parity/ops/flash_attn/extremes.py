"""Attention at its extremes: very low scores, a last key that decides the output, and caches of gigabytes."""

from collections.abc import Callable

import numpy as np

from parity.arrays import Array, Doubles
from parity.formats import Q8_1, activations_of
from parity.numeric.precision import rounded_to
from parity.ops.base import Case, HardInput, Pool
from parity.ops.base.extremes import LOW_SCORE
from parity.ops.flash_attn.scores import cache_rows

LARGEST_QUERY, LARGEST_SUMMED_QUERY = 2.0**15, 2.0**10  # F16 must hold a query, and for Q8_1 the sum of 32
DOMINANT_SCORE = 40  # a key with this score outweighs a million with a score of 0


def _with_queries(case: Case, query_for: Callable[[Doubles], Array]) -> Case:
    """The case with one query for all the tokens and heads of each KV head, made from that head's scaled keys."""
    kv_heads, fmt = case.sizes["kv_heads"], activations_of(case.op.format)
    queries = np.array(
        [query_for(cache_rows(case, "k_cache", head) * case.settings["scale"]) for head in range(kv_heads)]
    )
    most = LARGEST_SUMMED_QUERY if fmt is Q8_1 else LARGEST_QUERY
    queries /= np.maximum(1, np.abs(queries).max(axis=1, keepdims=True) / most)
    x = np.broadcast_to(queries.repeat(case.sizes["heads"] // kv_heads, axis=0), case.x.shape)
    return case.having(x=rounded_to(fmt, x.astype(np.float32)))


def _with_low_scores(pool: Pool) -> Pool:
    """There are fewer keys than elements, so a query can be solved for. The scores lie so far apart that one key takes
    all the weight, which keeps the bound tight."""

    def query_for(keys: Doubles) -> Array:
        scores = LOW_SCORE * (1 + np.random.default_rng(len(keys)).permutation(len(keys)) / len(keys))
        return np.linalg.lstsq(keys, scores, rcond=None)[0]

    return Pool.of(_with_queries(pool.small, query_for), {})


def with_dominant_last_key(case: Case) -> Case:
    def query_for(keys: Doubles) -> Array:
        return np.asarray(np.sign(keys[-1]) * DOMINANT_SCORE / max(np.abs(keys[-1]).sum(), 2.0**-10))

    k_cache = np.zeros_like(case["k_cache"])
    k_cache[-1] = case["k_cache"][-1]
    return _with_queries(case.having(k_cache=k_cache), query_for)


HARD_INPUTS = (
    HardInput(
        "when all of a query's scores are far below 0",
        lambda sizes: 2 <= sizes["keys"] <= sizes["k"] // 2,
        _with_low_scores,
    ),
    HardInput(
        "when the last key has all the weight",
        lambda sizes: sizes["keys"] > 1,
        lambda pool: Pool.of(with_dominant_last_key(pool.small), {}),
        aims_at_end=True,
    ),
)
