"""What an engine may do to a weight on its way from the file: each is a rewrite of the nodes that read it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.arrays import Array, Floats, as_bytes
from parity.formats import F32, Coded, Format
from parity.formats.coded import INT8_LEVELS, Unpacked, striped
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.gguf_reader import Tensor as Weight
from parity.jobs.audit.engine_tokens import EMBEDDINGS
from parity.jobs.audit.fault_kinds import THE_WEIGHTS, Candidate, WeightFault
from parity.jobs.audit.rope_orders import rotated_nodes
from parity.jobs.audit.spans import Graph, Span, weights_of
from parity.samples.make import dense_tensor
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

MAX_CHANGED_VALUES = 1 << 27  # a changed weight is held whole, in float32
LAYER = re.compile(r"(?<=blk\.)\d+")


def weight_faults(model: GgufFile, graph: Graph, span: Span) -> Iterator[Candidate]:
    """The faults of each weight in the span by itself, and those that several weights would have together."""
    readers = _readers(model, span)
    heads = {node.label: rope.output.shape[-1] for node, rope in rotated_nodes(graph, graph.steps[0])}
    sharing: dict[WeightFault, list[Weight]] = {}
    for weight, nodes in readers.items():
        # A table of embeddings is large, and few faults are common in it.
        is_table = nodes[0].op == "GET_ROWS"
        faults = [*_misreadings(model, weight.format), *(() if is_table else _other_weights(model, weight))]
        if weight.rows == 1:
            faults += _offsets(model, nodes[0].op)
        elif not is_table:
            faults += _layouts(model, weight, heads.get(nodes[0].label))
        elif weight.name != EMBEDDINGS:
            faults.append(_not_added(model))
        for fault in faults:
            sharing.setdefault(fault, []).append(weight)
            yield fault, nodes
    for fault, weights in sharing.items():
        in_layers = [weight for weight in weights if LAYER.search(weight.name)]
        of_norms = [weight for weight in weights if "norm" in weight.name]
        of_others = [weight for weight in weights if weight not in of_norms]
        for group in dict.fromkeys(map(tuple, (weights, in_layers, of_norms, of_others))):
            if len(group) > 1:
                yield fault, tuple(node for node in span.nodes if any(node in readers[weight] for weight in group))
    yield from _of_other_modules(model, readers)
    for first, second in _pairs(list(readers)):
        swap = partial(_swapped, model, _without_layer(first), _without_layer(second))
        yield _fault(model, "other-weight", f"has {THE_WEIGHTS} swapped", swap), (*readers[first], *readers[second])


def _readers(model: GgufFile, span: Span) -> dict[Weight, tuple[Node, ...]]:
    readers: dict[Weight, tuple[Node, ...]] = {}
    for node in span.nodes:
        for source in weights_of(node)[:1]:
            weight = model.tensors[source.storage.name]
            if math.prod(source.shape) == weight.elements <= MAX_CHANGED_VALUES:
                readers[weight] = (*readers.get(weight, ()), node)
    return readers


def rare_weight_faults(model: GgufFile, span: Span) -> Iterator[Candidate]:
    """Weights that are quantized, or read at a wrong offset or stride in an array that has all the layers'."""
    for weight, nodes in _readers(model, span).items():
        if weight.rows > 1 and weight.format.block_size == 1:
            yield from ((fault, nodes) for fault in _quantizations(model))
        if (layer := _layer_of(weight)) is None:
            continue
        offsets = {f"one value too {way}": sign for way, sign in (("late", 1), ("early", -1))}
        if weight.rows > 1:
            offsets |= {f"one row too {way}": sign * weight.k for way, sign in (("late", 1), ("early", -1))}
        for size in dict.fromkeys(other.elements for other in model.tensors.values() if _layer_of(other) == layer):
            if offset := layer * (size - weight.elements):
                offsets[f"as if each layer had {size:,} of its values, and not {weight.elements:,}"] = offset
        for words, offset in offsets.items():
            yield (
                _fault(model, "stride", f"reads {THE_WEIGHTS} {words}", partial(_from_offset, model, offset)),
                nodes,
            )
        if weight.rows == weight.k:
            detail = f"multiplies by {THE_WEIGHTS} in place, so each output overwrites an input that later ones need"
            yield _fault(model, "operand", detail, _in_place), nodes
        if 1 < weight.rows != weight.k:
            detail = f"reads {THE_WEIGHTS} with a stride of {weight.rows:,} between rows, and not {weight.k:,}"
            yield _fault(model, "stride", detail, partial(_with_other_stride, model)), nodes
        for other in model.tensors.values():
            if _without_layer(other) == _without_layer(weight) and other is not weight and other.shape == weight.shape:
                detail = f"uses {other.name} in place of {THE_WEIGHTS}"
                yield _fault(model, "other-weight", detail, partial(_values_of_another, other)), nodes


def _in_all_layers(model: GgufFile, weight: Weight, places: Array) -> Floats:
    """The values at these places from the weight's start, if the other layers' lie around it. Zeros beyond them."""
    values = np.zeros(places.shape, np.float32)
    later, within = np.divmod(places, weight.elements)
    for by in range(later.min(), later.max() + 1):
        other = model.tensors.get(LAYER.sub(str((_layer_of(weight) or 0) + by), weight.name))
        if other and other.shape == weight.shape:
            values[later == by] = _values(other).ravel()[within[later == by]]
    return values


def _in_place(weight: Weight) -> Array:
    """The matrix with the same result: each row reads the outputs before its own, and the inputs from there on."""
    values = _values(weight).reshape(weight.rows, weight.k).astype(np.float64)
    return np.linalg.solve(np.eye(weight.k) - np.tril(values, -1), np.triu(values))


def _from_offset(model: GgufFile, offset: int, weight: Weight) -> Floats:
    return _in_all_layers(model, weight, offset + np.arange(weight.elements))


def _with_other_stride(model: GgufFile, weight: Weight) -> Floats:
    return _in_all_layers(model, weight, np.arange(weight.rows)[:, None] * weight.rows + np.arange(weight.k))


def _of_other_modules(model: GgufFile, readers: Mapping[Weight, tuple[Node, ...]]) -> Iterator[Candidate]:
    """Several weights that are another's together: a weight with its bias, or all those of a layer."""

    def renamed(old: str, new: str, weight: Weight) -> Floats:
        return _values(model.tensors[weight.name.replace(old, new, 1)])

    prefixes = []
    for weight in readers:
        if _kind(weight) == "bias":
            others = _likely_mistaken_for(model, weight)
            prefixes += [(weight.name.removesuffix("bias"), other.name.removesuffix("bias")) for other in others]
        if (layer := _layer_of(weight)) is not None:
            prefixes += [(f"blk.{layer}.", f"blk.{other}.") for other in (layer - 1, layer + 1, 0) if other != layer]
    for old, new in dict.fromkeys(prefixes):
        weights = [weight for weight in readers if weight.name.startswith(old)]
        others_found = [model.tensors.get(weight.name.replace(old, new, 1)) for weight in weights]
        is_possible = all(other and other.shape == own.shape for own, other in zip(weights, others_found, strict=True))
        if is_possible and len(weights) > 1:
            fault = _fault(model, "other-weight", f"uses {new}* in place of {old}*", partial(renamed, old, new))
            yield fault, tuple(node for weight in weights for node in readers[weight])


def _fault(model: GgufFile, cause: str, detail: str, values_of: Callable[[Weight], Array]) -> WeightFault:
    def apply(call: NodeCall) -> NodeCall:
        source = weights_of(call.node)[0]
        values = np.ascontiguousarray(values_of(model.tensors[source.storage.name]), np.float32)
        changed = dense_tensor(source.name, source.shape, F32)
        storage = replace(changed.storage, kind="weight", data=as_bytes(values.reshape(source.shape)).ravel())
        return call.with_source(f"src{call.node.sources.index(source)}", replace(changed, storage=storage))

    return WeightFault("node", cause, detail, apply)


def _values(weight: Weight) -> Floats:
    return weight.format.dequantize(weight.data).reshape(weight.shape)


def _not_added(model: GgufFile) -> WeightFault:
    return _fault(model, "unused-weight", f"does not add {THE_WEIGHTS}", lambda weight: np.zeros(weight.shape))


def _offsets(model: GgufFile, op: str) -> Iterator[WeightFault]:
    """The faults of a bias or a gain, which `op` applies."""
    if op == "ADD":
        yield _not_added(model)
        yield _fault(model, "weight-offset", f"adds {THE_WEIGHTS} twice", lambda weight: 2 * _values(weight))
        yield _fault(model, "weight-offset", f"subtracts {THE_WEIGHTS}", lambda weight: -_values(weight))
        return
    yield _fault(model, "unused-weight", f"does not multiply by {THE_WEIGHTS}", lambda weight: np.ones(weight.shape))
    # Gemma's checkpoints store a norm's weight less 1, and its GGUFs store the weight itself.
    yield _fault(model, "weight-offset", f"adds 1 to {THE_WEIGHTS}", lambda weight: _values(weight) + 1)
    yield _fault(model, "weight-offset", f"subtracts 1 from {THE_WEIGHTS}", lambda weight: _values(weight) - 1)


def _layouts(model: GgufFile, example: Weight, head_size: int | None) -> Iterator[WeightFault]:
    def read_by_columns(weight: Weight) -> Array:
        return _values(weight).reshape(-1, weight.k, weight.shape[-2]).swapaxes(1, 2)

    def with_rows_in_groups_of(size: int, weight: Weight) -> Array:
        """Transposes each head's rows, as a matrix with rows of this size."""
        assert head_size
        return _values(weight).reshape(-1, head_size // size, size, weight.k).swapaxes(1, 2)

    yield _fault(model, "transposed", f"reads {THE_WEIGHTS} transposed", read_by_columns)
    if example.shape[-2] != example.k:
        detail = f"has stored {THE_WEIGHTS} transposed, and reads it as if it had not"
        yield _fault(model, "transposed", detail, lambda weight: _values(weight).swapaxes(-1, -2))
    if head_size:
        detail = f"has the rows of {THE_WEIGHTS} reordered: a head's even rows come first, as in a checkpoint"
        yield _fault(model, "row-order", detail, partial(with_rows_in_groups_of, 2))
        detail = f"has the rows of {THE_WEIGHTS} reordered: a head's halves are interleaved, as llama's converter does"
        yield _fault(model, "row-order", detail, partial(with_rows_in_groups_of, head_size // 2))


def _quantizations(model: GgufFile) -> Iterator[WeightFault]:
    """Of a weight that the model has in floats."""

    def quantized(group: Callable[[Weight], int], weight: Weight) -> Array:
        groups = _values(weight).reshape(-1, group(weight))
        step = np.abs(groups).max(axis=1, keepdims=True) / 127
        return np.asarray(np.rint(groups / np.where(step > 0, step, 1)) * step)

    scales: dict[str, Callable[[Weight], int]] = {
        "one scale for all its values": lambda weight: weight.elements,
        "a scale for each row": lambda weight: weight.k,
        "a scale for each 32 values": lambda _: 32,
        "a scale for each 64 values": lambda _: 64,
    }
    for words, group in scales.items():
        detail = f"quantizes {THE_WEIGHTS} to 8 bits, with {words}"
        yield _fault(model, "half-precision", detail, partial(quantized, group))


def _without_layer(weight: Weight) -> str:
    return LAYER.sub("N", weight.name)


def _kind(weight: Weight) -> str:
    """The end of its name, which is "weight" or "bias"."""
    return weight.name.rpartition(".")[2]


def _layer_of(weight: Weight) -> int | None:
    found = LAYER.search(weight.name)
    return int(found[0]) if found else None


def _other_weights(model: GgufFile, weight: Weight) -> Iterator[WeightFault]:
    for other in _likely_mistaken_for(model, weight):
        detail = f"uses {other.name} in place of {THE_WEIGHTS}"
        yield _fault(model, "other-weight", detail, partial(_values_of_another, other))


def _likely_mistaken_for(model: GgufFile, weight: Weight) -> Iterator[Weight]:
    """Those of its shape in its layer or in none, and the same one of the first, the last and the nearest layers."""
    layer = _layer_of(weight)
    last = max(_layer_of(other) or 0 for other in model.tensors.values())
    for other in model.tensors.values():
        if other is weight or other.shape != weight.shape or _kind(other) != _kind(weight):
            continue
        other_layer, is_same_kind = _layer_of(other), _without_layer(other) == _without_layer(weight)
        if layer is None:
            is_likely = other_layer in (None, 0, last)
        else:
            is_likely = other_layer in ((0, layer - 1, layer + 1, last) if is_same_kind else (layer, None))
        if is_likely:
            yield other


def _values_of_another(other: Weight, _: Weight) -> Floats:
    return _values(other)


def _pairs(weights: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    for index, first in enumerate(weights):
        for second in weights[index + 1 :]:
            is_of_one_module = first.name.rpartition(".")[0] == second.name.rpartition(".")[0]
            is_alike = _kind(first) == _kind(second) and _layer_of(first) == _layer_of(second)
            if first.shape == second.shape and (is_alike or is_of_one_module):
                yield first, second


def _swapped(model: GgufFile, first: str, second: str, weight: Weight) -> Floats:
    other = second if _without_layer(weight) == first else first
    return _values(model.tensors.get(other.replace("blk.N", f"blk.{_layer_of(weight)}"), weight))


def _misreadings(model: GgufFile, format: Format) -> Iterator[WeightFault]:
    """Wrong decoders. Each is the format's own description of its blocks, with one part changed or misused."""
    if not isinstance(format, Coded) or not format.code_bits:
        return

    def fault(cause: str, detail: str, misuse: Callable[[Unpacked], Unpacked] = replace, **layout: Any) -> WeightFault:
        def values_of(weight: Weight) -> Array:
            if weight.format is not format:  # the same weight of another layer
                return _values(weight)
            return misuse(replace(format, **layout).unpack(weight.data)).combine(np.float32)

        return _fault(model, cause, f"misreads the {format} blocks of {THE_WEIGHTS}: {detail}", values_of)

    low, *high = format.code_bits
    if low.width == 4:
        yield fault("layout", "it swaps the low and high nibbles", code_bits=(replace(low, shift=4 - low.shift), *high))
    if low.width < 8:
        neighbours = striped(low.field, format.block_size, low.width, stripe=1)
        yield fault("layout", "it takes the codes in a byte for neighbours", code_bits=(neighbours, *high))
    if high:
        yield fault("high-bits", "it drops the codes' high bits", code_bits=(low,), table=format.levels)
    if format.zero_point:
        yield fault("zero-point", "it does not subtract the zero point", zero_point=0)
        for zero_point in (format.zero_point - 1, format.zero_point + 1):
            yield fault("zero-point", f"it subtracts {zero_point} for {format.zero_point}", zero_point=zero_point)
    if format.scale_bits:
        yield fault("group-scales", "it ignores the groups' scales", scale_levels=(1,) * len(format.scale_levels))
    yield fault("block-pairing", "it gives every block the scale of its row's first", _with_first_scale)
    if format.levels == INT8_LEVELS:
        yield fault("unsigned-weights", "it takes the codes for unsigned", lambda parts: replace(parts, q=parts.codes))
    if format.min_field:
        yield fault("mins", "it leaves out the mins", lambda parts: replace(parts, mins=0 * parts.mins))
        yield fault("mins", "it gives the mins the wrong sign", lambda parts: replace(parts, mins=-parts.mins))


def _with_first_scale(parts: Unpacked) -> Unpacked:
    return replace(parts, d=np.broadcast_to(parts.d[:, :1], parts.d.shape))
