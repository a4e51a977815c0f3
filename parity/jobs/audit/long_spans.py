"""Judges tensors that lie several layers after the nearest saved ones.

Over many layers, two runs in one narrow arithmetic share nothing but the size of their errors, and a worst-case
tolerance grows until it admits garbage. So the span is run in float32 and in the sound arithmetics themselves, with
their real roundings. How far those end from float32 is how far a sound engine ends from it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Format
from parity.jobs.audit.logits import LogitShift, logit_report, logit_shift
from parity.jobs.audit.precision import ARITHMETICS, PER_TOKEN, Arithmetic
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.results import LogitReport
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.tokens import MAX_TOLERANCE, TINY, Comparison, by_token, with_plain_masks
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

    @property
    def own_limits(self) -> Doubles:
        """Over one layer, where each token can be held to its own errors in the sound runs."""
        return np.asarray(OWN_NOISE_MARGIN * np.maximum(self.noise, np.median(self.noise) / 2))

    def standing_out(self) -> Array:
        """For each token, whether its error or its worst value is well above its own in every sound run."""
        peak_noise = np.maximum(self.peak_noise, np.median(self.peak_noise) / 2)
        has_usual_peaks = np.median(self.peak_errors) <= MARGIN * np.median(self.peak_noise)
        is_usual = (self.errors <= self.own_limits) & (self.peak_errors <= 2 * MARGIN * peak_noise)
        return ~(is_usual & has_usual_peaks)

    def is_surely_wrong(self, has_choices: bool) -> bool:
        """`has_choices`: at a near tie a sound engine may pick another expert, which changes that token wholly."""
        is_off = self.beyond() if self.typical_error > self.typical_limit else self.beyond(CERTAIN_EXCESS)
        return bool(is_off.sum() > (max(2, len(is_off) / 4) if has_choices else 0))


@dataclass
class _Distances:
    """How far one run's tensor is from float32's, for each token of its steps, as shares of the token's length."""

    errors: Doubles = field(default_factory=partial(np.zeros, 0))
    peak_errors: Doubles = field(default_factory=partial(np.zeros, 0))
    counts: list[int] = field(default_factory=list)  # of each step's tokens
    logits: list[LogitShift] = field(default_factory=list)

    def add(self, step: Comparison, are_logits: bool) -> None:
        self.errors = np.append(self.errors, step.errors / step.sizes)
        self.peak_errors = np.append(self.peak_errors, step.peak_errors / step.sizes)
        self.counts.append(len(step.got))
        if are_logits:
            self.logits.append(logit_shift(step.got, step.want))


class LongSpan:
    """One tensor in all its steps, which are run together because each step needs the caches of the earlier ones."""

    def __init__(self, recomputer: Recomputer, graph: Graph, span: Span, targets: Sequence[Node]) -> None:
        self._recomputer, self._span, self._targets, self._tokens = recomputer, span, targets, graph.tokens
        self._positions = [position for node in targets for position in graph.positions(node)]
        self._exact: dict[Node, Floats] = {}
        self._runs: dict[tuple[Precision, int], _Distances] = {}
        self._is_logits_alone = (
            graph.output_kind == "logits" and graph.traced(targets[0]) in graph.results and not span.given
        )
        self._engine = _Distances()
        for node in targets:
            self._engine.add(self._unlimited(node, recomputer.recorded(node)), self._is_logits_alone)

    @property
    def typical_error(self) -> float:
        return float(np.median(self._engine.errors))

    @property
    def has_choices(self) -> bool:
        return self._span.has_choices

    def release(self) -> None:
        """Frees the tensor's values in float32. What was measured is kept, and they are computed again if need be."""
        self._exact = {}

    def by_step(self, of_tokens: Array) -> dict[Node, Array]:
        """Cuts an array with an entry for each token into the steps."""
        ends = np.cumsum(self._engine.counts)[:-1]
        return dict(zip(self._targets, np.split(of_tokens, ends), strict=True))

    @property
    def errors(self) -> Doubles:
        return self._engine.errors

    def _unlimited(self, node: Node, values: Floats) -> Comparison:
        self._exact = self._exact or self._recomputer.in_float32(self._span, set(self._targets))
        got, want = (with_plain_masks(by_token(each, self._tokens(node))) for each in (values, self._exact[node]))
        return Comparison(got, want, np.zeros(1))

    def _noise(self, arithmetics: Sequence[Precision], seed: int) -> list["_Distances"]:
        if new := {precision: _Distances() for precision in arithmetics if (precision, seed) not in self._runs}:
            for node, runs in self._recomputer.as_sound_engines(self._span, list(new), set(self._targets), seed):
                for distances, values in zip(new.values(), runs, strict=True):
                    distances.add(self._unlimited(node, values), self._is_logits_alone and seed == 0)
            self._runs |= {(precision, seed): distances for precision, distances in new.items()}
        return [self._runs[precision, seed] for precision in arithmetics]

    def logit_report(self, arithmetics: Sequence[Precision]) -> LogitReport | None:
        """The logits beside those of sound engines. None unless the span leads from the tokens to the logits."""
        if not self._is_logits_alone:
            return None
        sound = {
            precision.name: run.logits for precision, run in zip(arithmetics, self._noise(arithmetics, 0), strict=True)
        }
        return logit_report(self._positions, self._engine.logits, sound)

    def _with_more_runs(self, arithmetics: Sequence[Precision], most: int) -> Iterator[Measured]:
        """The measurement after one run of each arithmetic, then after two, and so on."""
        runs: list[Doubles] = []
        for seed in range(most):
            # A run that overflows, as float16 can, excuses nothing.
            runs += [np.nan_to_num([run.errors, run.peak_errors], posinf=0) for run in self._noise(arithmetics, seed)]
            noise, peak_noise = np.max(runs, axis=0)
            typical_noise = max(float(np.median(errors)) for errors, _ in runs)
            yield Measured(self.errors, self._engine.peak_errors, noise, peak_noise, typical_noise)

    def measure(self, arithmetics: Sequence[Precision]) -> Measured:
        for measured in self._with_more_runs(arithmetics, MAX_RUNS):
            if measured.fits or measured.typical_error > MIN_TYPICAL_MARGIN * measured.typical_limit:
                break
        return measured

    def after_one_run(self, arithmetics: Sequence[Precision]) -> Measured:
        return next(self._with_more_runs(arithmetics, 1))

    def standing_out(self, arithmetics: Sequence[Precision]) -> tuple[Array, Measured]:
        """For each token, whether it is well beyond its own errors in real runs of these arithmetics."""
        is_excused = None
        for measured in self._with_more_runs(arithmetics, MAX_RUNS_FOR_ONE_TOKEN):
            stands_out = measured.standing_out()
            if stands_out.any() and self.has_choices:
                is_excused = self._by_other_choices(arithmetics[0]) if is_excused is None else is_excused
                stands_out &= ~is_excused
            is_hopeless = (stands_out & (measured.errors > MARGIN * measured.own_limits)).any()
            if not stands_out.any() or is_hopeless or measured.typical_error > MARGIN * measured.typical_noise:
                break
        return stands_out, measured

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

    def held_to(self, node: Node, limits: Doubles) -> Comparison:
        """One step of the tensor, against limits for the tokens of all the steps."""
        comparison = self._unlimited(node, self._recomputer.recorded(node))
        return replace(comparison, limits=self.by_step(limits)[node] * comparison.sizes, has_measured_limits=True)

    def comparisons(self, measured: Measured) -> Iterator[tuple[Node, Comparison]]:
        """The tensor in each step, with that step's share of the limits."""
        peak_shares = self.by_step(measured.peak_limits / np.maximum(measured.limits, TINY))
        for node in self._targets:
            yield node, replace(self.held_to(node, measured.limits), peak_share=peak_shares[node])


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

    @property
    def sound_runs(self) -> list[Precision]:
        arithmetics = [self.stated] if self.stated else [ARITHMETICS["bfloat16"], ARITHMETICS["int8"]]
        return [run for arithmetic in arithmetics for run in arithmetic.sound_runs(self.results, self.traced_caches)]

    def judge(self, span: LongSpan) -> Outcome:
        """A fault can be as small as a narrow arithmetic's error, so only the user's word on that makes a pass."""
        name = listed(dict.fromkeys(run.name for run in self.sound_runs), "or")
        measured = span.measure(self.sound_runs)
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
