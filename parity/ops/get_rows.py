"""out[i] = x[indices[i]], dequantized: the lookup in an embedding table."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Bytes
from parity.formats import F32, I32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_weights
from parity.ops.base import Arithmetic, Case, Estimate, Number, Op, Operand, Pool, Sizes, Spelling, TracedNode, fitting
from parity.ops.base.pool import pick_lines, spread_indices
from parity.ops.blocks.experiments import READING, TABLES
from parity.ops.blocks.lab import BlockLab
from parity.ops.blocks.op import WEIGHT_FORMATS
from parity.ops.blocks.weights import every_code, pool_weights
from parity.ops.dequantize import Dequantize


class GetRowsLab(BlockLab):
    def with_weights(self, w: Bytes) -> Case:
        return Case(self.op, "probe", {"x": w, "indices": np.arange(len(w), dtype=np.int32)}, fixed=False)


class GetRows(Op):
    name = "get_rows"
    operands = (
        Operand("x", ("table_rows", "k"), None),
        Operand("indices", ("rows",), I32, by_value="index", points_into="table_rows", aliases="idx|ids?|index|token"),
    )
    formats, format_key = WEIGHT_FORMATS, "type"
    without_out = None
    largest: ClassVar = {"rows": 262_144, "table_rows": 262_144, "k": 65_536}
    model_shapes = ((1, 2048, 4096), (512, 2048, 4096), (67, 1024, 8192))
    cost = 4
    nodes = ("GET_ROWS",)
    spellings = (Spelling(name, "get_rows?|embed(ding)?", "x, indices, out, rows, k", precedence=1),)
    lab = GetRowsLab
    experiments: ClassVar = {**TABLES, **fitting.EXPERIMENTS, **READING}

    def cases(self, noise: Noise) -> Iterator[Case]:
        fmt, indices = self.format, partial(np.array, dtype=np.int32)
        yield self.case("real", x=real_weights(fmt)[:, : fmt.row_bytes(256)].copy(), indices=indices([15, 0]))
        k = {1: 37, 32: 96}.get(fmt.block_size, fmt.block_size)
        yield replace(self.case("repeated", x=noise.weights(fmt, 7, k), indices=indices([5, 2, 5])), probed=True)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        table = noise.weights(self.format, sizes["rows"], sizes["k"])
        return self.case("random", x=table, indices=np.arange(len(table), dtype=np.int32))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        table = pool_weights(self.format, noise, sizes["k"])
        return self.case("", x=table, indices=np.arange(len(table), dtype=np.int32))

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        picks = pick_lines(sizes["table_rows"], len(small.x), turn)
        indices = spread_indices(sizes["rows"], len(picks), turn).astype(np.int32)
        return Pool(
            small, replace(small.having(indices=indices), picks={"table_rows": picks}), {"rows": picks[indices]}
        )

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        table = every_code(self.format, noise)
        yield self.case("", x=table, indices=np.arange(len(table), dtype=np.int32))

    def equivalent(self, case: Case) -> Case:
        return Dequantize(self.format).case(case.name, x=case.x[case["indices"]])

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(self.format.dequantize(case.x[case["indices"]]))

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        op, tables, indices = cls(node.format(0) or F32), node.blocks(0), node.numbers(1, I32)[0]
        return [op.case("", x=tables[i], indices=indices[i]) for i in np.ndindex(indices.shape[:2])]
