"""DeepSeek 4's hyper-connections. A token has several residual streams, which are mixed before and after each layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, uniform
from parity.numeric.bounded import UNDERFLOW, Bounded, concatenate, exp, off_by, sigmoid

STREAMS = 4
MIXES = (2 + STREAMS) * STREAMS  # a token's weights before a layer, after it, and from each stream to each


def hc_comb(mixes: Bounded, scales: Bounded, base: Bounded, eps: float, iterations: int) -> Bounded:
    """For each token, the weights [from, to]: a softmax, whose columns and rows are scaled to a sum of 1 in turns."""
    logits = (mixes * scales[..., 2:3] + base)[..., 2 * STREAMS :].reshape(1, -1, STREAMS, STREAMS)
    powers = exp(logits - logits.max())
    weights, share = powers / powers.sum() + eps, np.zeros(())

    def largest_share(x: Bounded) -> Any:
        return (x.error / (x.value + UNDERFLOW)).max(axis=(2, 3), keepdims=True)

    # Such scaling does not compound relative errors, as a bound taken through each step would. They only add up, and
    # each reaches a weight through its row and its column.
    for _ in range(2 * iterations - 1):
        share = share + largest_share(weights)
        turned = Bounded.exact(weights.value).swapaxes()
        weights = turned / (turned.sum() + eps)
    return off_by(weights.value, 4 * (share + largest_share(weights)) * weights.value + UNDERFLOW).swapaxes()


def _combs(shape: Shape) -> Iterator[Sample]:
    """With a large eps and few iterations each of them shows. The last has logits that overflow a plain exp."""
    for eps, iterations, size, is_dense in ((0.05, 3, 3, False), (1e-6, 20, 3, True), (0.01, 1, 90, True)):
        yield Sample(
            Source((1, 1, shape[2], MIXES), values=uniform(-size, size), is_dense=is_dense),
            Source((1, 1, 1, 3), values=uniform(1, 2), is_dense=True),
            Source((1, 1, 1, MIXES), is_dense=True),
            eps=eps,
            iterations=iterations,
        )


DSV4_HC_COMB = NodeOp("DSV4_HC_COMB", hc_comb, {"eps": float, "iterations": int}, _combs)


def hc_pre(x: Bounded, weights: Bounded, scale: float, gated: int) -> Bounded:
    """The weighted sum of each token's streams. There is a weight for each stream, or a gate for each value."""
    weighted = x * (sigmoid(weights) if gated else weights.reshape(*x.shape[:3], 1))
    return weighted.swapaxes().sum().reshape(1, 1, -1, x.shape[3]) * scale


def _pres(shape: Shape) -> Iterator[Sample]:
    _, streams, tokens, k = shape
    yield Sample((1, tokens, STREAMS, k), (1, 1, tokens, STREAMS), scale=1.0, gated=0)
    x = (1, tokens, streams, k)
    yield Sample(Source(x, is_dense=True), Source(x, values=uniform(-6, 6)), scale=0.3, gated=1)


def _build_pre(ggml: Any, x: int, weights: int, scale: float, gated: int) -> Any:
    return ggml.dsv4_hc_pre_gated(x, weights, scale) if gated else ggml.dsv4_hc_pre(x, weights)


DSV4_HC_PRE = NodeOp("DSV4_HC_PRE", hc_pre, {"scale": float, "gated": int}, _pres, _build_pre)


def hc_post(x: Bounded, residual: Bounded, post: Bounded, comb: Bounded | None = None) -> Bounded:
    """Each stream gets its share of the layer's output, and of every old stream. Without `comb` it keeps its own."""
    output, shares = x.swapaxes(1, 2), post.swapaxes(1, 2)
    if comb is None:
        return shares.swapaxes() * output + residual
    return concatenate([shares, comb], axis=2).swapaxes() @ concatenate([output, residual], axis=2)


def _posts(shape: Shape) -> Iterator[Sample]:
    _, streams, tokens, k = shape
    x = (1, 1, tokens, k)
    yield Sample(x, (1, tokens, STREAMS, k), (1, 1, tokens, STREAMS), (1, tokens, STREAMS, STREAMS))
    post = Source((1, 1, tokens, streams), is_dense=True)
    yield Sample(Source(x, is_dense=True), (1, tokens, streams, k), post, None)


DSV4_HC_POST = NodeOp("DSV4_HC_POST", hc_post, samples=_posts)
