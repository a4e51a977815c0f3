"""The ops of state-space and delta-net layers. parity/ops has their bounds."""

import math
from collections.abc import Iterator

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, indices, uniform

TAPS, STATE_SIZE, HEAD_SIZE = 4, 128, 16


def _convolutions(shape: Shape) -> Iterator[Sample]:
    sequences, _, tokens, channels = shape
    weights = Source((1, 1, channels, TAPS), is_dense=True)
    yield Sample((1, sequences, channels, TAPS - 1 + tokens), weights, shape=(1, sequences, tokens, channels))


def _scans(shape: Shape) -> Iterator[Sample]:
    """Mamba 2's, with two heads in each group. The result has the outputs, and then the states."""
    sequences, groups, tokens, _ = shape
    heads = 2 * groups
    x, inputs = (sequences, tokens, heads, HEAD_SIZE), (sequences, tokens, groups, STATE_SIZE)
    yield Sample(
        Source((sequences + 1, heads, HEAD_SIZE, STATE_SIZE), is_dense=True),
        x,
        Source((1, sequences, tokens, heads), is_dense=True),
        Source((1, 1, heads, 1), values=uniform(-2, -0.1), is_dense=True),
        inputs,
        inputs,
        indices((1, 1, 1, sequences), sequences + 1, is_dense=True),
        shape=(1, 1, 1, math.prod(x) + sequences * heads * HEAD_SIZE * STATE_SIZE),
        snapshots=1,
    )


def _delta_nets(shape: Shape) -> Iterator[Sample]:
    """Two value heads share each key head. The result has the outputs, and then the states."""
    sequences, key_heads, tokens, _ = shape
    heads = 2 * key_heads
    keys = Source((sequences, tokens, key_heads, HEAD_SIZE), values=uniform(-0.4, 0.4))
    yield Sample(
        keys,
        keys,
        (sequences, tokens, heads, HEAD_SIZE),
        Source((sequences, tokens, heads, 1), values=uniform(-1, 0), is_dense=True),
        Source((sequences, tokens, heads, 1), values=uniform(0, 1), is_dense=True),
        Source((sequences, heads, HEAD_SIZE, HEAD_SIZE), is_dense=True),
        shape=(1, 1, sequences * (tokens + HEAD_SIZE), heads * HEAD_SIZE),
        snapshots=1,
    )


SSM_CONV = NodeOp("SSM_CONV", None, samples=_convolutions)
SSM_SCAN = NodeOp("SSM_SCAN", None, {"snapshots": int}, _scans)
GATED_DELTA_NET = NodeOp("GATED_DELTA_NET", None, {"snapshots": int}, _delta_nets)
