"""Windows that slide over an image, a volume or a row, for convolutions and pooling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.arrays import Array
from parity.nodes.sample import Shape


@dataclass(frozen=True)
class Sliding:
    """Each field has an entry for each of the last axes of a tensor, in NumPy's order."""

    kernel: Shape
    strides: Shape
    pads: Shape
    dilations: Shape

    @classmethod
    def of(cls, kernel: Shape, params: Mapping[str, int]) -> Self:
        """From parameters such as `stride0` and `pad1`, whose numbers count the axes as ggml does."""

        def each(name: str, default: int) -> Shape:
            return tuple(params.get(f"{name}{dim}", default) for dim in reversed(range(len(kernel))))

        return cls(kernel, each("stride", 1), each("pad", 0), each("dilation", 1))

    def windows(self, array: Array, fill: float = 0) -> Array:
        """[..., *positions] -> [..., *places of the window, values in a window]. The padding holds `fill`."""
        axes = len(self.kernel)
        widths = [(0, 0)] * (array.ndim - axes) + [(pad, pad) for pad in self.pads]
        extents = tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True))
        every = sliding_window_view(np.pad(array, widths, constant_values=fill), extents, tuple(range(-axes, 0)))
        steps = (1,) * (array.ndim - axes) + self.strides + self.dilations
        taken = every[tuple(slice(None, None, step) for step in steps)]
        return taken.reshape(*taken.shape[: array.ndim], -1)

    def patches(self, array: Array, fill: float = 0) -> Array:
        """[batch, channels, *positions] -> [batch, *places of the window, the window in each channel]"""
        windows = np.moveaxis(self.windows(array, fill), 1, -2)
        return windows.reshape(*windows.shape[:-2], -1)


def flat_indices(shape: Shape) -> Array:
    """The windows of this array say where each value of a window came from."""
    return np.arange(math.prod(shape)).reshape(shape)


def by_axis(**values: Sequence[int]) -> dict[str, int]:
    """`stride=(2, 1)` gives the parameters `stride0=2, stride1=1`."""
    return {f"{name}{dim}": value for name, each in values.items() for dim, value in enumerate(each)}


def axis_params(axes: int, *names: str) -> dict[str, type]:
    return {f"{name}{dim}": int for name in names for dim in range(axes)}
