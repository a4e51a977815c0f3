"""The ways to lay out a sample's sources. They apply to any op, and none may change its result."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.formats import BF16, F16, F32, Format
from parity.nodes.sample import ROW_MAJOR, Sample


@dataclass(frozen=True)
class Layout:
    name: str  # for people, and the key in the table of what the pin cannot compute
    source: int | None = None  # the source that is a view
    gap_axis: int | None = None  # that view takes only a part of this axis, as one of Q, K and V does of fused QKV
    order: tuple[int, ...] = ROW_MAJOR  # that view's axes in memory, the outermost first
    format: Format | None = None  # the type of the sources that are otherwise F32
    in_place: bool = False


DENSE = Layout("dense")


def layouts_of(sample: Sample) -> Iterator[Layout]:
    """The names count axes as ggml does, from the innermost."""
    yield DENSE
    yield Layout("in place", in_place=True)
    varied = {index: source for index, source in enumerate(sample.sources) if source and not source.is_dense}
    formats = {source.format for source in varied.values()}
    if F32 in formats and all(format.block_size == 1 for format in formats):
        yield from (Layout(f"{format} sources", format=format) for format in (F16, BF16))
    for index, source in varied.items():
        for axis in (3, 2, 1):
            yield Layout(f"gaps in nb[{4 - axis}] of src{index}", index, gap_axis=axis)
        yield Layout(f"src{index} permuted", index, order=(0, 2, 1, 3))
        if source.format.block_size == 1:
            yield Layout(f"src{index} transposed", index, order=(0, 1, 3, 2))
