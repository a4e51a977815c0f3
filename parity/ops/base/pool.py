"""A large case made of copies of a few lines on each axis, so that a small case's answer gives all of its outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from parity.arrays import Array, bits
from parity.ops.base.op import Case, cut_array
from parity.ops.base.roles import Operand

COMPARED_AT_ONCE = 1 << 20


class Folded(NamedTuple):
    """Outputs for some lines of the small case. If each is sound, so is every copy that they stand for."""

    lines: dict[str, Array]
    outputs: list[Array]


@lru_cache(maxsize=4096)
def _picks(size: int, lines: int) -> Array:
    picks = np.random.default_rng([size, lines]).integers(0, max(lines - 1, 1), size, np.uint8)
    picks[: lines - 1] = np.arange(lines - 1)[:size]
    picks[-1] = lines - 1
    return picks


def pick_lines(size: int, lines: int, turn: int = 0) -> Array:
    """Each line occurs, as far as they fit. The last occurs only at the end, where a bound that is off by one shows."""
    return (_picks(size, lines).astype(np.intp) + turn) % lines


def spread_indices(count: int, limit: int, turn: int) -> Array:
    """Below `limit`, with the last row among them, and distinct if they fit. Half of them follow each other."""
    rng, in_a_run = np.random.default_rng([count, limit, turn]), min((count + 1) // 2, limit)
    others = count - in_a_run
    scattered = (
        rng.choice(limit - in_a_run, others, replace=False) if count <= limit else rng.integers(0, limit, others)
    )
    return np.concatenate([scattered, np.arange(limit - in_a_run, limit)])


def picks_for(case: Case, operand: Operand) -> Mapping[str, Array]:
    """The case's picks on the operand's axes. An operand that indexes another axis is held in full, and has none."""
    return {} if operand.points_into else {axis: case.picks[axis] for axis in operand.axes if axis in case.picks}


def written_out(case: Case) -> Case:
    """The case with the copies made that its `picks` stand for."""
    if not case.picks:
        return case
    copied = {
        operand.role: cut_array(case[operand.role], operand.axes, picks_for(case, operand), case.k)
        for operand in case.op.operands
        if operand.role in case
    }
    return replace(case.having(**copied), picks={})


@dataclass(frozen=True, eq=False)
class Pool:
    small: Case
    case: Case  # the large one
    lines: Mapping[str, Array]  # along axes of its output, the line of the small output that each must equal
    filler: Array | None = None  # the small output, for an op whose case cannot be cut to some of those lines

    @classmethod
    def of(cls, small: Case, picks: Mapping[str, Array]) -> Self:
        return cls(small, replace(small, picks=picks), picks)

    def expand(self, small_output: Array) -> Array:
        return self.small.part_of(small_output, **self.lines)

    def unlike(self, output: Array, small_output: Array | None = None) -> Iterator[Folded]:
        """Folds each stretch of `output` that is no copy of `small_output`, and skips the others."""
        axis = self.small.op.out.axes[0]
        whole = output.reshape(self.case.out_extents)
        picks = self.lines[axis] if axis in self.lines else np.arange(len(whole))
        step = max(1, COMPARED_AT_ONCE * len(picks) // output.size)
        for begin in range(0, len(picks), step):
            lines, got = {**self.lines, axis: picks[begin : begin + step]}, whole[begin : begin + step]
            want = None if small_output is None else self.small.part_of(small_output, **lines)
            if want is None or not np.array_equal(bits(got), bits(want).reshape(got.shape)):
                yield self._fold(got, lines)

    def _fold(self, got: Array, lines: Mapping[str, Array]) -> Folded:
        """A float is sound within an interval, so the least and the greatest copy speak for those between."""
        low = high = got
        used = {}
        for place, axis in enumerate(self.small.op.out.axes):
            if axis in lines:
                order = np.argsort(lines[axis], kind="stable")
                used[axis], starts = np.unique(lines[axis][order], return_index=True)
                if got.dtype == np.uint8:  # blocks have no such order: the first copy, and one that is unlike it
                    low = got[order[starts]]
                    unlike = (got != low[np.searchsorted(used[axis], lines[axis])]).any(axis=1)
                    high = low.copy()
                    high[np.searchsorted(used[axis], lines[axis][unlike])] = got[unlike]
                else:
                    low = np.minimum.reduceat(low.take(order, place), starts, place)
                    high = np.maximum.reduceat(high.take(order, place), starts, place)
        outputs = [array.reshape(-1, array.shape[-1]) for array in (low, high)]
        if self.filler is None:
            return Folded(used, outputs)
        filled = [self.filler.copy(), self.filler.copy()]
        for whole, part in zip(filled, outputs, strict=True):
            whole[used[self.small.op.out.axes[0]]] = part
        return Folded({}, filled)
