"""How much of a model a check has reached, type by type."""

from collections import Counter
from collections.abc import Sequence

from parity.inputs.real import fixture
from parity.judge.result import Coverage, TypeCoverage
from parity.ops.suite import Suite, tensors_for
from parity.subjects.kernel import Kernel


def coverage_of(suite: Suite, kernels: Sequence[Kernel], rows_checked: Counter[str]) -> Coverage:
    """For each type in the suite's model: its size, the rows that were checked, and the ops that have a kernel."""
    model, types = suite.model or fixture("model"), []
    for fmt in dict.fromkeys(tensor.format for tensor in model.tensors.values()):
        tensors = [tensor for tensor in model.tensors.values() if tensor.format is fmt and tensor.elements]
        ops = (kernel.op for kernel in kernels if kernel.op.format is fmt and tensors_for(kernel.op, model))
        op_names = tuple(dict.fromkeys(op.name for op in ops))  # a manifest has a [section] of each name
        weights, rows = sum(tensor.elements for tensor in tensors), sum(tensor.rows for tensor in tensors)
        types.append(TypeCoverage(fmt.name, len(tensors), weights, rows, rows_checked[fmt.name], op_names))
    return Coverage(
        str(model.path) if suite.model else "the fixture model",
        tuple(sorted((entry for entry in types if entry.tensors), key=lambda entry: -entry.weights)),
        tuple(f"{tensor.name}: {tensor.reason}" for tensor in model.left_out),
    )
