"""How a C function takes an op: its manifest keys, the forms of its arguments, and the cases that it cannot take."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Number
from parity.formats import Format
from parity.ops.base.op import Case
from parity.ops.base.part import OpPart
from parity.ops.base.roles import Operand


class CSignature(OpPart):
    """By default a kernel takes each operand as it is, and may write its result over x."""

    # Roles that give a kernel the same inputs in another form, each with the roles that it can then do without.
    # `in_forms` makes their values. One that is a buffer is also an optional operand, with no neutral value.
    forms: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    format_key: ClassVar[str | None] = None  # the manifest's key that chooses among the op's `formats`
    second_key: ClassVar[str | None] = None  # the optional key for the op's `second_format`
    x_formats: ClassVar[tuple[Format, ...]] = ()  # where a kernel may choose how it takes x
    without_out: ClassVar[Literal["overwrites x", "returns"] | None] = "overwrites x"
    # Where a row may be cut between any two blocks: the stretches' outputs lie side by side, or add up.
    along_k: ClassVar[Literal["apart", "summed"] | None] = None
    updates: ClassVar[str | None] = None  # the operand that `out` holds beforehand
    packs: ClassVar[str | None] = None  # the operand that a kernel may rearrange beforehand

    def refusal(self, case: Case, x_format: Format | None) -> str | None:
        """Why a kernel that takes x in this format cannot run the case."""
        return None

    def conflict(self, said: Collection[str]) -> str | None:
        """What is wrong with a manifest line that has these roles, fixed sizes and settings other than the default."""
        return None

    def role_refusal(self, case: Case, roles: Collection[str]) -> str | None:
        """Why the case cannot be put in the `forms` that are among these roles."""
        return None

    def passed(self, case: Case, x_format: Format | None) -> Mapping[str, Array]:
        """The operands as a kernel gets them that takes x in this format."""
        return case.operands

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        """What a kernel with these roles gets for those that are `forms`."""
        return {}

    def gathered(self, case: Case, roles: Collection[str], written: Mapping[str, Array]) -> Mapping[str, Array]:
        """The results in their usual form, from the buffers that a kernel with these roles has written."""
        return written

    def recast(self, case: Case, roles: Collection[str]) -> Case:
        """A traced node's case as a kernel with these roles can take it, with the same output."""
        return case

    def preparation(self, case: Case, x_format: Format | None = None) -> Case | None:
        """The case of another op whose output is this one's x. By default as llama.cpp prepares it."""
        return None

    def equivalent(self, case: Case) -> Case | None:
        """A case of another op with the same output, for a library that has only that op."""
        return None

    def equivalents(self, case: Case) -> Sequence[Case]:
        """The cases of another op that together give this case's output, for a library that has only that op."""
        return [other] if (other := self.equivalent(case)) else []

    def assembled(self, case: Case, outputs: Sequence[Array]) -> Array:
        """This case's output, from the outputs of its `equivalents`."""
        return outputs[0]


def neutral_values(case: Case, operand: Operand) -> Array:
    """What stands for an optional operand that the case lacks."""
    sizes = case.op.implied_sizes(case) | case.sizes
    dtype = case.op.format_of(operand).dtype["value"]
    return np.full([sizes[axis] for axis in operand.axes], operand.neutral, dtype)
