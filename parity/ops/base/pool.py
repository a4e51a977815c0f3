"""A large case made of copies of a few lines on each axis, so that a small case's answer gives all of its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.arrays import Array, differing
from parity.ops.base.case import Case

COMPARED_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Pool:
    small: Case
    picks: Mapping[str, Array]  # for each line of an axis, the line of `small` that it copies; each is picked

    @cached_property
    def case(self) -> Case:
        return replace(self.small.take(**self.picks), name=self.small.name, row_numbers=None)

    def fold(self, output: Array) -> list[Array]:
        """Outputs for `small` that stand for the whole: the first copies and, if any copy is unlike them, that."""
        firsts = {axis: np.unique(picks, return_index=True)[1] for axis, picks in self.picks.items()}
        first = self.case.part_of(output, **firsts)
        (axis, picks), *_ = self.picks.items()
        step = max(1, COMPARED_AT_ONCE * len(picks) // output.size)
        for lines in (slice(begin, begin + step) for begin in range(0, len(picks), step)):
            want = self.small.part_of(first, **{**self.picks, axis: picks[lines]})
            if (unlike := differing(got := self.case.part_of(output, **{axis: lines}), want)).any():
                places = np.arange(first.size).reshape(first.shape)
                other = first.copy()
                other.flat[self.small.part_of(places, **{**self.picks, axis: picks[lines]})[unlike]] = got[unlike]
                return [first, other]
        return [first]
