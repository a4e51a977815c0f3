"""RWKV and gated linear attention. Each head has a square state, which every token decays, adds to and reads.

The sources hold the tokens of one sequence after another. A result has each token's output, and then the last states.
"""

from collections.abc import Callable, Iterator
from functools import partial

from parity.nodes.op import NodeOp
from parity.nodes.sample import ORDINARY, Sample, Shape, Source, Values, at_most, uniform
from parity.numeric.bounded import Bounded, concatenate

HEAD_SIZE = 64  # that of every model. GPUs also have kernels for twice as much
DECAYS, SMALL = uniform(0.3, 1), uniform(-0.15, 0.15)
Step = Callable[..., tuple[Bounded, Bounded]]  # from the state and a token's rows to its output and the next state


def _scan(step: Step, state: Bounded, *inputs: Bounded) -> Bounded:
    """`step` gets a state of [sequences, heads, size, size], and each input as [sequences, heads, 1, size]."""
    sequences, (heads, size) = state.shape[2], inputs[0].shape[2:]
    state = state.reshape(sequences, heads, size, size)
    by_token = [rows.reshape(sequences, -1, heads, 1, size) for rows in inputs]
    outputs = []
    for token in range(by_token[0].shape[1]):
        output, state = step(state, *(rows[:, token] for rows in by_token))
        outputs.append(output.reshape(sequences, 1, -1))
    return concatenate([part.reshape(1, 1, -1, heads * size) for part in (concatenate(outputs, 1), state)], axis=2)


def rwkv_wkv6(k: Bounded, v: Bounded, r: Bounded, first: Bounded, decay: Bounded, state: Bounded) -> Bounded:
    """A token reads the state before it, and its own key with the weight `first`."""
    first = first.reshape(k.shape[2], 1, k.shape[3])

    def step(state: Bounded, k: Bounded, v: Bounded, r: Bounded, decay: Bounded) -> tuple[Bounded, Bounded]:
        return r @ state + (r * first * k).sum() * v, state * decay.swapaxes() + k.swapaxes() * v

    return _scan(step, state, k, v, r, decay)


def gated_linear_attn(k: Bounded, v: Bounded, q: Bounded, gate: Bounded, state: Bounded, scale: float) -> Bounded:
    def step(state: Bounded, k: Bounded, v: Bounded, q: Bounded, gate: Bounded) -> tuple[Bounded, Bounded]:
        state = state * gate.swapaxes() + k.swapaxes() * v
        return (q * scale) @ state, state

    return _scan(step, state, k, v, q, gate)


def rwkv_wkv7(r: Bounded, w: Bounded, k: Bounded, v: Bounded, a: Bounded, b: Bounded, state: Bounded) -> Bounded:
    def step(state: Bounded, *rows: Bounded) -> tuple[Bounded, Bounded]:
        r, w, k, v, a, b = rows
        # Models use a and b to remove a part of the state, which does not enlarge its earlier errors. A bound that
        # took their worst case would double with each token.
        removed = Bounded.exact(state.value) @ a.swapaxes()
        state = state * w + v.swapaxes() * k + removed * b
        return r @ state.swapaxes(), state

    return _scan(step, state, r, w, k, v, a, b)


def _sources(sequences: int, heads: int, tokens: int, size: int, *inputs: Values) -> list[Source]:
    """An input for each kind of values, and then the state. ggml takes no views."""
    rows = [Source((1, sequences * tokens, heads, size), values=values, is_dense=True) for values in inputs]
    return [*rows, Source((1, 1, sequences, heads * size * size), is_dense=True)]


def _wkv6(sequences: int, heads: int, tokens: int, size: int) -> Sample:
    k, v, r, decay, state = _sources(sequences, heads, tokens, size, ORDINARY, ORDINARY, ORDINARY, DECAYS)
    return Sample(k, v, r, Source((1, 1, heads, size), is_dense=True), decay, state)


def _gla(*sizes: int) -> Sample:
    sequences, heads, tokens, size = sizes
    return Sample(*_sources(sequences, heads, tokens, size, ORDINARY, ORDINARY, ORDINARY, DECAYS), scale=0.3)


def _wkv7(sequences: int, heads: int, tokens: int, size: int) -> Sample:
    return Sample(*_sources(sequences, heads, tokens, size, ORDINARY, DECAYS, ORDINARY, ORDINARY, SMALL, SMALL))


def _samples(sample: Callable[..., Sample], other_size: int, shape: Shape) -> Iterator[Sample]:
    """A prompt, and then a short one with another head size."""
    sequences, heads, tokens, _ = at_most(shape, (3, 3, 6, 1))
    yield sample(sequences, heads + 1, tokens, HEAD_SIZE)
    yield sample(min(sequences, 2), heads, min(tokens, 2), other_size)


def _op(
    name: str, formula: Callable[..., Bounded], sample: Callable[..., Sample], other_size: int, **params: type
) -> NodeOp:
    real_sizes = sample(1, 12, 24, HEAD_SIZE), sample(2, 32, 1, HEAD_SIZE), sample(1, 2, 3, 2 * HEAD_SIZE)
    return NodeOp(name, formula, params, partial(_samples, sample, other_size), real_sizes=real_sizes)


# A head of 21 values ends within a vector. The CPU's RWKV_WKV7 would read past its end.
RWKV_WKV6 = _op("RWKV_WKV6", rwkv_wkv6, _wkv6, other_size=21)
GATED_LINEAR_ATTN = _op("GATED_LINEAR_ATTN", gated_linear_attn, _gla, other_size=21, scale=float)
RWKV_WKV7 = _op("RWKV_WKV7", rwkv_wkv7, _wkv7, other_size=2 * HEAD_SIZE)
