"""The types in which a kernel takes its inputs and gives its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array
from parity.formats import F32, Format
from parity.numeric.precision import NARROW_FLOATS
from parity.ops.base import Case
from parity.subjects.narrow.values import encoded, widened
from parity.words import listed


@dataclass(frozen=True)
class KernelTypes:
    inputs: Mapping[str, Format]  # the narrow ones, by role
    outputs: Sequence[Format]  # of each result

    @property
    def narrow(self) -> list[Format]:
        return [fmt for fmt in NARROW_FLOATS if fmt in (*self.inputs.values(), *self.outputs)]

    @property
    def names(self) -> str:
        """The narrow types, in words."""
        return listed(map(str, self.narrow))

    @property
    def rounds_output(self) -> bool:
        return any(fmt in NARROW_FLOATS for fmt in self.outputs)

    def by_result(self, case: Case, output: Array, change: Callable[[Array, Format], Array]) -> Array:
        """Applies `change` to each result's part of the output, with that result's type."""
        pieces = [change(piece, fmt) for piece, fmt in zip(case.split(output), self.outputs, strict=True)]
        return case.joined(pieces) if case.op.pieces else pieces[0].reshape(case.out_shape)

    def rounded_output(self, case: Case, output: Array) -> Array:
        """The output with each result rounded to its type."""

        def rounded(values: Array, fmt: Format) -> Array:
            return widened(encoded(values, fmt), fmt, F32) if fmt in NARROW_FLOATS else values

        with np.errstate(all="ignore"):
            return case.canonical(self.by_result(case, output, rounded))
