"""The orders of the pinned llama.cpp as GCC 12.2 compiles it.

Which steps fuse is partly the compiler's choice, so another compiler's build may have other orders.
"""

from dataclasses import dataclass, field, replace

from parity.formats import Format
from parity.ops.matmul.orders.order import ByBatchSize, ByChunk, ByPosition, DotOrder, Mins, Order
from parity.ops.matmul.orders.sums import FusedOperand, Sum

Orders = dict[str, DotOrder]

SCALAR_FUSED = Sum(fused=True)
QUADS_OF_32 = (2, 3, 4)  # a 256-bit byte dot: four neighbouring elements a lane
QUADS_OF_16 = (2, 3)  # a 128-bit one
PAIRS_OF_8 = (1, 2)  # NEON's widening multiply, then a pairwise add
RUNS_OF_32 = (5, 6, 7)
RUNS_OF_64 = (6, 7)


def _each(names: str, order: DotOrder) -> Orders:
    return dict.fromkeys(names.split(), order)


def _generic(fused: bool) -> Orders:
    scalar, eight = Sum(fused=fused), Sum(lanes=(0, 1, 2), fused=fused)
    joined = DotOrder(mins=Mins("term", fused="first" if fused else "neither"))
    return {
        "Q4_0": DotOrder(scalar, "(S*dw)*dx"),
        **_each("Q5_0 Q8_0 IQ4_NL MXFP4", DotOrder(scalar)),
        **_each("Q4_1 Q5_1 Q2_K", joined),
        **_each("Q3_K Q6_K", DotOrder(eight)),
        **_each("Q4_K Q5_K", DotOrder(eight, mins=Mins("first", scalar))),
        "IQ4_XS": DotOrder(replace(scalar, step=32), "(dw*dx*scale)*S"),
    }


def _two_at_a_time(names: str, main: Sum, fused_tail: bool) -> Orders:
    return {name: DotOrder(main, tail=_generic(fused_tail)[name]) for name in names.split()}


def _eight_lanes(fused: bool) -> Sum:
    return Sum(QUADS_OF_32, fused=fused, tree="halves")


def _avx_and_later(fused: bool) -> Orders:
    eight = _eight_lanes(fused)
    return {
        **_each("Q5_0 IQ4_XS", DotOrder(eight)),
        **_each("Q4_1 Q5_1", DotOrder(eight, mins=Mins("last"))),
        "Q4_K": DotOrder(eight, mins=Mins("last", replace(eight, lanes=RUNS_OF_64))),
        "Q5_K": DotOrder(eight, mins=Mins("last", Sum(fused=fused))),
        "Q6_K": DotOrder(eight, zero_point_lanes=RUNS_OF_32),
    }


def _avx(fused: bool) -> Orders:
    halves = Sum((*QUADS_OF_16, 6), fused=fused, tree="halves")
    pairs = Sum(QUADS_OF_16, accumulators=2, fused=fused, tree="halves")
    return {
        **_avx_and_later(fused),
        **_two_at_a_time("Q4_0 Q8_0 IQ4_NL MXFP4", pairs, fused),
        "Q2_K": DotOrder(halves, mins=Mins("before", Sum(RUNS_OF_32, fused=fused))),
        "Q3_K": DotOrder(halves),
    }


def _neon(lanes: tuple[int, ...]) -> Orders:
    # GCC keeps the multiply and add of NEON's vmla apart, and fuses scalar code.
    pairs = Sum(lanes, accumulators=2, tree="neighbours")
    tail = _generic(fused=True)
    return {
        **_two_at_a_time("Q4_0 Q5_0 Q8_0", pairs, fused_tail=True),
        **_two_at_a_time("IQ4_NL", Sum(paired="first"), fused_tail=True),
        **_two_at_a_time("MXFP4", Sum(paired="second"), fused_tail=True),
        "Q4_1": DotOrder(pairs, mins=Mins("last", Sum(paired="neither")), tail=tail["Q4_1"]),
        "Q5_1": DotOrder(pairs, mins=Mins("last", Sum(accumulators=2)), tail=tail["Q5_1"]),
        **_each("Q2_K Q4_K", DotOrder(SCALAR_FUSED, mins=Mins("before", SCALAR_FUSED))),
        "Q5_K": DotOrder(mins=Mins("term", fused="first")),
        **_each("Q3_K Q6_K IQ4_XS", DotOrder(SCALAR_FUSED)),
    }


def _tiled(fused: bool, inner: FusedOperand) -> Orders:
    plain = DotOrder(Sum(fused=fused), "(S*dw)*dx")
    return {
        **_each("Q3_K Q6_K IQ4_XS", plain),
        **_each("Q2_K Q4_K Q5_K", replace(plain, mins=Mins("inner", fused=inner))),
    }


def _x86_tinyblas(fused: bool) -> Orders:
    return _each("Q4_0 Q5_0 Q8_0 IQ4_NL", DotOrder(_eight_lanes(fused)))


def _x86_repacked_k(gemm_step: int) -> Order:
    def stepped(step: int | None) -> DotOrder:
        both = Sum(step=step, fused=True)
        return DotOrder(both, mins=Mins("subtracted", both))

    return ByPosition(stepped(gemm_step), stepped(None))


@dataclass(frozen=True)
class Repacked:
    rows: int  # interleaved, so the row count must be a multiple
    order: Order


@dataclass(frozen=True)
class Build:
    vec_dot: Orders
    tinyblas: Orders = field(default_factory=dict)
    tiled: Orders = field(default_factory=dict)
    repack: dict[str, Repacked] = field(default_factory=dict)
    two_rows: Orders = field(default_factory=dict)
    wrong_tails: tuple[str, ...] = ()  # the types whose odd last block the compiler got wrong

    def batch(self, name: str) -> Order | None:
        if name in self.two_rows and self.two_rows[name] != self.vec_dot[name]:
            return ByChunk(self.vec_dot[name], self.two_rows[name])
        for orders, tokens in ((self.tiled, 8), (self.tinyblas, 2)):
            if name in orders and orders[name] != self.vec_dot[name]:
                return ByBatchSize(self.vec_dot[name], orders[name], tokens)
        return self.vec_dot.get(name)


_SSSE3_PAIRS = Sum(QUADS_OF_32, accumulators=2, tree="neighbours")
_AVX2 = _eight_lanes(fused=True)
_HASWELL = Build(
    vec_dot={
        **_avx_and_later(fused=True),
        **_each("Q4_0 Q8_0 Q3_K", DotOrder(_AVX2)),
        **_two_at_a_time("IQ4_NL MXFP4", replace(_AVX2, accumulators=2), fused_tail=True),
        "Q2_K": DotOrder(_AVX2, mins=Mins("before", Sum(RUNS_OF_32, fused=True))),
    },
    tinyblas=_x86_tinyblas(fused=True),
    tiled=_tiled(True, "second"),
    repack={
        **dict.fromkeys(("Q4_0", "IQ4_NL", "MXFP4"), Repacked(8, DotOrder(SCALAR_FUSED))),
        "Q4_K": Repacked(8, _x86_repacked_k(64)),
    },
)
_PLAIN, _FUSED = DotOrder(), DotOrder(SCALAR_FUSED)
_DOTPROD_REPACK = {
    "Q4_0": Repacked(4, _FUSED),
    "Q8_0": Repacked(4, ByPosition(_PLAIN, _FUSED)),
    **dict.fromkeys(("IQ4_NL", "MXFP4"), Repacked(4, _PLAIN)),
    **dict.fromkeys(("Q4_K", "Q5_K"), Repacked(8, DotOrder(Sum(step=64, fused=True), mins=Mins("after")))),
    "Q6_K": Repacked(8, ByPosition(_PLAIN, _FUSED)),
}


def _mins_first(fused: bool) -> DotOrder:
    return DotOrder(Sum(fused=fused), mins=Mins("before", Sum(fused=fused)))


def _i8mm_repacked_k(gemm_fused: bool, gemv_mins_step: int | None) -> Repacked:
    gemv = DotOrder(Sum(step=32, fused=True), mins=Mins("after", Sum(step=gemv_mins_step)))
    return Repacked(8, ByPosition(_mins_first(gemm_fused), gemv))


_I8MM = Build(
    _neon(QUADS_OF_16),
    repack=_DOTPROD_REPACK
    | {
        "Q8_0": Repacked(4, _FUSED),
        "Q4_K": _i8mm_repacked_k(gemm_fused=False, gemv_mins_step=None),
        "Q5_K": _i8mm_repacked_k(gemm_fused=False, gemv_mins_step=64),
        "Q6_K": Repacked(8, _PLAIN),
    },
    two_rows={
        **_each("Q4_0 Q8_0 Q6_K", _PLAIN),
        "Q4_1": DotOrder(mins=Mins("last")),
        "Q4_K": _mins_first(fused=False),
    },
    wrong_tails=("Q5_0",),
)


def _sve(lanes: tuple[int, ...], repack: dict[str, Repacked]) -> Build:
    vector = Sum(lanes, fused=True, tree="neighbours")
    by_sum_of_16 = Sum(tuple(range(4, 4 + len(lanes))), fused=True)
    return replace(
        _I8MM,
        vec_dot={
            **_I8MM.vec_dot,
            **_two_at_a_time("Q4_0 Q8_0", replace(vector, accumulators=2, merge="halves"), fused_tail=True),
            "Q2_K": DotOrder(vector, mins=Mins("before", by_sum_of_16)),
        },
        repack=_I8MM.repack | repack,
        two_rows=_I8MM.two_rows | {"Q4_K": DotOrder(SCALAR_FUSED, mins=Mins("after", SCALAR_FUSED)), "Q6_K": _FUSED},
    )


_SVE_256_REPACK = {
    "Q8_0": Repacked(4, ByPosition(_FUSED, DotOrder(Sum((2,), fused=True)))),
    "MXFP4": Repacked(4, ByPosition(_PLAIN, _FUSED)),
    "Q4_K": _i8mm_repacked_k(gemm_fused=True, gemv_mins_step=None),
    "Q6_K": Repacked(8, ByPosition(_FUSED, _PLAIN)),
}

BUILDS = {
    "x64": Build(_generic(fused=False)),
    "sse42": Build(_generic(fused=False) | _two_at_a_time("Q4_0", _SSSE3_PAIRS, fused_tail=False)),
    "sandybridge": Build(_avx(False), tinyblas=_x86_tinyblas(False), tiled=_tiled(False, "neither")),
    "piledriver": Build(_avx(True), tinyblas=_x86_tinyblas(True), tiled=_tiled(True, "first")),
    "haswell": _HASWELL,
    "zen4": replace(_HASWELL, repack=_HASWELL.repack | {"Q2_K": Repacked(8, _x86_repacked_k(128))}),
    "neon": Build(_neon(PAIRS_OF_8)),
    "neon-dotprod": Build(
        _neon(QUADS_OF_16),
        tinyblas=_each("Q4_0 Q8_0", DotOrder(Sum(QUADS_OF_16, tree="neighbours"))),
        repack=_DOTPROD_REPACK,
    ),
    "neon-i8mm": _I8MM,
    "sve-128": _sve(QUADS_OF_16, {}),
    "sve-256": _sve(QUADS_OF_32, _SVE_256_REPACK),
}
# These differ from their neighbours only for the unquantized types.
BUILDS |= {"ivybridge": BUILDS["sandybridge"], "skylakex": BUILDS["zen4"]}
TWO_ROW_TYPES = frozenset(_I8MM.two_rows)


def matmul_order(build: str, path: str, weights: Format) -> Order | None:
    """The order in which a build of llama.cpp sums on this path. None for a build, path or type with no proved order,
    and where the build does not repack the type."""
    orders, name = BUILDS.get(build, Build({})), weights.name
    if path == "repack":
        return orders.repack[name].order if name in orders.repack else None
    if path == "batch":
        return orders.batch(name)
    return {"vec_dot": orders.vec_dot, "two_rows": orders.two_rows}.get(path, {}).get(name)


def is_miscompiled(build: str, weights: Format, k: int) -> bool:
    """Whether the build is known to be wrong on rows of length `k`. No order gives such a row's bits, since they are
    not its dot product."""
    return weights.name in BUILDS.get(build, Build({})).wrong_tails and k // weights.block_size % 2 == 1


def repack_rows(build: str, weights: Format) -> int:
    """The multiple of rows that the build needs to repack this type; 1 where it has no `repack` order."""
    repacked = BUILDS[build].repack.get(weights.name)
    return repacked.rows if repacked else 1
