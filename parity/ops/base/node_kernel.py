"""Makes the op of a C kernel from a `NodeOp`, which already has its formula, its samples and its graph.

A subclass of `NodeKernel` only names the node's sources as dense operands. docs/adding-an-op.md has an example.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, with_one_nan
from parity.formats import F32, Format
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp, argument_names, call_with
from parity.nodes.sample import Number, Sample, Shape
from parity.numeric.bounded import Bounded
from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.floats import COARSE_EXP, EDGES, NOT_FINITE
from parity.ops.base.ggml import Graph, NoKernel, TracedNode
from parity.ops.base.in_llama import InLlama
from parity.ops.base.op import Case, Op, Sizes
from parity.ops.base.roles import Operand
from parity.ops.base.signature import CSignature
from parity.ops.base.soundness import Arithmetic, CheapMethod, Estimate, Soundness

Axes = tuple[str | None, ...]  # a source's four axes. None is an axis that the operand lacks
SAMPLED_SHAPES = ((1, 2, 3, 1), (1, 3, 4, 37), (1, 2, 2, 300))  # whose samples are the fixed cases
BY_A_COARSE_FUNCTION = CheapMethod("coarse-exp", COARSE_EXP.replace("exp", "exp or logarithm"))


@dataclass(frozen=True)
class NodeUse:
    """How the op of a kernel stands to a node."""

    op: NodeOp
    params: Mapping[str, Number] | None = None  # the op takes only nodes with these values. The others are `settings`
    axes: Mapping[str, Axes] | None = None  # by role, where an operand's axes are not the last ones of its source
    libm: tuple[str, ...] = ()  # the C library's functions that llama.cpp calls for it


class NodeKernel(Op):
    """`operands` are the node's sources, in their order. Each of the `settings` is the parameter of that name."""

    node: ClassVar[NodeUse]
    largest: ClassVar[Mapping[str, int]] = {"rows": 4096, "k": 16_384}  # by each axis whose size generated cases choose
    # The axes that are no sizes of their own, each with its length or with the axis that it equals.
    lengths: ClassVar[Mapping[str, int | str]] = {}

    def work(self, sizes: Sizes) -> int:
        return math.prod(sizes[axis] for axis in self.largest)

    def implied_sizes(self, case: Case) -> dict[str, int]:
        sizes = _with_lengths(self, case.sizes)
        if sizes.keys() >= set(self.out.axes):
            return sizes
        return dict(zip(reversed(self.out.axes), reversed(_shape_of_one_line(case)), strict=False)) | sizes

    def is_valid(self, case: Case) -> bool:
        return not self.settings or 0 not in _shape_of_one_line(case)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        if _has_several_answers(self):
            return _AnyAnswer(case)
        return Estimate.of(_result(case), BY_A_COARSE_FUNCTION if self.node.libm else None)

    def canonical(self, case: Case, output: Array) -> Array:
        """Where several answers are right, each becomes the one that the formula gives unasked."""
        if not _has_several_answers(self):
            return with_one_nan(output)
        usual, nearest = (_result(case, answer).value.reshape(output.shape) for answer in (None, output))
        return np.where(output == nearest, usual.astype(output.dtype), output)


class Elementwise(NodeKernel):
    """A function of each float by itself."""


def _with_lengths(op: NodeKernel, sizes: Sizes) -> dict[str, int]:
    return {axis: sizes[to] if isinstance(to, str) else to for axis, to in op.lengths.items()} | dict(sizes)


def _node_axes(op: NodeKernel, operand: Operand) -> Axes:
    return (op.node.axes or {}).get(operand.role) or (None,) * (4 - len(operand.axes)) + operand.axes


def _has_several_answers(op: NodeKernel) -> bool:
    assert op.node.op.formula
    return "answer" in argument_names(op.node.op.formula)


def _apply(op: NodeKernel, arrays: Sequence[Array], settings: Mapping[str, Number], answer: Array | None) -> Bounded:
    """The node's formula on dense operands."""
    sources = []
    for operand, array in zip(op.operands, arrays, strict=True):
        lacking = [place for place, axis in enumerate(_node_axes(op, operand)) if axis is None]
        sources.append(Bounded.exact(np.expand_dims(array, lacking)))
    assert op.node.op.formula
    with np.errstate(all="ignore"):
        result: Bounded = call_with(
            op.node.op.formula, sources, {**(op.node.params or {}), **settings, "answer": answer}
        )
    return result


def _result(case: Case, answer: Array | None = None) -> Bounded:
    assert isinstance(case.op, NodeKernel)
    arrays = [case[operand.role] for operand in case.op.operands]
    return _apply(case.op, arrays, case.settings, answer).reshape(*case.out_shape)


@cache
def _result_shape(op: NodeKernel, shapes: tuple[Shape, ...], settings: tuple[tuple[str, Number], ...]) -> Shape:
    try:
        return _apply(op, [np.zeros(shape) for shape in shapes], dict(settings), None).shape
    except (ValueError, IndexError, ZeroDivisionError):  # how a formula refuses its parameters
        return 0, 0, 0, 0


def _shape_of_one_line(case: Case) -> Shape:
    """That of the node for one line of the case. It has a 0 if the settings do not suit the sizes."""
    sizes = case.sizes | dict.fromkeys(case.op.axes, 1)
    shapes = tuple(operand.extents(sizes) for operand in case.op.operands)
    return _result_shape(case.op, shapes, tuple(case.settings.items()))


@dataclass(frozen=True)
class _AnyAnswer(Arithmetic):
    """The arithmetic of a formula that is told which output is being judged."""

    case: Case

    @property
    def value(self) -> Array:
        return _result(self.case).value

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        return Estimate.of(_result(self.case, got)).judge(got)


def _dense_cases(op: NodeKernel, sources: Sequence[Array], params: Mapping[str, Number]) -> list[Case]:
    """The cases of a node with these sources. Raises NoKernel if their shapes are not the op's."""
    given = {name: params[name] for name in op.settings}
    if len(sources) == 1:  # all of its outer axes are lines
        inner = sources[0].shape[5 - len(op.operands[0].axes) :]
        return [op.case("", given, x=np.ascontiguousarray(sources[0].reshape(-1, *inner)))]
    cases = []
    for sequence in range(len(sources[0])):
        operands = {}
        for operand, source in zip(op.operands, sources, strict=True):
            part, axes = source[sequence % len(source)], _node_axes(op, operand)[1:]
            shape = [size for size, axis in zip(part.shape, axes, strict=True) if axis]
            if math.prod(shape) != part.size:
                raise NoKernel(f"with more axes in {operand.role}")
            operands[operand.role] = np.ascontiguousarray(part.reshape(shape))
        cases.append(case := op.case("", given, **operands))
        if any(case[operand.role].shape != operand.extents(case.sizes) for operand in op.operands):
            raise NoKernel("with sources of unlike sizes")
    return cases


def _takes_params(op: NodeKernel, params: Mapping[str, Number]) -> bool:
    return all(params[name] == value for name, value in (op.node.params or {}).items())


def _samples(op: NodeKernel, shape: Shape) -> Iterator[Sample]:
    """The node's samples that are cases of the op."""
    for sample in op.node.op.samples(shape):
        formats = [source.format for source in sample.sources if source]
        if formats == [operand.format for operand in op.operands] and _takes_params(op, sample.params):
            yield sample


def _values(op: Op, sample: Sample, shapes: Sequence[Shape], noise: Noise) -> list[Array]:
    """Operands of these shapes, with the kinds of values that the sample has."""
    sources = [source for source in sample.sources if source]
    return [
        source.values(noise, shape).astype(op.format_of(operand).dtype["value"])
        for operand, source, shape in zip(op.operands, sources, shapes, strict=True)
    ]


class NodeKernelSignature(CSignature, of=NodeKernel):
    without_out = None


class ElementwiseSignature(CSignature, of=Elementwise):
    along_k = "apart"


class NodeKernelCases(CaseMaker, of=NodeKernel):
    op: NodeKernel
    model_shapes = ()

    def __init__(self, op: NodeKernel) -> None:
        super().__init__(op)
        # These are constants in other ops' parts, and here follow from the op.
        self.largest = op.largest  # type: ignore[misc]
        self.pool_lines = dict.fromkeys(op.axes, CaseMaker.pool_lines["rows"])  # type: ignore[misc]
        self.pool_axes = tuple(axis for axis in op.largest if axis not in op.axes)  # type: ignore[misc]

    def cases(self, noise: Noise) -> Iterator[Case]:
        for shape in SAMPLED_SHAPES:
            for number, sample in enumerate(_samples(self.op, shape)):
                sources = _values(self.op, sample, [source.shape for source in sample.sources if source], noise)
                case = _dense_cases(self.op, sources, sample.params)[0]
                yield replace(case, name=f"sample-{number}-length-{shape[3]}", probed=shape is SAMPLED_SHAPES[1])

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        sample, sizes = next(_samples(self.op, SAMPLED_SHAPES[1])), _with_lengths(self.op, sizes)
        arrays = _values(self.op, sample, [operand.extents(sizes) for operand in self.op.operands], noise)
        return self.op.case(
            "random", **{operand.role: array for operand, array in zip(self.op.operands, arrays, strict=True)}
        )

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        return self.random(noise, {**self.pool_lines, **sizes})

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        samples = list(_samples(self.op, SAMPLED_SHAPES[1]))
        return {
            name: [*usual, *(sample.params[name] for sample in samples)]
            for name, usual in super().tried_settings(k).items()
        }

    def k_unit(self, x_format: Format | None) -> int:
        return int(self.op.lengths.get("k", 1))

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k if self.op.settings else 1


class ElementwiseCases(NodeKernelCases, of=Elementwise):
    def cases(self, noise: Noise) -> Iterator[Case]:
        yield from super().cases(noise)
        yield self.op.case("edges", x=EDGES[None, :-4])
        yield replace(self.op.case("not-finite", x=EDGES[None, -4:]), advisory=NOT_FINITE)


class _GraphFunctions:
    """Stands in for ggml in a node's builder, and notes each call as a `Graph`."""

    def __getattr__(self, name: str) -> Callable[..., Graph]:
        return partial(Graph, f"ggml_{name}")


def _as_source(op: NodeKernel, operand: Operand) -> Graph | str:
    """An operand's tensor, with its axes where the node has them."""
    if operand.role not in (op.node.axes or {}):
        return operand.role
    innermost_first = _node_axes(op, operand)[::-1]
    return Graph("ggml_permute", operand.role, *sorted(range(4), key=lambda place: innermost_first[place] is None))


class NodeKernelInLlama(InLlama, of=NodeKernel):
    op: NodeKernel
    has_cases_for_backends = False
    is_made_from_node = True

    def __init__(self, op: NodeKernel) -> None:
        super().__init__(op)
        self.nodes, self.libm = (op.node.op.name,), op.node.libm  # type: ignore[misc]

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return self.libm

    def ggml_graph(self, case: Case) -> Graph:
        node, given = self.op.node.op, {**(self.op.node.params or {}), **case.settings}
        params = {name: given[name] for name in node.params if name in given}
        absent = [0] * (node.most_sources - len(self.op.operands))
        sources = [*(_as_source(self.op, operand) for operand in self.op.operands), *absent]
        if not callable(node.builder):
            return Graph(f"ggml_{node.builder or node.name.lower()}", *sources, *params.values())
        graph: Graph = call_with(node.builder, [_GraphFunctions(), *sources], params)
        return graph

    def of_node(self, node: TracedNode) -> list[Case]:
        op, definition = self.op, self.op.node.op
        params = definition.read_params([node.int_param(index) for index in range(len(definition.params))])
        node.refuse(not _takes_params(op, params), "with these parameters")
        node.refuse(any(map(node.format, range(len(op.operands), definition.most_sources))), "with this many sources")
        cases = _dense_cases(op, [_source(node, index, operand) for index, operand in enumerate(op.operands)], params)
        node.refuse(len(cases) * math.prod(cases[0].out_shape) != math.prod(node.shape), "with this shape")
        return cases


def _source(node: TracedNode, index: int, operand: Operand) -> Array:
    """A source in the operand's type. ggml widens other floats and blocks to F32 before it computes."""
    found = node.format(index)
    assert operand.format
    if operand.format is F32 and found and found.dot_type and found is not F32:
        blocks = node.blocks(index)
        return found.dequantize(blocks.reshape(-1, blocks.shape[-1])).reshape(*blocks.shape[:3], -1)
    return node.numbers(index, operand.format)
