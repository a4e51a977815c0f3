"""Products with weights, by BLAS. An op's own float64 bound costs too much for every row of a model."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import F32, Format
from parity.jobs.audit.precision import rounded
from parity.ops.base import Case, CSignature

FLOATS = "x_float"  # the operand that holds a product's activations before they are quantized
WEIGHTS_DECODED_AT_ONCE = 1 << 20  # 4 MB of float32, so that a large matrix is never decoded whole
MAX_CACHED_WEIGHTS = 1 << 24  # 64 MB of float32


def is_product(case: Case) -> bool:
    """Whether the case multiplies float activations by one or more matrices."""
    return CSignature.of(case.op).packs is not None and FLOATS in case


def plain_products(case: Case) -> Sequence[Case]:
    """Splits a product with several matrices, as of experts, into products with one matrix each."""
    return [case] if case[FLOATS].ndim == 2 else CSignature.of(case.op).equivalents(case)


def joined(case: Case, outputs: Sequence[Array]) -> Array:
    """The case's output, put together from the outputs of its `plain_products`."""
    return outputs[0] if case[FLOATS].ndim == 2 else CSignature.of(case.op).assembled(case, outputs)


class Weights:
    """Decodes weights to float32. It caches the rows that were used last, since a span is run several times over."""

    def __init__(self) -> None:
        self._cache: dict[object, tuple[Array, Floats]] = {}  # the least recently used first

    def stretches(self, case: Case, rounded_to: Format = F32) -> Iterator[tuple[slice, Floats]]:
        """The matrix of a plain product, some rows at a time: which rows, and their decoded values."""
        blocks, at_once = case[str(CSignature.of(case.op).packs)], max(1, WEIGHTS_DECODED_AT_ONCE // case.k)
        for first in range(0, len(blocks), at_once):
            rows = slice(first, first + at_once)
            yield rows, self._decoded(case.op.format, blocks[rows], rounded_to)

    def _decoded(self, fmt: Format, blocks: Array, rounded_to: Format) -> Floats:
        if blocks.flags.writeable:  # not the model's, so the same address may soon hold other values
            return rounded(rounded_to, fmt.dequantize(blocks))
        key = blocks.__array_interface__["data"], blocks.shape, fmt, rounded_to
        if key in self._cache:
            _, values = self._cache.pop(key)
        elif rounded_to is F32:
            values = fmt.dequantize(blocks)
        else:
            values = rounded(rounded_to, self._decoded(fmt, blocks, F32))
        self._cache[key] = blocks, values  # holding the blocks keeps their address from being reused
        while sum(cached.size for _, cached in self._cache.values()) > MAX_CACHED_WEIGHTS:
            del self._cache[next(iter(self._cache))]
        return values

    def times(self, case: Case, rounded_to: Format = F32) -> Floats:
        """The product's output in float32, with the weights first rounded to `rounded_to`."""
        outputs = [
            np.hstack([part[FLOATS] @ weights.T for _, weights in self.stretches(part, rounded_to)])
            for part in plain_products(case)
        ]
        return joined(case, outputs)
