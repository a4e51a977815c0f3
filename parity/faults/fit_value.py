"""The search for the value of a setting or a constant that a kernel or an engine really has."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from parity.arrays import Array

NUDGE = 0.03  # the share by which a value is moved to measure the slope of the error
MAX_STEPS = 8
MIN_STEP = 1e-8  # as a share of the value; float32 has no finer ones
MIN_GAIN = 0.9  # a step must leave less than this share of the error's square, or the error is only noise
NARROWINGS = 6  # each makes the scan four times finer
MAX_ERROR = 1e9  # NaN and larger errors count as this
WIDE_SCAN = 10 ** np.arange(-12, 8, 0.25)


def amount_of(direction: Array, error: Array) -> float:
    """The multiple of `direction` that is nearest to `error`, by least squares."""
    return float(np.vdot(direction, error) / np.vdot(direction, direction)) if direction.any() else 0.0


def fit_value(error: Callable[[float], Array], guesses: Sequence[float] | Array) -> float:
    """The value near one of the guesses that makes the array `error(value)` smallest. It keeps the guess's sign.

    One guess must be near the answer, and costs about 25 calls at most. Several must lie less than a factor of 2
    apart, and are first narrowed down, because an error that swings, as a rotation's does, has no useful slope.
    """

    def bounded(value: float) -> Array:
        return np.nan_to_num(error(value), nan=MAX_ERROR).clip(-MAX_ERROR, MAX_ERROR).ravel()

    def distance(value: float) -> float:
        return float(np.abs(bounded(value)).sum())

    value, nudge = float(guesses[0]), NUDGE
    if len(guesses) > 1:
        value, nudge = float(min(guesses, key=distance)), np.log(10) / 4
        for _ in range(NARROWINGS):
            value = float(min(value * np.exp(nudge * np.linspace(-1, 1, 9)), key=distance))
            nudge /= 4

    # Gauss-Newton on the value's logarithm.
    left = bounded(value)
    for _ in range(MAX_STEPS):
        slope = (left - bounded(value * (1 + nudge))) / nudge
        step = amount_of(slope, left)
        # Where the error is linear in the value, the first factor is right. The second suits a long way down.
        factors = {max(1 + step, 0.01), float(np.exp(np.clip(step, -3, 3)))}
        tried = {value * factor: bounded(value * factor) for factor in factors}
        nearest = min(tried, key=lambda other: float(tried[other] @ tried[other]))
        if not tried[nearest] @ tried[nearest] < MIN_GAIN * (left @ left):
            break
        value, left = nearest, tried[nearest]
        if abs(step) < MIN_STEP:
            break
    return value


def roundest_first(value: float, most_digits: int = 7) -> Iterator[float]:
    """The value with one significant digit, then with two, and so on. Authors write round numbers."""
    return (float(f"{value:.{digits}g}") for digits in range(1, most_digits + 1))
