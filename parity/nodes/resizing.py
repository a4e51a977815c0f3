"""UPSCALE, which resizes a tensor in either direction. Only the last two axes are interpolated."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most
from parity.numeric.bounded import ULP, Bounded, either, off_by

NEAREST, BILINEAR, BICUBIC = range(3)  # enum ggml_scale_mode
ALIGN_CORNERS, ANTIALIAS = 1 << 8, 1 << 9
CUBIC_SLOPE = -0.75  # at a distance of 1, as in PyTorch


def _ratio(old: int, new: int, aligns_corners: bool) -> tuple[int, int]:
    return (old - 1, new - 1) if aligns_corners and min(old, new) > 1 else (old, new)


def _nearest(x: Bounded, shape: Shape, aligns_corners: bool) -> Bounded:
    """ggml divides by a float32 ratio, so an index that should be whole may fall just short."""
    exactly, in_float32 = [], []
    for axis, size in enumerate(shape):
        old, new = _ratio(x.shape[axis], size, aligns_corners and axis >= 2)
        exactly.append(np.arange(size) * old // new)
        in_float32.append((np.arange(size, dtype=np.float32) / np.float32(new / old)).astype(int))
    return either(x[np.ix_(*in_float32)], x[np.ix_(*exactly)])


def _cubic(distances: Array) -> Array:
    near: Array = ((CUBIC_SLOPE + 2) * distances - (CUBIC_SLOPE + 3)) * distances**2 + 1
    far: Array = CUBIC_SLOPE * (distances - 1) * np.minimum(distances - 2, 0) ** 2
    return np.where(distances < 1, near, far)


def _interpolated(x: Bounded, size: int, mode: int) -> Bounded:
    """Resizes the last axis."""
    length, is_cubic = x.shape[3], mode & 0xFF == BICUBIC
    old, new = _ratio(length, size, bool(mode & ALIGN_CORNERS))
    centre = 0 if mode & ALIGN_CORNERS else 0.5
    positions = (np.arange(size) + centre) * old / new - centre
    # The edge's value goes on beyond it. Antialiasing stops there, and widens its triangle for a smaller result.
    taps, width = (np.arange(length), max(old / new, 1)) if mode & ANTIALIAS else (np.arange(-2, length + 2), 1)
    distances = np.abs(taps[:, None] - positions) / width
    weights = _cubic(distances) if is_cubic else np.maximum(1 - distances, 0)
    # A position is rounded a few times, and so is each term of the cubic.
    errors = (distances < (2.01 if is_cubic else 1.01)) * (8 * np.abs(positions) + 48) * ULP
    totals = weights.sum(axis=0)
    return x[..., taps.clip(0, length - 1)] @ off_by(weights / totals, errors / totals)


def upscale(x: Bounded, mode: int, shape: Shape) -> Bounded:
    if mode & 0xFF == NEAREST:
        return _nearest(x, shape, bool(mode & ALIGN_CORNERS))
    planes = _nearest(x, (*shape[:2], *x.shape[2:]), aligns_corners=False)
    return _interpolated(_interpolated(planes, shape[3], mode).swapaxes(), shape[2], mode).swapaxes()


def _resizings(shape: Shape) -> Iterator[Sample]:
    """In each mode, one axis grows while the other shrinks, and then the reverse. Last, axes of one value."""
    batch, channels, height, width = at_most(shape, (2, 3, 9, 14))
    x = (batch, channels, height + 2, width + 3)
    wider, taller = (
        (2 * batch, 3 * channels, height // 2 + 2, 2 * width + 9),
        (batch, channels, 3 * x[2], width // 3 + 2),
    )
    for mode in (NEAREST, BILINEAR, BILINEAR | ANTIALIAS, BICUBIC):
        yield Sample(x, shape=wider, mode=mode)
        yield Sample(Source(x, is_dense=True), shape=taller, mode=mode)
    for mode in (BILINEAR, BICUBIC):
        yield Sample(Source(x, is_dense=True), shape=wider, mode=mode | ALIGN_CORNERS)
    for old, new in (((1, 2), (3, 5)), ((2, 1), (5, 3)), ((3, 4), (1, 2)), ((4, 3), (2, 1))):
        yield Sample(
            Source((1, channels, *old), is_dense=True), shape=(1, channels, *new), mode=BILINEAR | ALIGN_CORNERS
        )


UPSCALE = NodeOp(
    "UPSCALE",
    upscale,
    params={"mode": int},
    samples=_resizings,
    builder=lambda ggml, x, shape, mode: ggml.interpolate(x, *reversed(shape), mode),
)
