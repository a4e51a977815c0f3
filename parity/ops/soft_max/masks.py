"""Which keys a query sees, and what is added to their scores."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array, Floats
from parity.ops.base import Case

QUERIES_LAST = -1  # as n_past


def first_position(case: Case) -> int:
    """The key that is the first query's own."""
    n_past = int(case.settings["n_past"])
    return case.k - case.tokens if n_past == QUERIES_LAST else n_past


def whole_mask(case: Case, newest: int = 0, oldest: int = 0) -> Floats:
    """[tokens, k], as llama.cpp would make it. A query may be let see so many more keys at each end."""
    settings, mask = case.settings, case.operands.get("mask", np.zeros((case.tokens, case.k), np.float32))
    behind = (first_position(case) + np.arange(case.tokens, dtype=np.int32))[:, None] - np.arange(
        case.k, dtype=np.int32
    )
    if settings["causal"]:
        distance = behind.astype(np.float32) if settings["max_bias"] > 0 else 0
        mask = np.where(behind >= -newest, mask - distance, -np.inf)
    return np.where(behind < settings["window"] + oldest, mask, -np.inf) if settings["window"] else mask


def with_mask(case: Case, mask: Array) -> Case:
    """This mask is all that hides keys."""
    return replace(case.having(mask=mask), given={**case.given, "causal": 0, "window": 0, "n_past": QUERIES_LAST})


def without_mask(case: Case) -> Case | None:
    """The case with its mask replaced by the settings `causal`, `n_past` and `window`, or None if they cannot say what
    the mask does."""
    first, last = (np.flatnonzero(row > -np.inf) for row in case["mask"][[0, -1]])
    if not (len(first) and len(last)):
        return None
    n_past = QUERIES_LAST if first[-1] == case.k - case.tokens else int(first[-1])
    settings = {"causal": 1, "n_past": n_past, "window": len(last) if last[0] else 0}
    causal = replace(case.having(mask=None), given={**case.given, **settings})
    return causal if case.op.is_valid(causal) and np.array_equal(whole_mask(causal), case["mask"]) else None
