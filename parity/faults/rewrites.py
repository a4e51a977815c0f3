"""Faults as rewrites of a node. A faulty kernel gives the right result of the rewritten node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

from parity.nodes import NODE_OPS
from parity.nodes.sample import Number
from parity.trace.graph import Node, Tensor


@dataclass(frozen=True)
class Rewrite:
    cause: str  # a slug, as in `parity check`
    detail: str
    apply: Callable[[Node], Node] = field(compare=False)


def params_of(node: Node) -> dict[str, Number]:
    """Those that the formula of its op reads."""
    op = NODE_OPS.get(node.op)
    return {name: op.read_params(node.params)[name] for name in op.formula_params} if op else {}


def with_param(name: str, value: Number, detail: str = "") -> Rewrite:
    return Rewrite("setting", detail, partial(_with_params, {name: value}))


def wrong_params(node: Node) -> Iterator[Rewrite]:
    """Each pair of like parameters swapped, and each parameter with a likely wrong value or with another's."""
    params = params_of(node)
    for (name, given), (other, value) in combinations(params.items(), 2):
        if value != given and type(value) is type(given):
            swap = {name: value, other: given}
            yield Rewrite("setting", f"has {name} and {other} swapped", partial(_with_params, swap))
    for name, given in params.items():
        likely = (0, 1, given - 1, given + 1, 2 * given) if isinstance(given, int) else (0, 1, -given)
        others = [value for value in params.values() if type(value) is type(given)]
        for value in dict.fromkeys((*likely, *others)):
            if value != given:
                yield with_param(name, value, f"acts as if {name} were {value:g} where it is {given:g}")


def _with_params(changes: dict[str, Number], node: Node) -> Node:
    op = NODE_OPS[node.op]
    return replace(node, params=op.op_params(op.read_params(node.params) | changes))


def misread_sources(node: Node) -> Iterator[Rewrite]:
    """Each source read with other strides or from another place, and two like sources swapped."""
    for index, source in enumerate(node.sources):
        if source is None:
            continue
        seen = {_reach(source)}
        for detail, misread in _misreadings(source, f"src{index}"):
            if _reach(misread) not in seen and _is_inside(misread):
                seen.add(_reach(misread))
                yield Rewrite("stride", detail, partial(_with_sources, {index: misread}))
    first, second = (*node.sources, None)[:2]
    if first and second and (first.shape, first.type) == (second.shape, second.type):
        yield Rewrite("operand", "has src0 and src1 swapped", partial(_with_sources, {0: second, 1: first}))


def _misreadings(source: Tensor, name: str) -> Iterator[tuple[str, Tensor]]:
    """The most specific come first. ggml's nb[i] is our strides[3 - i]."""

    def with_stride(axis: int, stride: int) -> Tensor:
        return replace(source, strides=(*source.strides[:axis], stride, *source.strides[axis + 1 :]))

    lengths = _lengths(source)
    dense = [source.format.block_bytes] * 4
    for axis in (2, 1, 0):
        dense[axis] = dense[axis + 1] * lengths[axis + 1]
        without_gaps = source.strides[axis + 1] * lengths[axis + 1]
        yield f"ignores nb[{3 - axis}] of {name}, as if it had no gaps", with_stride(axis, without_gaps)
    yield f"ignores nb[0] of {name}, as if its values were adjacent", with_stride(3, source.format.block_bytes)
    yield f"ignores the strides of {name}, and reads it as contiguous", replace(source, strides=tuple(dense))
    for axis in (0, 1, 2):
        yield f"never steps along ne[{3 - axis}] of {name}, and always reads index 0", with_stride(axis, 0)
    for axis in (0, 1):
        yield f"takes nb[{2 - axis}] of {name} for nb[{3 - axis}]", with_stride(axis, source.strides[axis + 1])
        yield f"takes nb[{3 - axis}] of {name} for nb[{2 - axis}]", with_stride(axis + 1, source.strides[axis])
    yield f"ignores the offset of the view {name}", replace(source, offset=0)


def _lengths(tensor: Tensor) -> tuple[int, ...]:
    return *tensor.shape[:3], tensor.shape[3] // tensor.format.block_size


def _reach(tensor: Tensor) -> tuple[int, ...]:
    """Equal for two tensors of one shape that read the same bytes."""
    return tensor.offset, *(stride for stride, size in zip(tensor.strides, _lengths(tensor), strict=True) if size > 1)


def _is_inside(tensor: Tensor) -> bool:
    last = sum(stride * (size - 1) for stride, size in zip(tensor.strides, _lengths(tensor), strict=True))
    return tensor.offset + last + tensor.format.block_bytes <= tensor.storage.size


def _with_sources(changes: dict[int, Tensor], node: Node) -> Node:
    return replace(node, sources=tuple(changes.get(index, source) for index, source in enumerate(node.sources)))
