"""How an op says what it is in llama.cpp: the functions that compute it, its graph, and its nodes in a trace."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.faults.rewrite import Number
from parity.formats import F32, Format
from parity.ops.base.op import Case, Op


class GgmlFunction(NamedTuple):
    symbol: str  # in either case
    args: str = "x, out, k"  # as in a manifest
    x: Format | None = None
    is_kernel: bool = True  # False for an entry point that serves many types
    tile: tuple[tuple[str, int], ...] = ()  # the lines of each axis that one call takes, if not one or all
    needs: str = ""  # a function of the build, which says whether it can be called so


class Graph:
    """A call of one of ggml's builders. A role stands for that operand's tensor, or for NULL if a case lacks it, and
    bytes for a pointer to them."""

    def __init__(self, builder: str, *arguments: "Graph | str | Number | bytes") -> None:
        self.builder, self.arguments = builder, arguments
        self.setters: list[Graph] = []

    def then(self, setter: str, *arguments: "Graph | str | Number | bytes") -> Self:
        """A function that changes the node, which is its first argument."""
        self.setters.append(Graph(setter, *arguments))
        return self


class Ggml(Protocol):
    """A live build. Each gives None if the path cannot run the case."""

    @property
    def is_cpu(self) -> bool: ...

    def call(self, path: str, case: Case) -> Array | None: ...

    def compute(self, path: str, case: Case, threads: int = 1) -> Array | None: ...


# The op_params by which a product asks a device for more precision. The CPU does not read them.
PRECISION_HINTS = (0, 3)


class NoKernel(Exception):
    """No kernel can run a node. The message completes its op's name, as in `with YaRN`."""


class TracedNode(ABC):
    """A node with its sources' bytes. Shapes have four entries, in NumPy order; strides are already resolved.

    An op must read or `ignore` every source, and every parameter that is not zero. Otherwise the node is unsupported.
    """

    op: str
    out_format: Format
    shape: tuple[int, ...]  # of its output
    threads: int

    @abstractmethod
    def int_param(self, index: int) -> int:
        """An entry of ggml's op_params."""

    @abstractmethod
    def ignore(self, params: Iterable[int] = (), sources: Iterable[int] = ()) -> None:
        """Declare that these parameters and sources do not change the result."""

    @abstractmethod
    def format(self, source: int) -> Format | None:
        """The format of one of the node's sources, or None if it has no such source."""

    @abstractmethod
    def blocks(self, source: int) -> Bytes: ...

    @abstractmethod
    def scattered(self) -> tuple[Array, Array]:
        """For a node that writes some rows of its output: all the rows beforehand, and the numbers of those it
        writes."""

    def float_param(self, index: int) -> float:
        return float(np.int32(self.int_param(index)).view(np.float32))

    def refuse(self, condition: object, what: str) -> None:
        if condition:
            raise NoKernel(what)

    def numbers(self, source: int, *formats: Format) -> Array:
        found = self.format(source)
        if found is None or found not in (formats or (F32,)):
            raise NoKernel(f"on {found}")
        return self.blocks(source).view(found.dtype["value"])

    def repeated(self, array: Array, shape: tuple[int, ...]) -> Floats:
        """ggml broadcasts by repeating the whole of a shorter axis."""
        repeats = [whole // part for whole, part in zip(shape, array.shape, strict=True)]
        return np.tile(array, repeats).astype(np.float32)

    def by_rows(self, op: Op, given: Mapping[str, Number] | None = None, **operands: Array) -> Case:
        return op.case("", given, **{role: array.reshape(-1, array.shape[-1]) for role, array in operands.items()})
