"""How far a sound attention may land from the one in float64.

An absolute error in a score is a relative one in its weight. Weights that are off by the shares e move the output by
at most sum(weight * e * |value - output|), and that is below sum(weight * e * (|value| + |output|)).
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.arrays import Array, Doubles, Floats, unwritten
from parity.formats import BF16, F16, Q8_1, Coded, activations_of
from parity.numeric import alibi
from parity.numeric.bounded import COARSE_EXP_ERROR, ULP, UNDERFLOW
from parity.numeric.precision import BF16_ULP, F16_ULP, NEAR_A_TIE, rounded_to
from parity.ops.base import Arithmetic, Bound, Case, Soundness
from parity.ops.flash_attn.scores import Group, by_token, groups, llamas_queries, softmax

SAFE_LEAD = 40  # of a score over all others, which then have no weight in float32
ERROR_OF_A_LONE_KEY = 2.0**-4  # a kernel with two passes may round a huge score in another way in each
NARROW_SUMS = "keeps its weights or its sums in 16 bits"
HALF_OPERANDS = "rounds the scaled queries, the keys and the values to F16, and sums the values in F16"
CODED_QUERIES = "uses 8-bit queries with a {} scale, and may sum the values in F16"
COARSE_EXP = "is close to the true attention, but by a coarser exp than llama.cpp's"


class Bounds(NamedTuple):
    """Each takes in the one before."""

    rounding: Bound
    narrow: Bound
    coarse: Bound


def _query_doubt(case: Case, step: Array | None = None) -> Doubles | None:
    """What sound quantizers leave open in each element of the queries. `step` is each block's, if not the usual one."""
    fmt = activations_of(case.op.format)
    if fmt.block_size == 1:
        return None
    blocks = case.doubles("x").reshape(-1, fmt.block_size)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127 if step is None else step.astype(np.float64)
    is_tie = np.abs(np.abs(blocks) / np.maximum(step, UNDERFLOW) % 1 - 0.5) < NEAR_A_TIE
    return np.asarray(step * is_tie).reshape(case.x.shape).swapaxes(0, 1)


def _dot_error(case: Case, group: Group, doubt: Doubles | None) -> Doubles:
    fmt, sizes = case.op.format, np.abs(group.keys)
    if fmt.block_size > 1:  # a kernel may take a block's offset apart from its codes, and each is then up to twice this
        peaks = sizes.reshape(len(sizes), -1, fmt.block_size).max(axis=-1)
        sizes = 2 * peaks.repeat(fmt.block_size, axis=-1)
    error = np.abs(group.queries) @ sizes.T * (case.k + 4) * ULP
    if doubt is not None and doubt[group.heads].any():
        error += doubt[group.heads] @ np.abs(group.keys).T
    if activations_of(fmt) is Q8_1:  # the offset multiplies a block's stored sum, which has two half roundings
        sums = group.queries.reshape(*group.queries.shape[:2], -1, fmt.block_size).sum(axis=-1)
        error += np.abs(sums) @ peaks.T * 2 * F16_ULP
    return np.asarray(error * abs(case.settings["scale"]))


def _device_dot_error(case: Case, group: Group) -> Doubles:
    """What a GPU adds to the error of each score. The roundings of single terms count as chance."""
    fmt, sizes = case.op.format, np.abs(group.keys)
    error = F16_ULP * np.abs(group.queries @ group.keys.T)  # the scale's rounding is the same in every term
    if isinstance(fmt, Coded) and (fmt.zero_point or fmt.min_field):
        offsets = sizes.reshape(len(sizes), -1, fmt.block_size).max(axis=-1)
        if fmt.min_field:  # it is added in F16
            sizes = sizes + offsets.repeat(fmt.block_size, axis=-1)
        # CUDA multiplies a block's offset by the sum of the queries before they were quantized.
        lost = case.doubles("x").swapaxes(0, 1)[group.heads] - group.queries
        error += np.abs(lost.reshape(*lost.shape[:2], -1, fmt.block_size).sum(axis=-1)) @ offsets.T * 2
    # A query is rounded before and after it is scaled, and a key once or twice: 2 ulps as a root of squares.
    error += 4 * 2 * F16_ULP * np.sqrt(group.queries**2 @ sizes.T**2)
    return np.asarray(error * abs(case.settings["scale"]))


def _of_group(case: Case, group: Group, doubt: Doubles | None, on_device: bool) -> list[Doubles]:
    """The output, and what each of `Bounds` allows."""
    scores, sizes = group.scores, np.abs(group.values)
    weights, of_sink = softmax(scores, group.sinks)
    exact, reach = weights @ group.values, weights @ sizes
    is_seen = weights > 0
    slope_roundings = alibi.slope_roundings(case.settings["max_bias"], case.sizes["heads"])[group.heads, None, None]
    # Rescaling splits exp(score - top) into steps whose arguments add up to that one.
    steps = 6 * np.abs(group.capped) + (3 + slope_roundings) * np.abs(group.bias) - 3 * np.log(weights) + 12
    score_error = _dot_error(case, group, doubt) + (_device_dot_error(case, group) if on_device else 0)
    off = np.where(is_seen, np.expm1(np.minimum(score_error + steps * ULP, 1)), 0)
    # A key that is ahead of all others by more than any error has a weight of 1, however wrong its score is.
    doubts = np.where(scores > -np.inf, score_error + 8 * np.abs(scores) * ULP, 0)
    is_top = weights > 0.5
    rival = np.maximum(np.where(is_top, -np.inf, scores + doubts).max(axis=-1, keepdims=True), group.sinks)
    off = np.where(is_top & (scores - doubts - rival > SAFE_LEAD), np.minimum(off, ERROR_OF_A_LONE_KEY), off)
    sink_off = np.where(of_sink > 0, 3 * (np.abs(group.sinks) - np.log(of_sink)) + 12, 0) * ULP

    def moved(shares: Array, sink_share: Doubles | float) -> Doubles:
        errors = weights * shares
        return np.asarray(errors @ sizes + (errors.sum(axis=-1, keepdims=True) + of_sink * sink_share) * np.abs(exact))

    # A term below the total's last place may be lost, and costs no more. Each other one costs an addition and a
    # rescaling, in the sums and in the total.
    counted = (weights >= ULP).sum(axis=-1, keepdims=True)
    size = reach + np.abs(exact)
    rounding = moved(off + (weights < ULP), sink_off) + (2 * counted + 8) * ULP * size + UNDERFLOW
    # Weights in BF16, or sums in F16. Those sums' worst case would allow anything, so their roundings count as chance.
    in_halves = 2 * np.sqrt((weights >= F16_ULP / 8).sum(axis=-1, keepdims=True)) * F16_ULP
    narrow = rounding + (BF16_ULP + in_halves) * size + moved(weights < F16_ULP / 8, 0)
    if on_device:  # values are dequantized in F16, where each may be the difference of two far larger terms
        narrow += 2 * F16_ULP * weights @ sizes.max(axis=-1, keepdims=True)
    return [exact, rounding, narrow, narrow + COARSE_EXP_ERROR / 2 * size]


def bounds_for(case: Case, queries: Floats, doubt: Doubles | None = None, on_device: bool = False) -> Bounds:
    with np.errstate(all="ignore"):
        of_groups = [_of_group(case, group, doubt, on_device) for group in groups(case, queries)]
    exact, *widths = (by_token(list(parts)) for parts in zip(*of_groups, strict=True))
    return Bounds(*(Bound(exact, width, np.isfinite(exact + width)) for width in widths))


class AttentionArithmetic(Arithmetic):
    def __init__(self, case: Case, on_device: bool = False) -> None:
        self._case, self._queries, self._on_device = case, llamas_queries(case), on_device

    def on_a_device(self) -> Arithmetic:
        return AttentionArithmetic(self._case, on_device=True)

    @cached_property
    def _as_in_llama(self) -> Bounds:
        return bounds_for(self._case, self._queries, _query_doubt(self._case))

    @property
    def bounds(self) -> Sequence[Bound]:
        return self._as_in_llama

    @property
    def every_bound(self) -> Iterator[Bound]:
        yield from self._as_in_llama
        yield from (bounds.rounding for _, bounds in self._other_queries)

    @cached_property
    def _other_queries(self) -> list[tuple[Soundness, Bounds]]:
        x, fmt = self._case.x, activations_of(self._case.op.format)
        instead = f"takes them as {fmt}"
        ways = {
            Soundness("approximate", "activations-not-quantized", "keeps the queries in float32", instead): x,
            Soundness("approximate", "activation-format", "rounds the queries to F16", instead): rounded_to(F16, x),
            Soundness("approximate", "activation-format", "rounds the queries to BF16", instead): rounded_to(BF16, x),
        }
        return [
            (method, bounds_for(self._case, q)) for method, q in ways.items() if not np.array_equal(q, self._queries)
        ]

    def _device_methods(self) -> Iterator[tuple[Soundness, Bound]]:
        case, fmt = self._case, activations_of(self._case.op.format)
        bound = bounds_for(case, case.x, on_device=True).narrow
        yield Soundness("approximate", "half-precision", HALF_OPERANDS, bound=bound), bound
        if fmt.block_size > 1:
            blocks = case.x.reshape(-1, fmt.block_size)
            exact_step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
            for stored, step in (("float32", exact_step), ("BF16", rounded_to(BF16, exact_step))):
                queries = (np.rint(blocks / np.where(step > 0, step, 1)) * step).reshape(case.x.shape)
                bound = bounds_for(case, queries, _query_doubt(case, step), on_device=True).narrow
                yield Soundness("approximate", "activation-format", CODED_QUERIES.format(stored), bound=bound), bound

    def _methods(self) -> Iterator[tuple[Soundness, Bound]]:
        """Each known method's verdict with its bound, the strictest first."""
        yield Soundness("rounding", bound=self._as_in_llama.rounding), self._as_in_llama.rounding
        yield from ((method, bounds.rounding) for method, bounds in self._other_queries)
        every = [self._as_in_llama, *(bounds for _, bounds in self._other_queries)]
        yield from ((Soundness("approximate", "narrow-operands", NARROW_SUMS), bounds.narrow) for bounds in every)
        if self._on_device:
            yield from self._device_methods()
        yield from ((Soundness("approximate", "coarse-exp", COARSE_EXP), bounds.coarse) for bounds in every)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        missing = unwritten(got)
        for method, bound in () if missing.any() else self._methods():
            if not bound.outside(got).any():
                return method
        widest = self._as_in_llama.coarse
        return Soundness(
            "wrong", bad=widest.outside(got) | missing, ideal=widest.exact.astype(np.float32), bound=widest
        )
