"""The `vec_dot` orders of F32, F16 and BF16 weights."""

from dataclasses import dataclass, replace

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Format, activations_of
from parity.ops.matmul.orders.order import Order
from parity.ops.matmul.orders.sums import Sum, Tree


@dataclass(frozen=True)
class Partials(Order):
    """Float32 partial sums, which are then added in double."""

    vectors: Sum | None = None  # None: each product is a partial sum of its own
    chunk: int | None = None  # the elements of one partial sum; None for the whole row
    apart: bool = False  # each accumulator is a partial sum

    @property
    def stride(self) -> int:
        """What is left of a row after the main loop is summed as the compiler likes, so K must be a multiple."""
        return self.chunk or (self.vectors.accumulators << len(self.vectors.lanes) if self.vectors else 1)

    def _partials(self, w: Floats, x: Floats) -> Array:
        """[partials, tokens, rows]"""
        if self.vectors is None:
            return np.asarray(w.T[:, None] * x.T[..., None])
        vectors, lanes = self.vectors, 1 << len(self.vectors.lanes)
        steps = (self.chunk or w.shape[1]) // lanes
        left, right = (array.reshape(len(array), -1, steps, lanes).transpose(2, 3, 1, 0) for array in (w, x))
        slots = vectors.run(vectors.terms((left[..., None, :], right[..., None])))
        if self.apart:
            return np.concatenate([vectors.reduce(one) for one in np.split(slots, vectors.accumulators)])
        return vectors.reduce(slots)

    def __call__(self, weights: Format, w: Bytes, x: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            partials = self._partials(weights.dequantize(w), activations_of(weights).dequantize(x))
            # cumsum keeps to the order where sum would not, and the sum starts from +0.
            return np.asarray(np.cumsum(partials, axis=0, dtype=np.float64)[-1] + 0.0, np.float32)


def _four(lanes: int, fused: bool, merge: Tree, tree: Tree) -> Partials:
    return Partials(Sum(tuple(range(lanes.bit_length() - 1)), accumulators=4, fused=fused, merge=merge, tree=tree))


def _avx(fused: bool, f16c: bool = True) -> dict[str, Partials]:
    f32 = _four(8, fused, "halves", "halves-then-neighbours")
    f16 = _four(8, fused, "neighbours", "halves") if f16c else replace(f32, chunk=64)
    # A product of two BF16 values is exact, so fusing it changes nothing.
    return {"F32": f32, "F16": f16, "BF16": _four(8, False, "halves", "halves")}


def _sve(lane_bits: tuple[int, ...]) -> dict[str, Partials]:
    f32 = Partials(Sum(lane_bits, accumulators=8, fused=True, merge="neighbours", tree="neighbours"))
    return {"F32": f32, "F16": replace(f32, chunk=64), "BF16": Partials()}


_NEON_F32 = _four(4, True, "halves", "neighbours")
_NEON = {"F32": _NEON_F32, "F16": replace(_NEON_F32, chunk=64), "BF16": Partials()}
_AVX512 = {"F32": _four(16, True, "halves", "halves"), "F16": _four(16, True, "neighbours", "halves")}
_ORDERS = {
    "x64": dict.fromkeys(("F32", "F16", "BF16"), Partials()),
    "sse42": _avx(fused=False, f16c=False) | {"BF16": Partials()},  # eight sums of 4 lanes are four of 8
    "sandybridge": _avx(fused=False, f16c=False),
    "ivybridge": _avx(fused=False),
    **dict.fromkeys(("piledriver", "haswell"), _avx(fused=True)),
    "skylakex": _AVX512 | {"BF16": Partials(Sum((0, 1, 2, 3), accumulators=2, tree="halves"), apart=True)},
    "zen4": _AVX512,
    **dict.fromkeys(("neon", "neon-dotprod", "neon-i8mm"), _NEON),
    "sve-128": _sve((0, 1)),
    "sve-256": _sve((0, 1, 2)),
}


def unquantized_order(build: str, path: str, weights: Format, k: int) -> Order | None:
    """The order in which a build sums float weights in rows of length `k`, or None where none is proved."""
    order = _ORDERS.get(build, {}).get(weights.name)
    return order if order and path == "vec_dot" and k % order.stride == 0 else None
