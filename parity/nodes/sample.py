"""How an op describes the nodes on which it is tested."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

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


def integers(low: int, high: int, step: float = 1) -> Values:
    """Whole numbers from `low` to `high`, both included, times `step`."""
    return lambda noise, shape: noise.integers(low, high, *shape) * step


def magnitudes(low: int, high: int) -> Values:
    """Both signs, and every size from 2^low to 2^high."""

    def values(noise: Noise, shape: Shape) -> Array:
        mantissas = uniform(1, 2)(noise, shape) * noise.signs(*shape)
        return np.asarray(np.ldexp(mantissas, noise.integers(low, high - 1, *shape)))

    return values


def constant(*row: float) -> Values:
    """These values in turn."""
    return lambda _, shape: np.resize(row, shape)


def mixed(*kinds: Values) -> Values:
    """Each value is of one of the kinds, at random."""
    return lambda noise, shape: noise.integers(0, len(kinds) - 1, *shape).choose([kind(noise, shape) for kind in kinds])


ORDINARY = uniform(-2, 2)
PROMPT = (1, 1, 512, 1024)  # the hidden state of a whole batch
ROW_MAJOR, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)  # orders of the axes in memory, the outermost first


@dataclass(frozen=True)
class Source:
    shape: Shape
    format: Format = F32
    values: Values = ORDINARY  # a quantized source gets random blocks instead
    is_dense: bool = False  # llama.cpp never passes a view or another type here, as for a mask or a small weight
    is_weight: bool = False  # a model's matrix, which lies in a buffer for weights and may be repacked there
    order: tuple[int, ...] = ROW_MAJOR  # of a dense source's axes in memory


def indices(shape: Shape, below: int, format: Format = I32, is_dense: bool = False) -> Source:
    """Each row has distinct indices, as far as they fit."""

    def values(noise: Noise, shape: Shape) -> Array:
        shuffled = np.argsort(noise.floats(*shape[:-1], below), axis=-1)
        return shuffled.take(np.arange(shape[-1]), axis=-1, mode="wrap")

    return Source(shape, format, values, is_dense)


class Sample:
    """One node: its sources, each a `Source`, a shape of floats or None, and its parameters by name.

    Give the result's `shape` where the formula cannot find it, and its `format` where that is not the first source's.
    For an op that updates several sources, `result_in=2` judges what it writes into source 2.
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
        self.first_major_version = 0

    def since_ggml(self, major_version: int) -> Self:
        """Marks a node that older versions of ggml accept, although they have no code for it. They skip it."""
        self.first_major_version = major_version
        return self


def at_most(shape: Shape, limits: Shape) -> Shape:
    """The shape with each axis cut to its limit, for an op whose work grows faster than its sources."""
    return tuple(map(min, shape, limits))


def whole_blocks(length: int, format: Format) -> int:
    """The least length from this one on that a row of the type can have."""
    return -(-length // format.block_size) * format.block_size
