"""How well a function computes its op, when it is called as one manifest line says. Float64 is the judge."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from parity.arrays import NAN_POISON, Array, unwritten
from parity.errors import ParityError
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.ops.base import (
    ROOMY,
    Arithmetic,
    Case,
    CaseMaker,
    Fault,
    Layout,
    Number,
    Op,
    Setting,
    Sizes,
    neutral_values,
    size_text,
    written_out,
)
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel, Ties, tied
from parity.subjects.library import Library
from parity.subjects.refusals import refusal

# Whole tiles and vectors, so that a dropped tail does not hide which argument is which; and sizes that are neither.
ROUND_SIZES, ODD_SIZES = (16, 24, 40, 8, 48, 12, 32, 4, 6, 2), (7, 5, 3, 9, 2, 6, 11, 4)
LITTLE_WORK = 1 << 20
MAX_HEAD_SIZE = 1024  # an op whose rows are never longer gets short ones, for kernels that keep a head on the stack
SMALL_SCALE, TINY_SCALE = 2.0**-10, 2.0**-45  # inputs this small show an eps, and these the least of them
FIRST_POSITION = 13
SPARE_BYTES = 1 << 23  # bytes behind each buffer. Most wrong lines stay within them, which saves a crash
RIGHT_DISTANCE, NEAR_DISTANCE, WILD_DISTANCE = 0.05, 0.3, 1e3  # see Fit.distance
MOSTLY_RIGHT_SHARE = 0.75
Settings = tuple[tuple[str, Number], ...]


class BudgetSpent(Exception):
    """A function has had its share of time, crashes or hangs."""


@dataclass(frozen=True)
class Fit:
    """How near one run on a probe came to the right output."""

    sizes: str
    distance: float = math.inf  # from the right output, as a share of its length
    is_right: bool = False  # its values are, even if it also wrote outside its output
    is_near: bool = False  # it computes the op, but for a few values, a factor or a small error
    written: float = 0  # the share of the output
    fault: Fault | None = None

    @property
    def passes(self) -> bool:
        return self.is_right and not self.fault

    @property
    def is_clean(self) -> bool:
        """Whether the function seems to have kept to its buffers: it read no poison, and left none."""
        return not self.fault and self.distance < WILD_DISTANCE and (self.is_right or self.written > 0.98)


@dataclass(frozen=True, eq=False)
class Probe:
    """A small case on which a function is tried, and the format in which it gets the activations."""

    case: Case
    x: Format | None

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return self.case.op.arithmetic(self.case, self.x)

    def suits(self, kernel: Kernel) -> bool:
        return self.case.op.is_valid(self.case) and not refusal(kernel, self.case)

    def _numbers(self, output: Array) -> Array:
        op = self.case.op
        return np.asarray(op.format.dequantize(output) if output.dtype == np.uint8 else output, np.float64).ravel()

    @cached_property
    def ideal(self) -> Array:
        """The right output, as flat float64 values."""
        value = self.arithmetic.value
        if value is None:  # a quantizer's blocks should read back as its input
            return self.case.doubles("x").ravel()
        return self._numbers(value if self.arithmetic.bounds else value.astype(self.case.op.out_dtype))

    def fit(self, output: Array, fault: Fault | None) -> Fit:
        case, output = self.case, np.ascontiguousarray(output)
        is_finite = np.isfinite(self.ideal)
        got, ideal = self._numbers(case.canonical(output))[is_finite], self.ideal[is_finite]
        length = float(np.linalg.norm(ideal)) or 1.0
        distance = float(np.nan_to_num(np.linalg.norm(got - ideal) / length, nan=math.inf, posinf=math.inf))
        # Under a wrong type, bytes may read as scales so wild that the bound allows anything.
        could_be_right = distance <= (1 if case.op.writes_blocks else RIGHT_DISTANCE)
        is_right = could_be_right and self.arithmetic.judge(case.canonical(output)).bad is None
        # Any two outputs that are all positive point nearly the same way, so they must also vary together.
        cosine = min(got @ ideal / np.linalg.norm(got) / length, np.corrcoef(got, ideal)[0, 1] if got.size > 1 else 1)
        agree = np.isclose(got, ideal, rtol=2.0**-9, atol=0)[ideal != 0]
        is_mostly_right = agree.sum() > MOSTLY_RIGHT_SHARE * agree.size - 1
        is_near = is_right or bool(cosine >= math.sqrt(1 - NEAR_DISTANCE**2) or is_mostly_right)
        return Fit(size_text(case), distance, is_right, is_near, 1 - float(unwritten(output).mean()), fault)


class Shape(NamedTuple):
    """All that a probe's inputs depend on."""

    op: Op
    x: Format | None
    ties: Ties
    limits: tuple[tuple[str, int], ...]
    given: Settings
    optional: tuple[str, ...] = ()

    @classmethod
    def of(cls, kernel: Kernel) -> Self:
        return cls(kernel.op, kernel.x, kernel.ties, kernel.limits, kernel.built_in)

    def sizes(self, is_round: bool = True) -> Sizes | None:
        """A probe's sizes, as many of them distinct as the op allows, so that no two can change places unseen.

        None if no sizes go together with those that are built in."""
        op, unit = self.op, CaseMaker.of(self.op).k_unit(self.x)
        case_maker = CaseMaker.of(op)
        axes = [axis for axis in dict.fromkeys((*op.axes[::-1], *op.sizes, *case_maker.largest)) if axis != "k"]
        menu = ROUND_SIZES if is_round else ODD_SIZES
        short = 64 if case_maker.largest.get("k", 0) <= MAX_HEAD_SIZE else 256
        k = max(short, 4 * unit) if is_round else unit * (37 if unit < 32 else 3)
        most = {**case_maker.largest, **dict(self.limits)}

        def chosen(turn: int) -> Sizes:
            sizes = {axis: menu[(turn + at) % len(menu)] for at, axis in enumerate(axes)} | {"k": k}
            sizes = {axis: min(size, most.get(axis, size)) for axis, size in sizes.items()}
            return tied(op, self.ties, sizes | {"k": sizes["k"] // unit * unit})

        fitting = (sizes for sizes in map(chosen, range(len(menu))) if sizes == case_maker.fitted(sizes))
        return max(
            fitting, key=lambda sizes: (len(set(sizes.values())), -max(op.work(sizes), LITTLE_WORK)), default=None
        )

    def probe(self, case: Case) -> Probe:
        return Probe(replace(case, name="probe", given=dict(self.given), fixed=False, generated=True), self.x)


@lru_cache(maxsize=256)
def _ordinary_probe(shape: Shape, is_round: bool = True, scale: float = 1) -> Probe | None:
    """A probe of random values, with its activations multiplied by `scale`."""
    op, noise = shape.op, Noise(f"probe of {shape.op}")
    if not (sizes := shape.sizes(is_round)):
        return None
    case_maker = CaseMaker.of(op)
    case = replace(case_maker.random(noise, sizes), given=dict(shape.given))
    # Indices that count 0, 1, 2 would suit a function that ignores them.
    case = case.having(
        **{operand.role: case[operand.role][::-1].copy() for operand in op.operands if operand.points_into}
    )
    for operand in (operand for operand in op.operands if operand.role in shape.optional):
        neutral = neutral_values(case, operand)
        values = noise.floats(*neutral.shape)
        case = case.having(**{operand.role: (values + np.copysign(0.5, values)).astype(neutral.dtype)})
    if case.x.dtype == np.float32:
        case = case.having(x=case.x * np.float32(scale * min(case_maker.spread, 4)))
    return shape.probe(case)


@lru_cache(maxsize=64)
def _hazardous_probe(shape: Shape, is_round: bool = True) -> Probe | None:
    """A probe made from the op's pool, which has its hardest values."""
    op, sizes = shape.op, shape.sizes(is_round)
    if not sizes:
        return None
    case_maker = CaseMaker.of(op)
    pool_sizes = {axis: sizes[axis] for axis in case_maker.pool_axes}
    small = case_maker.pool(Noise(f"probe of {op}"), pool_sizes, shape.optional, dict(shape.given))
    return shape.probe(written_out(case_maker.enlarge(replace(small, given=dict(shape.given)), sizes, 0).case))


def _suitable_probe(kernel: Kernel, shape: Shape, is_round: bool = True, scale: float = 1) -> Probe | None:
    """The most ordinary probe that the kernel takes.

    Random inputs may not go with a form, which wants consecutive positions, or with a setting, which only the op's pool
    knows how to follow."""
    probe = _ordinary_probe(shape, is_round, scale)
    if not probe or probe.suits(kernel):
        return probe
    lists = (
        operand.role
        for operand in shape.op.operands
        if operand.is_index and not operand.points_into and operand.role in probe.case
    )
    runs = {role: FIRST_POSITION + np.indices(probe.case[role].shape, probe.case[role].dtype)[-1] for role in lists}
    probe = shape.probe(probe.case.having(**runs))
    return probe if probe.suits(kernel) else _hazardous_probe(shape, is_round)


def _with_features(kernel: Kernel) -> Shape:
    """The kernel's shape with each optional operand that it takes, and each setting at a value that no other has."""
    shape, given = Shape.of(kernel), dict(kernel.built_in)
    for name, values in CaseMaker.of(kernel.op).tried_settings((shape.sizes() or {"k": 0})["k"]).items():
        others = [value for value in values if value != kernel.op.settings[name].default]
        if name in kernel.roles and others:
            given[name] = next((value for value in others if value not in given.values()), others[0])
    optional = tuple(
        operand.role for operand in kernel.op.operands if operand.neutral is not None and operand.role in kernel.roles
    )
    return shape._replace(given=tuple(given.items()), optional=optional)


def may_be_anything(setting: Setting) -> bool:
    """Whether kernels have so many values of this setting built in that an unusual one is no bug."""
    return isinstance(setting.default, float) and len(setting.usual) > 2


def plain_probe(kernel: Kernel) -> Probe | None:
    """The probe that a buggy kernel is likeliest to get right: round sizes, ordinary values and no features."""
    return _suitable_probe(kernel, Shape.of(kernel))


def telling_probes(kernel: Kernel) -> Iterator[tuple[Probe | None, Layout]]:
    """Probes that show what the plain one cannot: which argument is which setting, stride or optional operand."""
    shape = _with_features(kernel)
    has_strides = any(kernel.buffers.has_stride(role) for role in kernel.buffers.roles)
    if shape != Shape.of(kernel) or has_strides or kernel.splits:
        yield _suitable_probe(kernel, shape), replace(ROOMY, padded=True, splits=2, order="apart")
    for axis, size in kernel.op.sizes.items():
        if size.or_else and size.otherwise and axis in kernel.roles:  # in the plain probe it equals that other axis
            yield _suitable_probe(kernel, shape._replace(ties=(*shape.ties, (axis, size.otherwise)))), ROOMY
    if any(isinstance(setting.default, float) for setting in kernel.op.settings.values()):
        for variant in dict.fromkeys((shape._replace(given=kernel.built_in), shape)):
            yield _suitable_probe(kernel, variant, scale=SMALL_SCALE), ROOMY
    if any(may_be_anything(setting) and name not in kernel.told for name, setting in kernel.op.settings.items()):
        yield _suitable_probe(kernel, shape, scale=TINY_SCALE), ROOMY


def odd_probe(kernel: Kernel) -> tuple[Probe | None, Layout]:
    """A probe whose sizes fill no whole vector or tile."""
    return _suitable_probe(kernel, Shape.of(kernel), is_round=False), ROOMY


def hazardous_probe(kernel: Kernel) -> tuple[Probe | None, Layout]:
    """A probe with peaks, zeros and far positions, over an output that holds NaN."""
    return _hazardous_probe(_with_features(kernel)), replace(ROOMY, poison=NAN_POISON)


@dataclass
class Budget:
    """The runs, seconds, crashes and hangs that are left for one function."""

    runs: int
    seconds: float
    crashes: int = 24  # each costs a new worker
    hangs: int = 2

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.seconds

    def spend(self) -> None:
        self.runs -= 1
        if self.runs < 0 or min(self.crashes, self.hangs) <= 0 or time.monotonic() > self._deadline:
            raise BudgetSpent


class Prober:
    """Runs probes on a library's functions. A wrong line may write anywhere, so nothing else should use `library`."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def fit(
        self, kernel: Kernel, probe: Probe | None, layout: Layout = ROOMY, budget: Budget | None = None
    ) -> Fit | None:
        """Calls the function as `kernel` describes it. None if such a kernel does not take the probe."""
        if not (probe and probe.suits(kernel)):
            return None
        case = probe.case
        if budget:
            budget.spend()
        for role in kernel.buffers.roles:
            self.library.worker.region(role, SPARE_BYTES)
        with np.errstate(all="ignore"):
            try:
                outcome = NativeSubject(kernel, self.library).run(case, layout)
            except ParityError as error:  # as from a size function
                return Fit(size_text(case), fault=Fault("signal", str(error)))
            if outcome.output is not None:
                return probe.fit(outcome.output, outcome.fault)
        if budget and outcome.fault:
            budget.crashes -= 1
            budget.hangs -= outcome.fault.is_runaway
        return Fit(size_text(case), fault=outcome.fault)
