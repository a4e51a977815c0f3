"""Eval callbacks that run a graph node by node without recording all of it. They run in the worker."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from parity.arrays import Bytes
from parity.native.process import Send
from parity.trace.graph import VIEW_OPS, Storage, StorageKind
from parity.trace.libllama import EVAL_CALLBACK, Libllama
from parity.trace.observer import Observer
from parity.trace.options import Options


@dataclass(frozen=True)
class Running:
    """Sent before a sampled node runs, so that a crash can be laid at its door."""

    op: str
    name: str


def _view_ops(llama: Libllama) -> set[int]:
    return {getattr(llama.base, f"GGML_OP_{name}") for name in VIEW_OPS}


def _kind_of(live: Any) -> Hashable:
    """All that a backend can choose a kernel by: the op, its parameters, and each tensor's type, shape and strides, and
    whether it shares the result's memory."""
    tensors = (tensor for tensor in (live, *live.src) if tensor)
    layouts = ((tensor.type, *tensor.ne, *tensor.nb, tensor.data == live.data) for tensor in tensors)
    return live.op, *live.op_params, *layouts


class Sampler(Observer):
    """Sends the first node of each kind. A node holds its sources' bytes, other than the model's weights, so it can be
    judged without the nodes before it."""

    def __init__(self, llama: Libllama, send: Send, weights: Collection[str], takes_all: bool = False) -> None:
        super().__init__(llama, send, Options(), weights)
        self._takes_all, self._view_ops = takes_all, _view_ops(llama)
        self._seen: set[Hashable] = set()
        self._is_sampled = False  # of the running node

    def _observe(self, live: Any, ask: bool, user_data: Any) -> bool:
        if ask:
            if live.op in self._view_ops or (self._compute_flag and not live.flags & self._compute_flag):
                return False
            kind = _kind_of(live)
            self._is_sampled = self._takes_all or kind not in self._seen
            if self._is_sampled:
                self._seen.add(kind)
                self._known.clear()
                self._send(Running(self._text(self._ggml.ggml_op_desc(live)), self._text(live.name)))
        return super()._observe(live, ask, user_data) if self._is_sampled else True

    def _announce(self, root: Any, kind: StorageKind, data: Bytes | None) -> None:
        self._known[root] = Storage(next(self._ids), kind, self._text(root.name), self._ggml.ggml_nbytes(root), data)


class Stepper:
    """Hands the backend one node at a time, so that it can fuse none, but for the nodes whose numbers are in
    `together`. Nodes are numbered through all the graphs that run, and views do not count."""

    def __init__(self, llama: Libllama, together: range = range(0)) -> None:
        self._llama, self._together, self._view_ops = llama, together, _view_ops(llama)
        self.nodes: list[Running] = []
        self.callback = llama.ffi.callback(EVAL_CALLBACK, self._ends_a_graph)

    def _ends_a_graph(self, live: Any, ask: bool, _: Any) -> bool:
        if not ask:
            return True
        if live.op in self._view_ops:
            return False
        number, text = len(self.nodes), self._llama.text
        self.nodes.append(Running(text(self._llama.base.ggml_op_desc(live)), text(live.name)))
        return number not in self._together or number + 1 not in self._together
