"""A rotation in float64, and its bound."""

from enum import Enum

import numpy as np

from parity.arrays import Doubles
from parity.numeric.bounded import HALF_TABLE, ULP, UNDERFLOW
from parity.ops.base import Case
from parity.ops.base.soundness import Coarse, Estimate
from parity.ops.rope.pairs import Settings, all_heads, pair_count, pair_positions, pairs_of

COARSE_SINCOS = "is close to the true rotation, but by coarser sines and cosines than libm's"
SHORTEST_RAMP = 0.001
MAGNITUDE = "YaRN's magnitude, 1 + 0.1 * ln(1 / freq_scale)"


class Mistake(Enum):
    NO_MAGNITUDE = f"leaves out {MAGNITUDE}"
    MAGNITUDE_TWICE = f"multiplies twice by {MAGNITUDE}"
    MAGNITUDE_ALWAYS = f"multiplies by {MAGNITUDE}, even where ext_factor is 0"
    RAMP_REVERSED = "runs YaRN's ramp backwards: it slows the fast pairs, and leaves the slow ones as they are"
    RAMP_BY_ELEMENT = "finds a pair's place on YaRN's ramp from its element's index, which is twice the pair's"
    SINE_FOR_COSINE = "takes the sine for the cosine, and the cosine for the sine"
    OVERWRITTEN = "computes a pair's second element from the first one's new value"
    NO_RESTART = "does not start each section of the vision mode again from frequency 1"
    RESTART = "starts each section again from frequency 1, as only the vision mode does"


def _unscaled_share(settings: Settings, place: Doubles, nudge: float = 0) -> Doubles:
    """The share of each pair's frequency that YaRN leaves unscaled: 1 for the pairs that turn beta_fast times or
    more in the original context, 0 from beta_slow down.

    `nudge` moves the ends of the ramp by so many of the largest errors that float32 gives them.
    """
    pairs_per_log = settings["dims"] / (2 * np.log(settings["freq_base"]))
    logs = np.log(settings["n_ctx_orig"] / (2 * np.pi * np.array([settings["beta_fast"], settings["beta_slow"]])))
    # The logarithm's argument has four roundings; it, the base's and three products and quotients follow.
    low, high = pairs_per_log * (logs + nudge * (4 + 7 * np.nan_to_num(np.abs(logs), posinf=0)) * ULP)
    if settings["truncate"]:
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, settings["dims"] - 1)
    return np.asarray(1 - np.clip((place - low) / max(high - low, SHORTEST_RAMP), 0, 1))


def _scales(settings: Settings, mistake: Mistake | None) -> tuple[Doubles | float, Doubles | float]:
    """What each pair's frequency is multiplied by, and the largest error of that in float32."""
    scale, strength = settings["freq_scale"], settings["ext_factor"]
    if not strength:
        return scale, 0.0 if scale == 1 else 2 * scale * ULP
    place = np.arange(pair_count(settings), dtype=np.float64) * (2 if mistake is Mistake.RAMP_BY_ELEMENT else 1)
    share, earliest, latest = (_unscaled_share(settings, place, nudge) for nudge in (0, -1, 1))
    mix = strength * (1 - share if mistake is Mistake.RAMP_REVERSED else share)
    # On the ramp, a quotient is taken from 1, so its three roundings and that one are no smaller in a small share.
    of_share = np.abs(latest - earliest) + 4 * ULP * (latest > 0) * (earliest < 1)
    # Each term of the blend has three roundings at most, and their sum one. 1 - mix rounds what is no larger than 1.
    of_blend = (4 * (np.abs(scale * (1 - mix)) + mix) + scale) * ULP
    return scale * (1 - mix) + mix, strength * (1 + scale) * of_share + of_blend


def _magnitude(settings: Settings, mistake: Mistake | None) -> float:
    if not (settings["ext_factor"] or mistake is Mistake.MAGNITUDE_ALWAYS) or mistake is Mistake.NO_MAGNITUDE:
        return settings["attn_factor"]
    power = 2 if mistake is Mistake.MAGNITUDE_TWICE else 1
    return float(settings["attn_factor"] * (1 - 0.1 * np.log(settings["freq_scale"])) ** power)


def estimate(case: Case, mistake: Mistake | None = None) -> Estimate:
    """The exact rotation of a case, and how far a sound kernel may be from it. With `mistake`, that of a kernel that
    makes it."""
    settings, x = case.settings, all_heads(case).astype(np.float64)
    first, second, coordinate, step = pairs_of(settings)
    if mistake is Mistake.NO_RESTART:
        step = np.arange(len(step))
    elif mistake is Mistake.RESTART:
        step = np.tril(coordinate[:, None] == coordinate, -1).sum(axis=1)
    exponent, (scale, scale_error) = 2 * step / settings["dims"], _scales(settings, mistake)
    frequency = settings["freq_base"] ** -exponent / np.resize(case.doubles("factors"), len(step))
    unscaled, magnitude = pair_positions(case)[:, None] * frequency, _magnitude(settings, mistake)
    angle = unscaled * scale
    cosine, sine = np.cos(angle) * magnitude, np.sin(angle) * magnitude
    if mistake is Mistake.SINE_FOR_COSINE:
        cosine, sine = sine, cosine
    exact, a, b = x.copy(), x[..., first], x[..., second]
    exact[..., first] = a * cosine - b * sine
    exact[..., second] = (exact[..., first] if mistake is Mistake.OVERWRITTEN else a) * sine + b * cosine
    size = (np.abs(a) + np.abs(b)) * abs(magnitude)

    def of_both(share: Doubles) -> Doubles:
        allowed = np.zeros_like(x)
        allowed[..., first] = allowed[..., second] = size * share
        return allowed.reshape(case.out_extents)

    # llama.cpp reaches step i by i multiplications with a rounded ratio; a direct power rounds its exponent,
    # which the logarithm magnifies. The first step's frequency is 1 either way, so its angle is exact.
    of_frequency = np.where(step, 3 * step + 3 * abs(np.log(settings["freq_base"])) * exponent + 5, 0)
    of_factors = 2 if "factors" in case else 0
    drift = np.abs(angle) * (of_frequency + of_factors) * ULP + np.abs(unscaled) * scale_error
    roundings = 12 if settings["ext_factor"] else 8  # YaRN's magnitude adds its own
    # A fast sine takes whole turns off its angle in float32, which rounds the angle a few times more.
    coarse = Coarse(of_both(HALF_TABLE + 4 * np.abs(angle) * ULP), "coarse-sincos", COARSE_SINCOS)
    return Estimate(exact.reshape(case.out_extents), of_both(drift + roundings * ULP) + UNDERFLOW, coarse)
