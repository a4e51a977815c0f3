"""The ways to lay out a node's sources. They apply to any op, and none may change its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.formats import Format
from parity.nodes.sample import ROW_MAJOR, Sample, Shape
from parity.trace.graph import Node, Storage, Tensor, window

PERMUTED, TRANSPOSED = (0, 2, 1, 3), (0, 1, 3, 2)
EVERY_GAP = (3, 2, 1)
ROW_GAP = 32  # elements, so that rows stay as aligned as they were


@dataclass(frozen=True)
class Layout:
    source: int = 0  # the source that the next two fields make a view
    gap_axes: tuple[int, ...] = ()  # the view takes only a part of these axes, as Q does of a fused QKV
    order: tuple[int, ...] = ROW_MAJOR  # the view's axes in memory, the outermost first
    in_place: bool = False
    buffer: str | None = None  # the backend's extra buffer type in which the weights lie

    def is_view(self, source: int) -> bool:
        return source == self.source and (bool(self.gap_axes) or self.order != ROW_MAJOR)

    @property
    def parts(self) -> list["Layout"]:
        """Layouts with one gap each, to try where this one cannot be computed."""
        return [replace(self, gap_axes=(axis,)) for axis in self.gap_axes] if len(self.gap_axes) > 1 else []

    def __str__(self) -> str:
        """It counts axes as ggml does, from the innermost."""
        words = []
        if self.gap_axes:
            strides = " ".join(f"nb[{4 - axis}]" for axis in self.gap_axes)
            words.append(f"gaps in {strides} of src{self.source}")
        if self.order != ROW_MAJOR:
            words.append(f"src{self.source} {'permuted' if self.order == PERMUTED else 'transposed'}")
        if self.in_place:
            words.append("in place")
        if self.buffer:
            words.append(f"weights in {self.buffer}")
        return ", ".join(words) or "dense"


DENSE = Layout()


def layouts_of(sample: Sample, buffers: Sequence[str] = ()) -> Iterator[Layout]:
    """Every layout of a sample, on a backend that has these extra buffer types for weights."""
    varied = {index: source for index, source in enumerate(sample.sources) if source and not source.is_dense}
    yield DENSE
    yield Layout(in_place=True)
    if 0 in varied:
        yield Layout(0, EVERY_GAP, in_place=True)  # as a K shift rotates the cache
    for index, source in varied.items():
        yield Layout(index, EVERY_GAP)
        yield Layout(index, order=PERMUTED)
        if source.format.block_size == 1:
            yield Layout(index, order=TRANSPOSED)
    if any(source and source.is_weight for source in sample.sources):
        for buffer in buffers:
            yield Layout(buffer=buffer)
            yield from (Layout(index, EVERY_GAP, buffer=buffer) for index in varied if not varied[index].is_weight)


def laid_out(node: Node, layout: Layout) -> Node:
    """The node with the same values, where one of its dense sources has become the layout's view."""
    if not layout.is_view(layout.source):
        return node
    dense = node.source(layout.source)
    view = _view_of(dense, layout)
    sources = tuple(view if source is dense else source for source in node.sources)
    return replace(node, sources=sources, output=view if node.output is dense else node.output)


def strides_of(shape: Shape, format: Format, order: tuple[int, ...] = ROW_MAJOR) -> tuple[Shape, int]:
    """The strides in bytes of a tensor without gaps, and its size."""
    blocks = (*shape[:3], shape[3] // format.block_size)
    strides, size = [0] * 4, format.block_bytes
    for axis in reversed(order):
        strides[axis] = size
        size *= blocks[axis]
    return tuple(strides), size


def _view_of(dense: Tensor, layout: Layout) -> Tensor:
    """The view lies at the end of each axis that has gaps, so it also has an offset."""
    format, contents = dense.format, dense.storage.data
    assert contents is not None
    gaps = [0] * 4
    for axis in layout.gap_axes:
        gaps[axis] = max(ROW_GAP, format.block_size) if axis == 3 else 1
    whole = tuple(size + gap for size, gap in zip(dense.shape, gaps, strict=True))
    strides, size = strides_of(whole, format, layout.order)
    offset = format.row_bytes(gaps[3]) + gaps[2] * strides[2] + gaps[1] * strides[1]
    # The gaps hold ordinary values, so that what a kernel makes of them shows which ones it read.
    memory = np.resize(contents.reshape(-1, format.block_bytes)[::-1], size)
    view = replace(dense, strides=strides, storage=Storage(0, "input", dense.name, size, memory), offset=offset)
    window(memory, view)[...] = window(contents, dense)
    return view
