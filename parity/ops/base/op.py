"""What an op computes, and a case, which is one input to it. All else about an op is in its parts: see part.py."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from parity.arrays import Array, Doubles, with_one_nan
from parity.faults.rewrite import Number
from parity.formats import F32, Format
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.soundness import Arithmetic

PART = " (part)"
Sizes = Mapping[str, int]


def digest_of(settings: Mapping[str, Number], operands: Mapping[str, Array]) -> str:
    """The hash of a case's inputs that dumps store. It must never change."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode())
    for role, array in sorted(operands.items()):
        digest.update(f"{role} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Op:
    """An op on one type. The defaults suit float rows that are mapped one by one."""

    format: Format = F32
    second_format: Format | None = None  # where two operands choose their types apart, and the types differ

    name: ClassVar[str]  # its section of a manifest
    operands: ClassVar[tuple[Operand, ...]] = (Operand("x"),)
    out: ClassVar[Operand] = Operand("out")
    axes: ClassVar[tuple[str, ...]] = ("rows",)  # those whose lines are computed apart; `k` runs along one line
    sizes: ClassVar[Mapping[str, Size]] = {}
    settings: ClassVar[Mapping[str, Setting]] = {}
    # Several results. Each begins with the outer axes of `out`, along whose last axis they then lie side by side.
    pieces: ClassVar[tuple[Operand, ...]] = ()
    formats: ClassVar[tuple[Format, ...]] = (F32,)
    writes_blocks: ClassVar[bool] = False  # its output is compared as bytes

    def __str__(self) -> str:
        return f"{self.name} {self.format}" + (f"+{self.second_format}" if self.second_format else "")

    @classmethod
    def variants(cls) -> list[Self]:
        """The op on each type that dumps record."""
        return [cls(fmt) for fmt in cls.formats]

    @classmethod
    def results(cls) -> tuple[Operand, ...]:
        """The op's outputs: its `pieces`, or else `out` alone."""
        return cls.pieces or (cls.out,)

    def format_of(self, operand: Operand, x_format: Format | None = None) -> Format:
        """The type of an operand or result, for a kernel that takes x in `x_format`."""
        return operand.format or (self.second_format if operand.second else None) or self.format

    @property
    def out_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.writes_blocks else self.format_of(self.out).dtype["value"]

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        """Every setting, as a kernel receives it: a float is a float32."""
        return {
            name: type(setting.default)(np.float32(given.get(name, setting.default)))
            for name, setting in self.settings.items()
        }

    def implied_sizes(self, case: "Case") -> dict[str, int]:
        """The lengths of the axes that only an optional operand or the output has."""
        return {}

    def case(self, name: str, given: Mapping[str, Number] | None = None, /, **operands: Array) -> "Case":
        return Case(self, name, operands, given or {})

    def is_valid(self, case: "Case") -> bool:
        """Whether a case, which an experiment may have changed, is still an input that the op allows."""
        indices = (operand for operand in self.operands if operand.points_into)
        return all(case[operand.role].max() < case.sizes[str(operand.points_into)] for operand in indices)

    def work(self, sizes: Sizes) -> int:
        """The size of a case as one number, which the effort of a check caps."""
        return math.prod(sizes[axis] for axis in self.axes) * sizes["k"]

    def digest(self, case: "Case") -> str:
        """The hash by which a dump knows the case's inputs."""
        return digest_of(case.settings, case.operands)

    def arithmetic(self, case: "Case", x_format: Format | None = None) -> Arithmetic:
        """What is right, and how far from it a sound kernel may land. By default for x as llama.cpp takes it."""
        raise NotImplementedError

    def canonical(self, case: "Case", output: Array) -> Array:
        """The output with what is not compared made uniform."""
        return with_one_nan(output)


@dataclass(frozen=True, eq=False)
class Case:
    """One input to one op. An operand of blocks is uint8, and its last axis counts bytes."""

    op: Op
    name: str
    operands: Mapping[str, Array]  # by role
    given: Mapping[str, Number] = field(default_factory=dict)  # the settings that are not the op's defaults
    floats_only: bool = False  # llama.cpp's quantizers disagree on its floats, so a kernel must take them as floats
    advisory: str | None = None  # why a difference here is a warning and no verdict
    undefined: bool = False  # llama.cpp's result is undefined; a kernel must only not crash
    note: str | None = None
    probed: bool = False  # also run in parts and in other places in memory
    fixed: bool = True  # in the list that dumps record; otherwise from a model, or made for an experiment
    row_numbers: Array | None = None  # where the rows lie in their tensor
    generated: bool = False  # made from the op's axes: no dump has it, and its values are random
    # For some axes, the line of the operands that each line copies. Only a subject's `run` takes such a case.
    picks: Mapping[str, Array] = field(default_factory=dict)

    def __getitem__(self, role: str) -> Array:
        return self.operands[role]

    def __contains__(self, role: str) -> bool:
        return role in self.operands

    @property
    def x(self) -> Array:
        return self.operands["x"]

    def doubles(self, role: str, default: float = 1.0) -> Doubles:
        return np.asarray(self.operands.get(role, default), np.float64)

    def having(self, **changes: Any) -> Self:
        """The case with other operands or settings. None takes an operand away."""
        given = {name: changes.pop(name) for name in self.op.settings if name in changes}
        operands = {role: array for role, array in {**self.operands, **changes}.items() if array is not None}
        return replace(self, operands=operands, given={**self.given, **given} if given else self.given)

    @cached_property
    def digest(self) -> str:
        return self.op.digest(self)

    @cached_property
    def settings(self) -> dict[str, Number]:
        return self.op.resolve(self.given, self.k)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each axis, in elements."""
        sizes: dict[str, int] = {}
        for operand in self.op.operands:
            if (array := self.operands.get(operand.role)) is not None:
                last = self.op.format_of(operand).row_length(array) if array.dtype == np.uint8 else array.shape[-1]
                sizes = dict(zip(operand.axes, (*array.shape[:-1], last), strict=True)) | sizes
        return sizes | {axis: len(picks) for axis, picks in self.picks.items()}

    @property
    def k(self) -> int:
        return self.sizes["k"]

    @property
    def rows(self) -> int:
        return self.sizes["rows"]

    @property
    def tokens(self) -> int:
        return self.sizes.get("tokens", 1)

    @property
    def work(self) -> int:
        return self.op.work(self.sizes)

    def joined(self, pieces: Sequence[Array]) -> Array:
        """The output that has these pieces."""
        return np.concatenate([piece.reshape(self.out_shape[0], -1) for piece in pieces], axis=1)

    def split(self, output: Array) -> list[Array]:
        """The pieces of an output, each with its own axes."""
        if not self.op.pieces:
            return [output.reshape(self.out_extents)]
        parts = np.split(output.reshape(self.out_shape), np.cumsum(_piece_widths(self))[:-1], axis=1)
        return [part.reshape(piece.extents(self.sizes)) for part, piece in zip(parts, self.op.pieces, strict=True)]

    @cached_property
    def out_extents(self) -> tuple[int, ...]:
        if self.op.pieces:
            return *(self.sizes[axis] for axis in self.op.out.axes[:-1]), sum(_piece_widths(self))
        sizes = self.op.implied_sizes(self) | self.sizes
        *outer, last = (sizes[axis] for axis in self.op.out.axes)
        return *outer, self.op.format.row_bytes(last) if self.op.out_dtype == np.uint8 else last

    @property
    def out_shape(self) -> tuple[int, int]:
        """Outputs are held as lines and columns, whatever their axes."""
        return math.prod(self.out_extents[:-1]), self.out_extents[-1]

    def canonical(self, output: Array) -> Array:
        return self.op.canonical(self, output)

    def take(self, **parts: slice | Array) -> Self:
        """Some lines of each named axis. `k` takes a slice of elements, which must keep to whole blocks."""
        axes = {operand.role: operand.axes for operand in self.op.operands}
        numbers = np.arange(self.sizes.get("rows", 0)) if self.row_numbers is None else self.row_numbers
        return replace(
            self,
            name=self.name.removesuffix(PART) + PART,
            operands={role: cut_array(array, axes[role], parts, self.k) for role, array in self.operands.items()},
            row_numbers=numbers[parts.get("rows", slice(None))],
            probed=False,
            fixed=False,
        )

    def part_of(self, output: Array, **parts: slice | Array) -> Array:
        """What `take` with the same arguments leaves of this case's output."""
        part = cut_array(output.reshape(self.out_extents), self.op.out.axes, parts, self.k)
        return part.reshape(-1, part.shape[-1])


def _piece_widths(case: Case) -> list[int]:
    return [math.prod(piece.extents(case.sizes)[len(case.op.out.axes) - 1 :]) for piece in case.op.pieces]


def cut_array(array: Array, axes: Sequence[str], parts: Mapping[str, slice | Array], k: int) -> Array:
    """A copy with some lines of each named axis. `k` is the length of a row in elements."""
    for place, axis in enumerate(axes):
        part = parts.get(axis, slice(None))
        if not isinstance(part, slice):
            array = array.take(part, place)  # several times faster than an index
            continue
        if axis == "k":  # of blocks, the same share of the bytes
            begin, end, _ = part.indices(k)
            part = slice(begin * array.shape[-1] // k, end * array.shape[-1] // k)
        array = array[(*[slice(None)] * place, part)]
    return np.ascontiguousarray(array)
