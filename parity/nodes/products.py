"""Matrix products, and the ops that pick rows or experts by index. parity/ops has their bounds."""

from collections.abc import Iterator

from parity.formats import BF16, F16, F32, FORMATS, I64, Q8_0
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, indices, whole_blocks

WEIGHT_TYPES = (F32, F16, BF16, Q8_0, FORMATS["Q4_0"], FORMATS["Q4_K"])
ROWS = 16  # a multiple of the usual tiles, so that the tiled kernels take the product
EXPERTS, USED_EXPERTS = 5, 3


def _products(shape: Shape) -> Iterator[Sample]:
    """Two heads share each matrix. Then the sequences share the matrices too."""
    sequences, heads, tokens, k = shape
    for format in WEIGHT_TYPES:
        length = whole_blocks(k, format)
        for weights in ((sequences, heads, ROWS, length), (1, heads, ROWS + 1, length)):
            x = (sequences, 2 * heads, tokens, length)
            yield Sample(Source(weights, format), x, shape=(*x[:3], weights[2]), format=F32)


def _expert_products(shape: Shape) -> Iterator[Sample]:
    """A token has one row for all its experts, or one for each."""
    *_, tokens, k = shape
    chosen = indices((1, 1, tokens, USED_EXPERTS), EXPERTS)
    for format, rows in ((F16, 1), (Q8_0, 1), (Q8_0, USED_EXPERTS)):
        length = whole_blocks(k, format)
        weights = Source((1, EXPERTS, ROWS, length), format, is_dense=True)
        yield Sample(weights, (1, tokens, rows, length), chosen, shape=(1, tokens, USED_EXPERTS, ROWS), format=F32)


def _expert_biases(shape: Shape) -> Iterator[Sample]:
    *_, tokens, k = shape
    x, biases = (1, tokens, USED_EXPERTS, k), Source((1, 1, EXPERTS, k), is_dense=True)
    yield Sample(x, biases, indices((1, 1, tokens, USED_EXPERTS), EXPERTS), shape=x)


def _lookups(shape: Shape) -> Iterator[Sample]:
    sequences, heads, rows, k = shape
    for format in (F32, F16, Q8_0):
        table = (sequences, heads, rows + 2, whole_blocks(k, format))
        chosen = indices((1, sequences, heads, rows), rows + 2)
        yield Sample(Source(table, format), chosen, shape=(*shape[:3], table[3]), format=F32)


def _stores(shape: Shape) -> Iterator[Sample]:
    """Each sequence has its own places, which its heads share."""
    sequences, heads, rows, k = shape
    for format in (F32, F16, Q8_0):
        length = whole_blocks(k, format)
        places = indices((1, sequences, 1, rows), rows + 3, I64)
        yield Sample((*shape[:3], length), places, Source((sequences, heads, rows + 3, length), format))


MUL_MAT = NodeOp("MUL_MAT", None, samples=_products)
MUL_MAT_ID = NodeOp("MUL_MAT_ID", None, samples=_expert_products)
ADD_ID = NodeOp("ADD_ID", None, samples=_expert_biases)
GET_ROWS = NodeOp("GET_ROWS", None, samples=_lookups)
SET_ROWS = NodeOp(
    "SET_ROWS",
    None,
    samples=_stores,
    builder=lambda ggml, rows, places, destination: ggml.set_rows(destination, rows, places),
    writes_into=2,
)
