"""Inputs that real models give a kernel only now and then: rare values, and buffers of gigabytes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.op import Case, Sizes
from parity.ops.base.part import OpPart
from parity.ops.base.pool import Pool
from parity.ops.base.runs import Lead
from parity.ops.base.signature import CSignature

MAX_COST_OF_A_LONG_BUFFER = 16  # per unit of work; a costlier op would take minutes over 2 GiB
LOW_SCORE = -2e5  # below the finite numbers that stand for -inf in careless masks: -1e4, -65504 and -1e5


class HardInput(NamedTuple):
    """A change that makes a generated case harder."""

    words: str  # what a failure then needs, after "only"
    suits: Callable[[Sizes], bool]
    apply: Callable[[Pool], Pool]
    # It only makes the last line of an axis count, so that a size at which that line is lost cannot pass by luck.
    aims_at_end: bool = False


class Extremes(OpPart):
    """By default an op has no hard inputs, and gets long buffers along the axes whose lines are independent."""

    def hard_inputs(self) -> Sequence[HardInput]:
        return ()

    def leads(self, roles: Collection[str]) -> Iterator[Lead]:
        """The ways to put a case at the end of far larger buffers, for a kernel with these roles.

        Lines of zeros before the case's own must leave its output as it is.
        """
        op, case_maker = self.op, CaseMaker.of(self.op)
        for operand in op.operands:
            if operand.points_into:
                yield self.lead_on(operand.points_into, indices=operand.role)
        if case_maker.cost <= MAX_COST_OF_A_LONG_BUFFER and not CSignature.of(op).updates:
            for axis in op.axes:
                if axis in case_maker.largest and axis not in case_maker.pool_axes:
                    yield self.lead_on(axis)

    def lead_on(self, axis: str, indices: str | None = None) -> Lead:
        """Zeros before every buffer that has the axis."""
        buffers = (buffer for buffer in (*self.op.operands, *self.op.results()) if axis in buffer.axes)
        return Lead(
            axis,
            tuple(dict.fromkeys(buffer.role for buffer in buffers)),
            indices,
            counters=(axis,),
            is_vast=bool(indices),
        )

    def after_zeros(self, case: Case) -> Case:
        """The case, changed where it must be so that the zeros of `leads` leave its output as it is."""
        return case
