"""A node as a call that faults can rewrite, and the faults that only its strides and views allow."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from parity.arrays import Array, as_bytes
from parity.faults.indexing import Broadcast, misread_axes, wrong_broadcasts
from parity.faults.operands import wrong_operands
from parity.faults.rewrite import Input, Number, Rewrite, with_setting
from parity.faults.settings import wrong_settings
from parity.formats import F16, F32, I32, I64
from parity.nodes import NODE_OPS
from parity.trace.graph import Node, Storage, Tensor
from parity.trace.memory import Memory

MOST_MISREAD_VALUES = 1 << 17  # in a source; a larger node costs too much to run hundreds of times
NAN_BYTE = 0xFF  # in every float type
AXES = ("sequences", "heads", "rows", "k")  # ggml's ne[3] to ne[0], by what they usually count


def params_of(node: Node) -> dict[str, Number]:
    """The parameters that the formula of the node's op reads. A node with no formula has the settings of a C kernel's
    op instead, unless its result is narrower than F32, as in a K shift: then all its parameters count."""
    op = NODE_OPS.get(node.op)
    if op is None:
        return {}
    params = op.read_params(node.params)
    if op.formula is None and node.output.type in ("F16", "BF16"):
        return params
    return {name: params[name] for name in op.formula_params}


def _named_sources(node: Node) -> dict[str, Tensor]:
    return {f"src{index}": source for index, source in enumerate(node.sources) if source}


def _shared_axis(place: int) -> str:
    return "kv_heads" if AXES[place] == "heads" else f"shared_{AXES[place]}"


def _broadcast_sources(node: Node, place: int) -> tuple[int, dict[str, Tensor]]:
    """The longest length of one axis among the sources, and the sources that are repeated to that length."""
    sources = _named_sources(node)
    longest = max(sources.values(), key=lambda source: source.shape[place])
    length = longest.shape[place]
    if place >= 2 and longest.shape != node.output.shape:  # only an elementwise op repeats rows or values
        return length, {}
    return length, {
        name: source
        for name, source in sources.items()
        if 0 < source.shape[place] < length and length % source.shape[place] == 0
    }


@dataclass(frozen=True)
class NodeCall:
    """A node, with the memory that holds its sources. They are named src0, src1 and so on."""

    node: Node
    memory: Memory

    @property
    def settings(self) -> dict[str, Number]:
        return params_of(self.node)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {}
        for place, axis in enumerate(AXES):
            sizes[axis], repeated = _broadcast_sources(self.node, place)
            sizes[_shared_axis(place)] = max((source.shape[place] for source in repeated.values()), default=sizes[axis])
        return sizes

    def __contains__(self, name: str) -> bool:
        return name in _named_sources(self.node)

    def __getitem__(self, name: str) -> Array:
        source = _named_sources(self.node)[name]
        data = self.memory.read(source)
        return data.view(source.format.dtype["value"]) if source.format in (F32, F16, I32, I64) else data

    def having(self, **changes: Array | Number | None) -> Self:
        node, sources = self.node, list(self.node.sources)
        for name, value in changes.items():
            if isinstance(value, int | float):
                op = NODE_OPS[node.op]
                node = replace(node, params=op.op_params(op.read_params(node.params) | {name: value}))
            else:
                index = int(name.removeprefix("src"))
                sources[index] = None if value is None else _holding(node.source(index), value)
        return replace(self, node=replace(node, sources=tuple(sources)))

    def with_source(self, name: str, source: Tensor) -> Self:
        sources = (source if name == f"src{index}" else old for index, old in enumerate(self.node.sources))
        return replace(self, node=replace(self.node, sources=tuple(sources)))


def _holding(source: Tensor, values: Array) -> Tensor:
    """A dense tensor of the source's type with these values. What was part of the cache still counts as that."""
    data = as_bytes(np.ascontiguousarray(values))
    storage = Storage(0, "state" if source.storage.kind == "state" else "input", source.name, data.size, data.ravel())
    shape = *data.shape[:3], source.format.row_length(data)
    dense = replace(source, shape=shape, storage=storage, offset=0)
    return replace(dense, strides=_dense_strides(dense))


def node_faults(node: Node, with_params: bool, reads_views: bool) -> Iterator[Rewrite]:
    """The rewrites of a whole node. `reads_views` says that the subject gets the graph's own strides, as a backend does
    and an engine does not. Its nodes are judged one by one, so far more rewrites can be tried."""
    found: list[Rewrite] = list(dict.fromkeys(_wrong_params(node))) if with_params else []
    sources = _named_sources(node)
    if reads_views:
        for name, source in sources.items():
            found += _wrong_strides(name, source)
    found += _wrong_broadcasts(node, reads_views)
    if reads_views and all(math.prod(source.shape) <= MOST_MISREAD_VALUES for source in sources.values()):
        inputs = [_input(name, source) for name, source in sources.items() if source.storage.kind != "weight"]
        found += wrong_operands(inputs)
        found += (rewrite for operand in inputs for rewrite in misread_axes(operand))
    return (replace(rewrite, kind="node") for rewrite in found)


def _wrong_params(node: Node) -> Iterator[Rewrite]:
    """One node cannot show where a wrong value came from, so a change of one parameter is named by its value."""
    given = params_of(node)
    for rewrite in wrong_settings(given):
        try:
            params = rewrite.apply(NodeCall(node, Memory())).settings
        except (OverflowError, struct.error):  # op_params cannot hold the value
            continue
        changed = [name for name in given if params[name] != given[name]]
        if len(changed) == 1:
            (name,) = changed
            yield with_setting(
                name, params[name], f"acts as if {name} were {params[name]:g} where it is {given[name]:g}"
            )
        elif changed:
            yield rewrite


def _input(name: str, source: Tensor) -> Input:
    if source.format in (I32, I64):
        return Input(name, AXES, "indices")
    return Input(name, AXES, "floats" if source.format in (F32, F16) else "blocks")


def _wrong_broadcasts(node: Node, reads_views: bool) -> Iterator[Rewrite]:
    for place, axis in enumerate(AXES if any(node.sources) else ()):
        _, repeated = _broadcast_sources(node, place)
        # One line can only be repeated in one way.
        if places := {name: place for name, source in repeated.items() if source.shape[place] > 1}:
            yield from wrong_broadcasts(Broadcast(_shared_axis(place), axis, places))
        for name, source in repeated.items() if reads_views else ():
            # Without a later line of an outer axis to land in, nothing is known of what such a kernel reads.
            if max(source.shape[:place], default=1) > 1 and source.format in (F32, F16):
                detail = f"ignores the broadcast of {name} along ne[{3 - place}], and reads on past its last index"
                fix = f"take the index modulo ne[{3 - place}] of {name}"
                yield Rewrite("node", "operand", detail, partial(_not_broadcast, name, place), fix)


def _not_broadcast(name: str, place: int, call: NodeCall) -> NodeCall:
    """The source at the full length of one axis, with its own strides, and with NaN after its end."""
    dense = _holding(_named_sources(call.node)[name], call[name])
    assert dense.storage.data is not None
    length = call.sizes[AXES[place]]
    data = np.append(dense.storage.data, np.full(length * dense.strides[place], NAN_BYTE, np.uint8))
    shape = *dense.shape[:place], length, *dense.shape[place + 1 :]
    return call.with_source(
        name, replace(dense, shape=shape, storage=replace(dense.storage, size=data.size, data=data))
    )


def _wrong_strides(name: str, source: Tensor) -> Iterator[Rewrite]:
    """The source read with other strides or from another place, each way only once."""

    def apply(detail: str, call: NodeCall) -> NodeCall:
        misread = dict(_misreadings(_named_sources(call.node)[name], name))[detail]
        return call.with_source(name, misread) if _is_inside(misread) else call

    seen = {_reach(source)}
    for detail, misread in _misreadings(source, name):
        if _reach(misread) not in seen and _is_inside(misread):
            seen.add(_reach(misread))
            yield Rewrite("node", "stride", detail, partial(apply, detail))


def _misreadings(source: Tensor, name: str) -> Iterator[tuple[str, Tensor]]:
    """The most specific come first. ggml's nb[i] is our strides[3 - i]."""

    def with_stride(axis: int, stride: int) -> Tensor:
        return replace(source, strides=(*source.strides[:axis], stride, *source.strides[axis + 1 :]))

    for axis in (2, 1, 0):
        without_gaps = source.strides[axis + 1] * _lengths(source)[axis + 1]
        yield f"ignores nb[{3 - axis}] of {name}, as if it had no gaps", with_stride(axis, without_gaps)
    yield f"ignores nb[0] of {name}, as if its values were adjacent", with_stride(3, source.format.block_bytes)
    yield f"ignores the strides of {name}, and reads it as contiguous", replace(source, strides=_dense_strides(source))
    for axis in (0, 1, 2):
        yield f"never steps along ne[{3 - axis}] of {name}, and always reads index 0", with_stride(axis, 0)
    for axis in (0, 1):
        yield f"takes nb[{2 - axis}] of {name} for nb[{3 - axis}]", with_stride(axis, source.strides[axis + 1])
        yield f"takes nb[{3 - axis}] of {name} for nb[{2 - axis}]", with_stride(axis + 1, source.strides[axis])
    yield f"ignores the offset of the view {name}", replace(source, offset=0)


def _lengths(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's shape, with its last axis in blocks."""
    return *tensor.shape[:3], tensor.shape[3] // tensor.format.block_size


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(math.prod(_lengths(tensor)[axis + 1 :]) * tensor.format.block_bytes for axis in range(4))


def _reach(tensor: Tensor) -> tuple[int, ...]:
    """Equal for two tensors of one shape that read the same bytes."""
    return tensor.offset, *(stride for stride, size in zip(tensor.strides, _lengths(tensor), strict=True) if size > 1)


def _is_inside(tensor: Tensor) -> bool:
    last = sum(stride * (size - 1) for stride, size in zip(tensor.strides, _lengths(tensor), strict=True))
    return tensor.offset + last + tensor.format.block_bytes <= tensor.storage.size
