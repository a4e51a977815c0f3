"""The ops whose nodes say all but how a C kernel takes their sources."""

from typing import ClassVar

from parity.formats import F16, I32
from parity.nodes import hyper_connections, piecewise, pooling, pooling_2d, rows, sparse_attention, totals, unary
from parity.nodes.hyper_connections import MIXES, STREAMS
from parity.ops.base import Operand, Setting, Size
from parity.ops.base.node_kernel import Elementwise, NodeKernel, NodeUse


class Abs(Elementwise):
    name, node = "abs", NodeUse(piecewise.ABS)


class Sgn(Elementwise):
    name, node = "sgn", NodeUse(piecewise.SGN)


class UnitStep(Elementwise):
    name, node = "unit_step", NodeUse(piecewise.STEP)


class Ceil(Elementwise):
    name, node = "ceil", NodeUse(piecewise.CEIL)


class Round(Elementwise):
    name, node = "round", NodeUse(piecewise.ROUND)


class Log(Elementwise):
    name, node = "log", NodeUse(unary.LOG, libm=("logf",))


class Mean(NodeKernel):
    name, node = "mean", NodeUse(rows.MEAN)
    out = Operand("out", ("rows",))


class Argmax(NodeKernel):
    name, node = "argmax", NodeUse(totals.ARGMAX)
    out = Operand("out", ("rows",), I32)


POOL_MODE = Setting(
    pooling.MAX,
    usual=(pooling.MAX, pooling.AVERAGE),
    names={"max": pooling.MAX, "average": pooling.AVERAGE},
    meanings={pooling.MAX: "takes the maximum", pooling.AVERAGE: "takes the average"},
)


class Pool1d(NodeKernel):
    name, node = "pool_1d", NodeUse(pooling.POOL_1D)
    out = Operand("out", ("rows", "windows"))
    settings: ClassVar = {"mode": POOL_MODE, "kernel": Setting(2), "stride": Setting(2), "padding": Setting(0)}


class Pool2d(NodeKernel):
    name, node = "pool_2d", NodeUse(pooling_2d.POOL_2D)
    axes = ("planes",)
    operands = (Operand("x", ("planes", "height", "k")),)
    out = Operand("out", ("planes", "windows_down", "windows"))
    sizes: ClassVar = {"height": Size()}
    largest: ClassVar = {"planes": 64, "height": 64, "k": 256}
    settings: ClassVar = {
        "mode": POOL_MODE,
        **dict.fromkeys(("kernel0", "kernel1", "stride0", "stride1"), Setting(2)),
        **dict.fromkeys(("pad0", "pad1"), Setting(0)),
    }


class OnStreams(NodeKernel):
    """An op of hyper-connections, in which each row is a token with several residual streams."""

    sizes: ClassVar = {"streams": Size()}
    largest: ClassVar = {"rows": 512, "streams": 8, "k": 8192}


EACH_STREAM, EACH_VALUE = ("rows", "streams"), ("rows", "streams", "k")


class HcPre(OnStreams):
    name, node = "hc_pre", NodeUse(hyper_connections.DSV4_HC_PRE, {"gated": 0, "scale": 1.0})
    operands = (Operand("x", EACH_VALUE), Operand("weights", EACH_STREAM))


class HcPreGated(OnStreams):
    name, node = "hc_pre_gated", NodeUse(hyper_connections.DSV4_HC_PRE, {"gated": 1}, libm=("expf",))
    operands = (Operand("x", EACH_VALUE), Operand("gate", EACH_VALUE))
    settings: ClassVar = {"scale": Setting(1.0, usual=(1,))}


class HcAdd(OnStreams):
    name, node = "hc_add", NodeUse(hyper_connections.DSV4_HC_POST)
    operands: ClassVar[tuple[Operand, ...]] = (
        Operand("x"),
        Operand("residual", EACH_VALUE),
        Operand("post", EACH_STREAM),
    )
    out = Operand("out", EACH_VALUE)


class HcPost(HcAdd):
    name = "hc_post"
    operands = (*HcAdd.operands, Operand("comb", ("rows", "from_streams", "streams")))
    lengths: ClassVar = {"from_streams": "streams"}


class HcComb(NodeKernel):
    name, node = "hc_comb", NodeUse(hyper_connections.DSV4_HC_COMB, libm=("expf",))
    operands = (Operand("x"), Operand("scales", ("stages",)), Operand("base", ("k",)))
    out = Operand("out", ("rows", "pairs"))
    largest: ClassVar = {"rows": 4096, "k": MIXES}
    lengths: ClassVar = {"k": MIXES, "stages": 3, "pairs": STREAMS * STREAMS}
    settings: ClassVar = {"eps": Setting(1e-6, usual=(0,)), "iterations": Setting(20, usual=(1, 20))}


class LightningIndexer(NodeKernel):
    name = "lightning_indexer"
    node = NodeUse(sparse_attention.LIGHTNING_INDEXER, axes={"k_cache": (None, "keys", None, "k")})
    axes = ("tokens",)
    operands = (
        Operand("x", ("tokens", "heads", "k")),
        Operand("k_cache", ("keys", "k")),
        Operand("weights", ("tokens", "heads")),
        Operand("mask", ("tokens", "keys"), F16),
    )
    out = Operand("out", ("tokens", "keys"))
    sizes: ClassVar = {"heads": Size(), "keys": Size()}
    largest: ClassVar = {"tokens": 512, "heads": 128, "keys": 4096, "k": 256}
