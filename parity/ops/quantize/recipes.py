"""The ways in which a quantizer with one scale a block can be written, right and wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import Coded
from parity.formats.activations import TO_WHOLE

ONE = np.float32(1)
PEAKS = {
    "magnitude": "the largest magnitude",
    "first": "the first value of largest magnitude, with its sign",
    "last": "the last value of largest magnitude, with its sign",
    "positive": "the value of largest magnitude, with its sign, the positive one of two",
    "negative": "the value of largest magnitude, with its sign, the negative one of two",
    "largest": "the largest signed value",
    "half": "the largest magnitude in the first half of the block",
    "range": "the range from the least value to the largest",
}
FORMS = {"quotient": "peak / {0:g}", "product": "peak * (1 / {0:g})", "inverse": "1 / ({0:g} / peak)"}
SCALINGS = {
    "reciprocal": "multiplies by the reciprocal 1 / d",
    "direct": "multiplies by {0:g} / peak",
    "divide": "divides by d",
    "stored": "multiplies by the reciprocal of d after d is rounded to half precision",
}
TIES = {
    "away": "rounds ties away from zero",
    "even": "rounds ties to even",
    "up": "rounds ties up",
    "half": "adds 0.5 in float32 and rounds down",
    "truncate": "truncates toward zero",
    "cut": "truncates the stored code",
    "floor": "rounds down",
    "nudge": "adds 0.5 and truncates toward zero (one too high for negative values)",
}
NOT_TO_NEAREST = ("truncate", "cut", "floor", "nudge")


def peak_of(x: Floats, kind: str) -> Array:
    """The value from which each block of `x` [blocks, size] gets its scale. `kind` is a key of PEAKS."""
    high, low = x.max(axis=1), x.min(axis=1)
    if kind in ("first", "last"):
        ordered = x if kind == "first" else x[:, ::-1]
        return np.asarray(ordered[np.arange(len(x)), np.abs(ordered).argmax(axis=1)])
    if kind in ("positive", "negative"):
        return np.asarray(np.where(high >= -low if kind == "positive" else high > -low, high, low))
    if kind == "half":
        return np.asarray(np.abs(x[:, : x.shape[1] // 2]).max(axis=1))
    return np.asarray({"magnitude": np.maximum(high, -low), "largest": np.maximum(high, 0), "range": high - low}[kind])


@dataclass(frozen=True)
class Scale:
    peak: str
    top: float  # the level that the peak becomes
    form: str

    def of(self, peak: Floats) -> Floats:
        top = np.float32(self.top)
        if self.form == "inverse":
            return ONE / (top / peak)
        return peak / top if self.form == "quotient" else peak * (ONE / top)


@dataclass(frozen=True)
class Recipe:
    scale: Scale
    scaling: str
    ties: str
    fused: bool = False  # the product is not rounded to float32 before it is rounded to an integer
    clamps: bool = True
    spills: bool = False  # an unclamped code in a low nibble sets a bit of the high one

    def levels(self, x: Floats, lowest: int, highest: int) -> Array:
        """The integer levels, from `lowest` to `highest`, to which this recipe quantizes `x` [blocks, size]."""
        peak = peak_of(x, self.scale.peak)
        d = self.scale.of(peak)
        if self.scale.peak == "range":
            x = x - x.min(axis=1, keepdims=True)
        if self.scaling == "divide":
            scaled = x / d[:, None]
        else:
            d = d.astype(np.float16).astype(np.float32) if self.scaling == "stored" else d
            factor = np.float32(self.scale.top) / peak if self.scaling == "direct" else ONE / d
            scaled = x * factor[:, None].astype(np.float64 if self.fused else np.float32)
        wide = scaled.astype(np.float64)
        zero = 0 if lowest == -128 else -lowest  # the code that stands for level 0
        roundings: dict[str, Any] = TO_WHOLE | {
            "half": lambda values: np.floor((values + (zero + 0.5)).astype(np.float32)) - zero,
            "cut": lambda values: np.trunc((values + zero).astype(np.float32)) - zero,
            "floor": np.floor,
            "nudge": lambda values: np.trunc((values + 0.5).astype(np.float32)),
        }
        whole = np.nan_to_num(roundings[self.ties](wide), posinf=0, neginf=0).clip(-1e6, 1e6).astype(np.int32)
        if self.spills:
            low, high = np.hsplit(whole - lowest, 2)
            whole = np.hstack([low, high | (low >> 4)]) + lowest
        return np.asarray(
            whole.clip(lowest, highest) if self.clamps else (whole - lowest) % (highest - lowest + 1) + lowest
        )


def scales_for(fmt: Coded) -> Iterator[Scale]:
    """Every way to get a block's scale that is worth trying for this format."""
    highest = max(fmt.levels)
    if fmt.min_field:
        yield from (Scale("range", top, form) for top in (highest, highest + 1) for form in FORMS)
        return
    sizes = (highest, highest + 1, highest + 0.5, highest - 1)
    for peak, size, sign, form in product(list(PEAKS)[:-1], sizes, (1, -1), FORMS):
        yield Scale(peak, sign * size, form)


def recipes_for(scale: Scale) -> Iterator[Recipe]:
    """Every way to scale and round values under this scale."""
    for scaling, ties, fused in product(SCALINGS, TIES, (False, True)):
        if not (fused and (scaling in ("divide", "stored") or ties in NOT_TO_NEAREST)):
            yield Recipe(scale, scaling, ties, fused)


def differences(ours: Recipe, theirs: Recipe) -> dict[str, str]:
    """How a kernel's recipe differs from the reference's: a sentence for each cause, the weightiest first."""
    mine, other, found = ours.scale, theirs.scale, {}
    signed = {"first", "last", "positive", "negative"}
    if abs(mine.top) != abs(other.top):
        found["scale-divisor"] = f"its scale is the peak over {mine.top:g}, not over {other.top:g}"
    if ours.ties != theirs.ties and ours.ties in NOT_TO_NEAREST:
        found["truncation"] = f"it {TIES[ours.ties]} where the reference rounds to nearest"
    if mine.peak != other.peak:
        cause = "equal-peaks" if {mine.peak, other.peak} <= signed else "block-peak"
        found[cause] = f"its peak is {PEAKS[mine.peak]}, where the reference's is {PEAKS[other.peak]}"
    elif mine.top == -other.top:
        found["block-peak"] = "its scale has the opposite sign"
    if not ours.clamps:
        fate = "spills into the next nibble" if ours.spills else "wraps around"
        found["unclamped"] = f"it does not clamp, so a code one past the largest {fate}"
    if ours.ties != theirs.ties and "truncation" not in found:
        found["tie-rule"] = f"it {TIES[ours.ties]} where the reference {TIES[theirs.ties]}"
    if ours.scaling != theirs.scaling:
        how, instead = SCALINGS[ours.scaling].format(mine.top), SCALINGS[theirs.scaling].format(other.top)
        found["reciprocal"] = f"it {how} where the reference {instead}"
    elif mine.form != other.form:
        found["reciprocal"] = f"its d is {FORMS[mine.form].format(mine.top)}, not {FORMS[other.form].format(other.top)}"
    if ours.fused and not theirs.fused:
        found["fused-multiply-add"] = "it fuses the scaling with the addition that rounds (FMA)"
    elif theirs.fused and not ours.fused:
        found["not-fused"] = "it rounds the scaled value to float32 first, where the reference fuses (FMA)"
    return found
