"""The sound ways to treat a matmul's activations, and which of them an output is closest to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from parity.arrays import Array, Bytes, as_bytes, unwritten
from parity.formats import BF16, F16, F32, Q8_0, Q8_K, Activation, Format, Rounding, activations_of, encode_activations
from parity.formats.activations import REFERENCE, to_codes
from parity.ops.base import Arithmetic, Bound, Case, Soundness
from parity.ops.matmul.bound import bound_of

CLEARLY_BETTER = 8  # another method must fit so much better than llama.cpp's to be named
OTHER_FORMAT = "activation-format"
NEAREST = tuple(
    Rounding(scaling, ties, fused)
    for fused in (False, True)
    for scaling in ("reciprocal", "direct", "divide")
    for ties in ("away", "even", "up")
)


@dataclass(frozen=True)
class Method:
    bound: Bound
    cause: str | None = None  # None for llama.cpp's way
    how: str = ""


class MatmulArithmetic(Arithmetic):
    def __init__(self, case: Case, x_format: Format | None) -> None:
        self.case, self.usual, self.is_reference = case, activations_of(case.op.format), x_format is None
        self.x_format = x_format or (F32 if case.floats_only else self.usual)

    @cached_property
    def methods(self) -> list[Method]:
        return list(self._methods())

    @property
    def bounds(self) -> Sequence[Bound]:
        return [method.bound for method in self.methods]

    @cached_property
    def rarer_methods(self) -> list[Method]:
        """They cost time, so they are tried when no other fits."""
        case = self.case
        if self.x_format is not F32:
            # A BLAS backend multiplies by the floats.
            return MatmulArithmetic(case, F32).methods if self.is_reference and "x_float" in case else []
        methods = list(self._float_scaled({str(width): width for width in (16, 64, 128, 256)}))
        if case.k % Q8_0.block_size == 0:
            how = "converts to Q8_0 with codes chosen under the rounded half-precision scale"
            methods.append(Method(bound_of(case, Q8_0, _under_stored_scale(case["x_float"])), OTHER_FORMAT, how))
        return methods

    def _roundings(self, target: Activation) -> tuple[Rounding, ...]:
        """Only where there are ties does it matter that a kernel may break them unlike any llama.cpp."""
        return (*target.roundings, *NEAREST) if self.case.floats_only else target.roundings

    def _encodings(self, target: Format) -> list[Bytes]:
        roundings = self._roundings(target) if isinstance(target, Activation) else (None,)
        return _distinct(encode_activations(target, self.case["x_float"], rounding) for rounding in roundings)

    def _float_scaled(self, widths: dict[str, int]) -> Iterator[Method]:
        for name, width in widths.items():
            if self.case.k % width == 0:
                how = f"uses 8-bit codes with a float32 scale for every {name}"
                for x in _distinct(_requantized(self.case["x_float"], width, it) for it in self._roundings(Q8_0)):
                    yield Method(bound_of(self.case, F32, as_bytes(x)), OTHER_FORMAT, how)

    def _methods(self) -> Iterator[Method]:
        case, given, usual = self.case, partial(bound_of, self.case), self.usual
        if self.x_format is usual and usual is not F32:
            yield Method(given())
        elif self.x_format is not F32:
            x = self._encodings(self.x_format)[0]
            for stored_sum in (True, False) if self.x_format.has_field("s") else (True,):
                yield Method(given(self.x_format, x, stored_sum), OTHER_FORMAT, f"takes {self.x_format}")
            return
        else:
            yield from (Method(given(usual, x)) for x in self._encodings(usual))
            if usual is not F32:
                unquantized = given(F32, as_bytes(case["x_float"]))
                yield Method(unquantized, "activations-not-quantized", "multiplies by the floats")
            for other in (Q8_0, Q8_K, F16, BF16):
                if other is not usual and case.k % other.block_size == 0:
                    for x in self._encodings(other):
                        yield Method(given(other, x), OTHER_FORMAT, f"converts to {other}")
            yield from self._float_scaled({"32": 32, "row": case.k})
        if usual.has_field("s"):
            yield Method(given(stored_sum=False), "sum-recomputed", "sums the activations itself")

    def closest(self, got: Array) -> Method:
        """On long rows several methods fit within the bound, so the closest decides."""

        def distance(method: Method) -> tuple[int, float]:
            return method.bound.outside(got).sum(), method.bound.misfit(got) * (CLEARLY_BETTER if method.cause else 1)

        best = min(self.methods, key=distance) if len(self.methods) > 1 else self.methods[0]
        if not best.bound.outside(got).any():
            return best
        fitting = [it for it in self.rarer_methods if not self.is_reference or not it.bound.outside(got).any()]
        return min([best, *fitting], key=distance)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        method = self.closest(got)
        bad, undecided = method.bound.outside(got) | unwritten(got), ~self.methods[0].bound.applies
        if bad.any():
            return Soundness("wrong", bad=bad, ideal=method.bound.exact.astype(np.float32), undecided=undecided)
        if method.cause is None:
            return Soundness("rounding", undecided=undecided)
        recomputes = method.cause == "sum-recomputed"
        instead = "takes Q8_1's stored half-precision sum" if recomputes else f"uses {self.usual} activations"
        return Soundness("approximate", method.cause, method.how, instead, undecided=undecided)


def _distinct(arrays: Iterable[Array]) -> list[Array]:
    return list({array.tobytes(): array for array in arrays}.values())


def _requantized(values: Array, width: int, rounding: Rounding) -> Array:
    blocks = values.reshape(len(values), -1, width)
    peak = np.abs(blocks).max(axis=-1)
    return np.asarray(to_codes(blocks, peak, rounding) * (peak / np.float32(127))[..., None]).reshape(values.shape)


def _under_stored_scale(values: Array) -> Bytes:
    d = Q8_0.read_d(Q8_0.blocks(Q8_0.quantize(values)))
    return Q8_0.from_codes(to_codes(values.reshape(*d.shape, -1), d * np.float32(127), REFERENCE), d)
