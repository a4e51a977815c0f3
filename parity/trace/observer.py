"""llama.cpp's eval callback: turns each live ggml_tensor into a node of the trace. Runs in the worker."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from parity.arrays import Bytes, Floats
from parity.native.process import Send
from parity.trace.graph import VIEW_OPS, Node, Storage, StorageKind, Tensor, byte_shape, row_positions, window
from parity.trace.libllama import EVAL_CALLBACK, Libllama
from parity.trace.options import Options

LAYER_IN_NAME = re.compile(r"(?:-|_l|^blk\.)(\d+)(?![^ .])")  # Qcur-3, cache_k_l3 (view), blk.3.attn_q.weight
UNNAMED = re.compile(r"(node_\d+|leaf_\d+)?( \(.*)?")
ENCODER_OUTPUT = "cross_embd"  # llama.cpp's name for it as an input of the decoder


class Observer:
    """Sends each storage when it is first used, and each node when it has run."""

    def __init__(self, llama: Libllama, send: Send, options: Options, weights: Collection[str]) -> None:
        self._ffi, self._ggml, self._send = llama.ffi, llama.base, send
        self._text, self._options, self._weights = llama.text, options, weights
        self._ids = count()
        self._known: dict[Any, Storage] = {}  # those whose present bytes follow from what was sent
        self._ran: set[Any] = set()
        self._layer: int | None = None
        self._sources: tuple[Tensor | None, ...] | None = None  # of the running node, if it is kept
        self._error: BaseException | None = None
        self._last_computed: Node | None = None
        self._encoder_copy: Node | None = None
        # Older releases compute every node, and have no flag for it.
        self._compute_flag = getattr(self._ggml, "GGML_TENSOR_FLAG_COMPUTE", None)
        self.callback = self._ffi.callback(EVAL_CALLBACK, self._observe)

    def end_step(self) -> None:
        if self._error:
            raise self._error
        self._forget_graph()

    def keep_for_decoder(self, encoded: Floats) -> None:
        """Record, as a CPY node, the copy of the encoder's output that llama.cpp makes outside its graphs.

        The decoder would otherwise seem to start from an input, and no error of the encoder would reach the logits.
        """
        source = self._last_computed
        if self._options.filtered or source is None or source.values().tobytes() != encoded.tobytes():
            return
        storage = Storage(next(self._ids), "state", ENCODER_OUTPUT, encoded.nbytes)
        output = replace(source.output, name=ENCODER_OUTPUT, storage=storage, offset=0)
        no_params = (0,) * len(source.params)
        self._encoder_copy = Node(ENCODER_OUTPUT, "CPY", no_params, None, (source.output,), output, source.data)
        self._send(storage)
        self._send(self._encoder_copy)

    def _forget_graph(self) -> None:
        self._known = {key: each for key, each in self._known.items() if each.kind in ("weight", "state")}
        self._ran, self._layer = set(), None

    def _observe(self, live: Any, ask: bool, _: Any) -> bool:
        if self._error or (self._compute_flag and not live.flags & self._compute_flag):
            return not ask
        try:
            # Every node is asked for, even those left out: only then have all earlier ones run by now.
            self._before(live) if ask else self._after(live)
        except BaseException as error:  # it cannot pass through C
            self._error = error
        return True

    def _before(self, live: Any) -> None:
        """Look at the sources now, because the node may overwrite them."""
        if live in self._ran:  # llama.cpp split the batch, and runs the graph again
            self._forget_graph()
        self._ran.add(live)
        name = self._text(live.name)
        if found := LAYER_IN_NAME.search(name):
            self._layer = int(found[1])
        elif not UNNAMED.fullmatch(name):
            self._layer = None
        elif live.src[0] and (found := LAYER_IN_NAME.search(self._text(live.src[0].name))):
            self._layer = max(int(found[1]), self._layer or 0)
        self._sources = None
        if self._options.keeps(name, self._layer):
            # A cast names itself as a source, and as yet holds only what was left in its memory.
            sources = {index: source for index, source in enumerate(live.src) if source and source != live}
            places = range(max(sources, default=-1) + 1)
            self._sources = tuple(self._tensor(sources[index]) if index in sources else None for index in places)
            if live.view_src:
                self._storage(live.view_src)

    def _after(self, live: Any) -> None:
        op = self._text(self._ggml.ggml_op_desc(live))
        if self._sources is None:
            if op not in VIEW_OPS:
                self._known.pop(live.view_src or live, None)
            return
        if not live.view_src and op not in VIEW_OPS:
            self._announce(live, "node", None)
        output = self._tensor(live)
        node = Node(output.name, op, tuple(live.op_params), self._layer, self._sources, output, None)
        if not node.is_view:
            self._last_computed = node = replace(node, data=self._written(live, node))
        self._send(node)

    def _written(self, live: Any, node: Node) -> Bytes:
        blocks = window(self._bytes(live.view_src or live), node.output)
        if node.op == "SET_ROWS":
            source, indices = live.src[1], node.source(1)
            rows = window(self._bytes(source.view_src or source), indices).copy()
            blocks = blocks[row_positions(rows.reshape(byte_shape(indices.shape, indices.format)), node)]
        return blocks.copy().reshape(byte_shape(node.written_shape, node.output.format))

    def _tensor(self, live: Any) -> Tensor:
        type_name = self._text(self._ggml.ggml_type_name(live.type)).upper()
        shape, strides = tuple(live.ne)[::-1], tuple(live.nb)[::-1]
        storage = self._storage(live.view_src or live)
        return Tensor(self._text(live.name), type_name, shape, strides, storage, live.view_offs)

    def _storage(self, root: Any) -> Storage:
        if root not in self._known:
            kind = self._kind(root)
            copy = self._encoder_copy
            if copy and kind == "input" and self._bytes(root).tobytes() == copy.values().tobytes():
                return copy.output.storage
            # A weight is never read: it may be repacked.
            data = None if kind == "weight" or not self._bytes(root).any() else self._bytes(root).copy()
            self._announce(root, kind, data)
        return self._known[root]

    def _kind(self, root: Any) -> StorageKind:
        ggml = self._ggml
        if root.op != ggml.GGML_OP_NONE:
            return "omitted"
        usage = ggml.ggml_backend_buffer_get_usage(root.buffer) if root.buffer else None
        if usage == ggml.GGML_BACKEND_BUFFER_USAGE_WEIGHTS and self._text(root.name) in self._weights:
            return "weight"
        return "input" if usage in (None, ggml.GGML_BACKEND_BUFFER_USAGE_COMPUTE) else "state"

    def _announce(self, root: Any, kind: StorageKind, data: Bytes | None) -> None:
        storage = Storage(next(self._ids), kind, self._text(root.name), self._ggml.ggml_nbytes(root))
        self._known[root] = storage
        self._send(replace(storage, data=data))

    def _bytes(self, root: Any) -> Bytes:
        size = self._ggml.ggml_nbytes(root) if root.data else 0
        if size and root.buffer and not self._ggml.ggml_backend_buffer_is_host(root.buffer):
            copy = np.empty(size, np.uint8)
            self._ggml.ggml_backend_tensor_get(root, self._ffi.from_buffer(copy), 0, size)
            return copy
        return np.frombuffer(self._ffi.buffer(root.data, size), np.uint8)
