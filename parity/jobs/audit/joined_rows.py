"""Finds the order of rows that an engine appended to one array, from several layers or from several calls."""

from collections.abc import Sequence

import numpy as np

from parity.arrays import Array
from parity.jobs.audit.tokens import TINY

SAMPLED_TOKENS = 4
MIN_USUAL_DISTANCE = 0.01  # between two tokens' rows; a prompt of one repeated token has less
MAX_SHARE_OF_USUAL = 0.1  # by which two runs of one token differ


def rows_by_layer(layers: int, tokens: int, first_call: int) -> Array:
    """[layers, tokens] of row numbers, if the first call ran so many tokens and each later call ran one."""
    rows = np.arange(layers * tokens)
    at_once, one_by_one = np.split(rows, [layers * first_call])
    return np.hstack([at_once.reshape(layers, -1), one_by_one.reshape(-1, layers).T])


def first_call_length(stacks: Sequence[Array], tokens: int) -> int:
    """How many tokens the first call ran, from arrays with the hidden states of all layers.

    A layer changes a token's hidden state only a little, so the right order has the most alike neighbours.
    """

    def likeness(stack: Array, first_call: int) -> float:
        sampled = np.linspace(0, tokens - 1, SAMPLED_TOKENS, dtype=int)
        sampled = np.union1d(sampled, sampled * (first_call - 1) // max(tokens - 1, 1))
        rows = np.asarray(stack[rows_by_layer(len(stack) // tokens, tokens, first_call)[:, sampled]], np.float64)
        with np.errstate(all="ignore"):
            rows = np.nan_to_num(rows / np.maximum(np.linalg.norm(rows, axis=2, keepdims=True), TINY))
        return float((rows[1:] * rows[:-1]).sum(axis=2).mean())

    return max(range(1, tokens + 1), key=lambda call: max((likeness(stack, call) for stack in stacks), default=0))


def last_call_length(rows: Array) -> int | None:
    """For an engine without a cache, which runs all its tokens again for each new one: how many its last call ran.

    `rows` are a deep tensor's. None unless the last call repeats the rows of the first.
    """

    def distance(first: int, second: int) -> float:
        one, other = (np.asarray(rows[index], np.float64) for index in (first, second))
        return float(np.linalg.norm(one - other) / (np.linalg.norm(one) + TINY))

    for calls in range(2, int(len(rows) ** 0.5 * 1.5)):
        first, rest = divmod(len(rows) - sum(range(calls)), calls)
        last = first + calls - 1
        if rest or first < 2 or (usual := distance(0, 1)) < MIN_USUAL_DISTANCE:
            continue
        if all(distance(row, row - last) < MAX_SHARE_OF_USUAL * usual for row in (0, 1, first - 1)):
            return last
    return None
