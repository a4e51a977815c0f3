"""The KV store: out[indices[i]] = x[i], rounded to the cache's type. Other rows stay as they were."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Floats
from parity.formats import F16, F32, I64, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Arithmetic, Case, Diagnosis, Estimate, Graph, Lab, Pool, TracedNode, fitting, require
from parity.ops.base.floats import EDGES, both_signs, half_toward_zero
from parity.ops.base.op import Op, Operand, Spelling
from parity.ops.base.pool import pick_lines, spread_indices

# Ties between halves, the borders of the subnormal ones, and the last value that stays finite.
HALF_EDGES = both_signs(1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-14 - 2.0**-26, 65519.996, 65520)


def _rounding_to_half(lab: Lab) -> Diagnosis | None:
    require(lab.format is F16)
    x, stored = lab.case.x, lab.got[lab.case["indices"]]
    finite, rounded = np.abs(x) < 65504, x.astype(np.float16)
    normal = finite & (np.abs(x) >= 2.0**-14)
    if (stored == rounded)[normal].all() and (stored != rounded)[finite].any():
        return Diagnosis("subnormal-scale", "flushes or misrounds subnormal halves")
    if (stored == half_toward_zero(x))[normal].all() and (stored != rounded)[normal].any():
        return Diagnosis("truncation", "cuts values to half precision, where the reference rounds to nearest")
    return None


def _stored(case: Case) -> Array:
    cache = case["cache"].copy()
    cache[case["indices"]] = case.x
    return cache


class SetRows(Op):
    name = "set_rows"
    operands = (
        Operand("x"),
        Operand("indices", ("rows",), I64, by_value="index", points_into="cache_rows", aliases="idx|ids?|index|token"),
        Operand("cache", ("cache_rows", "k"), None, passed=False),
    )
    out = Operand("out", ("cache_rows", "k"), None)
    formats, format_key = (F16, F32), "type"
    without_out, updates = None, "cache"
    largest: ClassVar = {"rows": 262_144, "cache_rows": 262_144, "k": 65_536}
    model_shapes = ((1, 4096, 1024), (512, 4096, 1024))
    nodes = ("SET_ROWS",)
    spellings = (Spelling(name, "set_rows?", "x, indices, out, rows, k", precedence=1),)
    experiments: ClassVar = {**fitting.EXPERIMENTS, "its rounding to half precision": _rounding_to_half}

    def _into_cache(self, noise: Noise, name: str, x: Floats, indices: ArrayLike, cache_rows: int) -> Case:
        cache = noise.floats(cache_rows, x.shape[1]).astype(self.out_dtype)
        return self.case(name, x=x, indices=np.array(indices, np.int64), cache=cache)

    def cases(self, noise: Noise) -> Iterator[Case]:
        case = partial(self._into_cache, noise)
        yield case("real", real_activations(3, 192), [1, 2, 3], 5)
        yield replace(case("scattered", noise.floats(4, 37), [7, 0, 4, 2], 8), probed=True)
        # llama.cpp stores V transposed, as rows of one element.
        yield case("transposed", noise.floats(24, 1), (np.arange(8) * 16 + np.arange(5, 8)[:, None]).ravel(), 128)
        yield case("edges", np.concatenate([EDGES, HALF_EDGES])[None], [1], 2)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        rows = sizes["rows"]
        indices = np.argsort(noise.floats(rows + 2), kind="stable")[:rows]
        return self._into_cache(noise, "random", noise.floats(rows, sizes["k"]), indices, rows + 2)

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        rows, cache_rows = sizes["rows"], max(sizes["rows"], sizes["cache_rows"])
        picks, indices = pick_lines(rows, small.rows, turn), spread_indices(rows, cache_rows, turn).astype(np.int64)
        kept = np.setdiff1d(np.arange(small.sizes["cache_rows"]), small["indices"])
        old = kept[pick_lines(cache_rows, len(kept))]
        new = old.copy()
        new[indices] = small["indices"][picks]
        large = replace(small.having(indices=indices), picks={"rows": picks, "cache_rows": old})
        return Pool(small, large, {"cache_rows": new}, _stored(small))

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(_stored(case))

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

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        node.refuse(node.out_format not in cls.formats, f"to {node.out_format}")
        cache, indices = node.scattered()
        return [node.by_rows(cls(node.out_format), x=node.numbers(0), cache=cache).having(indices=indices)]
