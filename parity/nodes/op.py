"""How an op of ggml is defined. docs/adding-an-op.md works through an example."""

import inspect
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from parity.nodes.sample import Number, Sample, Shape

UNUSED = "unused"  # as a parameter's name, a place in op_params that the op leaves zero
ANY = "**"  # among a function's argument names, stands for a `**keywords`


def _one_source(shape: Shape) -> Iterable[Sample]:
    return [Sample(shape)]


@dataclass(frozen=True, eq=False)
class NodeOp:
    """Shapes have four entries in NumPy's order, which is ggml's `ne` reversed.

    A formula or a builder gets the sources in order. By keyword it also gets those parameters that it names, and the
    result's `shape` if it names that. A builder may also name the result's `format`. A formula with several right
    results may name `answer`: the values that are being judged, or None if there are none yet.
    """

    name: str  # as ggml_op_desc gives it, so that of the function for UNARY and GLU
    # From `Bounded` sources to the `Bounded` result. A node that a C kernel's op takes has that op's bound instead.
    # None if every node does.
    formula: Callable[..., Any] | None
    params: Mapping[str, type] = field(default_factory=dict)  # int or float, in the order of ggml's op_params
    samples: Callable[[Shape], Iterable[Sample]] = _one_source  # the nodes to test, for a shape that the check chooses
    # By default ggml_<name>, called with the sources and a sample's parameters. A string names another function to
    # call so. A callable gets an object whose methods are ggml's functions, without their prefix and context.
    builder: str | Callable[..., int] | None = None
    moves_data: bool = False  # it has no arithmetic, and its formula takes and gives plain arrays of any type
    # The source whose memory holds the result. If the op updates several, its formula gives a dict, by their numbers.
    writes_into: int | None = None
    real_sizes: Sequence[Sample] = ()  # nodes as large as those of real models, for code that tiles or shares its work

    def read_params(self, op_params: Sequence[int]) -> dict[str, Number]:
        """The parameters by name, from a node's op_params as int32."""
        words = struct.pack(f"{len(self.params)}i", *op_params[: len(self.params)])
        return dict(zip(self.params, struct.unpack(self._codes, words), strict=True))

    def op_params(self, params: Mapping[str, Number]) -> tuple[int, ...]:
        """A node's 16 op_params as int32, with zero for each parameter that is not given."""
        words = struct.pack(self._codes, *(kind(params.get(name, 0)) for name, kind in self.params.items()))
        return struct.unpack("16i", words.ljust(64, b"\0"))

    def unknown_params(self, op_params: Sequence[int]) -> list[int]:
        """The places in a node's op_params that are set, and have no meaning here."""
        known = {index for index, name in enumerate(self.params) if name != UNUSED}
        return [index for index, word in enumerate(op_params) if word and index not in known]

    @property
    def formula_params(self) -> list[str]:
        """The parameters on which the formula depends."""
        names = argument_names(self.formula) if self.formula else frozenset()
        return [name for name in self.params if name in names or ANY in names]

    @cached_property
    def most_sources(self) -> int:
        """How many sources the formula takes."""
        arguments = inspect.signature(self.formula).parameters.values() if self.formula else ()
        positional = {argument.name for argument in arguments if argument.kind is argument.POSITIONAL_OR_KEYWORD}
        return len(positional - {*self.params, "shape", "answer"})

    @property
    def _codes(self) -> str:
        return "".join("f" if kind is float else "i" for kind in self.params.values())


@cache
def argument_names(function: Callable[..., Any]) -> frozenset[str]:
    arguments = inspect.signature(function).parameters.values()
    return frozenset(ANY if argument.kind is argument.VAR_KEYWORD else argument.name for argument in arguments)


def call_with(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Calls a formula or a builder with those of the keywords that it names."""
    names = argument_names(function)
    return function(*arguments, **{name: value for name, value in keywords.items() if name in names or ANY in names})
