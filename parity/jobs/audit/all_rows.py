"""Restates the end of a step's graph for all the step's tokens.

In its last layer llama.cpp picks the last token's row, and goes on with that alone. Most engines compute every row.
The nodes after the pick treat each token by itself, so a copy of them with one more axis computes them all.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.arrays import as_bytes
from parity.formats import I32
from parity.trace.graph import Node, Storage, Tensor, shape_only

# ggml's ops repeat their weights along ne[2] and ne[3], so the tokens go in the first of these that a node leaves free.
TOKEN_AXES = (1, 0)
JOINING_OPS = frozenset({"CONCAT", "SET", "CPY"})  # they do not repeat a source that is the same for all tokens


class _NotPerToken(Exception):
    """The graph already uses the axis that the tokens need."""


def for_all_tokens(nodes: Sequence[Node], tokens: int) -> dict[Node, Node]:
    """For each node that has only the last token, one that has them all. Empty if the graph does not allow it."""
    copier = _Copier(tokens)
    try:
        return {node: copy for node in nodes if tokens > 1 and (copy := copier.copy(node))}
    except _NotPerToken:
        return {}


def _is_free(tensor: Tensor, axis: int) -> bool:
    return all(size == 1 for size in tensor.shape[: axis + 1])


def _holds_indices(tensor: Tensor) -> bool:
    return tensor.format is I32


class _Copier:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._storages: dict[Storage, Storage] = {}

    def copy(self, node: Node) -> Node | None:
        picks = self._picks_last_token(node)
        per_token = [source for source in node.sources if source and source.storage in self._storages]
        if not picks and not per_token:
            return None
        storage = node.output.storage
        if storage.kind != "node":
            raise _NotPerToken
        self._storages.setdefault(storage, replace(storage, size=storage.size * self._tokens))
        values = [node.output, *(source for source in per_token if not _holds_indices(source))]
        axis = next((axis for axis in TOKEN_AXES if all(_is_free(tensor, axis) for tensor in values)), None)
        if axis is None:
            raise _NotPerToken
        if picks:
            sources: tuple[Tensor | None, ...] = (node.source(0), self._every_index(node.source(1)))
        else:
            sources = tuple(source and self._source(node, source, axis) for source in node.sources)
        copy = replace(node, sources=sources, output=self._with_tokens(node.output, axis))
        if node.is_view:
            return copy
        return replace(copy, data=shape_only(copy.written_shape, node.output.format))

    def _picks_last_token(self, node: Node) -> bool:
        if node.op != "GET_ROWS":
            return False
        rows, indices = node.source(0), node.source(1).storage
        has_every_token = rows.storage.kind != "weight" and rows.shape[:3] == (1, 1, self._tokens)
        is_last = indices.data is not None and indices.data.view(np.int32).tolist() == [self._tokens - 1]
        return has_every_token and is_last

    def _every_index(self, indices: Tensor) -> Tensor:
        data = as_bytes(np.arange(self._tokens, dtype=np.int32))
        storage = replace(indices.storage, size=data.size, data=data)
        strides = (data.size, data.size, data.size, I32.block_bytes)
        return replace(indices, shape=(1, 1, 1, self._tokens), strides=strides, storage=storage)

    def _source(self, node: Node, source: Tensor, axis: int) -> Tensor:
        if source.storage in self._storages:
            # Each index stands for a whole row, so indices have their tokens one axis further in.
            is_index = _holds_indices(source) and source is not node.sources[0]
            return self._with_tokens(source, axis + 1 if is_index else axis)
        # What is the same for all tokens must be a table or a matrix of weights, or something that the op repeats.
        if node.op in JOINING_OPS or (source is node.sources[0] and source.storage.kind != "weight"):
            raise _NotPerToken
        return source

    def _with_tokens(self, tensor: Tensor, axis: int) -> Tensor:
        if not _is_free(tensor, axis):
            raise _NotPerToken
        shape, strides = list(tensor.shape), list(tensor.strides)
        shape[axis], strides[axis] = self._tokens, tensor.storage.size
        return replace(tensor, shape=tuple(shape), strides=tuple(strides), storage=self._storages[tensor.storage])
