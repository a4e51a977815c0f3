"""Computes in NumPy the nodes for which we have no kernel, with the bits of `x64`."""

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.ops.base import GUARDED, Case, CSignature, Estimate, InLlama, Layout, Op, Outcome, Reference, Restatement
from parity.subjects.kernel import Kernel
from parity.subjects.subject import Subject

RESTATED_BUILD = "x64"
NUMPY = f"numpy-{RESTATED_BUILD}"  # in place of a build's label


def _one_right_value(case: Case) -> Array:
    arithmetic = case.op.arithmetic(case)
    assert isinstance(arithmetic, Estimate)
    return arithmetic.exact.astype(case.op.out_dtype)


def _recipe(case: Case) -> Restatement | None:
    """The NumPy function that gives the bits of `x64` for the case, or None if there is none."""
    in_llama = InLlama.of(case.op)
    path = in_llama.passing_paths("batch")[0]
    if restatement := in_llama.restatement(Reference(RESTATED_BUILD, path), case):
        return restatement
    with np.errstate(all="ignore"):
        arithmetic = case.op.arithmetic(case)
    return _one_right_value if isinstance(arithmetic, Estimate) and arithmetic.rounding is None else None


class NumpyOrder(Subject):
    build, in_worker = NUMPY, False

    def __init__(self, op: Op, x_format: Format | None) -> None:
        self.kernel = Kernel(f"{op} (NumPy order)", op, x_format)
        self._outputs: dict[str, Array] = {}  # it is slow, and the builds of a replay ask it the same

    def takes(self, case: Case) -> bool:
        return _recipe(case) is not None

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        if case.digest not in self._outputs:
            recipe = _recipe(case)
            assert recipe is not None
            with np.errstate(all="ignore"):
                self._outputs[case.digest] = np.ascontiguousarray(recipe(case)).reshape(case.out_shape)
        return Outcome(self._outputs[case.digest])


class NumpyOrders:
    """The NumPy stand-ins of one replay, one for each op."""

    def __init__(self) -> None:
        self._by_op: dict[Op, NumpyOrder] = {}

    def of(self, case: Case) -> NumpyOrder:
        """The stand-in for the case's op. It takes x as llama.cpp prepares it, so the library's quantizers are still
        checked."""
        preparation = CSignature.of(case.op).preparation(case)
        return self._by_op.setdefault(case.op, NumpyOrder(case.op, preparation.op.format if preparation else None))
