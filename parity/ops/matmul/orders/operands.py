"""The exact part of a quantized dot product: its scales, and its integer sums by step and lane."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Coded, Unpacked, activations_of
from parity.ops.matmul.orders.sums import LaneBits


@cache
def _elements_by_lane(step: int, lanes: LaneBits) -> Array:
    element = np.arange(step)
    lane = sum(((element >> bit & 1) << place for place, bit in enumerate(lanes)), 0 * element)
    return np.argsort(lane, kind="stable")


def _split(values: Array, step: int, lanes: LaneBits) -> Array:
    """[n, blocks, block size] -> [steps, lanes, n, elements of a lane], as float64 for BLAS."""
    steps = values.reshape(len(values), -1, step)
    if lanes:
        steps = steps.take(_elements_by_lane(step, lanes), axis=-1)
    by_lane = steps.reshape(*steps.shape[:2], 1 << len(lanes), step >> len(lanes))
    return by_lane.astype(np.float64).transpose(1, 2, 0, 3)


@dataclass(frozen=True, eq=False)
class Operands:
    """Some weight rows and some tokens. Every result broadcasts to [steps, lanes, tokens, rows]."""

    weights: Coded
    w: Unpacked
    x: Array  # block records [tokens, blocks]
    _sums: dict[object, Floats] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, weights: Coded, w: Bytes, x: Bytes) -> Self:
        return cls(weights, weights.unpack(w), activations_of(weights).blocks(x))

    def remembered(self, key: object, compute: Callable[[], Array]) -> Floats:
        """A search tries hundreds of orders on the same operands, and most share their integer sums."""
        if key not in self._sums:
            self._sums[key] = compute().astype(np.float32)
            self._sums[key].flags.writeable = False
        return self._sums[key]

    def weight_scale(self, per_block: Floats, step: int) -> Floats:
        return np.repeat(per_block.T, self.weights.block_size // step, axis=0)[:, None, None, :]

    def token_scale(self, field: str, step: int) -> Floats:
        per_block = self.x[field].astype(np.float32)
        return np.repeat(per_block.T, self.weights.block_size // step, axis=0)[:, None, :, None]

    def group_scale(self, step: int) -> Floats:
        """The scale of the weights' group for each step, as floats. A step must be no longer than a group."""
        per_group = self.w.scales.reshape(len(self.w.scales), -1).astype(np.float32)
        steps = self.weights.block_size // self.weights.groups // step
        return np.repeat(per_group.T, steps, axis=0)[:, None, None, :]

    def scaled(self, per_element: Array) -> Array:
        if self.weights.groups == 1:
            return per_element
        scales = self.w.scales.astype(np.int16)[..., None]
        return np.asarray(self.w.grouped(per_element) * scales).reshape(per_element.shape)

    def dots(self, integers: Array, step: int, lanes: LaneBits) -> Array:
        """Exact sums of `integers` [rows, blocks, block size] times the tokens' codes."""
        sums = _split(self.x["qs"], step, lanes) @ _split(integers, step, lanes).swapaxes(2, 3)
        return np.asarray(sums, np.int32)  # an integer has no -0

    def group_dots(self, integers: Array, step: int, lanes: LaneBits) -> Array:
        """Like `dots`, for `integers` [rows, blocks, groups], each of which stands for its whole group."""
        return self.dots(
            np.repeat(integers.astype(np.int16), self.weights.block_size // self.weights.groups, axis=-1),
            step,
            lanes,
        )
