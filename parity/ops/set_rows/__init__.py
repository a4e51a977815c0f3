"""The KV store: out[indices[i]] = x[i], rounded to the cache's type. Other rows stay as they were."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Floats
from parity.formats import BF16, F16, F32, I64, Activation, Coded, Format, by_name
from parity.formats.plain import F8_E4M3
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.precision import F16_LARGEST, F16_LEAST_NORMAL, half_toward_zero
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Estimate,
    Graph,
    InLlama,
    Lab,
    Number,
    Pool,
    Sizes,
    TracedNode,
    fitting,
    require,
)
from parity.ops.base.floats import EDGES, both_signs
from parity.ops.base.op import Op
from parity.ops.base.pool import pick_lines, spread_indices
from parity.ops.base.roles import Operand
from parity.ops.quantize import Quantize
from parity.ops.set_rows.blocks import StoredBlocks, as_quantizing, diagnose_blocks, encode, stored
from parity.words import ranges

BLOCK_CACHES = tuple(map(by_name, ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")))
# Ties between halves, the borders of the subnormal ones, and the last value that stays finite.
HALF_EDGES = both_signs(1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-14 - 2.0**-26, 65519.996, 65520)


def _rounding_to_half(lab: Lab) -> Diagnosis | None:
    require(lab.format is F16)
    x, kept = lab.case.x, lab.got[lab.case["indices"]]
    finite, rounded = np.abs(x) < F16_LARGEST, x.astype(np.float16)
    normal = finite & (np.abs(x) >= F16_LEAST_NORMAL)
    if (kept == rounded)[normal].all() and (kept != rounded)[finite].any():
        return Diagnosis("subnormal-scale", "flushes or misrounds subnormal halves")
    if (kept == half_toward_zero(x))[normal].all() and (kept != rounded)[normal].any():
        return Diagnosis("truncation", "cuts values to half precision, where the reference rounds to nearest")
    return None


def _other_rows(lab: Lab) -> Diagnosis | None:
    others = np.setdiff1d(np.flatnonzero(lab.bad.any(axis=1)), lab.case["indices"])
    if lab.bad[lab.case["indices"]].any():
        return None
    detail = f"stores its rows rightly, but also changes {ranges('row', others)} of the cache"
    return Diagnosis("operand", detail, "write only the rows that the indices name")


def _ties(fmt: Format, noise: Noise) -> Floats:
    """Values halfway between two levels. Under the first row's scale of 1 they are exact ties; under the others' they
    land on either side, which tells the ways of scaling apart."""
    if isinstance(fmt, Activation):
        return noise.ties(4, 64, 32)
    assert isinstance(fmt, Coded)
    levels = np.array(fmt.levels, np.float32)
    blocks = ((levels[:-1] + levels[1:]) / 2)[noise.integers(0, len(levels) - 2, 4, 2, 32)]
    blocks[..., :2] = levels[0], levels[-1]
    scales = noise.halves(4, 2, 1) * (1 + noise.floats(4, 2, 1) / 4)
    scales[0] = 1
    return np.asarray(blocks * scales, np.float32).reshape(4, 64)


class SetRows(Op):
    name = "set_rows"
    operands = (
        Operand("x"),
        Operand("indices", ("rows",), I64, by_value="index", points_into="cache_rows"),
        Operand("cache", ("cache_rows", "k"), None, passed=False),
    )
    out = Operand("out", ("cache_rows", "k"), None)
    formats = (F16, F32, BF16, F8_E4M3, *BLOCK_CACHES)

    @property
    def writes_blocks(self) -> bool:  # type: ignore[override]
        return self.format not in (F16, F32)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return StoredBlocks(case) if self.writes_blocks else Estimate(stored(case))

    def canonical(self, case: Case, output: Array) -> Array:
        if not self.writes_blocks:
            return super().canonical(case, output)
        uniform = output.copy()
        uniform[case["indices"]] = as_quantizing(case).canonical(output[case["indices"]])
        return uniform


class SetRowsSignature(CSignature, of=SetRows):
    format_key = "type"
    without_out = None
    updates = "cache"


class SetRowsCases(CaseMaker, of=SetRows):
    largest: ClassVar = {"rows": 262_144, "cache_rows": 262_144, "k": 65_536}
    model_shapes = ((1, 4096, 1024), (512, 4096, 1024))

    def _into_cache(self, noise: Noise, name: str, x: Array, indices: ArrayLike, cache_rows: int) -> Case:
        old = noise.floats(cache_rows, x.shape[1])
        cache = encode(self.op.format, old) if self.op.writes_blocks else old.astype(self.op.out_dtype)
        return self.op.case(name, x=x, indices=np.array(indices, np.int64), cache=cache)

    def cases(self, noise: Noise) -> Iterator[Case]:
        case = partial(self._into_cache, noise)
        yield case("real", real_activations(3, 192), [1, 2, 3], 5)
        if self.op.format in BLOCK_CACHES:
            yield replace(case("scattered", noise.floats(4, 96), [5, 0, 4, 2], 6), probed=True)
            yield case("one-block", noise.floats(3, 32), [3, 0, 1], 4)
            yield case("ties", _ties(self.op.format, noise), [3, 1, 0, 2], 4)
            sizes = np.array([0, 1e-30, 1e-8, 4e-6, 1e-4, 7e-3, 100, 1500], np.float32)
            yield case("tiny-and-large", noise.floats(8, 32) * sizes[:, None], np.arange(8), 8)
            yield case("one-sign", noise.floats(2, 32) + both_signs(3)[:, None], [0, 2], 3)
            peaks = noise.floats(2, 32) / 2
            peaks[:, 3], peaks[:, -2] = (1, -1), (-1, 1)
            yield case("equal-peaks", peaks, [0, 1], 2)
            return
        yield replace(case("scattered", noise.floats(4, 37), [7, 0, 4, 2], 8), probed=True)
        # llama.cpp stores V transposed, as rows of one element.
        yield case("transposed", noise.floats(24, 1), (np.arange(8) * 16 + np.arange(5, 8)[:, None]).ravel(), 128)
        yield case("edges", np.concatenate([EDGES, HALF_EDGES])[None], [1], 2)
        if self.op.format is F8_E4M3:
            levels = F8_E4M3.magnitudes
            yield case("ties", both_signs(*(levels[:-1] + levels[1:]) / 2)[None], [0], 2)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        rows = sizes["rows"]
        indices = np.argsort(noise.floats(rows + 2), kind="stable")[:rows]
        return self._into_cache(noise, "random", noise.floats(rows, sizes["k"]), indices, rows + 2)

    @property
    def cost(self) -> int:
        return max(super().cost, CaseMaker.of(Quantize(self.op.format)).cost) if self.op.writes_blocks else super().cost

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = super().pool(noise, sizes, optional, given)
        return (
            case.having(x=CaseMaker.of(Quantize(self.op.format)).pool(noise, sizes, (), {}).x)
            if self.op.writes_blocks
            else case
        )

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        rows, cache_rows = sizes["rows"], max(sizes["rows"], sizes["cache_rows"])
        picks, indices = pick_lines(rows, small.rows, turn), spread_indices(rows, cache_rows, turn).astype(np.int64)
        kept = np.setdiff1d(np.arange(small.sizes["cache_rows"]), small["indices"])
        old = kept[pick_lines(cache_rows, len(kept))]
        new = old.copy()
        new[indices] = small["indices"][picks]
        large = replace(small.having(indices=indices), picks={"rows": picks, "cache_rows": old})
        return Pool(small, large, {"cache_rows": new}, stored(small))


class SetRowsInLlama(InLlama, of=SetRows):
    nodes = ("SET_ROWS",)

    def ggml_graph(self, case: Case) -> Graph:
        return Graph("ggml_set_rows", "cache", "x", "indices")

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """A trace holds only the rows that were written."""
        (case,) = cases
        updated = case["cache"].copy()
        updated[case["indices"]] = values.reshape(case.rows, -1)
        return [updated]

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        return np.asarray(outputs[0][cases[0]["indices"]])

    def of_node(self, node: TracedNode) -> list[Case]:
        node.refuse(node.out_format not in self.op.formats, f"to {node.out_format}")
        cache, indices = node.scattered()
        op, source = SetRows(node.out_format), node.format(0)
        node.refuse(source not in (F32, F16, BF16), f"on {source}")
        x = (source or F32).dequantize(node.blocks(0))  # ggml widens them too, which is exact
        return [node.by_rows(op, x=x, cache=cache.view(op.out_dtype)).having(indices=indices)]


class SetRowsDiagnostics(Diagnostics, of=SetRows):
    experiments: ClassVar = {
        **fitting.EXPERIMENTS,
        "its rounding to half precision": _rounding_to_half,
        "the rows that it should leave alone": _other_rows,
        "the usual ways to scale, round and pack": diagnose_blocks,
    }

    def explain_sound(self, lab: Lab) -> Diagnosis | None:
        return diagnose_blocks(lab) if self.op.writes_blocks else super().explain_sound(lab)
