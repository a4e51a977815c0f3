"""A layer norm over each group of an image's channels."""

from collections.abc import Iterator

from parity.nodes.op import NodeOp
from parity.nodes.rows import layer_norm
from parity.nodes.sample import Sample, Shape, Source, at_most, uniform
from parity.numeric.bounded import Bounded, concatenate


def group_norm(x: Bounded, groups: int, eps: float) -> Bounded:
    """Where the groups do not divide the channels, the last are smaller or empty."""
    batch, channels, *_ = x.shape
    size = -(-channels // groups)
    parts = [layer_norm(x[:, first : first + size].reshape(batch, -1), eps) for first in range(0, channels, size)]
    return concatenate(parts, axis=1).reshape(*x.shape)


def _samples(shape: Shape) -> Iterator[Sample]:
    """Then groups so small that a wrong count shows, with an eps that changes every value, and a short last group."""
    batch, groups, height, width = at_most(shape, (3, 3, 8, 40))
    yield Sample(Source((batch, 3 * groups + 3, height, width), values=uniform(-1, 3)), groups=groups + 1, eps=1e-6)
    yield Sample(Source((batch, 2 * groups, 2, 3), is_dense=True), groups=groups, eps=3.0)
    yield Sample(Source((batch, 3 * groups + 2, 2, 3), is_dense=True), groups=groups + 1, eps=1e-6)


GROUP_NORM = NodeOp(
    "GROUP_NORM",
    group_norm,
    {"groups": int, "eps": float},
    _samples,
    real_sizes=(Sample((1, 128, 32, 32), groups=32, eps=1e-6),),
)
