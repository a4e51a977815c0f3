"""Builds one graph on a ggml device, allocates it and uploads its inputs."""

import struct
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from parity.arrays import POISON, Array
from parity.errors import ParityError
from parity.formats import F16, Format
from parity.native.call_queue import CallQueue
from parity.ops.base import Case, CSignature, Graph, Inconclusive, InLlama, Number, Op
from parity.subjects.ggml_device import GgmlDevice
from parity.subjects.ggml_files import NEW_CONTEXT

USAGE_WEIGHTS = 1  # of enum ggml_backend_buffer_usage
MASK_PADDING = 64  # rows: the largest GGML_KQ_MASK_PAD of any release
TENSOR_HEAD = struct.Struct("i12x4q4q")  # how struct ggml_tensor begins in every release: its type, ne and nb


class Declined(Inconclusive):
    """A build cannot run a graph. The message says why."""


class NotSupported(Declined):
    """The backend's `supports_op` refuses the node."""

    def __init__(self) -> None:
        super().__init__("the backend declines")


class Described(NamedTuple):
    """A tensor of ggml, with its axes in NumPy's order."""

    type_id: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class ReadyGraph(NamedTuple):
    handle: int
    result: int
    tensors: dict[str, int]  # by role
    calls: CallQueue  # those that upload its inputs still wait there


def matrix_of(op: Op) -> str | None:
    """The operand that llama.cpp would load from a model in the op's type: a product's weights, or a table of rows."""
    c_signature = CSignature.of(op)
    indexed = {operand.points_into for operand in op.operands if not c_signature.updates}
    return c_signature.packs or next(
        (operand.role for operand in op.operands if operand.format is None and operand.axes[0] in indexed), None
    )


class GraphBuilder(ExitStack):
    """One graph, and the memory that it holds. Weights have a buffer of their own, as in llama.cpp. On a path other
    than `vec_dot` and `batch`, that is the extra buffer of its name.

    Its calls are queued, so the tensors that it gives are tickets of `calls`."""

    def __init__(self, ggml: GgmlDevice, path: str) -> None:
        super().__init__()
        self._ggml, self._worker, self._path = ggml, ggml.worker, path
        self.calls = CallQueue(self._worker)
        self._to_free: list[tuple[str, int]] = []  # each handle with the function that frees it
        self.callback(self._free)
        self._context, self._weights_context = self._new_context(), 0
        self._rearranges = path not in ("vec_dot", "batch")
        self._contents: dict[int, Array] = {}  # by tensor
        self._tensors: dict[str, int] = {}  # those of the last case, by role

    def api(self, name: str, *arguments: Number, returns: str = "q") -> int:
        """Queues a call of any function of ggml."""
        return self.calls.add(self._ggml.needed(name), *arguments, returns=returns)

    def _free(self) -> None:
        if self._worker.alive:
            self.calls.discard()
            for free, handle in reversed(self._to_free):
                if self.calls.value(handle):
                    self.api(free, handle)
            self.calls.run()

    def _new_context(self) -> int:
        arguments = NEW_CONTEXT.arguments({}, self.calls.stage)
        context = self.calls.add(self._ggml.needed(NEW_CONTEXT.symbol), *map(int, arguments), kinds=NEW_CONTEXT.kinds)
        self._to_free.append(("ggml_free", context))
        return context

    def _new_buffer(self, allocator: str, context: int, owner: int) -> int:
        buffer = self.api(allocator, context, owner)
        self._to_free.append(("ggml_backend_buffer_free", buffer))
        if not self.calls.value(buffer):
            raise ParityError(f"{self._ggml.build.label} ran out of memory.")
        return buffer

    def add(self, case: Case, x: int = 0, lines: tuple[int, ...] = ()) -> int:
        """Gives the case's last node. `x` is an earlier node to read, and `lines` a shape for its rows."""
        self._tensors = {"x": x} if x else {}

        def build(part: Graph | str | Number | bytes) -> Number:
            if isinstance(part, Graph):
                # An older release may lack the op, or a setting of it.
                if lacking := [step.builder for step in (part, *part.setters) if not self._ggml.address(step.builder)]:
                    raise Declined(f"this release has no {lacking[0]}")
                node = self.call(part.builder, *map(build, part.arguments))
                for setter in part.setters:
                    self.api(setter.builder, node, *map(build, setter.arguments))
                return node
            if isinstance(part, bytes):
                return self.calls.stage(part)
            if isinstance(part, str) and part in case and part not in self._tensors:
                self._tensors[part] = self._new_tensor(case, part, lines)
            return self._tensors.get(part, 0) if isinstance(part, str) else part

        last = int(build(InLlama.of(case.op).ggml_graph(case) or 0))
        is_contiguous = self.calls.value(self.api("ggml_is_contiguous", last)) & 0xFF
        # Until late 2025, top_k was a view of argsort.
        return self.calls.value(last if is_contiguous else self.call("ggml_cont", last))

    def call(self, builder: str, *arguments: Number) -> int:
        """Calls a function of ggml that takes the context first."""
        if builder == "ggml_flash_attn_ext" and (mask := int(arguments[3])) and self._ggml.release.needs_padded_mask:
            arguments = (*arguments[:3], self._padded_mask(mask), *arguments[4:])
        return self.api(builder, self._context, *arguments)

    def describe(self, tensor: int) -> Described:
        """Runs the calls that wait, and reads what ggml made of a tensor."""
        head = self._worker.region("tensor's head", TENSOR_HEAD.size)
        self.calls.add(self._ggml.needed("memcpy"), head.address, tensor, TENSOR_HEAD.size)
        self.calls.run()
        type_id, *sizes = TENSOR_HEAD.unpack_from(head.memory.data)
        return Described(type_id, tuple(sizes[3::-1]), tuple(sizes[:3:-1]))

    def _padded_mask(self, mask: int) -> int:
        """A copy of the mask with further rows that hide every key, as llama.cpp made it for such a release."""
        keys, queries, *outer = reversed(self.describe(mask).shape)
        rows = -(-queries // MASK_PADDING) * MASK_PADDING
        hidden = np.full((*reversed(outer), rows, keys), -np.inf, np.float16)
        padded, strides = self.new_input(F16, hidden.shape, hidden), hidden.strides[2::-1]
        copy = self.call("ggml_cpy", mask, self.call("ggml_view_4d", padded, keys, queries, *outer, *strides, 0))
        return self.call("ggml_view_4d", copy, keys, rows, *outer, *strides, 0)  # so that the copy runs first

    def new_input(self, format: Format, shape: tuple[int, ...], content: Array, is_weight: bool = False) -> int:
        """A contiguous tensor with up to four axes, in NumPy's order."""
        if is_weight:
            self._weights_context = self._weights_context or self._new_context()
        context = self._weights_context if is_weight else self._context
        tensor = self.api("ggml_new_tensor_4d", context, format.id, *[*reversed(shape), 1, 1, 1][:4])
        self._contents[tensor] = content
        return tensor

    def as_rows(self, node: int, case: Case) -> int:
        """A view of a float32 node in the shape of the case's x."""
        return self.api("ggml_view_2d", self._context, node, case.k, case.rows, 4 * case.k, 0)

    def _new_tensor(self, case: Case, role: str, lines: tuple[int, ...]) -> int:
        op = case.op
        operand = next(candidate for candidate in op.operands if candidate.role == role)
        shape = (*lines, case.k) if lines and operand.axes == Op.out.axes else operand.extents(case.sizes)
        is_weight = role == matrix_of(op) or (role in ("weight", "bias") and not self._rearranges)
        return self.new_input(op.format_of(operand), shape, case[role], is_weight)

    def _place_weights(self) -> None:
        ggml = self._ggml
        if not (buffer_type := ggml.extra_buffers.get(self._path) if self._rearranges else ggml.own_buffer):
            raise NotSupported
        buffer = self._new_buffer("ggml_backend_alloc_ctx_tensors_from_buft", self._weights_context, buffer_type)
        # A device may pack what is set in such a buffer, so it is marked first.
        self.api("ggml_backend_buffer_set_usage", buffer, USAGE_WEIGHTS)

    def _nodes(self, graph: int) -> list[int]:
        """The graph's nodes. Empty before September 2024, when no function listed them."""
        count = self._ggml.address("ggml_graph_n_nodes") and self.api("ggml_graph_n_nodes", graph, returns="i")
        return [self.api("ggml_graph_node", graph, index) for index in range(self.calls.value(count))]

    def finish(self, result: int, poison: int = POISON) -> ReadyGraph:
        """Allocates the graph that ends in `result`, and uploads its inputs. Raises NotSupported if the backend
        declines a node.

        All that the graph computes starts as poison, so that a node which does nothing cannot pass.
        """
        api, value, backend = self.api, self.calls.value, self._ggml.backend
        handle = api("ggml_new_graph", self._context)
        api("ggml_build_forward_expand", handle, result)
        if self._weights_context:
            self._place_weights()
        supported = [api("ggml_backend_supports_op", backend, node) for node in self._nodes(handle) or [result]]
        buffer = self._new_buffer("ggml_backend_alloc_ctx_tensors", self._context, backend)
        # Before any upload: one that an extra buffer does not support follows a null pointer.
        if not all(value(answer) & 0xFF for answer in supported):
            raise NotSupported
        api("ggml_backend_buffer_clear", buffer, poison)
        for tensor, content in self._contents.items():
            api("ggml_backend_tensor_set", tensor, self.calls.stage(content), 0, content.nbytes)
        tensors = {role: value(tensor) for role, tensor in self._tensors.items()}
        return ReadyGraph(value(handle), value(result), tensors, self.calls)
