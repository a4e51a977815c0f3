"""Norms and sums of each row."""

from parity.nodes.op import NodeOp
from parity.nodes.sample import PROMPT, Sample, Shape
from parity.numeric.bounded import Bounded, either, maximum, rsqrt, with_floor


def rms_norm(x: Bounded, eps: float) -> Bounded:
    return with_floor(x * rsqrt((x * x).mean() + eps))


def layer_norm(x: Bounded, eps: float) -> Bounded:
    mean = x.mean()
    centred = x - mean
    in_two_passes, in_one_pass = (centred * centred).mean(), (x * x).mean() - mean * mean
    return with_floor(centred * rsqrt(either(in_two_passes, in_one_pass) + eps))


def l2_norm(x: Bounded, eps: float) -> Bounded:
    return with_floor(x * rsqrt(maximum((x * x).sum(), eps * eps)))


def _with_eps(shape: Shape) -> list[Sample]:
    """The second eps is large enough to change every value."""
    return [Sample(shape, eps=1e-6), Sample(shape, eps=30.0)]


LARGE_NORMS = Sample(PROMPT, eps=1e-5), Sample((1, 1, 3, 4096), eps=1e-5)
RMS_NORM = NodeOp("RMS_NORM", rms_norm, {"eps": float}, _with_eps, real_sizes=LARGE_NORMS)
NORM = NodeOp("NORM", layer_norm, {"eps": float}, _with_eps, real_sizes=LARGE_NORMS)
L2_NORM = NodeOp("L2_NORM", l2_norm, {"eps": float}, _with_eps)
SUM_ROWS = NodeOp("SUM_ROWS", lambda x: x.sum())
MEAN = NodeOp("MEAN", Bounded.mean)
CUMSUM = NodeOp("CUMSUM", Bounded.cumsum)
