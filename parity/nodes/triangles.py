"""Triangular and diagonal matrices, as in the chunked form of a delta net."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.formats import BF16, F16, F32
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most, uniform
from parity.numeric.bounded import Bounded

UPPER_DIAG, UPPER, LOWER_DIAG, LOWER = range(4)  # enum ggml_tri_type
KEEPS = {UPPER_DIAG: np.greater_equal, UPPER: np.greater, LOWER_DIAG: np.less_equal, LOWER: np.less}  # (column, row)
CHUNK = 64  # tokens


def tri(x: Array, part: int) -> Array:
    if part not in KEEPS:
        raise ValueError(f"a matrix has no part {part}")
    rows, columns = np.indices(x.shape[2:])
    return np.where(KEEPS[part](columns, rows), x, np.zeros((), x.dtype))


def _squares(shape: Shape) -> Iterator[Sample]:
    *matrices, size, _ = shape
    for format, part in (*((F32, part) for part in KEEPS), (F16, LOWER), (BF16, UPPER_DIAG)):
        yield Sample(Source((*matrices, size, size), format, is_dense=True), part=part)


TRI = NodeOp("TRI", tri, {"part": int}, _squares, moves_data=True)


def diag(x: Array) -> Array:
    return np.where(np.eye(x.shape[3], dtype=bool), x, np.zeros((), x.dtype))


DIAG = NodeOp("DIAG", diag, samples=lambda shape: [Sample((*shape[:2], 1, min(shape[3], 70)))], moves_data=True)


def solve_tri(a: Bounded, b: Bounded) -> Bounded:
    """The x for which a @ x = b. Only the lower triangle of `a` is read."""
    lower, inverse = np.tril(a.value), np.zeros(a.shape)
    for row, unit in enumerate(np.eye(a.shape[3])):
        inverse[:, :, row] = (unit - (lower[:, :, row, None] @ inverse)[:, :, 0]) / lower[:, :, row, row, None]
    # Substitution leaves in each equation the rounding errors of a @ x, and the inverse carries those into x.
    return Bounded.exact(inverse) @ (Bounded.exact(lower) @ Bounded.exact(inverse @ b.value))


def _well_conditioned(noise: Noise, shape: Shape) -> Array:
    """A diagonal of both signs that outweighs the rest. The upper triangle is not zero, so that reading it shows."""
    diagonal = uniform(1, 2)(noise, shape) * noise.signs(*shape)
    return np.where(np.eye(shape[3], dtype=bool), diagonal, noise.floats(*shape) / 4)


def _system(sequences: int, heads: int, equations: int, columns: int) -> Sample:
    a = Source((sequences, heads, equations, equations), values=_well_conditioned, is_dense=True)
    return Sample(a, Source((sequences, heads, equations, columns), is_dense=True))


SOLVE_TRI = NodeOp(
    "SOLVE_TRI",
    solve_tri,
    # GPUs have one kernel for up to 64 equations and 32 columns, and another for more.
    samples=lambda shape: [_system(*shape), _system(*at_most(shape, (2, 3, CHUNK, 7)))],
    builder=lambda ggml, a, b: ggml.solve_tri(a, b, True, True, False),  # the only form that ggml has
    real_sizes=(_system(4, 8, CHUNK, CHUNK),),
)
