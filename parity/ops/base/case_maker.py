"""The inputs on which an op is checked: its fixed cases, its generated ones, and how a failing one is cut down."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from parity.arrays import Bytes
from parity.faults.rewrite import Number
from parity.formats import Format
from parity.inputs.gguf_reader import Tensor
from parity.inputs.noise import Noise
from parity.ops.base.floats import with_hazards
from parity.ops.base.op import Case, Sizes
from parity.ops.base.part import OpPart
from parity.ops.base.pool import Pool, pick_lines


class CaseMaker(OpPart):
    """An op must list its fixed `cases`. The other defaults suit float rows that are mapped one by one."""

    largest: ClassVar[Mapping[str, int]] = {"rows": 262_144, "k": 65_536}  # by each axis whose size is chosen
    pool_lines: ClassVar[Mapping[str, int]] = {"rows": 7}
    pool_axes: ClassVar[tuple[str, ...]] = ("k",)  # a pool has these at their full length; the others are copied
    # Activations of 8B and 70B models, in the order of `largest`.
    model_shapes: ClassVar[tuple[tuple[int, ...], ...]] = ((1, 4096), (512, 4096), (1, 14336), (67, 28672), (9, 8192))
    # Small sizes of the kinds that models have. A GPU keeps kernels for these alone, and may decline all others.
    device_shapes: ClassVar[tuple[tuple[int, ...], ...]] = ()
    spread: float = 1  # the size of its ordinary inputs

    def cases(self, noise: Noise) -> Iterator[Case]:
        """The fixed cases. Dumps hold them by name, so a case whose inputs change needs a new name.

        A kernel that lacks a role takes only the cases that do without it, so there must be plain cases too.
        """
        raise NotImplementedError

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        """A case of these sizes with ordinary values, and with no optional operand."""
        required = (operand for operand in self.op.operands if not operand.optional)
        return self.op.case("random", **{operand.role: noise.floats(*operand.extents(sizes)) for operand in required})

    @property
    def cost(self) -> int:
        """What one unit of the op's `work` costs a scalar kernel, in multiply-adds."""
        return 16

    @property
    def has_own_pools(self) -> bool:
        """Whether a pool depends on more sizes than k. Cases of other sizes then have other values too."""
        return len(self.pool_axes) > 1

    def fitted(self, sizes: Sizes) -> Sizes:
        """The nearest sizes that go together, where one must divide or exceed another."""
        return sizes

    def k_unit(self, x_format: Format | None) -> int:
        """The number of which every row length must be a multiple."""
        return max(self.op.format.block_size, x_format.block_size if x_format else 1)

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        """For each setting, the values from which generated cases with rows of this length choose."""
        return {name: (setting.default, *setting.tried) for name, setting in self.op.settings.items()}

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        """The lines that large cases are copied from, with each hazard at the start, the middle and the tail."""
        case = self.random(noise, {**self.pool_lines, **sizes})
        if case.x.dtype == np.float32:
            case = case.having(x=with_hazards(case.x, noise, self.op.format.block_size) * np.float32(self.spread))
        added = (operand for operand in self.op.operands if operand.role in optional)
        return case.having(**{operand.role: noise.floats(*operand.extents(case.sizes)) * 2 for operand in added})

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        """A case of these sizes made of copies of the small one's lines. Another `turn` picks other lines."""
        copied = (axis for axis in self.op.axes if axis not in self.pool_axes)
        return Pool.of(small, {axis: pick_lines(sizes[axis], small.sizes[axis], turn) for axis in copied})

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """Generated cases that need more distinct values than a pool has."""
        return iter(())

    def takes_tensor(self, tensor: Tensor) -> bool:
        """Whether the rows of a model's tensor make a case of this op."""
        return False

    def tensor_case(self, name: str, rows: Bytes, tokens: int) -> Case:
        """The case on some rows of a model's tensor."""
        return self.op.case(name, x=rows)

    def probes(self, case: Case) -> Iterator[dict[str, slice] | Case]:
        """The extra runs of a `probed` case: parts that must keep their values when run alone, and variants of it."""
        return iter(())

    def k_step(self, case: Case, x_format: Format | None) -> int:
        """The multiple at which rows may be cut; all of k where a part of a row is no valid input."""
        return self.op.format.block_size

    @property
    def cut_axes(self) -> tuple[str, ...]:
        """The axes besides `k` along which a failing case is cut down, for as long as it `is_valid`."""
        return self.op.axes

    def has_a_result(self, case: Case) -> bool:
        """Whether the op defines the output of a case that was cut down. A cut may leave a query with no key."""
        return True

    def with_only(self, case: Case, kept: range) -> Case | None:
        """The case with x made 0 outside `kept`, where that helps to show a fault."""
        return None
