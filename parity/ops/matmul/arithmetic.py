"""The sound ways to treat a matmul's activations, and which of them an output is closest to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from parity.arrays import Array, Bytes, as_bytes, unwritten
from parity.formats import BF16, F16, F32, Q8_0, Q8_K, Activation, Format, Rounding, activations_of, encode_activations
from parity.ops.base import Arithmetic, Bound, Case, CSignature, Soundness
from parity.ops.matmul import other_methods
from parity.ops.matmul.bound import bound_of
from parity.ops.matmul.device_methods import device_methods
from parity.ops.matmul.other_methods import OTHER_FORMAT, Method, distinct

MIN_MISFIT_RATIO = 8  # another method must fit so much better than llama.cpp's to be named
PLAIN_ROUNDING = 2  # in ulps of the terms' total size: so close a fit leaves no other method to be told apart
MIN_WORK_TO_SAMPLE, SAMPLED_ROWS = 1 << 16, 4  # multiply-adds, and rows

INSTEAD = {"sum-recomputed": "takes Q8_1's stored half-precision sum", "offset-in-float": "has no such offset"}
NEAREST = tuple(
    Rounding(scaling, ties, fused)
    for fused in (False, True)
    for scaling in ("reciprocal", "direct", "divide")
    for ties in ("away", "even", "up")
)


class MatmulArithmetic(Arithmetic):
    def __init__(self, case: Case, x_format: Format | None) -> None:
        self.case, self.usual, self.is_reference = case, activations_of(case.op.format), x_format is None
        self.x_format = x_format or (F32 if case.floats_only else self.usual)
        # Each bound costs time, so it is made when it is first asked for.
        self._common, self._rare = _Lazily(self._common_methods()), _Lazily(self._rare_methods())

    @property
    def methods(self) -> Iterator[Method]:
        return chain(self._common, self._rare)

    @property
    def bounds(self) -> Sequence[Bound]:
        return [method.bound for method in self._common]

    @property
    def every_bound(self) -> Iterator[Bound]:
        return (method.bound for method in self.methods)

    def _roundings(self, target: Activation) -> tuple[Rounding, ...]:
        """The ways to round activations to `target` that count as sound. Only where there are ties does it matter that
        a kernel may break them unlike any llama.cpp."""
        return (*target.roundings, *NEAREST) if self.case.floats_only else target.roundings

    def _encodings(self, target: Format) -> list[Bytes]:
        roundings = self._roundings(target) if isinstance(target, Activation) else (None,)
        return distinct(encode_activations(target, self.case["x_float"], rounding) for rounding in roundings)

    def _rare_methods(self) -> Iterator[Method]:
        case, x_format = self.case, self.x_format
        if self.is_reference and x_format is not F32:  # a BLAS backend multiplies by the floats
            yield from MatmulArithmetic(case, F32)._common if "x_float" in case else ()
            return
        if x_format is F32:
            yield from other_methods.under_stored_scale(case)
        yield from other_methods.narrow_operands(
            case, x_format.dequantize(CSignature.of(case.op).passed(case, x_format)["x"])
        )
        if x_format is F32:
            yield from other_methods.sixteen_bits(case)
            yield from other_methods.either_way_at_ties(case)
            yield from other_methods.asymmetric(case)
        # Last, because its bound is the widest.
        if isinstance(quantized := self.usual if x_format is F32 else x_format, Activation):
            for x in [case.x] if x_format is self.usual else self._encodings(quantized):
                yield from other_methods.offset_in_float(case, quantized, x)

    def _common_methods(self) -> Iterator[Method]:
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
            yield from other_methods.float_scaled(case, (32, None), self._roundings(Q8_0))
        if usual.has_field("s"):
            yield Method(given(stored_sum=False), "sum-recomputed", "sums the activations itself")

    def closest(self, got: Array) -> Method:
        """The method that best explains the output. On long rows several methods fit within the bound, so the closest
        decides."""

        def distance(method: Method) -> tuple[int, float]:
            return method.bound.outside(got).sum(), method.bound.misfit(got) * (MIN_MISFIT_RATIO if method.cause else 1)

        def fits(method: Method) -> bool:
            return not method.bound.outside(got).any()

        # Of a generated case it is only asked whether any method fits.
        if self.case.generated and (first := next(filter(fits, self._common), None)):
            return first
        usual = next(iter(self._common))
        if fits(usual) and usual.bound.misfit(got) * (self.case.k + 8) <= PLAIN_ROUNDING:
            return usual
        common = list(self._common)
        best = min(common, key=distance) if len(common) > 1 else common[0]
        if fits(best) or not self._is_near(got) or not self._sample_fits_a_rare_method(got, best.bound):
            return best
        # A method whose bound does not apply fits anything.
        decided = common[0].bound.applies.sum() / 2
        return next((method for method in self._rare if fits(method) and method.bound.applies.sum() >= decided), best)

    def _is_near(self, got: Array) -> bool:
        """Whether the output is near enough for any sound method to explain it. No sound method is further off than a
        few percent of a row's terms, so there is no need to try them."""
        bound = next(iter(self._common)).bound
        return bool(replace(bound, allowed=bound.allowed * 2**20 / 8).outside(got).mean() < 0.5)

    def _sample_fits_a_rare_method(self, got: Array, missed: Bound) -> bool:
        """A method treats each output on its own, so one that misses the furthest few cannot fit the whole."""
        if self.case.work < MIN_WORK_TO_SAMPLE:
            return True
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(np.abs(got - missed.exact) / missed.allowed, nan=np.inf)
        shares[~missed.outside(got)] = 0
        token = shares.max(axis=1).argmax()
        lines = {"tokens": np.array([token]), "rows": np.argsort(shares[token])[-SAMPLED_ROWS:]}
        sample = MatmulArithmetic(self.case.take(**lines), None if self.is_reference else self.x_format)
        part = self.case.part_of(got, **lines)
        return any(not method.bound.outside(part).any() for method in sample._rare)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        method = self.closest(got)
        usual = next(iter(self._common)).bound
        bad, undecided = method.bound.outside(got) | unwritten(got), ~usual.applies
        if self.case.generated and self.usual is BF16:  # its models have activations that F16 cannot hold
            bad |= ~np.isfinite(got) & ~undecided
        if bad.any():
            ideal = np.where(method.bound.applies, method.bound.exact, usual.exact).astype(np.float32)
            return Soundness("wrong", bad=bad, ideal=ideal, undecided=undecided, bound=method.bound)
        if method.cause is None:
            return Soundness("rounding", undecided=undecided, bound=method.bound)
        instead = INSTEAD.get(method.cause, f"uses {self.usual} activations")
        return Soundness("approximate", method.cause, method.how, instead, undecided=undecided, bound=method.bound)

    def on_a_device(self) -> Arithmetic:
        return _OnADevice(self) if "x_float" in self.case else self


class _OnADevice(Arithmetic):
    def __init__(self, on_cpu: MatmulArithmetic) -> None:
        self._on_cpu, self._methods = on_cpu, _Lazily(device_methods(on_cpu.case))

    @property
    def bounds(self) -> Sequence[Bound]:
        return self._on_cpu.bounds

    @property
    def every_bound(self) -> Iterator[Bound]:
        yield from self._on_cpu.every_bound
        yield from (method.bound for method in self._methods)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        sound = self._on_cpu.judge(got, want)
        if sound.verdict == "rounding" or unwritten(got).any():
            return sound
        # Of two methods that fit, the narrower is the likelier. But an offset in float passes for any small error.
        rival = sound.bound if sound.bad is None and sound.cause != "offset-in-float" else None
        for method in self._methods:
            if rival and np.median(rival.allowed) <= np.median(method.bound.allowed):
                return sound
            if not method.bound.outside(got).any():
                return Soundness("approximate", method.cause, method.how, undecided=sound.undecided, bound=method.bound)
        if sound.bad is None:
            return sound
        bound = min((method.bound for method in self._methods), key=lambda bound: bound.outside(got).sum())
        return replace(sound, bad=bound.outside(got), ideal=bound.exact.astype(np.float32), bound=bound)


class _Lazily:
    """Methods that can be gone through many times, and are made once."""

    def __init__(self, methods: Iterator[Method]) -> None:
        self._made: list[Method] = []
        self._rest = methods

    def __iter__(self) -> Iterator[Method]:
        yield from self._made[:]
        for method in self._rest:
            self._made.append(method)
            yield method
