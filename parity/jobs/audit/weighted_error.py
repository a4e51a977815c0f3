"""Measures how much of a known direction a tensor's error contains.

A small fault may move each token by less than its rounding does. But it moves every value of every token in one known
direction, and along that direction the rounding averages out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.arrays import Bytes, Doubles
from parity.faults.fit_value import amount_of
from parity.faults.rewrite import Rewrite
from parity.formats import F32
from parity.jobs.audit.biased_rounding import narrow_small_weights, truncations
from parity.jobs.audit.fault_kinds import cause_in
from parity.jobs.audit.precision import FLOAT32
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause
from parity.jobs.audit.spans import Span
from parity.jobs.audit.tokens import TINY, Comparison, by_token, lengths
from parity.numeric.precision import ROUNDOFF, Precision
from parity.trace.graph import Node

MIN_TOKENS = 4  # in a step; over fewer, rounding does not average out
LIKELY_STANDARD_ERRORS = 3.5  # an amount this far from 0 in the quick fit gets a thorough one
SURE_STANDARD_ERRORS = 6  # one this far from 0 in the thorough fit is a fault
MIN_RELATIVE_MOVE = 1e-5  # of a token; a smaller move is lost in our own float32
# A noise ratio is the error that a fit leaves, over that of a perturbed run, which makes every rounding error in full.
MIN_NOISE_RATIO = 1 / 3  # an engine is taken to be at least this noisy, so that no standard error is too small
MAX_NOISE_RATIO = 1.5  # a fault that leaves more is not the whole cause, and is not named
MIN_SCALING_GAIN_SHARE = 0.97  # if one common factor removes this share of what a fault does, that may be why
MIN_TRUNCATION_GAIN_SHARE = 0.8  # the same for truncation, which fits less closely since engines cut in other places
MAX_TRUNCATION_AMOUNT = 2  # no engine cuts more often than this in each node
PERTURBED_RUNS = 8  # in a thorough fit, whose standard error includes their spread


@dataclass(frozen=True)
class SmallFault:
    """The evidence that a tensor within its limits is wrong, and the cause, if one explains the whole error."""

    fact: str
    cause: Cause | None


@dataclass(frozen=True)
class Amount:
    """How much of one direction, such as the move that another eps makes, an error contains."""

    value: float  # as a multiple of the direction
    standard_error: float

    @property
    def standard_errors(self) -> float:
        """How far it is from 0."""
        return abs(self.value) / self.standard_error

    @property
    def largest_possible(self) -> float:
        """The most that the true amount may be, unless it is surely not 0."""
        return max(SURE_STANDARD_ERRORS * self.standard_error, abs(self.value) + 2 * self.standard_error)


@dataclass(frozen=True)
class Fit(Amount):
    """An amount in one tensor's error."""

    gain: float  # how much of the error's square it removes
    noise_ratio: float  # the error that remains, over that of a perturbed run
    probe: Doubles  # its dot product with a weighted error is, up to a factor, how much of the direction that has

    @property
    def fact(self) -> str:
        distance = f"{self.standard_errors:.0f} standard errors"
        return f"each token's error could be rounding, but they share a direction, by {distance}"

    @property
    def clear_lead(self) -> float:
        """By how much another fault's gain must be larger for it to fit surely better."""
        return (SURE_STANDARD_ERRORS * max(self.noise_ratio, MIN_NOISE_RATIO)) ** 2


class WeightedError:
    """A tensor's error, in which each value is weighted by how little rounding noise it has."""

    def __init__(
        self, recomputer: Recomputer, span: Span, precision: Precision, found: Comparison, perturbed: Doubles
    ) -> None:
        self.recomputer, self.span, self._precision = recomputer, span, precision
        self.found, self._unchanged = found, dict[Node, Bytes]()
        noise = (perturbed - found.want) ** 2
        of_token = noise.mean(axis=1, keepdims=True) + TINY
        of_element = (noise / of_token).mean(axis=0)
        # A few tokens say little about one element's noise, so no element is trusted far above the others.
        usual = of_token * (of_element + np.median(of_element) / 2)
        self._weights = (usual + (ROUNDOFF[recomputer.results] * found.want) ** 2 + TINY) ** -0.5
        self._error = (found.got - found.want) * self._weights
        self._noise = (perturbed - found.want) * self._weights
        self.seems_truncated = False  # a fit was put down to that
        if recomputer.results is not F32:
            self._allow_for_narrow_weights()

    def _allow_for_narrow_weights(self) -> None:
        """Takes the rounding of the small weights out of the error, if the engine has it."""
        fault, nodes = narrow_small_weights(self.recomputer, self.span)
        if nodes and self.gain(move := self.move(fault, nodes)) > 0:
            self._error = self.left_after(move)

    def run(self, changes: Mapping[Node, Rewrite]) -> Doubles:
        """The span's result with these changes, in float32, since a quantizer's noise would hide a small move."""
        return by_token(self.recomputer.changed(self.span, FLOAT32, changes, self._unchanged), len(self.found.got))

    @cached_property
    def _without_fault(self) -> Doubles:
        return self.run({})

    def move(self, fault: Rewrite, nodes: tuple[Node, ...]) -> Doubles:
        """How the fault, put into these nodes, changes each value of the span's result."""
        return np.nan_to_num(self.run(dict.fromkeys(nodes, fault)) - self._without_fault, posinf=0, neginf=0)

    def left_after(self, move: Doubles) -> Doubles:
        """The weighted error that remains once `move` is taken out."""
        return np.asarray(self._error - move * self._weights)

    def gain(self, move: Doubles) -> float:
        """How much of the error's square the whole of `move` removes."""
        return float(np.vdot(move * self._weights, self._error + self.left_after(move)))

    def noise_ratio(self, move: Doubles) -> float:
        """The error that remains once `move` is taken out, over that of a perturbed run."""
        return float(np.linalg.norm(self.left_after(move)) / (np.linalg.norm(self._noise) + TINY))

    def cause(self, fault: Rewrite, nodes: tuple[Node, ...], alike: tuple[str, ...] = ()) -> Cause | None:
        """The fault as the tensor's cause. None if it leaves more error than rounding explains."""
        move = self.move(fault, nodes)
        if self.noise_ratio(move) > MAX_NOISE_RATIO:
            return None
        return cause_in(nodes, fault, self.residual(move), alike)

    def residual(self, move: Doubles) -> float:
        """The mean share of a token's length that remains as error once `move` is taken out."""
        return float((lengths(self.found.got - self.found.want - move) / self.found.sizes).mean())

    def is_sure(self, fit: Fit) -> bool:
        """Whether a thorough fit shows a fault.

        It does not if truncation explains the error about as well. Nor does a common factor, since a rounded one is
        off for a whole token.
        """
        if fit.standard_errors <= SURE_STANDARD_ERRORS:
            return False
        if self._gain_of_truncation >= MIN_TRUNCATION_GAIN_SHARE * fit.gain:
            self.seems_truncated = True
            return False
        scaling = self.fit(self.found.want)
        return not scaling or scaling.gain < MIN_SCALING_GAIN_SHARE * fit.gain

    @cached_property
    def _gain_of_truncation(self) -> float:
        if self.recomputer.results is F32:
            return 0
        fits = (self.fit(self.move(*truncation)) for truncation in truncations(self.recomputer, self.span))
        return max((fit.gain for fit in fits if fit and 0 < fit.value < MAX_TRUNCATION_AMOUNT), default=0)

    @cached_property
    def _more_noise(self) -> list[Doubles]:
        """The weighted errors of the perturbed runs after the first."""
        runs = (
            self.recomputer.plain_and_perturbed(self.span, self._precision, seed)[1]
            for seed in range(1, PERTURBED_RUNS)
        )
        want = self.found.want
        return [np.nan_to_num(by_token(run, len(want)) - want) * self._weights for run in runs]

    def fit(self, move: Doubles, thoroughly: bool = False) -> Fit | None:
        """How many times `move` the error contains. None if the move is too small to measure.

        `thoroughly` makes more perturbed runs, for a safer standard error.
        """
        if not (lengths(move) > MIN_RELATIVE_MOVE * self.found.sizes).any():
            return None
        direction = move * self._weights
        squares = lengths(direction) ** 2
        gain = amount_of(direction, self._error) ** 2 * squares.sum()
        # A token that the setting moves far is also moved far by the rounding before it, so none may dominate.
        damping = (squares + squares.mean() / 2)[:, None] ** -0.5
        amount, probe = amount_of(direction * damping, self._error * damping), direction * damping**2
        along, squares, noise_along = (
            np.einsum("tk,tk->t", lines, probe) for lines in (self._error, direction, self._noise)
        )
        noise_ratio = self.noise_ratio(amount * move)
        # The largest of several estimates: if values erred apart, if tokens did, and as far as the tokens disagree.
        spreads = [np.sqrt(np.vdot(probe, probe) * np.mean(self._noise**2)), np.linalg.norm(noise_along)]
        if thoroughly:  # an error in one key reaches all later tokens, which only whole runs show
            spreads.append(np.sqrt(np.mean([np.vdot(noise, probe) ** 2 for noise in (self._noise, *self._more_noise)])))
        standard_error = max(
            max(noise_ratio, MIN_NOISE_RATIO) * max(spreads), np.linalg.norm(along - amount * squares), TINY
        )
        return Fit(amount, float(standard_error / squares.sum()), float(gain), noise_ratio, probe)
