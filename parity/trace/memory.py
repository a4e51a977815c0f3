"""ggml's memory, restated: whoever walks a trace writes each result here and reads the next sources."""

from collections.abc import Iterable

import numpy as np

from parity.arrays import Bytes, Floats
from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.trace.graph import Node, Storage, Tensor, byte_shape, decode, row_positions, window


class Memory:
    """Writing `node.data` gives every node llama.cpp's own sources; writing other results chains them."""

    def __init__(self, model: GgufFile | None = None) -> None:
        self._model = model
        self._contents: dict[Storage, Bytes] = {}

    def read(self, tensor: Tensor) -> Bytes:
        """Contiguous [n3, n2, n1, row bytes]. Unless it is a weight, this is a copy."""
        blocks = window(self._bytes_of(tensor.storage), tensor)
        rows = np.ascontiguousarray(blocks) if tensor.storage.kind == "weight" else blocks.copy()
        return rows.reshape(byte_shape(tensor.shape, tensor.format))

    def values(self, tensor: Tensor) -> Floats:
        return decode(self.read(tensor), tensor.format)

    def write(self, node: Node, data: Bytes) -> None:
        """Store the result of a node that is not a view. `data` is laid out like `node.data`."""
        storage = node.output.storage
        if storage.kind == "node" and storage not in self._contents:
            self._contents[storage] = np.zeros(storage.size, np.uint8)
        target = window(self._bytes_of(storage), node.output)
        blocks = data.reshape(*node.written_shape[:3], *target.shape[3:])
        if node.op == "SET_ROWS":
            target[row_positions(self.read(node.source(1)), node)] = blocks
        else:
            target[...] = blocks

    def copy(self) -> "Memory":
        copied = Memory(self._model)
        copied._contents = {storage: data.copy() for storage, data in self._contents.items()}
        return copied

    def forget(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            self._contents.pop(storage, None)

    def end_step(self) -> None:
        """Forget all but the state."""
        self._contents = {each: data for each, data in self._contents.items() if each.kind == "state"}

    def _bytes_of(self, storage: Storage) -> Bytes:
        if storage.kind == "weight":
            if storage.data is not None:  # a fault has replaced the model's
                return storage.data
            if self._model is None:
                raise ParityError(f"a trace does not hold the weight {storage.name!r}; name its model")
            return self._model.tensors[storage.name].data.reshape(-1)
        if storage not in self._contents:
            if storage.kind == "node":
                raise LookupError(f"{storage.name!r} is read before its node's result was written")
            initial = np.zeros(storage.size, np.uint8) if storage.data is None else storage.data.copy()
            self._contents[storage] = initial
        return self._contents[storage]
