"""Judges tensors that lie several layers after the nearest saved ones.

Over many layers, two runs in one narrow arithmetic share nothing but the size of their errors, and a worst-case
tolerance grows until it admits garbage. So the span is run in float32 and in the sound arithmetics themselves, with
their real roundings. How far those end from float32 is how far a sound engine ends from it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Format
from parity.jobs.audit.precision import ARITHMETICS, PER_TOKEN, Arithmetic
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.spans import Span
from parity.jobs.audit.tokens import MAX_TOLERANCE, TINY, Comparison, by_token
from parity.numeric.precision import Precision
from parity.trace.graph import Node
from parity.verdicts import NodeVerdict
from parity.words import listed

MIN_TYPICAL_MARGIN = 2  # the median of many tokens varies far less than one token does
CERTAIN_EXCESS = 3  # a single token is wrong, and not just unlucky, at this many times its limit
MAX_RUNS = 4  # of each arithmetic. One run may end near float32 by chance, so a near miss gets more
OWN_NOISE_MARGIN = 2.5  # over one layer, a sound token is at most 1.7 times as far off as in the worst of four runs
MAX_RUNS_FOR_ONE_TOKEN = 12  # a token whose error lies in a few directions varies much from run to run
HARMLESS_ERROR = 0.05  # of a typical token's logits. Sound bfloat16 and 8-bit engines have 0.02 to 0.04 on SmolLM2
ITS_ARITHMETIC = "the engine's arithmetic"


@dataclass(frozen=True)
class Measured:
    """A tensor's errors beside those of sound runs, for each token of all its steps, as shares of its length."""

    errors: Doubles
    peak_errors: Doubles  # of the token's worst single value
    noise: Doubles  # the largest in any sound run
    peak_noise: Doubles
    typical_noise: float  # the median over the tokens, in the noisiest sound run

    @property
    def typical_error(self) -> float:
        return float(np.median(self.errors))

    @property
    def typical_limit(self) -> float:
        return max(MIN_TYPICAL_MARGIN, MARGIN / len(self.errors) ** 0.25) * self.typical_noise

    @property
    def limits(self) -> Doubles:
        """Of each token. If most tokens are too far off, no token is excused by its own sensitivity."""
        if self.typical_error > self.typical_limit:
            return np.full_like(self.errors, self.typical_limit)
        return MARGIN * np.maximum(self.noise, self.typical_noise)

    @property
    def peak_limits(self) -> Doubles:
        return np.asarray(MARGIN * np.maximum(self.peak_noise, np.median(self.peak_noise)))

    def beyond(self, times: float = 1) -> Array:
        """For each token, whether it is further off than so many times its limit."""
        return ~((self.errors <= times * self.limits) & (self.peak_errors <= times * self.peak_limits))

    @property
    def fits(self) -> bool:
        return not self.beyond().any()

    def standing_out(self) -> Array:
        """For each token, whether its error or its worst value is well above its own in every sound run."""
        noise, peak_noise = (np.maximum(each, np.median(each) / 2) for each in (self.noise, self.peak_noise))
        has_usual_peaks = np.median(self.peak_errors) <= MARGIN * np.median(self.peak_noise)
        is_usual = (self.errors <= OWN_NOISE_MARGIN * noise) & (self.peak_errors <= 2 * MARGIN * peak_noise)
        return ~(is_usual & has_usual_peaks)

    def is_surely_wrong(self, has_choices: bool) -> bool:
        """`has_choices`: at a near tie a sound engine may pick another expert, which changes that token wholly."""
        is_off = self.beyond() if self.typical_error > self.typical_limit else self.beyond(CERTAIN_EXCESS)
        return bool(is_off.sum() > (max(2, len(is_off) / 4) if has_choices else 0))


class LongSpan:
    """One tensor in all its steps, which are run together because each step needs the caches of the earlier ones."""

    def __init__(
        self, recomputer: Recomputer, span: Span, targets: Sequence[Node], tokens: Callable[[Node], int]
    ) -> None:
        self._recomputer, self._span, self._targets, self._tokens = recomputer, span, targets, tokens
        self._runs: dict[tuple[Precision, int], tuple[Doubles, Doubles]] = {}
        exact = recomputer.in_float32(span, targets)
        self._exact = {node: by_token(values, tokens(node)) for node, values in exact.items()}
        self._errors, self._peak_errors = self._distances(recomputer.recorded)

    @property
    def typical_error(self) -> float:
        return float(np.median(self._errors))

    @property
    def has_choices(self) -> bool:
        return self._span.has_choices

    def _unlimited(self, node: Node, values: Floats) -> Comparison:
        return Comparison(by_token(values, self._tokens(node)), self._exact[node], np.zeros(1))

    def _distances(self, values_of: Callable[[Node], Floats]) -> tuple[Doubles, Doubles]:
        errors, peaks = [], []
        for node in self._targets:
            comparison = self._unlimited(node, values_of(node))
            errors.append(comparison.errors / comparison.sizes)
            peaks.append(comparison.peak_errors / comparison.sizes)
        return np.concatenate(errors), np.concatenate(peaks)

    def _noise(self, arithmetics: Sequence[Precision], seed: int) -> Iterator[tuple[Doubles, Doubles]]:
        new = [precision for precision in arithmetics if (precision, seed) not in self._runs]
        for precision, run in zip(
            new, self._recomputer.as_sound_engines(self._span, new, self._targets, seed), strict=True
        ):
            # A run that overflows, as float16 can, excuses nothing.
            errors, peaks = (np.nan_to_num(part, posinf=0) for part in self._distances(run.__getitem__))
            self._runs[precision, seed] = errors, peaks
        return (self._runs[precision, seed] for precision in arithmetics)

    def _with_more_runs(self, arithmetics: Sequence[Precision], most: int) -> Iterator[Measured]:
        """The measurement after one run of each arithmetic, then after two, and so on."""
        runs: list[tuple[Doubles, Doubles]] = []
        for seed in range(most):
            runs += self._noise(arithmetics, seed)
            noise, peak_noise = np.max(runs, axis=0)
            typical_noise = max(float(np.median(errors)) for errors, _ in runs)
            yield Measured(self._errors, self._peak_errors, noise, peak_noise, typical_noise)

    def measure(self, arithmetics: Sequence[Precision]) -> Measured:
        for measured in self._with_more_runs(arithmetics, MAX_RUNS):
            if measured.fits or measured.typical_error > MIN_TYPICAL_MARGIN * measured.typical_limit:
                break
        return measured

    def has_token_that_stands_out(self, arithmetics: Sequence[Precision]) -> bool:
        """Whether any token is well beyond its own errors in real runs of these arithmetics."""
        is_excused = None
        for measured in self._with_more_runs(arithmetics, MAX_RUNS_FOR_ONE_TOKEN):
            stands_out = measured.standing_out()
            if stands_out.any() and self.has_choices:
                is_excused = self._by_other_choices(arithmetics[0]) if is_excused is None else is_excused
                stands_out &= ~is_excused
            if not stands_out.any() or measured.typical_error > MARGIN * measured.typical_noise:
                break
        return bool(stands_out.any())

    def _by_other_choices(self, precision: Precision) -> Array:
        """For each token, whether most of its error appears in a run that takes near ties the other way."""
        is_explained = []
        for node in self._targets:
            found = self._unlimited(node, self._recomputer.recorded(node))
            span = replace(self._span, nodes=self._span.nodes[: self._span.nodes.index(node) + 1])
            shared = []
            for seed in range(MAX_RUNS_FOR_ONE_TOKEN):
                _, perturbed = self._recomputer.plain_and_perturbed(span, precision, seed)
                move = by_token(perturbed, self._tokens(node)) - found.want
                shared.append((move * (found.got - found.want)).sum(axis=1))
            is_explained.append(np.max(shared, axis=0) > found.errors**2 / 2)
        return np.concatenate(is_explained)

    def comparisons(self, measured: Measured) -> Iterator[tuple[Node, Comparison]]:
        """The tensor in each step, with that step's share of the limits."""
        end = 0
        for node in self._targets:
            comparison = self._unlimited(node, self._recomputer.recorded(node))
            start, end = end, end + len(comparison.got)
            limits, peak_limits = (
                part[start:end] * comparison.sizes for part in (measured.limits, measured.peak_limits)
            )
            yield node, replace(comparison, limits=limits, peak_share=peak_limits / np.maximum(limits, TINY))


@dataclass(frozen=True)
class Outcome:
    verdict: NodeVerdict
    arithmetic: str
    measured: Measured
    facts: tuple[str, ...] = ()


@dataclass(frozen=True)
class LongSpanJudge:
    stated: Arithmetic | None
    results: Format  # the type that the engine's arrays are rounded to
    traced_caches: Sequence[Format]

    def judge(self, span: LongSpan) -> Outcome:
        """A fault can be as small as a narrow arithmetic's error, so only the user's word on that makes a pass."""
        arithmetics = [self.stated] if self.stated else [ARITHMETICS["bfloat16"], ARITHMETICS["int8"]]
        name = listed((arithmetic.name for arithmetic in arithmetics), "or")
        runs = [run for arithmetic in arithmetics for run in arithmetic.sound_runs(self.results, self.traced_caches)]
        measured = span.measure(runs)
        sizes = f"a typical token is {measured.typical_error:.2g} off, and {measured.typical_noise:.2g} in sound {name}"
        if measured.is_surely_wrong(span.has_choices) and not self._may_be_scaled_by_token(span):
            return Outcome("wrong", name, measured, (sizes,))
        if not measured.fits:
            why = "that is more than most sound engines show, but does not prove a fault"
        elif measured.typical_limit >= MAX_TOLERANCE:
            why = "rounding errors so large would hide a fault"
        elif not self.stated:
            why = "in float32 that would be a fault. Say what the engine computes in with --arithmetic"
        else:
            return Outcome("right", name, measured)
        return Outcome("unchecked", name, measured, (f"{sizes}: {why}",))

    def _may_be_scaled_by_token(self, span: LongSpan) -> bool:
        """8-bit activations with one scale for each token are sound, but too noisy to clear an engine."""
        if (self.stated and self.stated.operands) or span.typical_error >= MAX_TOLERANCE:
            return False
        return not span.measure([replace(PER_TOKEN, results=self.results)]).is_surely_wrong(span.has_choices)

    def judge_sum_of_errors(self, span: LongSpan, shown: Sequence[Precision]) -> Outcome | None:
        """For a result whose every span is right, in the arithmetics `shown`. None if it is right as a whole too."""
        if span.typical_error < HARMLESS_ERROR:
            return None
        measured = span.measure(shown)
        if measured.typical_error <= MARGIN * measured.typical_noise:
            return None
        fact = (
            f"each saved tensor is within its own limit, but their errors add up: a typical token is "
            f"{measured.typical_error:.2g} off, and {measured.typical_noise:.2g} in a sound engine"
        )
        if measured.typical_error >= MAX_TOLERANCE and measured.is_surely_wrong(span.has_choices):
            return Outcome("wrong", ITS_ARITHMETIC, measured, (fact,))
        return Outcome("unchecked", ITS_ARITHMETIC, measured, (f"{fact}. Save the tensors within the layers too",))
