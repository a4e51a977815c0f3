"""The generated cases of a kernel: each size, crossed with the features of its signature."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from typing import NamedTuple, Self

from parity.arrays import NAN_POISON, POISON, Array
from parity.formats import Format
from parity.generated.sizes import Effort, SizeChooser, Sizes, elements
from parity.inputs.noise import Noise
from parity.ops.base import GUARDED, Case, CaseMaker, Extremes, HardInput, Layout, Number, Op, Pool
from parity.ops.base.runs import PartOrder, Position
from parity.subjects.kernel import Kernel, Ties
from parity.subjects.refusals import refusal
from parity.subjects.subject import Subject

GENERATED = "generated"  # the name of every such case, for -k
MAX_OUTPUTS_TO_RUN_APART = 1 << 14  # telling who wrote what costs a pass over the output for each part
MIN_WORK_FOR_A_RACE = 1 << 15  # less work is over before another thread has started
MIN_WORK_FOR_FEW_PARTS = 1 << 20
LARGE_BYTES = 1 << 23
MIN_UNITS_FOR_A_MIDDLE = 4
Settings = tuple[tuple[str, Number], ...]


@dataclass(frozen=True)
class Draw:
    """All that decides one generated call."""

    sizes: Sizes
    given: Settings = ()
    optional: tuple[str, ...] = ()  # the operands that it has
    layout: Layout = GUARDED
    turn: int = 0  # another gives other values at the same sizes and addresses
    is_large: bool = False  # in memory
    pinned: tuple[str, ...] = ()  # the sizes that the kernel has built in, so that its pool must have them too
    hard: HardInput | None = None


class Signature(NamedTuple):
    """What the plan depends on. Kernels that have the same one get the same cases."""

    unit: int
    roles: frozenset[str]
    built_in: Settings
    limits: tuple[tuple[str, int], ...]
    in_worker: bool
    ties: Ties = ()

    @classmethod
    def of(cls, subject: Subject) -> Self:
        kernel, op = subject.kernel, subject.kernel.op
        case_maker = CaseMaker.of(op)
        # The size of an axis that the caller loops over is never seen by the kernel.
        looped = {
            axis: case_maker.pool_lines[axis] for axis in op.axes if subject.in_worker and axis not in kernel.axes
        }
        limits = tuple((dict(kernel.limits) | looped).items())
        return cls(case_maker.k_unit(kernel.x), kernel.told, kernel.built_in, limits, subject.in_worker, kernel.ties)


def pinned_axes(op: Op, ties: Ties) -> tuple[str, ...]:
    """The axes whose sizes a kernel has built in, and that a pool must therefore have."""
    return tuple(axis for axis, to in ties if isinstance(to, int) and axis in op.sizes)


def settings_for(op: Op, signature: Signature, sizes: Sizes, variant: int) -> Settings:
    """Chooses a draw's settings. They depend only on the pool's sizes and `variant`, so that few pools serve many
    sizes."""
    case_maker = CaseMaker.of(op)
    k, choose = sizes["k"], random.Random(4 * sum(sizes[axis] for axis in case_maker.pool_axes) + variant).choice
    chosen = {name: choose(values) for name, values in case_maker.tried_settings(k).items() if name in signature.roles}
    return tuple((dict(signature.built_in) | chosen).items())


def _layout(choose: random.Random, signature: Signature, work: int, outputs: int) -> Layout:
    """Chooses where a draw's buffers lie and how its call is split."""
    if not signature.in_worker:
        return GUARDED
    position: Position = choose.choice(("end", "end", "roomy", "roomy", "odd", "start"))
    layout = Layout(position, padded=choose.random() < 0.5, poison=choose.choice((POISON, NAN_POISON)))
    if not signature.roles & {"ith", "row_end"}:
        return layout
    orders: list[PartOrder] = ["forwards", "backwards", "together" if work >= MIN_WORK_FOR_A_RACE else "backwards"]
    order = choose.choice([*orders, "apart"] if outputs <= MAX_OUTPUTS_TO_RUN_APART else orders)
    # Many parts would each see a small size, which wastes a costly case.
    counts = (1, 1, 1, 2, 3) if work >= MIN_WORK_FOR_FEW_PARTS else (1, 1, 2, 3, 4, 5, 7, 8, 16)
    splits = choose.choice((2, 2, 3) if order == "together" else counts)
    return replace(layout, order=order, splits=splits, poison=POISON if order == "apart" else layout.poison)


def plan(op: Op, signature: Signature, effort: Effort, seed: int, shapes: Iterable[Sequence[int]] = ()) -> list[Draw]:
    """The generated calls for a kernel of this signature, those that need much memory last. `shapes` are a model's."""
    if not signature.in_worker:  # a callable may make floats of all its weights, and several times over
        effort = replace(effort, axis_work=min(effort.axis_work, (1 << 26) * effort.reach))
    chooser = SizeChooser(op, signature.unit, dict(signature.limits), effort, seed, signature.ties)
    offered = tuple(
        operand.role for operand in op.operands if operand.neutral is not None and operand.role in signature.roles
    )
    pinned = pinned_axes(op, signature.ties)
    choose, draws = random.Random(seed), []
    for sizes in chooser.all([*CaseMaker.of(op).model_shapes, *shapes]):
        variant, work = choose.randrange(4), chooser.work(sizes)
        given, optional = settings_for(op, signature, sizes, variant), offered if variant % 2 else ()
        layout = _layout(choose, signature, work, elements(op.out, sizes))
        is_large = max(chooser.buffer_bytes(sizes)) > LARGE_BYTES
        if is_large:  # all at one end, where they touch the same pages
            layout = replace(layout, position="end", padded=False)
        turn = 1 if choose.randrange(4) == 3 else 0
        draws.append(Draw(sizes, given, optional, layout, turn, is_large, pinned))
        if choose.random() < 0.1 and not is_large:
            draws.append(replace(draws[-1], turn=2))
    return sorted(draws, key=lambda draw: draw.is_large)


class Pools:
    """Makes and keeps the small cases of one op that its large cases are copied from. The builds' threads share
    them."""

    def __init__(self, op: Op, seed: int) -> None:
        self.op, self._seed, self._lock = op, seed, Lock()
        self._small: dict[object, Case] = {}
        self._repeated: dict[tuple[Case, int], list[Case]] = {}
        self._swept: dict[Settings, list[Case]] = {}

    def small(self, draw: Draw) -> Case:
        """The small case whose lines the draw copies."""
        case_maker = CaseMaker.of(self.op)
        sizes = {axis: draw.sizes[axis] for axis in dict.fromkeys((*case_maker.pool_axes, *draw.pinned))}
        # Where nothing is copied, another turn needs another pool.
        values = (*sizes.values(), draw.turn) if case_maker.has_own_pools else (*sizes.values(),)
        key = values, tuple(sizes), draw.given, draw.optional
        with self._lock:
            if key not in self._small:
                noise = Noise(f"{self.op} pool {' '.join(map(str, values))} {self._seed}")
                self._small[key] = as_generated(
                    case_maker.pool(noise, sizes, draw.optional, dict(draw.given)), draw.given
                )
            return self._small[key]

    def pool(self, draw: Draw) -> Pool | None:
        """The draw's small and large case. None if the kernel's built-in settings do not suit its sizes."""
        small = self.small(draw)
        if not self.op.is_valid(small) or (draw.hard and not draw.hard.suits(draw.sizes)):
            return None
        if draw.layout.lead:
            small = Extremes.of(self.op).after_zeros(small)
        pool = CaseMaker.of(self.op).enlarge(small, draw.sizes, draw.turn)
        return draw.hard.apply(pool) if draw.hard else pool

    def near_repeats(self, small: Case, x_format: Format | None) -> list[Case]:
        """Two calls on one line of a pool, which differ only in the middle of each row.

        They show a kernel that takes a buffer to be unchanged because its address and its ends are.
        """
        case_maker = CaseMaker.of(self.op)
        units = small.k // case_maker.k_unit(x_format)
        has_indices = any(operand.points_into for operand in self.op.operands)
        if units < MIN_UNITS_FOR_A_MIDDLE or has_indices or case_maker.has_own_pools:
            return []
        with self._lock:
            if (small, units) not in self._repeated:
                first = replace(small.take(**dict.fromkeys(self.op.axes, slice(-1, None))), name=GENERATED)
                # All of them together, since some operands are one input in two forms.
                roles = [operand.role for operand in self.op.operands if operand.axes[-1] == "k"]
                changed = {role: _with_middle_reversed(first[role], units) for role in roles if role in first}
                self._repeated[small, units] = [first, first.having(**changed)]
            return self._repeated[small, units]

    def sweeps(self, kernel: Kernel) -> Iterator[Case]:
        """The op's sweeps over ranges of values, as far as the kernel takes them."""
        # The same objects for every build, which then share a judge.
        cases = [as_generated(sweep, kernel.built_in) for sweep in self._sweeps]
        for case in self._swept.setdefault(kernel.built_in, cases):
            if self.op.is_valid(case) and not refusal(kernel, case):
                yield case

    @cached_property
    def _sweeps(self) -> list[Case]:
        return list(CaseMaker.of(self.op).sweeps(Noise(f"{self.op} sweeps {self._seed}")))


def _with_middle_reversed(array: Array, units: int) -> Array:
    """Cuts each row into so many units, and reverses all but the first and the last."""
    order = [0, *range(units - 2, 0, -1), units - 1]
    return array.reshape(*array.shape[:-1], units, -1).take(order, axis=-2).reshape(array.shape)


def as_generated(case: Case, given: Settings) -> Case:
    """The case marked as generated, with the settings `given`."""
    return replace(case, name=GENERATED, given=dict(given), fixed=False, generated=True)
