"""Which nodes of an op are run: its samples at a few shapes, in other types, in each layout and on several threads."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from parity.formats import BF16, F16, F32, Format
from parity.nodes.op import NodeOp
from parity.nodes.sample import ROW_MAJOR, Sample, Shape
from parity.samples.layouts import DENSE, Layout, layouts_of

# Each axis has another length, so that a kernel cannot mistake one for another unseen. Rows end within a vector.
SMALL = (2, 3, 5, 37)
MANY_ROWS = (2, 3, 67, 110)  # enough tokens for the tiled kernels
WHOLE_VECTORS = (3, 2, 2, 256)
ONE_TOKEN = (1, 2, 1, 96)
REAL_SIZES = None  # in place of a shape
# The samples and layouts of a shape take these thread counts by turns. WHOLE_VECTORS has fewer rows than threads.
THREADS: dict[Shape | None, tuple[int, ...]] = {
    SMALL: (1,),
    MANY_ROWS: (3, 7, 2),
    WHOLE_VECTORS: (16, 4),
    ONE_TOKEN: (2, 5),
    REAL_SIZES: (4, 16, 3),
}


@dataclass(frozen=True)
class Inputs:
    """One sample of an op, at one shape and with one choice of types. Its values are the same in every layout."""

    op: NodeOp
    shape: Shape | None
    number: int  # among the op's samples
    narrowed: tuple[int, ...] = ()  # the sources that have `format` in place of F32
    format: Format = F32

    @cached_property
    def sample(self) -> Sample:
        sample = copy(_samples(self.op, self.shape)[self.number])
        sample.sources = tuple(
            replace(source, format=self.format) if source and index in self.narrowed else source
            for index, source in enumerate(sample.sources)
        )
        return sample

    @property
    def types(self) -> str:
        return " ".join(source.format.name for source in self.sample.sources if source)

    def __str__(self) -> str:
        """The sources and the parameters, with shapes in ggml's order."""
        parts = [f"{source.format} {list(source.shape[::-1])}" for source in self.sample.sources if source]
        parts += [f"{name} = {value:g}" for name, value in self.sample.params.items()]
        return ", ".join(parts)


@dataclass(frozen=True)
class Trial:
    """One run of a node."""

    inputs: Inputs
    layout: Layout = DENSE
    threads: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether it is a sample as its op defines it, which ggml's CPU code must always take."""
        return self.layout == DENSE and not self.inputs.narrowed

    @property
    def key(self) -> str:
        """Its name in reports. Samples may differ in their values alone, so it has the sample's number."""
        return f"{self} (sample {self.inputs.number})"

    def __str__(self) -> str:
        parts = [str(self.inputs)]
        if self.layout != DENSE:
            parts.append(str(self.layout))
        if self.threads > 1:
            parts.append(f"{self.threads} threads")
        return ", ".join(parts)


def inputs_of(op: NodeOp) -> Iterator[Inputs]:
    """Each sample at each shape, followed by its forms with F16 and BF16 sources."""
    for shape in THREADS:
        for number in range(len(_samples(op, shape))):
            inputs = Inputs(op, shape, number)
            yield inputs
            if shape in (SMALL, MANY_ROWS):
                yield from _narrowed(inputs)


def trials_of(inputs: Inputs, buffers: Sequence[str], is_quick: bool) -> Iterator[Trial]:
    """The runs of these inputs on a backend that has these extra buffer types, the dense one first."""
    threads = THREADS.get(inputs.shape, (1,))
    for index, layout in enumerate(layouts_of(inputs.sample, buffers)):
        if _is_worth_running(inputs, layout, is_quick):
            yield Trial(inputs, layout, threads[(inputs.number + index) % len(threads)])


def _is_worth_running(inputs: Inputs, layout: Layout, is_quick: bool) -> bool:
    if replace(layout, buffer=None) == DENSE:
        return True
    if inputs.shape is REAL_SIZES:
        return False
    if not is_quick:
        return True
    if inputs.shape == SMALL:
        return not inputs.narrowed or layout.order == ROW_MAJOR
    # Tiled kernels have their own code for strides.
    return inputs.shape == MANY_ROWS and bool(layout.gap_axes) and not layout.in_place and not inputs.narrowed


@lru_cache(1)
def _samples(op: NodeOp, shape: Shape | None) -> Sequence[Sample]:
    return op.real_sizes if shape is None else list(op.samples(shape))


def _narrowed(inputs: Inputs) -> Iterator[Inputs]:
    """All the F32 sources in a narrower type, and then only the first or only the others."""
    sources = {index: source for index, source in enumerate(inputs.sample.sources) if source and not source.is_dense}
    floats = tuple(index for index, source in sources.items() if source.format is F32)
    if any(source.format.block_size > 1 for source in sources.values()):
        return
    mixes_types = inputs.shape == SMALL and not inputs.op.moves_data
    for narrowed in dict.fromkeys((floats, floats[:1], floats[1:]) if mixes_types else (floats,)):
        if narrowed:
            yield from (replace(inputs, narrowed=narrowed, format=format) for format in (F16, BF16))
