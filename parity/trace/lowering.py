"""Restates a node of a trace as cases for kernels. Strides and broadcasting end here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.formats.plain import F32
from parity.inputs.case import Case, Op
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import ROPE_MODES, Number
from parity.trace.graph import Node, row_positions
from parity.trace.memory import Memory

COPY_OPS = ("CONT", "DUP", "CPY")
ROPE_OFFSET = 15  # the parameter that says where in a head the rotated elements begin


class NoKernel(Exception):
    """No kernel can run a node. The message completes its op's name, as in `with YaRN`."""


def is_copy(node: Node) -> bool:
    """It only moves bytes, so there is no arithmetic to supply."""
    return node.op in COPY_OPS and node.source(0).type == node.output.type


def _refuse(condition: object, what: str) -> None:
    if condition:
        raise NoKernel(what)


def _has_source(node: Node, index: int) -> bool:
    return index < len(node.sources) and node.sources[index] is not None


def _numbers(node: Node, index: int, memory: Memory, *types: str) -> Array:
    source = node.source(index)
    _refuse(source.type not in (types or ("F32",)), f"on {source.type}")
    return memory.read(source).view(source.format.dtype["value"])


def _repeated(array: Array, shape: tuple[int, ...]) -> Floats:
    """ggml broadcasts by repeating the whole of a shorter axis."""
    return np.tile(array, [whole // part for whole, part in zip(shape, array.shape, strict=True)]).astype(np.float32)


def _by_rows(section: str, node: Node, x: Array, given: dict[str, Number], **others: Array) -> list[Case]:
    rows = {role: array.reshape(-1, x.shape[-1]) for role, array in others.items()}
    return [DecoderCase(Op(section, F32), node.label, x.reshape(-1, x.shape[-1]), others=rows, given=given)]


def _binary(node: Node, memory: Memory) -> list[Case]:
    x = _numbers(node, 0, memory)
    return _by_rows(node.op.lower(), node, x, {}, y=_repeated(_numbers(node, 1, memory, "F32", "F16"), x.shape))


def _scale(node: Node, memory: Memory) -> list[Case]:
    _refuse(node.float_param(1), "with a bias")
    x = _numbers(node, 0, memory)
    return _by_rows("mul", node, x, {}, y=np.full_like(x, node.float_param(0)))


def _swiglu(node: Node, memory: Memory) -> list[Case]:
    x = _numbers(node, 0, memory)
    if _has_source(node, 1):
        return _by_rows("swiglu", node, x, {}, y=_numbers(node, 1, memory))
    gate, up = np.split(x, 2, axis=-1)[:: -1 if node.params[1] else 1]
    return _by_rows("swiglu", node, gate, {}, y=up)


def _soft_max(node: Node, memory: Memory) -> list[Case]:
    _refuse(node.float_param(1) > 0, "with ALiBi")
    _refuse(_has_source(node, 2), "with sinks")
    x, given = _numbers(node, 0, memory), {"scale": node.float_param(0)}
    if not _has_source(node, 1):
        return _by_rows("soft_max", node, x, given)
    mask = _numbers(node, 1, memory, "F32", "F16")[:, :, : x.shape[2]]  # older releases pad it with more rows
    return _by_rows("soft_max", node, x, given, mask=_repeated(mask, x.shape))


def _rope(node: Node, memory: Memory) -> list[Case]:
    dims, mode = node.params[1:3]
    base, scale, yarn, attn_factor = map(node.float_param, range(5, 9))
    _refuse(mode not in ROPE_MODES.values(), f"in mode {mode}")
    _refuse(yarn, "with YaRN")
    _refuse(node.params[ROPE_OFFSET], "with an offset")
    others = {"positions": _numbers(node, 1, memory, "I32").ravel()}
    if _has_source(node, 2):
        others["factors"] = _numbers(node, 2, memory).ravel()[: dims // 2]
    given = {"dims": dims, "mode": mode, "freq_base": base, "freq_scale": scale, "attn_factor": attn_factor}
    return [DecoderCase(Op("rope", F32), node.label, x, others=others, given=given) for x in _numbers(node, 0, memory)]


def _get_rows(node: Node, memory: Memory) -> list[Case]:
    op, indices = Op("get_rows", node.source(0).format), _numbers(node, 1, memory, "I32")[0]
    tables = memory.read(node.source(0))
    return [
        DecoderCase(op, node.label, tables[i], others={"indices": indices[i]}) for i in np.ndindex(indices.shape[:2])
    ]


def _set_rows(node: Node, memory: Memory) -> list[Case]:
    x, output = _numbers(node, 0, memory), node.output
    indices = np.ravel_multi_index(row_positions(memory.read(node.source(1)), node), output.shape[:3])
    cache = memory.read(output).view(output.format.dtype["value"]).reshape(-1, x.shape[-1])
    others = {"indices": indices.ravel().astype(np.int64), "cache": cache}
    return [DecoderCase(Op("set_rows", output.format), node.label, x.reshape(-1, x.shape[-1]), others=others)]


def _mul_mat(node: Node, memory: Memory) -> list[Case]:
    """One case for each matrix of weights, with all the heads that share it as its tokens. `x` is still floats."""
    fmt = node.source(0).format
    _refuse(node.params[1], "as a Hadamard transform")
    _refuse(not fmt.dot_type, f"on {fmt}")
    w, x = memory.read(node.source(0)), _numbers(node, 1, memory)
    x = x.reshape(len(x), w.shape[1], -1, x.shape[-1])
    return [
        Case(Op("matmul", fmt), node.label, as_bytes(x[i, j]), w=w[i * len(w) // len(x), j], x_float=x[i, j])
        for i, j in np.ndindex(x.shape[:2])
    ]


LOWERINGS: dict[str, Callable[[Node, Memory], list[Case]]] = {
    "ADD": _binary,
    "MUL": _binary,
    "SCALE": _scale,
    "RMS_NORM": lambda node, memory: _by_rows(
        "rms_norm", node, _numbers(node, 0, memory), {"eps": node.float_param(0)}
    ),
    "SILU": lambda node, memory: _by_rows("silu", node, _numbers(node, 0, memory), {}),
    "SWIGLU": _swiglu,
    "SOFT_MAX": _soft_max,
    "ROPE": _rope,
    "GET_ROWS": _get_rows,
    "SET_ROWS": _set_rows,
    "MUL_MAT": _mul_mat,
}


def cases_of(node: Node, memory: Memory, name: str) -> list[Case]:
    """Their outputs, one after another, are the node's."""
    _refuse(node.op not in LOWERINGS, "")
    _refuse(node.output.type not in (("F32", "F16") if node.op == "SET_ROWS" else ("F32",)), f"to {node.output.type}")
    return [replace(case, name=name) for case in LOWERINGS[node.op](node, memory)]


def recorded_outputs(node: Node, cases: Sequence[Case]) -> Sequence[Array]:
    """What llama.cpp computed for each case."""
    assert node.data is not None
    first, values = cases[0], node.data.view(cases[0].out_dtype)
    if isinstance(first, DecoderCase) and first.spec.updates:
        cache = first.others[first.spec.updates].copy()
        cache[first.others["indices"]] = values.reshape(first.x.shape)
        return [cache]
    return list(values.reshape(len(cases), *first.out_shape))


def node_data(node: Node, cases: Sequence[Case], outputs: Sequence[Array]) -> Bytes:
    """The reverse: outputs laid out like `node.data`."""
    assert node.data is not None
    first = cases[0]
    if isinstance(first, DecoderCase) and first.spec.updates:
        outputs = [outputs[0][first.others["indices"]]]
    return as_bytes(np.stack(outputs)).reshape(node.data.shape)
