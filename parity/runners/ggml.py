"""Computes one node on a ggml backend."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from parity.arrays import Bytes
from parity.formats import F32, Format
from parity.native.process import Crash
from parity.nodes import NODE_OPS
from parity.nodes.op import call_with
from parity.nodes.sample import CHANNELS_LAST, ROW_MAJOR, Sample
from parity.samples.layouts import strides_of
from parity.samples.make import dense_tensor
from parity.samples.trials import Trial
from parity.subjects.backend import OTHER_OPERANDS, last_words
from parity.subjects.ggml import GgmlLibrary
from parity.subjects.ggml_graph import Declined, Described, GraphBuilder, NotSupported
from parity.trace.graph import Node, Storage, Tensor, byte_shape, row_positions, window
from parity.trace.memory import Memory

NULL = 0


class Asserts(Declined):
    """ggml refuses the node with an assertion."""


class NoSuchForm(Declined):
    """ggml cannot compute this op in place, or the extra buffer type does not take these weights."""


class Computed(NamedTuple):
    node: Node  # with its data
    stray_bytes: int  # that changed around the result, where it is a view


def compute_node(backend: GgmlLibrary, node: Node, trial: Trial) -> Computed:
    """`node` is the trial's, in its layout. Raises Declined, or Crash if the backend does not survive."""
    sample, layout = trial.inputs.sample, trial.layout
    if not all(backend.has_type(source.format) for source in node.sources if source):
        raise Declined("this release lacks the type")
    if backend.release.major_version < sample.first_major_version:
        raise Declined(f"ggml has code for such a node only from version {sample.first_major_version}")
    if layout.in_place and node.sources and node.output.shape != node.source(0).shape:
        raise NoSuchForm  # a fork may have such a builder, which then takes the result as a further argument
    with GraphBuilder(backend, layout.buffer or "vec_dot") as graph:
        sources = _Sources(graph)
        handles = [
            sources.add(tensor, source.is_weight) if tensor and source else NULL
            for tensor, source in zip(node.sources, sample.sources, strict=False)
        ]
        handles += [NULL] * (len(sample.sources) - len(handles))
        try:
            result = _build(_Functions(graph, backend, layout.in_place), node, handles, sample)
            built = graph.describe(result)
            if _is_part_of_a_result(built, node):
                built = graph.describe(result := graph.call("ggml_cont", result))
            node = _with_built_output(node, built, layout.in_place)
        except Crash as crash:
            raise Asserts(f"this release builds no such node: {last_words(crash) or OTHER_OPERANDS}") from None
        try:
            ready = graph.finish(result)
        except NotSupported as refusal:
            raise (NoSuchForm if layout.buffer else refusal) from None
        backend.set_threads(trial.threads)
        storage = node.output.storage
        memory = backend.computed_bytes(ready, sources.owners.get(storage, result), storage.size)
    return _read_result(node, memory)


def _build(functions: "_Functions", node: Node, handles: list[int], sample: Sample) -> int:
    op = NODE_OPS[node.op]
    params = {name: kind(sample.params[name]) for name, kind in op.params.items() if name in sample.params}
    if callable(op.builder):
        keywords = {**params, "shape": node.output.shape, "format": node.output.format}
        return int(call_with(op.builder, [functions, *handles], keywords))
    return int(getattr(functions, op.builder or op.name.lower())(*handles, *params.values()))


def _is_part_of_a_result(built: Described, node: Node) -> bool:
    """Whether a builder gave a view with gaps of a node of its own, as top_k did of argsort until late 2025."""
    has_new_shape = all(source.shape != built.shape for source in node.sources if source)
    is_dense = any(_lies_in_order(built, _built_format(node, built), order) for order in (ROW_MAJOR, CHANNELS_LAST))
    return node.output.storage.kind == "node" and has_new_shape and not is_dense


def _built_format(node: Node, built: Described) -> Format:
    return F32 if built.type_id == F32.id else node.output.format


def _with_built_output(node: Node, built: Described, in_place: bool) -> Node:
    """ggml chooses the result's strides, and its type, which for some ops is F32 whatever their sources are."""
    output = node.output
    if output.storage.kind == "node":
        format = _built_format(node, built)
        orders = (order for order in (ROW_MAJOR, CHANNELS_LAST) if _lies_in_order(built, format, order))
        order = None if in_place else next(orders, None)  # older releases clamp only in place
        output = dense_tensor(output.name, output.shape, format, order) if order else node.source(0)
    if math.prod(built.shape) != math.prod(output.shape):
        what = "shape" if built.type_id == _built_format(node, built).id else "type"
        raise Declined(f"ggml's result has another {what} than the op's definition gives")
    return replace(node, output=output)


def _lies_in_order(tensor: Described, format: Format, order: tuple[int, ...]) -> bool:
    """Whether the tensor has no gaps, and its axes in this order. The stride of an axis of length 1 is never used."""
    strides, _ = strides_of(tensor.shape, format, order)
    return all(
        size == 1 or has == wanted for size, has, wanted in zip(tensor.shape, tensor.strides, strides, strict=True)
    )


def _read_result(node: Node, after: Bytes) -> Computed:
    """`after` is all of the result's storage."""
    before = node.output.storage.data
    expected = after.copy() if before is None else before.copy()
    written = row_positions(Memory().read(node.source(1)), node) if node.op == "SET_ROWS" else ...
    blocks = window(expected, node.output)[written] = window(after, node.output)[written]
    data = np.ascontiguousarray(blocks).reshape(byte_shape(node.written_shape, node.output.format))
    return Computed(replace(node, data=data), int((expected != after).sum()))


class _Sources:
    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        self.owners: dict[Storage, int] = {}  # the tensor that owns each storage

    def add(self, tensor: Tensor, is_weight: bool) -> int:
        """A view of a matrix is a cache, and no weight."""
        format, storage = tensor.format, tensor.storage
        assert storage.data is not None
        dense = dense_tensor(tensor.name, tensor.shape, format)
        if (tensor.strides, storage.size) == (dense.strides, dense.storage.size):
            self.owners[storage] = self._graph.new_input(format, tensor.shape, storage.data, is_weight)
            return self.owners[storage]
        length = storage.size // format.block_bytes * format.block_size
        whole = self.owners[storage] = self._graph.new_input(format, (1, 1, 1, length), storage.data)
        # A view's innermost axis is dense, so other orders of the axes are a permutation of a view.
        inner_first = sorted(range(4), key=lambda axis: (tensor.strides[axis], -axis))
        sizes, strides = ([part[axis] for axis in inner_first] for part in (tensor.shape, tensor.strides))
        view = self._graph.call("ggml_view_4d", whole, *sizes, *strides[1:], tensor.offset)
        if inner_first == [3, 2, 1, 0]:
            return view
        return self._graph.call("ggml_permute", view, *(3 - axis for axis in inner_first))


class _Functions:
    """ggml's builders as methods, for an op's own builder."""

    def __init__(self, graph: GraphBuilder, backend: GgmlLibrary, in_place: bool) -> None:
        self._graph, self._backend, self._suffix = graph, backend, "_inplace" if in_place else ""

    def pointer_to(self, data: bytes) -> int:
        """For an argument that is an array."""
        return self._graph.calls.stage(data)

    def with_setter(self, setter: str, tensor: int, *arguments: int | float) -> int:
        """Calls a function that changes a tensor and takes no context, such as `set_param`. Returns the tensor."""
        if not self._backend.address(f"ggml_{setter}"):
            raise Declined(f"this release has no ggml_{setter}")
        self._graph.api(f"ggml_{setter}", tensor, *arguments)
        return tensor

    def __getattr__(self, name: str) -> Callable[..., int]:
        if not self._backend.address(f"ggml_{name}"):
            raise Declined(f"this release has no ggml_{name}")
        if not self._backend.address(f"ggml_{name}{self._suffix}"):
            raise NoSuchForm
        return partial(self._graph.call, f"ggml_{name}{self._suffix}")
