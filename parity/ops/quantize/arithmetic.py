"""Whether a quantizer's blocks are right, whichever tie rule it took."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Bytes
from parity.formats import Coded, Format, encode_activations
from parity.ops.base import SOUND, Arithmetic, Case, Soundness

NEAR_TIE = 127 * 2.0**-21  # in codes: a few float32 roundings of the largest
AS_GOOD_A_SEARCH = 1.1  # times the reference's squared error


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
        return _unless_sound(fmt, sound, got, encode_activations(fmt, self.case.x) if want is None else want)


@dataclass(frozen=True)
class ByComparison(Arithmetic):
    """A weight quantizer has no one right answer, so it can only be held to a reference's bytes."""

    case: Case

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        if want is None:
            return SOUND
        fmt, shape = self.case.op.format, (self.case.rows, -1, self.case.op.format.block_size)
        x, ours, theirs = (it.reshape(shape) for it in (self.case.x, fmt.exact_values(got), fmt.exact_values(want)))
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
        if searches and not sound.all() and np.sum((ours - x) ** 2) <= AS_GOOD_A_SEARCH * np.sum((theirs - x) ** 2):
            return Soundness("approximate", "scale-search", "finds other scales, which fit about as well")
        return _unless_sound(fmt, sound, got, want)
