"""Matrix products, and the ops that pick rows or experts by index. parity/ops has their bounds."""

from collections.abc import Iterator

import numpy as np

from parity.formats import BF16, F16, F32, FORMATS, I32, I64, Q8_0, Format
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, indices, integers, whole_blocks
from parity.numeric.bounded import Bounded, where

Q4_0, Q4_K, Q6_K = (FORMATS[name] for name in ("Q4_0", "Q4_K", "Q6_K"))
# Types that only ever hold activations or indices.
NOT_WEIGHTS = ("Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64")
WEIGHT_TYPES = tuple(format for name, format in FORMATS.items() if name not in NOT_WEIGHTS)
# One type for each way in which the CPU multiplies: tinyBLAS on floats and on blocks, repacked, and tiled.
TYPE_OF_EACH_PATH = (F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K)
CACHE_TYPES = (F32, F16, BF16, Q8_0, Q4_0)
ROWS = 16  # a multiple of the usual tiles, so that the tiled kernels take the product
EXPERTS, USED_EXPERTS = 5, 3


def _product(format: Format, weights: Shape, x: Shape) -> Sample:
    """The shapes have no row length for x, which is that of the weights."""
    length = whole_blocks(weights[3], format)
    matrix = Source((*weights[:3], length), format, is_weight=True)
    return Sample(matrix, (*x, length), shape=(*x, weights[2]), format=F32)


def _products(shape: Shape) -> Iterator[Sample]:
    sequences, heads, tokens, k = shape
    for format in TYPE_OF_EACH_PATH:
        # Two heads share each matrix, and then two sequences do. Last, one matrix serves all, as a model's weights do.
        yield _product(format, (sequences, heads, ROWS, k), (sequences, 2 * heads, tokens))
        yield _product(format, (sequences, 1, ROWS + 1, k), (2 * sequences, 1, tokens))
        yield _product(format, (1, 1, ROWS + 8, k), (1, heads, tokens))
    yield _product(Q4_0, (1, 1, ROWS, k), (sequences, heads, tokens))


def _large_products() -> Iterator[Sample]:
    for format in WEIGHT_TYPES:  # a batch with a ragged end, for every type, and one token
        yield _product(format, (1, 1, 72, 512), (1, 2, 23))
        yield _product(format, (1, 1, 80, 4352), (1, 1, 1))
    for format in (*TYPE_OF_EACH_PATH, FORMATS["Q5_0"], FORMATS["IQ4_NL"]):  # the edges of tiles, and many jobs
        for rows, tokens in ((36, 106), (280, 131), (67, 18), (30, 3), (272, 512)):
            yield _product(format, (1, 1, rows, 96), (1, 1, tokens))
    # An 8B model: the feed-forward layer while it decodes, and then a prompt of 512 tokens.
    yield _product(Q4_K, (1, 1, 14336, 4096), (1, 1, 1))
    yield _product(Q6_K, (1, 1, 1024, 14336), (1, 1, 9))
    yield _product(Q4_K, (1, 1, 1024, 4096), (1, 1, 512))
    yield _product(Q8_0, (1, 1, 128, 4096), (1, 1, 512))
    yield _product(F32, (1, 1, 128, 4096), (1, 1, 512))  # a router
    yield _product(F16, (1, 8, 64, 128), (1, 32, 512))  # attention's scores


def _expert_product(format: Format, weights: Shape, chosen: Source, rows: int = 1) -> Sample:
    """A token has `rows` rows: one for all its experts, or one for each."""
    length, (tokens, used) = whole_blocks(weights[3], format), chosen.shape[2:]
    matrices = Source((*weights[:3], length), format, is_dense=True, is_weight=True)
    return Sample(matrices, (1, tokens, rows, length), chosen, shape=(1, tokens, used, weights[2]), format=F32)


def _expert_products(shape: Shape) -> Iterator[Sample]:
    *_, tokens, k = shape
    chosen = indices((1, 1, tokens, USED_EXPERTS), EXPERTS)
    for format in (F32, F16, Q8_0, Q4_0, Q4_K, Q6_K):
        for rows in (1, USED_EXPERTS):
            yield _expert_product(format, (1, EXPERTS, ROWS + 8, k), chosen, rows)


def _large_expert_products() -> Iterator[Sample]:
    for format in (F16, Q8_0, Q4_0, Q4_K, Q6_K, FORMATS["MXFP4"]):
        yield _expert_product(format, (1, 8, 272, 256), indices((1, 1, 131, 2), 8), rows=2)
    yield _expert_product(Q4_K, (1, 128, 16, 512), indices((1, 1, 512, 8), 128))
    yield _expert_product(Q4_K, (1, 16, 768, 2048), indices((1, 1, 1, 8), 16))


def add_id(x: Bounded, biases: Bounded, experts: Bounded) -> Bounded:
    """For the nodes that no C kernel takes, in which a slot may have the expert -1. Such a slot gets no bias."""
    chosen = experts.value[0, 0].astype(int)
    return x + where(chosen[..., None] < 0, 0, biases[0, 0][chosen])


def get_rows(table: Bounded, rows: Bounded) -> Bounded:
    """For the nodes that no C kernel takes, whose table has integers."""
    return table.rearranged(lambda array: np.take_along_axis(array, rows.value[0, ..., None].astype(int), axis=2))


def _expert_biases(shape: Shape) -> Iterator[Sample]:
    *_, tokens, k = shape
    x, biases = (1, tokens, USED_EXPERTS, k), Source((1, 1, EXPERTS, k))
    yield Sample(x, biases, indices((1, 1, tokens, USED_EXPERTS), EXPERTS), shape=x)
    with_empty_slots = Source((1, 1, tokens, USED_EXPERTS), I32, integers(-1, 1), is_dense=True)
    yield Sample(Source((shape[0], *x[1:]), is_dense=True), biases, with_empty_slots).since_ggml(1)


def _lookups(shape: Shape) -> Iterator[Sample]:
    sequences, heads, rows, k = shape
    chosen = indices((1, sequences, heads, rows), rows + 2)
    for format in (F32, Q8_0):
        table = (sequences, heads, rows + 2, whole_blocks(k, format))
        yield Sample(Source(table, format), chosen, shape=(*shape[:3], table[3]), format=F32)
    yield Sample(indices((sequences, heads, rows + 2, k), 1000), chosen, shape=shape)


def _stores(shape: Shape) -> Iterator[Sample]:
    """Each sequence has its own places, which its heads share. Then it is the other way round."""
    sequences, heads, rows, k = shape
    for format, places, index_type in (
        *((format, (sequences, 1), I64) for format in CACHE_TYPES),
        (F16, (1, heads), I32),
    ):
        length = whole_blocks(k, format)
        cache = Source((sequences, heads, rows + 3, length), format)
        yield Sample((*shape[:3], length), indices((1, *places, rows), rows + 3, index_type), cache)


MUL_MAT = NodeOp("MUL_MAT", None, samples=_products, real_sizes=tuple(_large_products()))
MUL_MAT_ID = NodeOp("MUL_MAT_ID", None, samples=_expert_products, real_sizes=tuple(_large_expert_products()))
ADD_ID = NodeOp("ADD_ID", add_id, samples=_expert_biases)
GET_ROWS = NodeOp(
    "GET_ROWS",
    get_rows,
    samples=_lookups,
    real_sizes=[
        Sample(
            Source((1, 1, 4096, 4096), Q4_K, is_weight=True),
            indices((1, 1, 1, 512), 4096),
            shape=(1, 1, 512, 4096),
            format=F32,
        )
    ],
)
SET_ROWS = NodeOp(
    "SET_ROWS",
    None,
    samples=_stores,
    builder=lambda ggml, rows, places, destination: ggml.set_rows(destination, rows, places),
    writes_into=2,
    real_sizes=[Sample((1, 1, 512, 1024), indices((1, 1, 1, 512), 768, I64), Source((1, 1, 768, 1024), F16))],
)
