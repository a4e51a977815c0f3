"""The ops of state-space and delta-net layers. parity/ops has their bounds."""

import math
from collections.abc import Iterator

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most, indices, uniform
from parity.nodes.windows import Sliding
from parity.numeric.bounded import Bounded

HEAD_SIZE = 16
MOST_WORK = (3, 2, 67, 256)


def ssm_conv(x: Bounded, weights: Bounded) -> Bounded:
    """For the nodes that no C kernel takes, which have one tap and so no state."""
    windows = x.rearranged(Sliding.of(weights.shape[3:], {}).windows)
    return (windows @ weights[..., None])[..., 0].swapaxes()


def _convolution(sequences: int, tokens: int, channels: int, taps: int) -> Sample:
    weights = Source((1, 1, channels, taps), is_dense=True)
    return Sample((1, sequences, channels, taps - 1 + tokens), weights, shape=(1, sequences, tokens, channels))


def _convolutions(shape: Shape) -> Iterator[Sample]:
    sequences, _, tokens, channels = shape
    return (_convolution(sequences, tokens, channels, taps) for taps in (4, 3, 1))


def _scan(x: Shape, groups: int, state_size: int, decays: int = 1, snapshots: int = 1) -> Sample:
    """The result has the outputs, and then the states after each of the last `snapshots` tokens."""
    sequences, tokens, heads, head_size = x
    inputs = (sequences, tokens, groups, state_size)
    return Sample(
        Source((sequences + 1, heads, head_size, state_size), is_dense=True),
        x,
        Source((1, sequences, tokens, heads), is_dense=True),
        Source((1, 1, heads, decays), values=uniform(-2, -0.1), is_dense=True),
        inputs,
        inputs,
        indices((1, 1, 1, sequences), sequences + 1, is_dense=True),
        shape=(1, 1, 1, math.prod(x) + snapshots * sequences * heads * head_size * state_size),
        snapshots=snapshots,
    )


def _scans(shape: Shape) -> Iterator[Sample]:
    """Mamba 2's, with two heads in each group, and Mamba's, with a decay for each element of the state."""
    sequences, groups, tokens, k = at_most(shape, MOST_WORK)
    yield _scan((sequences, tokens, 2 * groups, HEAD_SIZE), groups, 128)
    yield _scan((sequences, tokens, 3 * groups, 5), groups, k, snapshots=min(tokens, 3))
    yield _scan((sequences, tokens, 128, 1), 1, 16, decays=16)


def _delta_net(
    x: Shape, key_heads: int, gates: int = 1, snapshots: int = 1, key_sequences: int | None = None
) -> Sample:
    """The result has the outputs, and then the states after each of the last `snapshots` tokens."""
    sequences, tokens, heads, head_size = x
    largest = 1.6 / math.sqrt(head_size)  # keys have about unit length
    keys = Source((key_sequences or sequences, tokens, key_heads, head_size), values=uniform(-largest, largest))
    return Sample(
        keys,
        keys,
        x,
        Source((sequences, tokens, heads, gates), values=uniform(-1, 0), is_dense=True),
        Source((sequences, tokens, heads, 1), values=uniform(0, 1), is_dense=True),
        Source((sequences, heads, head_size, head_size), is_dense=True),
        shape=(1, 1, sequences * (tokens + snapshots * head_size), heads * head_size),
        snapshots=snapshots,
    )


def _delta_nets(shape: Shape) -> Iterator[Sample]:
    """Two value heads share each key head. Then there is a gate for each element, and two sequences share the keys."""
    sequences, key_heads, tokens, _ = at_most(shape, MOST_WORK)
    yield _delta_net((sequences, tokens, 2 * key_heads, HEAD_SIZE), key_heads)
    x = (2 * sequences, tokens, key_heads, HEAD_SIZE)
    yield _delta_net(x, key_heads, gates=HEAD_SIZE, snapshots=min(tokens, 3), key_sequences=sequences)


SSM_CONV = NodeOp("SSM_CONV", ssm_conv, samples=_convolutions, real_sizes=[_convolution(1, 512, 1024, 4)])
SSM_SCAN = NodeOp("SSM_SCAN", None, {"snapshots": int}, _scans, real_sizes=[_scan((1, 512, 2, 64), 1, 128)])
GATED_DELTA_NET = NodeOp(
    "GATED_DELTA_NET",
    None,
    {"snapshots": int},
    _delta_nets,
    real_sizes=[_delta_net((1, 512, 2, 64), 1), _delta_net((1, 3, 32, 128), 16)],
)
