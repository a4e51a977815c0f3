"""Which sizes are tried at each effort."""

import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product

from parity.errors import ParityError, nearest
from parity.ops.base import CaseMaker, Op, Operand
from parity.shrink import LADDER
from parity.subjects.kernel import Ties, tied

Sizes = dict[str, int]
DEFAULT_EFFORT = "standard"
# Sizes that real models have, beside the powers of two.
MODEL_SIZES = (48, 80, 96, 160, 576, 896, 1536, 3584, 5120, 11008, 14336, 28672)
SMALL_SIZES = (1, 2, 3, 4, 5, 8, 9)
FULL_TILES = ((1, 2, 3, 4, 8, 16), (8, 16, 32, 64), (1, 2, 3, 8))  # of the last three axes; K in its units


@dataclass(frozen=True)
class Effort:
    """How many sizes are tried, and how large. Work is counted in a scalar kernel's multiply-adds."""

    name: str
    both_sides_up_to: int  # of each power of two; above it, only the next size up
    axis_work: int  # the most for one large axis
    pair_work: int  # the most for two axes, or all of them, at once
    random_cases: int
    model_bytes: int  # the largest operand of a model's shape
    reach: int = 1  # times each axis's usual largest size
    sample: int | None = None  # only so many of all the sizes
    extremes: bool = True  # the cases of generated/extremes.py too


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 256, 1 << 17, 1 << 17, 20, 0, sample=12, extremes=False),
        Effort("standard", 4096, 1 << 29, 1 << 23, 60, 1 << 28),
        Effort("thorough", 1 << 20, 1 << 31, 1 << 26, 600, 1 << 31, reach=4),
    )
}
OUTPUT_COST = 16  # of storing and comparing one, which outweighs a short row
FINE_PAIR_WORK = 1 << 19  # `thorough` takes every pair of single sizes that is this cheap
MAX_PAIRS_WITH_OWN_POOLS = 400
PAST_31_BITS = (1 << 31) + (1 << 22)
_SIZES_CACHE: dict[object, list[Sizes]] = {}  # most types of an op get the same sizes


def effort_named(name: str) -> Effort:
    if name not in EFFORTS:
        raise ParityError(f"--effort: there is no effort {name!r}. {nearest(name, EFFORTS)}")
    return EFFORTS[name]


def elements(operand: Operand, sizes: Sizes) -> int:
    """How many values an operand has. An axis that `sizes` lacks is short, and counts as 1."""
    return math.prod(sizes.get(axis, 1) for axis in operand.axes)


def step_of(axis: str, unit: int) -> int:
    """What an axis's size must be a multiple of. `unit` is that of K."""
    return unit if axis == "k" else 1


class SizeChooser:
    """Chooses the sizes of an op's generated cases: each axis alone, pairs of axes, all at once, and models' shapes."""

    def __init__(self, op: Op, unit: int, limits: Sizes, effort: Effort, seed: int, ties: Ties = ()) -> None:
        self.op, self.unit, self.effort, self._random = op, unit, effort, random.Random(seed)
        case_maker = CaseMaker.of(op)
        self._cost = case_maker.cost
        self._key = op.name, self._cost, unit, tuple(limits.items()), effort, seed, ties
        self._ties, self._free = ties, [axis for axis in case_maker.largest if axis not in dict(ties)]
        self._ceiling = {axis: limits.get(axis, PAST_31_BITS) for axis in case_maker.largest}
        self.largest = {
            axis: min(size * effort.reach, self._ceiling[axis]) for axis, size in case_maker.largest.items()
        }
        # Where long rows have no blocks, a vector stands for one.
        self._block = max(unit, 32) if case_maker.largest["k"] > 1024 else unit
        self._small = {axis: self._in_blocks(axis, SMALL_SIZES) for axis in self.largest}

    def work(self, sizes: Sizes) -> int:
        """What a case of these sizes costs. That includes filling a table that is only indexed."""
        computed = self.op.work(sizes) // sizes["k"] * self._cost
        lines = max(computed, *(4 * size for axis, size in sizes.items() if axis != "k"))
        return lines * max(sizes["k"], OUTPUT_COST // self._cost)

    def _step(self, axis: str) -> int:
        return step_of(axis, self.unit)

    def _fitted(self, sizes: Sizes) -> Sizes:
        """The nearest sizes that the op and the kernel's fixed sizes allow together."""
        return tied(self.op, self._ties, sizes)

    def _allowed_sizes(self, axis: str, sizes: Iterable[int]) -> list[int]:
        """These sizes rounded up to the axis's step, without those that are too large."""
        step = self._step(axis)
        rounded_up = {-(-size // step) * step for size in sizes}
        return sorted(size for size in rounded_up if 0 < size <= self.largest[axis])

    def _single_sizes(self, axis: str) -> list[int]:
        """The sizes of an axis that varies alone: every remainder up to 32, both sides of each power of two, and
        models' sizes."""
        step, most = self._step(axis), self.largest[axis]
        sizes = [*range(step, 34 * step, step), *MODEL_SIZES, most]
        if axis == "k":
            sizes += range(self._block, 34 * self._block, self._block)
        for power in (1 << bit for bit in range(6, most.bit_length())):
            if power <= self.effort.both_sides_up_to:
                sizes += (power - step, power)
            sizes.append(power + step)
        return self._allowed_sizes(axis, sizes)

    def _ladder_sizes(self, axis: str) -> list[int]:
        """The few sizes of an axis that are crossed with those of other axes."""
        in_blocks = (size * self._block for size in LADDER[:6]) if axis == "k" else ()
        ladder = LADDER[10:] if axis == "k" and self._block >= 32 else LADDER
        return self._allowed_sizes(axis, (*in_blocks, *ladder)) or [self._step(axis)]

    def _in_blocks(self, axis: str, counts: Iterable[int]) -> list[int]:
        """The allowed sizes for these counts, which on K are counts of blocks."""
        block = self._block if axis == "k" else 1
        return self._allowed_sizes(axis, (count * block for count in counts)) or [self._step(axis)]

    def _with_other_axes(self, chosen: Sizes, max_work: int, fallback_max_work: int = 0) -> Iterator[Sizes]:
        """Yields the sizes of one case that has the `chosen` sizes, or nothing if such a case costs too much.

        The other axes get random small sizes if the case then costs `max_work` at most. Otherwise they fall back to
        their least sizes, and the case may then cost up to the larger of the two limits.
        """
        small = self._fitted({axis: self._random.choice(sizes) for axis, sizes in self._small.items()} | chosen)
        if self.work(small) <= max_work:
            yield small
            return
        least = self._fitted({axis: self._step(axis) for axis in self.largest} | chosen)
        if self.work(least) <= max(max_work, fallback_max_work):
            yield least

    def buffer_bytes(self, sizes: Sizes) -> list[int]:
        """The size in bytes of each buffer that the op requires, at these sizes."""
        buffers = (buffer for buffer in (*self.op.operands, *self.op.results()) if not buffer.optional)
        return [self.op.format_of(buffer).row_bytes(elements(buffer, sizes)) for buffer in buffers]

    def _one_axis(self) -> Iterator[Sizes]:
        for axis in self._free:
            for size in self._single_sizes(axis):
                # The largest size may cost much more than those on the way there.
                most_work = self.effort.axis_work if size == self.largest[axis] else self.effort.axis_work // 16
                yield from self._with_other_axes({axis: size}, self.effort.pair_work, most_work)

    def _two_axes(self) -> Iterator[Sizes]:
        for axes in combinations(self._free, 2):
            for pair in product(*map(self._ladder_sizes, axes)):
                yield from self._with_other_axes(dict(zip(axes, pair, strict=True)), self.effort.pair_work)
            if self.effort.reach > 1:
                for pair in product(*map(self._single_sizes, axes)):
                    yield from self._with_other_axes(dict(zip(axes, pair, strict=True)), FINE_PAIR_WORK)

    def _all_axes(self) -> Iterator[Sizes]:
        """Sizes that vary on all axes at once: whole tiles, and then random sizes near the limit of work."""
        axes, most = list(self.largest), self.effort.pair_work
        inner = axes[-len(FULL_TILES) :]
        for sizes in product(*map(self._in_blocks, inner, FULL_TILES[-len(inner) :])):
            yield from self._with_other_axes(dict(zip(inner, sizes, strict=True)), most)
        rungs = {axis: self._ladder_sizes(axis) for axis in axes}
        drawn = (
            self._fitted({axis: self._random.choice(rungs[axis]) for axis in axes})
            for _ in range(40 * self.effort.random_cases)
        )
        yield from islice(
            (sizes for sizes in drawn if most // 64 <= self.work(sizes) <= most), self.effort.random_cases
        )

    def _many_outputs(self) -> Iterator[Sizes]:
        """Sizes with about a million outputs, where the output has two axes to vary."""
        axes = [axis for axis in self.op.out.axes if axis in self.largest][-2:]
        if len(axes) == 2:
            for pair in product(*(self._allowed_sizes(axis, [1031]) for axis in axes)):
                yield from self._with_other_axes(
                    dict(zip(axes, pair, strict=True)), max_work=0, fallback_max_work=self.effort.axis_work
                )

    def _of_models(self, shapes: Iterable[Sequence[int]]) -> Iterator[Sizes]:
        """The sizes of these shapes of real models, cut to the kernel's limits, less those that cost too much."""
        for shape in shapes:
            sizes = {axis: min(size, self._ceiling[axis]) for axis, size in zip(self.largest, shape, strict=True)}
            sizes = self._fitted(sizes | {"k": sizes["k"] - sizes["k"] % self.unit})
            fits = max(self.buffer_bytes(sizes)) <= self.effort.model_bytes
            if sizes["k"] and fits and self.work(sizes) <= self.effort.axis_work:
                yield sizes

    def _past_31_bits(self) -> Iterator[Sizes]:
        """For each operand, sizes at which it has over 2^31 elements, as far as they fit in half of the memory."""
        most_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        for *_, outer, inner in dict.fromkeys(
            buffer.axes for buffer in (*self.op.operands, self.op.out) if len(buffer.axes) > 1
        ):
            if outer in CaseMaker.of(self.op).pool_axes or not {outer, inner} <= set(self._free):
                continue
            sizes = {axis: self._step(axis) for axis in self.largest} | {outer: PAST_31_BITS // 8192, inner: 8192}
            is_allowed = all(size <= self._ceiling[axis] for axis, size in sizes.items())
            if is_allowed and sum(self.buffer_bytes(sizes)) <= most_bytes and self.work(sizes) <= 33 * PAST_31_BITS:
                yield sizes

    def all(self, model_shapes: Iterable[Sequence[int]]) -> list[Sizes]:
        """Every size to try. The cheapest come first, so that a fault is met where it is easiest to look into."""
        case_maker = CaseMaker.of(self.op)
        if self._key not in _SIZES_CACHE:
            singles, pairs = list(self._one_axis()), list(self._two_axes())
            if case_maker.has_own_pools:  # each has a bound of its own, which costs far more than a call
                pairs = self._random.sample(pairs, min(MAX_PAIRS_WITH_OWN_POOLS * self.effort.reach**2, len(pairs)))
            found = [*singles, *pairs, *self._all_axes(), *self._many_outputs()]
            sample = self.effort.sample
            _SIZES_CACHE[self._key] = self._random.sample(found, min(sample, len(found))) if sample else found
        found = [*_SIZES_CACHE[self._key], *self._of_models(model_shapes)]
        if self.effort.reach > 1:
            found += self._past_31_bits()
        found = [
            sizes
            for sizes in found
            if case_maker.fitted(sizes) == sizes and all(sizes[axis] <= self._ceiling[axis] for axis in sizes)
        ]
        return sorted({tuple(sizes.values()): sizes for sizes in found}.values(), key=self.work)
