"""out[i] = x[indices[i]], dequantized: the lookup in an embedding table. A table of I32 gives I32."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Bytes
from parity.formats import F32, I32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_weights
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnostics,
    Estimate,
    InLlama,
    Number,
    Op,
    Operand,
    Pool,
    Sizes,
    TracedNode,
    fitting,
)
from parity.ops.base.causes import Diagnosis
from parity.ops.base.lab import Experiments, Lab, require
from parity.ops.base.pool import pick_lines, spread_indices
from parity.ops.blocks.experiments import READING, TABLES
from parity.ops.blocks.lab import BlockLab
from parity.ops.blocks.op import WEIGHT_FORMATS
from parity.ops.blocks.weights import every_code, pool_weights
from parity.ops.dequantize import Dequantize


def _integers(noise: Noise, rows: int, k: int) -> Bytes:
    """The bytes of [rows, k] random integers that use all 32 bits, so that none survives a trip through a float."""
    return noise.integers(0, 255, rows, 4 * k).astype(np.uint8)


def _of_weights(experiments: Experiments) -> Experiments:
    def unless_integers(experiment: Callable[[Lab], Diagnosis | None], lab: Lab) -> Diagnosis | None:
        require(lab.format is not I32)
        return experiment(lab)

    return {subject: partial(unless_integers, experiment) for subject, experiment in experiments.items()}


def _through_floats(lab: Lab) -> Diagnosis | None:
    require(lab.format is I32)
    rounded = lab.case.x[lab.case["indices"]].view(np.int32).astype(np.float32)
    if (lab.got == rounded.astype(np.int64)).all():
        return Diagnosis("wrong-formula", "takes the integers through float32, which keeps only 24 bits")
    return None


class GetRowsLab(BlockLab):
    def with_weights(self, w: Bytes) -> Case:
        return Case(self.op, "probe", {"x": w, "indices": np.arange(len(w), dtype=np.int32)}, fixed=False)


class GetRows(Op):
    name = "get_rows"
    operands = (
        Operand("x", ("table_rows", "k"), None),
        Operand("indices", ("rows",), I32, by_value="index", points_into="table_rows"),
    )
    formats = (*WEIGHT_FORMATS, I32)

    def format_of(self, operand: Operand, x_format: Format | None = None) -> Format:
        return I32 if self.format is I32 else super().format_of(operand)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        rows = case.x[case["indices"]]
        return Estimate(rows.view(np.int32) if self.format is I32 else self.format.dequantize(rows))


class GetRowsSignature(CSignature, of=GetRows):
    format_key = "type"
    without_out = None

    def equivalent(self, case: Case) -> Case | None:
        return None if self.op.format is I32 else Dequantize(self.op.format).case(case.name, x=case.x[case["indices"]])


class GetRowsCases(CaseMaker, of=GetRows):
    largest: ClassVar = {"rows": 262_144, "table_rows": 262_144, "k": 65_536}
    model_shapes = ((1, 2048, 4096), (512, 2048, 4096), (67, 1024, 8192))
    cost = 4

    def cases(self, noise: Noise) -> Iterator[Case]:
        fmt, indices = self.op.format, partial(np.array, dtype=np.int32)
        if fmt is I32:
            yield replace(self.op.case("repeated", x=_integers(noise, 7, 37), indices=indices([5, 2, 5])), probed=True)
            return
        yield self.op.case("real", x=real_weights(fmt)[:, : fmt.row_bytes(256)].copy(), indices=indices([15, 0]))
        k = {1: 37, 32: 96}.get(fmt.block_size, fmt.block_size)
        yield replace(self.op.case("repeated", x=noise.weights(fmt, 7, k), indices=indices([5, 2, 5])), probed=True)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        rows, k = sizes["rows"], sizes["k"]
        table = _integers(noise, rows, k) if self.op.format is I32 else noise.weights(self.op.format, rows, k)
        return self.op.case("random", x=table, indices=np.arange(len(table), dtype=np.int32))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        if self.op.format is I32:
            return self.random(noise, {**self.pool_lines, **sizes})
        table = pool_weights(self.op.format, noise, sizes["k"])
        return self.op.case("", x=table, indices=np.arange(len(table), dtype=np.int32))

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        picks = pick_lines(sizes["table_rows"], len(small.x), turn)
        indices = spread_indices(sizes["rows"], len(picks), turn).astype(np.int32)
        return Pool(
            small, replace(small.having(indices=indices), picks={"table_rows": picks}), {"rows": picks[indices]}
        )

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        if self.op.format is not I32:
            table = every_code(self.op.format, noise)
            yield self.op.case("", x=table, indices=np.arange(len(table), dtype=np.int32))


class GetRowsInLlama(InLlama, of=GetRows):
    nodes = ("GET_ROWS",)

    def of_node(self, node: TracedNode) -> list[Case]:
        """Routing has a table for each token. They are taken as one, with each token's indices moved to its part."""
        op, tables, indices = GetRows(node.format(0) or F32), node.blocks(0), node.numbers(1, I32)[0]
        node.refuse(op.format not in self.op.formats, f"on {op.format}")
        starts = np.arange(math.prod(tables.shape[:2]), dtype=np.int32).reshape(*tables.shape[:2], 1) * tables.shape[2]
        return [op.case("", x=tables.reshape(-1, tables.shape[-1]), indices=(indices + starts).ravel())]


class GetRowsDiagnostics(Diagnostics, of=GetRows):
    lab = GetRowsLab
    experiments: ClassVar = {
        **_of_weights(TABLES),
        "a conversion to float": _through_floats,
        **fitting.EXPERIMENTS,
        **_of_weights(READING),
    }
