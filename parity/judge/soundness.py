"""Whether an output is right arithmetic, whichever order or tie rule it took. This needs no reference's bits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import Activation, Coded, Format
from parity.formats.activations import Q8_0, Q8_K, REFERENCE, Rounding, encode_activations, to_codes
from parity.formats.plain import BF16, F16, F32
from parity.inputs.case import Case
from parity.judge.bound import Bound, Bounds
from parity.judge.compare import unwritten
from parity.judge.result import Verdict

NEAR_TIE = 127 * 2.0**-21  # in codes: a few float32 roundings of the largest
CLEARLY_BETTER = 8
OTHER_FORMAT = "activation-format"
NEAREST = tuple(
    Rounding(scaling, ties, fused)
    for fused in (False, True)
    for scaling in ("reciprocal", "direct", "divide")
    for ties in ("away", "even", "up")
)


@dataclass(frozen=True)
class Soundness:
    verdict: Verdict  # the best that is left if the bits differ: rounding, approximate or wrong
    cause: str | None = None
    detail: str = ""
    bad: Array | None = None  # where it is wrong
    ideal: Array | None = None  # what to show beside those values
    undecided: Array | None = None  # where the bound does not apply


SOUND = Soundness("rounding")


@dataclass(frozen=True)
class Method:
    """One way to treat the activations."""

    bound: Bound
    cause: str | None = None  # None for llama.cpp's way
    detail: str = ""


class MatmulSoundness:
    def __init__(self, case: Case, x_format: Format, bounds: Bounds) -> None:
        self.case, self.x_format, self.bounds = case, x_format, bounds
        self._instead = f"where llama.cpp uses {case.op.activations} activations"

    @cached_property
    def methods(self) -> list[Method]:
        return list(self._methods())

    @cached_property
    def rarer_methods(self) -> list[Method]:
        """Of a kernel that takes floats. They cost time, so they are tried when no other fits."""
        case = self.case
        if self.x_format is not F32:
            return []
        methods = list(self._float_scaled({str(width): width for width in (16, 64, 128, 256)}))
        if case.k % Q8_0.block_size == 0 and case.x_float is not None:
            detail = f"converts to Q8_0 with codes chosen under the rounded half-precision scale {self._instead}"
            methods.append(Method(self.bounds.given(Q8_0, _under_stored_scale(case.x_float)), OTHER_FORMAT, detail))
        return methods

    def _roundings(self, target: Activation) -> tuple[Rounding, ...]:
        """Only where there are ties does it matter that a kernel may break them unlike any llama.cpp."""
        return (*target.roundings, *NEAREST) if self.case.floats_only else target.roundings

    def _encodings(self, target: Format) -> list[Bytes]:
        x_float = self.case.x_float
        assert x_float is not None
        if not isinstance(target, Activation):
            return [encode_activations(target, x_float)]
        return _distinct(target.quantize(x_float, rounding) for rounding in self._roundings(target))

    def _float_scaled(self, widths: dict[str, int]) -> Iterator[Method]:
        x_float = self.case.x_float
        assert x_float is not None
        for name, width in widths.items():
            detail = f"uses 8-bit codes with a float32 scale for every {name} {self._instead}"
            if self.case.k % width == 0:
                for x in _distinct(_requantized(x_float, width, rounding) for rounding in self._roundings(Q8_0)):
                    yield Method(self.bounds.given(F32, as_bytes(x)), OTHER_FORMAT, detail)

    def _methods(self) -> Iterator[Method]:
        case, given, usual, instead = self.case, self.bounds.given, self.case.op.activations, self._instead
        if self.x_format is usual and usual is not F32:
            yield Method(given(usual, case.x))
        elif self.x_format is not F32:
            x = self._encodings(self.x_format)[0]
            yield Method(given(self.x_format, x), OTHER_FORMAT, f"takes {self.x_format} {instead}")
            if self.x_format.has_field("s"):
                yield Method(
                    given(self.x_format, x, stored_sum=False), OTHER_FORMAT, f"takes {self.x_format} {instead}"
                )
            return
        else:
            assert case.x_float is not None
            yield from (Method(given(usual, x)) for x in self._encodings(usual))
            if usual is not F32:
                unquantized = given(F32, as_bytes(case.x_float))
                yield Method(unquantized, "activations-not-quantized", f"multiplies by the floats {instead}")
            for other in (Q8_0, Q8_K, F16, BF16):
                for x in self._encodings(other) if other is not usual and case.k % other.block_size == 0 else ():
                    yield Method(given(other, x), OTHER_FORMAT, f"converts to {other} {instead}")
            yield from self._float_scaled({"32": 32, "row": case.k})
        if usual.has_field("s"):
            detail = "sums the activations itself where llama.cpp takes Q8_1's stored half-precision sum"
            yield Method(given(usual, case.x, stored_sum=False), "sum-recomputed", detail)

    def closest(self, got: Array) -> Method:
        """On long rows several methods fit within the bound, so the closest decides."""

        def distance(method: Method) -> tuple[int, float]:
            return method.bound.outside(got).sum(), method.bound.misfit(got) * (CLEARLY_BETTER if method.cause else 1)

        if len(self.methods) == 1:
            return self.methods[0]
        best = min(self.methods, key=distance)
        return min([best, *self.rarer_methods], key=distance) if best.bound.outside(got).any() else best

    def of(self, got: Array) -> Soundness:
        method = self.closest(got)
        bad, undecided = method.bound.outside(got) | unwritten(got), ~self.methods[0].bound.applies
        if bad.any():
            with np.errstate(all="ignore"):
                return Soundness("wrong", bad=bad, ideal=method.bound.exact.astype(np.float32), undecided=undecided)
        return Soundness(
            "approximate" if method.cause else "rounding", method.cause, method.detail, undecided=undecided
        )


def _distinct(arrays: Iterable[Array]) -> list[Array]:
    return list({array.tobytes(): array for array in arrays}.values())


def _requantized(values: Array, width: int, rounding: Rounding) -> Array:
    blocks = values.reshape(len(values), -1, width)
    peak = np.abs(blocks).max(axis=-1)
    with np.errstate(all="ignore"):
        return np.asarray(to_codes(blocks, peak, rounding) * (peak / np.float32(127))[..., None]).reshape(values.shape)


def _under_stored_scale(values: Array) -> Bytes:
    d = Q8_0.read_d(Q8_0.blocks(Q8_0.quantize(values)))
    with np.errstate(all="ignore"):
        return Q8_0.from_codes(to_codes(values.reshape(*d.shape, -1), d * np.float32(127), REFERENCE), d)


def dequantizer_soundness(case: Case, got: Array) -> Soundness:
    ideal = case.canonical(case.op.format.dequantize(case.x))
    bad = (got != ideal) & ~(np.isnan(got) & np.isnan(ideal))
    return Soundness("wrong", bad=bad, ideal=ideal) if bad.any() else SOUND


def _rounds_from(stored: Array, ideal: Array) -> Array:
    """Whether `stored` is `ideal` rounded to its type, give or take float32 arithmetic on the way."""
    slack = np.abs(ideal) * 2.0**-21
    return np.asarray(
        (stored >= (ideal - slack).astype(stored.dtype)) & (stored <= (ideal + slack).astype(stored.dtype))
    )


def _sound_activation_blocks(fmt: Activation, values: Array, got: Bytes) -> Array:
    blocks = fmt.blocks(got)
    x, q, d = values.astype(np.float64).reshape(*blocks.shape, -1), blocks["qs"].astype(np.int32), blocks["d"]
    step = np.abs(x).max(axis=-1) / 127 * np.where(np.signbit(d), -1, 1)
    nearest_code = (np.abs(x - q * step[..., None]) <= np.abs(step)[..., None] * (0.5 + NEAR_TIE)).all(axis=-1)
    sound = _rounds_from(d, step) & (nearest_code | (d == 0))
    if fmt.has_field("s"):
        sound &= _rounds_from(blocks["s"], step * q.sum(axis=-1))
    if fmt.has_field("bsums"):
        sound &= (blocks["bsums"] == q.reshape(*blocks["bsums"].shape, 16).sum(axis=-1)).all(axis=-1) | (d == 0)
    return np.asarray(sound)


def quantizer_soundness(case: Case, got: Bytes, want: Bytes | None) -> Soundness:
    """Weight quantizers can only be held to `want`, a reference's bytes."""
    fmt = case.op.format
    with np.errstate(all="ignore"):
        if isinstance(fmt, Activation):
            sound, want = _sound_activation_blocks(fmt, case.x, got), fmt.quantize(case.x) if want is None else want
        elif want is None:
            return SOUND
        else:
            shape = (case.rows, -1, fmt.block_size)
            x, ours, theirs = (it.reshape(shape) for it in (case.x, fmt.exact_values(got), fmt.exact_values(want)))
            # A block's scale was stored as a half, but its codes were chosen under the float32.
            slack = np.abs(x).max(axis=-1, keepdims=True) * 2.0**-10 * (fmt.block_size > 1)
            at_tie = (np.abs(x - (ours + theirs) / 2) <= slack) & (np.abs(ours - theirs) >= 4 * slack)
            sound = ((ours == theirs) | at_tie | (np.isnan(ours) & np.isnan(theirs))).all(axis=-1)
            if isinstance(fmt, Coded) and fmt.zero_point:
                # Peaks of one size and both signs are a tie too: either may give the scale its sign.
                d, their_d = (fmt.read_d(fmt.blocks(it)) for it in (got, want))
                within_a_step = (np.abs(ours - x) <= np.abs(d)[..., None] + slack).all(axis=-1)
                sound |= (x.max(axis=-1) == -x.min(axis=-1)) & (d == -their_d) & within_a_step
            searches = fmt.name.startswith("IQ") or (isinstance(fmt, Coded) and fmt.groups > 1)
            if searches and not sound.all() and np.sum((ours - x) ** 2) <= 1.1 * np.sum((theirs - x) ** 2):
                return Soundness("approximate", "scale-search", "finds other scales, which fit about as well")
    bad = np.repeat(~sound, fmt.block_bytes, axis=1) & (got != want)
    return Soundness("wrong", bad=bad, ideal=want) if bad.any() else SOUND
