"""Whether a quantizer's blocks are right, whichever tie rule it took."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from parity.arrays import Array, Bytes, Doubles, Floats
from parity.formats import F32, Coded, Format, Plain, encode_activations
from parity.inputs.real import real_weights
from parity.ops.base import SOUND, Arithmetic, Case, Soundness

NEAR_TIE = 127 * 2.0**-21  # in codes: a few float32 roundings of the largest
# A sound quantizer's error, as a multiple of llama.cpp's: over many blocks, and in any one. Truncation gives 2.
MAX_RMS_RATIO, MAX_BLOCK_ERROR_RATIO, MANY_BLOCKS = 1.3, 3, 8
SEARCH_ERROR_TOLERANCE = 0.05  # a search that took the other branch at a near-tie ends about as well
MAX_CLIPPED_SHARE = 0.25  # under a scale that is a power of two, a peak just below 8 becomes 6
TINY_PEAK = 1e-3  # below it a block's scale is a subnormal half, which has few bits or none


def searches(fmt: Format) -> bool:
    """Whether llama.cpp tries many scales for a block."""
    return fmt.name.startswith("IQ") or (isinstance(fmt, Coded) and fmt.groups > 1)


def block_errors(fmt: Format, x: Floats, blocks: Bytes) -> Doubles:
    """[rows, blocks]: the root mean square, as a share of the block's peak."""
    values = x.astype(np.float64).reshape(len(x), -1, fmt.block_size)
    errors = fmt.exact_values(blocks).reshape(values.shape) - values
    return np.asarray(np.sqrt(np.mean(errors**2, axis=-1)) / np.maximum(np.abs(values).max(axis=-1), TINY_PEAK))


def _rms(errors: Doubles) -> float:
    return float(np.sqrt(np.mean(errors**2)))


@cache
def _largest_real_error(fmt: Format) -> float:
    return float(block_errors(fmt, F32.dequantize(real_weights(F32)), real_weights(fmt)).max())


def _rounds_from(stored: Array, ideal: Array) -> Array:
    """Whether `stored` is `ideal` rounded to its type, give or take float32 arithmetic on the way."""
    slack = np.abs(ideal) * 2.0**-21
    lowest, highest = (ideal - slack).astype(stored.dtype), (ideal + slack).astype(stored.dtype)
    return np.asarray((stored >= lowest) & (stored <= highest))


def _unless_sound(fmt: Format, sound_blocks: Array, got: Bytes, want: Bytes) -> Soundness:
    bad = np.repeat(~sound_blocks, fmt.block_bytes, axis=1) & (got != want)
    return Soundness("wrong", bad=bad, ideal=want) if bad.any() else SOUND


@dataclass(frozen=True)
class NearestCodes(Arithmetic):
    """An activation block: its scale is its peak over 127, each code is a nearest one, and its sums are the codes'."""

    case: Case

    @property
    def value(self) -> Bytes:
        return encode_activations(self.case.op.format, self.case.x)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        fmt = self.case.op.format
        blocks = fmt.blocks(got)
        x, q, d = self.case.doubles("x").reshape(*blocks.shape, -1), blocks["qs"].astype(np.int32), blocks["d"]
        step = np.abs(x).max(axis=-1) / 127 * np.where(np.signbit(d), -1, 1)
        nearest_code = (np.abs(x - q * step[..., None]) <= np.abs(step)[..., None] * (0.5 + NEAR_TIE)).all(axis=-1)
        sound = _rounds_from(d, step) & (nearest_code | (d == 0))
        if fmt.has_field("s"):
            sound &= _rounds_from(blocks["s"], step * q.sum(axis=-1))
        if fmt.has_field("bsums"):
            sound &= (blocks["bsums"] == q.reshape(*blocks["bsums"].shape, 16).sum(axis=-1)).all(axis=-1) | (d == 0)
        if sound.all():
            return SOUND
        return _unless_sound(fmt, sound, got, self.value if want is None else want)


@dataclass(frozen=True)
class ByComparison(Arithmetic):
    """A weight quantizer has no one right answer, so it can only be held to a reference's bytes."""

    case: Case

    @property
    def value(self) -> Bytes | None:
        """The one right output, or None. Only a cast to another float type has one."""
        fmt = self.case.op.format
        return fmt.encode(self.case.x) if isinstance(fmt, Plain) else None

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        if want is None:
            is_cast = isinstance(self.case.op.format, Plain)  # which has one right answer
            return self._alone(got) if self.case.generated or is_cast else SOUND
        fmt, shape = self.case.op.format, (self.case.rows, -1, self.case.op.format.block_size)
        x, ours, theirs = (
            array.reshape(shape) for array in (self.case.x, fmt.exact_values(got), fmt.exact_values(want))
        )
        # A block's scale was stored as a half, but its codes were chosen under the float32.
        slack = np.abs(x).max(axis=-1, keepdims=True) * (2.0**-10 if fmt.block_size > 1 else 0.0)
        at_tie = (np.abs(x - (ours + theirs) / 2) <= slack) & (np.abs(ours - theirs) >= 4 * slack)
        sound = ((ours == theirs) | at_tie | (np.isnan(ours) & np.isnan(theirs))).all(axis=-1)
        has_two_peaks = x.max(axis=-1) == -x.min(axis=-1)
        if isinstance(fmt, Coded) and fmt.zero_point:
            # Peaks of one size and both signs are a tie too: either may give the scale its sign.
            d, their_d = (fmt.read_d(fmt.blocks(data)) for data in (got, want))
            within_a_step = (np.abs(ours - x) <= np.abs(d)[..., None] + slack).all(axis=-1)
            sound |= has_two_peaks & (d == -their_d) & within_a_step
        if sound.all():
            return SOUND
        errors, their_errors = (block_errors(fmt, self.case.x, data) for data in (got, want))
        if searches(fmt):
            as_well = np.abs(errors - their_errors) <= SEARCH_ERROR_TOLERANCE * their_errors
            if as_well.all() and (sound.mean() >= 0.5 or sound.size < MANY_BLOCKS):
                return SOUND
            # Where llama.cpp happens to fit a block very well, another search need not.
            sound = errors <= MAX_BLOCK_ERROR_RATIO * np.maximum(their_errors, _largest_real_error(fmt) / 2)
            is_as_good = sound.all() and (
                sound.size < MANY_BLOCKS or _rms(errors) <= MAX_RMS_RATIO * _rms(their_errors)
            )
            if sound.all():  # only the whole can be too far off, so every block that is worse is marked
                sound &= errors <= their_errors
        else:
            # The reference follows one formula. Only a search that does better is another method. Of two peaks one
            # is clipped, and a search that spares it pays in the other values.
            ratios = np.where(has_two_peaks, MAX_RMS_RATIO, 1 + SEARCH_ERROR_TOLERANCE)
            is_as_good = fmt.block_size > 1 and (errors <= their_errors * ratios + 2.0**-10).all()
        if is_as_good:
            return Soundness("approximate", "scale-search", "finds other scales, which fit about as well")
        return _unless_sound(fmt, sound, got, want)

    def _alone(self, got: Bytes) -> Soundness:
        """Judges blocks without a reference: each must be about as close to its values as llama.cpp's are."""
        fmt, x = self.case.op.format, self.case.x
        if isinstance(fmt, Plain):
            return self.judge(got, fmt.encode(x))
        if fmt.block_bytes == 1:  # an 8-bit float: the nearest of its values, on either side at a tie
            values = np.unique(fmt.exact_values(np.arange(256, dtype=np.uint8)[None]))
            values = values[np.isfinite(values)]
            nearest = values[np.searchsorted((values[:-1] + values[1:]) / 2, x)]
            is_off = ~(np.abs(fmt.exact_values(got) - x) <= np.abs(nearest - x))
            return Soundness("wrong", bad=is_off) if is_off.any() else SOUND
        # A search is tried on real weights; any other type is off by half a step at most.
        half_step = 1 / (len(set(fmt.levels)) - 1) if isinstance(fmt, Coded) else 0.5
        most = (
            MAX_BLOCK_ERROR_RATIO * _largest_real_error(fmt)
            if searches(fmt)
            else max(1.5 * half_step, MAX_CLIPPED_SHARE if fmt.has_field("e") else 0.0)
        )
        if fmt.has_field("m"):  # its steps divide the range, and its least value is rounded to a half
            blocks = x.reshape(len(x), -1, fmt.block_size)
            most = most / 2 * np.ptp(blocks, axis=-1) / np.maximum(np.abs(blocks).max(axis=-1), TINY_PEAK) + 2.0**-10
        is_off = ~(block_errors(fmt, x, got) <= most)
        return Soundness("wrong", bad=np.repeat(is_off, fmt.block_bytes, axis=1)) if is_off.any() else SOUND
