"""What the nodes of a filtered trace read from the nodes that the filter left out."""

import math

from parity.formats import F32
from parity.trace.graph import Node, Step, Storage, Tensor, byte_shape

OMITTED = "OMITTED"  # the op of such a node, which the trace does not know


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is all of its storage, as float32 in row-major order."""
    dense = [F32.block_bytes * math.prod(tensor.shape[axis + 1 :]) for axis in range(4)]
    is_dense = all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, dense, strict=True))
    return tensor.type == F32.name and is_dense and dense[0] * tensor.shape[0] == tensor.storage.size


def omitted_inputs(step: Step) -> list[Node]:
    """A node for each such tensor, so that an engine's array can be paired with it by name.

    A name that several of them share is left out, since the trace does not say which one it means.
    """
    by_name: dict[str, dict[Storage, Tensor]] = {}
    for node in step.nodes:
        for source in node.sources:
            if source and source.storage.kind == "omitted" and _is_whole(source):
                by_name.setdefault(source.storage.name, {}).setdefault(source.storage, source)
    inputs = []
    for name, tensors in by_name.items():
        storage, tensor = next(iter(tensors.items()))
        if len(tensors) == 1 and storage.data is not None:
            output = Tensor(name, tensor.type, tensor.shape, tensor.strides, storage, 0)
            inputs.append(
                Node(name, OMITTED, (), None, (), output, storage.data.reshape(byte_shape(output.shape, F32)))
            )
    return inputs
