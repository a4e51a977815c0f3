"""Sines and cosines, and the ops that make position embeddings from them."""

import math
from collections.abc import Iterator

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, magnitudes, mixed, uniform
from parity.numeric.bounded import Bounded, bounded, concatenate, cos, exp, sin, without_cheap_methods


def _angles(shape: Shape) -> Iterator[Sample]:
    yield Sample(Source(shape, values=mixed(uniform(-7, 7), magnitudes(-20, 10))))


SIN = NodeOp("SIN", sin, samples=_angles)
COS = NodeOp("COS", cos, samples=_angles)


def arange(start: float, stop: float, step: float) -> Bounded:
    count = math.ceil(np.float32(stop - start) / np.float32(step))  # ggml counts in float32
    return (bounded(np.arange(count)) * step + start).reshape(1, 1, 1, -1)


def _ranges(shape: Shape) -> Iterator[Sample]:
    """The first ends on a step, and the second between two."""
    yield Sample(start=0.0, stop=float(shape[3]), step=1.0)
    yield Sample(start=-2.5, stop=0.3 * shape[3] + 0.1, step=0.3)


ARANGE = NodeOp("ARANGE", arange, dict.fromkeys(("start", "stop", "step"), float), _ranges)


def timestep_embedding(timesteps: Bounded, dim: int, max_period: int) -> Bounded:
    """Each row has the cosines, then the sines, and a zero if its length is odd."""
    half = dim // 2
    frequencies = without_cheap_methods(exp(bounded(-math.log(max_period)) * np.arange(half) / half))
    angles = timesteps.swapaxes() * frequencies
    return concatenate([cos(angles), sin(angles), bounded(np.zeros((*angles.shape[:3], dim % 2)))], axis=3)


def _timesteps(shape: Shape) -> Iterator[Sample]:
    *_, rows, k = shape
    for dim, max_period, latest in ((2 * k, 10000, 1000), (2 * k + 1, 50, 5)):
        yield Sample(Source((1, 1, 1, rows), values=uniform(0, latest), is_dense=True), dim=dim, max_period=max_period)


TIMESTEP_EMBEDDING = NodeOp("TIMESTEP_EMBEDDING", timestep_embedding, {"dim": int, "max_period": int}, _timesteps)
