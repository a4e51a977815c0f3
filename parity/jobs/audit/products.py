"""Products with weights, by BLAS. An op's own float64 bound costs too much for every row of a model."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import F32, Format
from parity.jobs.audit.precision import rounded
from parity.ops.base import Case, CSignature

FLOATS = "x_float"
WEIGHTS_AT_ONCE, WEIGHTS_KEPT = 1 << 20, 1 << 24


def is_product(case: Case) -> bool:
    return CSignature.of(case.op).packs is not None and FLOATS in case


def plain_products(case: Case) -> Sequence[Case]:
    """Each has one matrix. `joined` makes the case's output of theirs."""
    return [case] if case[FLOATS].ndim == 2 else CSignature.of(case.op).equivalents(case)


def joined(case: Case, outputs: Sequence[Array]) -> Array:
    return outputs[0] if case[FLOATS].ndim == 2 else CSignature.of(case.op).assembled(case, outputs)


class Weights:
    """Keeps the rows that were used last, since a span is computed several times over."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Array, Floats]] = {}

    def stretches(self, case: Case, rounded_to: Format = F32) -> Iterator[tuple[slice, Floats]]:
        blocks, at_once = case[str(CSignature.of(case.op).packs)], max(1, WEIGHTS_AT_ONCE // case.k)
        for first in range(0, len(blocks), at_once):
            rows = slice(first, first + at_once)
            yield rows, self._values(case.op.format, blocks[rows], rounded_to)

    def _values(self, fmt: Format, blocks: Array, rounded_to: Format) -> Floats:
        if blocks.flags.writeable:  # not the model's, so the same address may soon hold other values
            return rounded(rounded_to, fmt.dequantize(blocks))
        key = blocks.__array_interface__["data"], blocks.shape, fmt, rounded_to
        if key in self._kept:
            _, values = self._kept.pop(key)
        else:
            values = (
                fmt.dequantize(blocks) if rounded_to is F32 else rounded(rounded_to, self._values(fmt, blocks, F32))
            )
        self._kept[key] = blocks, values
        while sum(it.size for _, it in self._kept.values()) > WEIGHTS_KEPT:
            del self._kept[next(iter(self._kept))]
        return values

    def times(self, case: Case, rounded_to: Format = F32) -> Floats:
        outputs = [
            np.hstack([part[FLOATS] @ weights.T for _, weights in self.stretches(part, rounded_to)])
            for part in plain_products(case)
        ]
        return joined(case, outputs)
