"""The fixed matmul cases. Short rows decide right or wrong; long rows identify the float order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.arrays import Bytes, Floats
from parity.formats import Activation, Coded, activations_of, encode_activations
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations, real_weights
from parity.ops.base import Case, Op
from parity.ops.blocks.op import SUM_OVERFLOW, extreme_weights

EDGE_HALVES = np.array([0x0001, 0x03FF, 0x0400, 0x8001, 0x0200, 0x0000, 0x8000, 0x7BFF], np.uint16).view(np.float16)
EDGE_EXPONENTS = (0, 1, 2, 64, 127, 128, 200, 255)
MINUS_128 = "llama.cpp's quantizers never emit an activation of -128, and its x86 vector kernels get it wrong too"


def matmul_case(op: Op, name: str, w: Bytes, x_float: Floats) -> Case:
    return op.case(name, w=w, x=encode_activations(activations_of(op.format), x_float), x_float=x_float)


def random_case(op: Op, name: str, rows: int, tokens: int, k: int, spread: int = 2, large: bool = False) -> Case:
    noise = Noise(f"{op} {name}")
    w = noise.weights(op.format, rows, k, spread, large)
    return matmul_case(op, name, w, noise.activations(activations_of(op.format), tokens, k, spread, large))


def matmul_cases(op: Op) -> Iterator[Case]:
    unit = unit_length(op.format)
    narrow = unit < 256
    yield matmul_case(op, "real", real_weights(op.format), real_activations(9, 1536))
    yield random_case(op, "one-block", 16, 8, unit)
    for count, tokens in ((2, 7), (3, 5), (5, 2), (9, 1)):  # llama.cpp changes kernel at 2 tokens and at 8
        yield random_case(op, f"blocks-{count}", 16, tokens, count * unit)
    if op.format.block_size == 1:
        yield random_case(op, "ragged", 8, 5, 101)
    yield random_case(op, "order", 16, 9, unit * (33 if narrow else 7), spread=4, large=True)
    yield replace(random_case(op, "shapes", 72, 33, unit * (5 if narrow else 2)), probed=True)
    with_bias = random_case(op, "bias", 56, 6, unit * (3 if narrow else 1))
    yield replace(with_bias.having(bias=Noise(f"{op} biases").floats(56)), probed=True)
    for k in (8192 + unit, 28672):
        yield matmul_case(op, f"long-{k}", Noise(f"{op} {k}").weights(op.format, 8, k), real_activations(5, k))
    w = Noise(f"{op} edges").weights(op.format, 8, 2 * unit)
    one_hot = np.eye(unit, dtype=np.float32) * np.float32(127)
    yield matmul_case(op, "one-hot", w[:, : op.format.row_bytes(unit)], one_hot)
    if isinstance(x := activations_of(op.format), Activation):
        yield from _weight_edges(op, w)
        yield from _activation_edges(op, x, w)


def _weight_edges(op: Op, w: Bytes) -> Iterator[Case]:
    fmt, k = op.format, op.format.row_length(w)
    blocks = fmt.blocks(w.copy())
    for field, edges in (("d", EDGE_HALVES), ("m", EDGE_HALVES), ("dmin", EDGE_HALVES), ("e", EDGE_EXPONENTS)):
        if fmt.has_field(field):
            blocks[field] = np.array(edges)[:, None]
    x_float = Noise(f"{op} weight-scales").activations(activations_of(op.format), 4, k)
    yield matmul_case(op, "weight-scales", blocks.view(np.uint8), x_float)

    # Q8_K turns its peak into -127, so codes of +127 need one value of the other sign ahead of them.
    extremes = np.full((4, k), 127, np.float32)
    extremes[1] = -127
    extremes[2, :: activations_of(op.format).block_size] = -127
    extremes[3, ::2] = -127
    yield matmul_case(
        op, "extremes", extreme_weights(fmt, k // fmt.block_size) if isinstance(fmt, Coded) else w, extremes
    )


def _activation_edges(op: Op, x: Activation, w: Bytes) -> Iterator[Case]:
    noise, k = Noise(f"{op} activation edges"), op.format.row_length(w)
    blocks = noise.activations(x, 8, k).reshape(8, -1, x.block_size)
    codes = np.rint(127 * blocks / np.abs(blocks).max(axis=-1, keepdims=True)).reshape(8, k)
    scales = np.array([*EDGE_HALVES[:3], 0, 2.0**-106, 2.0**-34, 2.0**-20, 8], np.float32)
    yield matmul_case(op, "activation-scales", w, codes * scales[:, None])
    yield replace(matmul_case(op, "ties", w, noise.ties(8, k, x.block_size)), floats_only=True)

    lowest = noise.integers(-128, -126, 4, k // x.block_size, x.block_size)
    lowest[0] = -128
    yield replace(op.case("minus-128", w=w, x=x.from_codes(lowest, 1.0)), advisory=MINUS_128)
    if x.has_field("s"):
        overflow = matmul_case(op, "sum-overflow", w, np.full((1, k), 2048, np.float32))
        yield replace(overflow, advisory=SUM_OVERFLOW)
