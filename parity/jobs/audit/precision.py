"""The sound arithmetics that an engine may have: what it does to a product's operands, and to its cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError, nearest
from parity.formats import BF16, F16, F32, Q8_0, Format, Plain
from parity.jobs.audit.ideal import ideal
from parity.numeric.precision import ROUNDOFF, WHOLE_ROW, Precision, rounded_to
from parity.ops import OPS
from parity.ops.base import CSignature

_STORE = next(op for op in OPS.values() if CSignature.of(op).updates)  # the op that fills a cache

FLOAT32 = Precision("float32")
USUAL = Precision("llama.cpp's activations", "usual")
COARSE = Precision("a coarse exp, square root or sine", is_coarse=True)
PER_TOKEN = Precision("8-bit activations with a scale for each token", WHOLE_ROW, F16)
RESULT_NAMES: dict[Format, str] = {F16: "float16", BF16: "bfloat16"}


def precisions(traced_caches: Iterable[Format]) -> list[Precision]:
    """The arithmetics to try, in order. One with narrow operands also allows an F16 cache."""
    caches = dict.fromkeys((BF16, Q8_0, *traced_caches))
    others = [cache for cache in caches if cache not in (F16, F32) and cache in _STORE.formats]
    return [
        FLOAT32,
        Precision("F16 cache", cache=F16),
        Precision(USUAL.name, "usual", F16),
        Precision("Q8_0 activations", 32, F16),
        Precision("F16 operands", F16, F16),
        Precision("BF16 operands", BF16, BF16),
        *(Precision(f"{cache} cache", cache=cache) for cache in others),
        *(Precision(f"{USUAL.name}, {cache} cache", "usual", cache) for cache in others),
        *(Precision(f"8-bit activations in blocks of {size}", size, F16) for size in (64, 128)),
        PER_TOKEN,
    ]


@dataclass(frozen=True)
class Arithmetic:
    """What the user says that the engine computes in."""

    name: str
    operands: Format | None  # of its products; none for 8-bit activations

    def allows(self, precision: Precision) -> bool:
        is_8_bit = not isinstance(precision.operands, Format)
        return precision.operands in (F32, self.operands) or (is_8_bit and self.operands is None)

    def sound_runs(self, results: Format, traced_caches: Iterable[Format]) -> list[Precision]:
        """Such engines as are common, each with the noisiest cache that it is likely to have."""
        caches = [
            BF16 if self.operands is BF16 else F16,
            *(cache for cache in traced_caches if cache in _STORE.formats),
        ]
        cache = max(caches, key=lambda cache: ROUNDOFF.get(cache, 1))
        if self.operands is None:
            return [
                Precision(self.name, "usual", cache, results=results),
                Precision(self.name, 32, cache, results=results),
            ]
        return [Precision(self.name, self.operands, cache, results=self.operands)]


ARITHMETICS = {
    name: Arithmetic(name, operands)
    for name, operands in {"float32": F32, "float16": F16, "bfloat16": BF16, "int8": None}.items()
}


def arithmetic_named(name: str | None) -> Arithmetic | None:
    if name is not None and name not in ARITHMETICS:
        raise ParityError(f"--arithmetic {name!r} is unknown. {nearest(name, ARITHMETICS)}")
    return None if name is None else ARITHMETICS[name]


def rounded(fmt: Format, values: Floats) -> Floats:
    if fmt is F32:
        return values
    if isinstance(fmt, Plain):
        return rounded_to(fmt, values)
    rows = values.reshape(-1, values.shape[-1])
    if rows.shape[1] % fmt.block_size:  # a transposed cache is filled value by value, in a token's order
        if values.size % fmt.block_size:
            return values
        rows = values.reshape(-1, fmt.block_size)
    cache = np.zeros((len(rows), fmt.row_bytes(rows.shape[1])), np.uint8)
    case = _STORE(fmt).case("", x=rows, indices=np.arange(len(rows)), cache=cache)
    return fmt.dequantize(ideal(case)[0]).reshape(values.shape)
