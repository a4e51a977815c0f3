"""How an op describes the nodes on which it is tested."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array
from parity.formats import F32, I32, Format
from parity.inputs.noise import Noise

Number = int | float
Shape = tuple[int, ...]
Values = Callable[[Noise, Shape], Array]


def uniform(low: float, high: float) -> Values:
    # Noise gives floats from -1 to 1.
    return lambda noise, shape: np.float32(low) + (noise.floats(*shape) + 1) * np.float32((high - low) / 2)


ORDINARY = uniform(-2, 2)


@dataclass(frozen=True)
class Source:
    shape: Shape
    format: Format = F32
    values: Values = ORDINARY  # a quantized source gets random blocks instead
    is_dense: bool = False  # llama.cpp never passes a view or another type here, as for a mask or a small weight
    is_weight: bool = False  # a model's matrix, which lies in a buffer for weights and may be repacked there


def indices(shape: Shape, below: int, format: Format = I32, is_dense: bool = False) -> Source:
    """Each row has distinct indices, as far as they fit."""

    def values(noise: Noise, shape: Shape) -> Array:
        shuffled = np.argsort(noise.floats(*shape[:-1], below), axis=-1)
        return shuffled.take(np.arange(shape[-1]), axis=-1, mode="wrap")

    return Source(shape, format, values, is_dense)


class Sample:
    """One node: its sources, each a `Source`, a shape of floats or None, and its parameters by name.

    Give the result's `shape` where the formula cannot find it, and its `format` where that is not the first source's.
    """

    def __init__(
        self,
        *sources: Source | Shape | None,
        shape: Shape | None = None,
        format: Format | None = None,
        **params: Number,
    ) -> None:
        self.sources = tuple(Source(source) if isinstance(source, tuple) else source for source in sources)
        self.shape, self.format, self.params = shape, format, params


def whole_blocks(length: int, format: Format) -> int:
    """The least length from this one on that a row of the type can have."""
    return -(-length // format.block_size) * format.block_size
