"""Finds the sound arithmetic in which an engine's tensor can be recomputed from the nearest earlier ones.

A narrow arithmetic's noise is as large as many a fault. So it excuses an error only if the run shows that arithmetic:
the engine must depart from float32 in the direction in which the arithmetic does.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.arrays import Doubles
from parity.formats import F16, F32
from parity.jobs.audit.precision import COARSE, FLOAT32, Arithmetic
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.results import Unseen
from parity.jobs.audit.small_faults import SmallFaultSearch
from parity.jobs.audit.spans import Graph, Role, Span, reads_cache, role_of
from parity.jobs.audit.tokens import (
    MAX_TOLERANCE,
    TINY,
    Comparison,
    by_token,
    differences,
    lengths,
    peaks,
    with_plain_masks,
)
from parity.jobs.audit.weighted_error import SmallFault
from parity.numeric.bounded import ULP
from parity.numeric.precision import ROUNDOFF, Precision, narrowest_type
from parity.trace.graph import Node

MAX_PERTURBED_RUNS = 4  # one may land close by chance, so a near miss gets more
MAX_RUNS_FOR_CHOICES = 32  # to find the experts that explain a token which is far off, but within its limit
NEAR_MISS_EXCESS = 8  # times the limit; further off, neither more runs nor a setting's fit is worth the time
PEAK_MARGIN = 2 * MARGIN  # the largest of a token's errors varies more than their length does
MAX_MISFITS_PER_ROLE = 3  # after so many tensors of one kind fit no arithmetic, later ones are tried in fewer
# Of the cosines, one for each token, between the engine's departure from float32 and an arithmetic's.
MIN_MEAN_COSINE = 0.4  # unrelated errors have a mean near 0
MIN_COSINE_SUM = 2.0  # so that one token cannot show an arithmetic by chance
TIED_ERROR_RATIO = 1.5  # arithmetics whose errors are within this factor are equally near
CLEARLY_NEARER_RATIO = 1.15  # of two arithmetics that fit, the later is taken only if its error is smaller by this
FITTED_LAYER_STEP = 4  # in float32 a wrong setting shows as a larger error, so without one only some layers get a fit
SUSPICIOUS_USAGE = 0.16  # of a limit, on average. Sound engines take up less than 0.1


@dataclass(frozen=True)
class Trial:
    """One tensor, recomputed in one arithmetic. Errors and limits are shares of a token's length."""

    precision: Precision
    fits: bool
    error: float | None  # of the token that is furthest beyond its limit
    allowed: float | None
    errors: Doubles  # of each token
    limits: Doubles
    shares_of_limits: Doubles  # that each token, or its worst value, takes up
    mean_error: float
    usage: float  # the mean share of its limit that a token takes up
    needs_evidence: bool  # the fit counts only if the run as a whole shows this arithmetic
    departure: float  # the mean error of the arithmetic itself, against float32


def _effect(precision: Precision, span: Span) -> object:
    """A key that is equal for two arithmetics that compute this span alike."""
    weights = [node.source(0) for node in span.products]
    operands = tuple(precision.operands_for(matrix.format, matrix.shape[-1]) for matrix in weights)
    return operands, precision.cache if any(map(reads_cache, span.nodes)) else None


class ArithmeticSearch:
    """Keeps each tensor's trials, and the evidence that all of them give for each arithmetic."""

    def __init__(
        self, graph: Graph, recomputer: Recomputer, precisions: Sequence[Precision], stated: Arithmetic | None = None
    ) -> None:
        self._is_stated_narrow = stated is not None and stated.operands is not F32
        self._graph, self._recomputer, self._precisions = graph, recomputer, precisions
        self._rounds_results = recomputer.results is not F32
        self.small_faults = SmallFaultSearch(graph, recomputer)
        self._measured: dict[tuple[Node, Precision], tuple[SmallFault | None, tuple[Unseen, ...]]] = {}
        self._float32_errors: dict[Role, float] = {}  # of the last such tensor whose settings were fitted
        self._misfits: dict[Role, list[tuple[Node, Precision]]] = {}  # by role, with the nearest arithmetic
        self._cosines: dict[Precision, list[float]] = {}
        self._accepted: dict[Span, Trial] = {}  # the trial that ended each search
        self._unbeaten: set[tuple[Role, Precision]] = set()  # in a tensor of this role, no other one came nearer
        self.shown_by_causes: set[Precision] = set()  # in which a fault explained a tensor that fits none
        self.successes: Counter[Precision] = Counter()
        self.trials: dict[Node, list[Trial]] = {}

    def search(self, span: Span) -> None:
        """Tries one arithmetic after another, until one fits. Raises NoKernel if a node cannot be recomputed."""
        node, role = span.target, role_of(span.target)
        trials, comparisons = list(self.trials.get(node, ())), {}
        in_float32 = self.compare(span, FLOAT32)
        for precision in self._candidates(span):
            if any(trial.precision == precision for trial in trials):
                continue
            comparisons[precision] = found = in_float32 if precision is FLOAT32 else self.compare(span, precision)
            trials.append(self._trial(span, precision, found, in_float32))
            # An arithmetic that is noisier than the engine's fits too, and its limits would have room for a fault.
            if (best := self._best_fit(trials)) and ((role, best.precision) in self._unbeaten or _is_close(best)):
                break
        self.trials[node] = trials
        if not (best := self._best_fit(trials)):
            nearest = min(trials, key=lambda trial: trial.mean_error).precision
            self._misfits.setdefault(role, []).append((node, nearest))
            return
        self._unbeaten.add((role, best.precision))
        self.successes[best.precision] += 1
        self._accepted[span] = best
        if best.precision is not COARSE:
            self.small_fault(span, best.precision, comparisons.get(best.precision))  # while its weights are cached

    def reconsider(self) -> None:
        """Goes on with each search that ended at an arithmetic which the later tensors do not bear out."""
        while refuted := [span for span, trial in self._accepted.items() if not self._is_admissible(trial)]:
            for span in refuted:
                precision = self._accepted.pop(span).precision
                self.successes[precision] -= 1
                self._measured.pop((span.target, precision), None)
            for span in refuted:
                self.search(span)

    def fitting(self, node: Node) -> Trial | None:
        """The tensor's trial that fits best, in an arithmetic that the run bears out. None if there is none."""
        return self._best_fit(self.trials[node])

    def _best_fit(self, trials: Sequence[Trial]) -> Trial | None:
        fitting = [trial for trial in trials if trial.fits and self._is_admissible(trial)]
        least = min((trial.mean_error for trial in fitting), default=0)
        return next((trial for trial in fitting if trial.mean_error <= CLEARLY_NEARER_RATIO * least), None)

    def likeliest(self, node: Node) -> Precision:
        """The arithmetic that the engine most likely computed a fitting tensor in.

        A fault can push a tensor out of the engine's arithmetic and into a noisier one, whose limits are wider. So the
        one that fits counts only if it comes clearly nearer than those that the same tensor fits elsewhere.
        """
        fitting = self.fitting(node)
        assert fitting is not None
        alike = {span.target: trial for span, trial in self._accepted.items() if role_of(span.target) == role_of(node)}
        in_use = {trial.precision for trial in alike.values() if trial.precision.roundoff or self._rounds_results}
        for rival in (trial.precision for trial in self.trials[node] if not trial.fits and trial.precision in in_use):
            ratios = [
                trial.mean_error / max(accepted.mean_error, TINY)
                for other, accepted in alike.items()
                for trial in self.trials[other]
                if accepted.precision == fitting.precision and trial.precision == rival
            ]
            if ratios and np.median(ratios) < CLEARLY_NEARER_RATIO:
                return rival
        return fitting.precision

    def nearest(self, node: Node) -> Trial:
        """The tensor's trial with the least error.

        Where a fault swamps the differences between arithmetics, it is the one that most other tensors fit.
        """
        trials = [trial for trial in self.trials[node] if trial.precision is not COARSE]
        admissible = [trial for trial in trials if self._is_admissible(trial) or self.successes[trial.precision]]
        if not any(trial.precision.operands is not F32 for trial in admissible):
            # No tensor has shown the engine's arithmetic, as where every layer is wrong.
            narrow = [trial for trial in trials if self._is_stated_narrow and trial.precision.operands is not F32]
            admissible = [trial for trial in trials if trial.precision in self.shown_by_causes] or narrow or admissible
        least = min(trial.mean_error for trial in admissible)
        close = [trial for trial in admissible if trial.mean_error <= TIED_ERROR_RATIO * least]
        return max(close, key=lambda trial: 0 if trial.precision is FLOAT32 else self.successes[trial.precision])

    def others(self, node: Node, tried: Sequence[Trial]) -> list[Trial]:
        """The tensor's other trials, those in the arithmetics that the engine most likely has first."""
        left = [trial for trial in self.trials[node] if all(trial is not each for each in tried)]
        left = [trial for trial in left if trial.precision is not COARSE]
        return sorted(left, key=lambda trial: -self.successes[trial.precision])

    def small_fault(
        self, span: Span, precision: Precision, found: Comparison | None = None
    ) -> tuple[SmallFault | None, tuple[Unseen, ...]]:
        """`SmallFaultSearch.measure` of the span, which is run only once for each arithmetic."""
        if (key := (span.target, precision)) not in self._measured:
            found = found or self.compare(span, precision)
            is_float32 = precision is FLOAT32 and not self._rounds_results
            if is_float32 and self._is_as_exact_as_before(span.target, found):
                self._measured[key] = None, ()
            else:
                with_formulas = found.fits and not is_float32
                self._measured[key] = wrong, unseen = self.small_faults.measure(span, precision, found, with_formulas)
                if is_float32 and found.fits and unseen and not wrong:
                    self._float32_errors[role_of(span.target)] = found.mean_error
        return self._measured[key]

    def _is_as_exact_as_before(self, node: Node, found: Comparison) -> bool:
        """Whether a float32 tensor has no more error than its like had, whose settings were fitted and are right."""
        is_sampled = not node.layer or node.layer % FITTED_LAYER_STEP == 0
        before = self._float32_errors.get(role_of(node), 0)
        return not is_sampled and found.fits and found.mean_error <= TIED_ERROR_RATIO * before

    @property
    def with_small_faults(self) -> set[Node]:
        return {node for (node, _), (fault, _) in self._measured.items() if fault}

    def compare(self, span: Span, precision: Precision) -> Comparison:
        """The engine's tensor against the recomputed one, with limits from runs that round as badly as they may."""
        tokens, values = self._graph.tokens(span.target), self._recomputer.recorded(span.target)
        got, saving_error = with_plain_masks(by_token(values, tokens)), 4 * ULP + ROUNDOFF[narrowest_type(values)]
        noise, peak_noise, first_perturbed = np.zeros(1), np.zeros(1), None
        by_other_choices = np.full(len(got), np.inf)
        has_ties = precision is not FLOAT32 or any(node.output.format is not F32 for node in span.nodes)
        for seed in range(MAX_RUNS_FOR_CHOICES if span.has_choices else MAX_PERTURBED_RUNS):
            want, perturbed = (
                with_plain_masks(by_token(run, tokens))
                for run in self._recomputer.plain_and_perturbed(span, precision, seed)
            )
            if first_perturbed is None:
                first_perturbed = perturbed
            apart, sizes = differences(perturbed, want), Comparison(got, want, noise).sizes
            noise = np.maximum(noise, np.nan_to_num(lengths(apart), posinf=0))
            peak_noise = np.maximum(peak_noise, np.nan_to_num(peaks(apart), posinf=0))
            limits = MARGIN * _at_least_typical(noise, sizes) + saving_error * sizes
            largest = peaks(np.nan_to_num(want, neginf=0, posinf=0))
            peak_limits = PEAK_MARGIN * _at_least_typical(peak_noise, sizes) + saving_error * largest
            if span.has_choices:
                by_other_choices = np.minimum(by_other_choices, lengths(differences(got, perturbed)))
            peak_share = np.maximum(peak_limits, TINY) / np.maximum(limits, TINY)
            found = Comparison(got, want, limits, first_perturbed, peak_share, by_other_choices)
            if _is_settled(found, seed + 1, has_ties):
                break
        return found

    def _trial(self, span: Span, precision: Precision, found: Comparison, in_float32: Comparison) -> Trial:
        """Sums up a comparison. If it fits, its tokens are added to the evidence on this arithmetic."""
        if found.fits:
            self._cosines.setdefault(precision, []).extend(_cosines(found, in_float32.want))
        # Sums in F16 are chaotic, so they have no direction, and attention alone may always have them.
        is_attention = precision.cache is F16 and not span.products
        is_much_nearer = found.mean_error < in_float32.mean_error / 2
        error, allowed = found.worst()
        return Trial(
            precision=precision,
            fits=found.fits,
            error=error,
            allowed=allowed,
            errors=found.unexplained,
            limits=found.limits / found.sizes,
            shares_of_limits=found.shares_of_limits,
            mean_error=found.mean_error,
            usage=found.usage,
            needs_evidence=not (precision in (FLOAT32, COARSE) or is_attention or is_much_nearer),
            departure=replace(in_float32, got=found.want).mean_error,
        )

    def _is_shown(self, precision: Precision) -> bool:
        """Whether the engine departs from float32 in the same direction as this arithmetic, in the tensors so far."""
        cosines = self._cosines.get(precision, [])
        return sum(cosines) >= max(MIN_COSINE_SUM, MIN_MEAN_COSINE * len(cosines))

    def _is_admissible(self, trial: Trial) -> bool:
        """Whether the trial's arithmetic may excuse an error."""
        return not trial.needs_evidence or self._is_shown(trial.precision)

    def _worth_trying(self, node: Node) -> Sequence[Precision]:
        """All the arithmetics; or after this tensor fit none in several earlier layers, those that fit or came near."""
        order = self._graph.order
        earlier = [nearest for misfit, nearest in self._misfits.get(role_of(node), ()) if order[misfit] < order[node]]
        if len(earlier) < MAX_MISFITS_PER_ROLE:
            return self._precisions
        kept = {FLOAT32, *+self.successes, *earlier[:MAX_MISFITS_PER_ROLE]}
        return [precision for precision in self._precisions if precision in kept]

    def _candidates(self, span: Span) -> Iterator[Precision]:
        """float32, then those that have fitted most often, but no two that compute this span alike."""
        effects = []
        likeliest_first = sorted(
            self._worth_trying(span.target), key=lambda each: (each is not FLOAT32, -self.successes[each])
        )
        for precision in likeliest_first:
            is_idle = precision.operands is not F32 and not span.products
            if not is_idle and (effect := _effect(precision, span)) not in effects:
                effects.append(effect)
                yield precision
        if len(effects) == 1 and not span.products:  # after a product, so wide a bound would hide too much
            yield COARSE


def _is_close(trial: Trial) -> bool:
    """Whether a trial that fits leaves so little error that no other arithmetic is worth trying."""
    if trial.precision is FLOAT32:
        return trial.usage <= SUSPICIOUS_USAGE
    return trial.mean_error < trial.departure / MARGIN


def _is_settled(found: Comparison, runs: int, has_ties: bool) -> bool:
    """Whether a comparison stands after so many perturbed runs, or another one might still change it."""
    if found.fits:
        return bool(found.unexplained.max() < MAX_TOLERANCE)
    if runs >= MAX_PERTURBED_RUNS:
        return True
    # Another run may take a tie or a choice, as of experts, the other way, which changes a few tokens wholly.
    few_are_off = 4 * found.is_off.sum() <= max(len(found.got), 4)
    return found.excess > NEAR_MISS_EXCESS and not (has_ties and few_are_off)


def _at_least_typical(noise: Doubles, sizes: Doubles) -> Doubles:
    """Raises each token's noise to the median token's, relative to their lengths, as a run may be close by chance."""
    return np.asarray(np.maximum(noise, np.median(noise / sizes) * sizes))


def _cosines(found: Comparison, in_float32: Doubles) -> list[float]:
    """For each token, the cosine between the engine's departure from float32 and the arithmetic's."""
    engine, own = (np.nan_to_num(differences(run, in_float32), posinf=0) for run in (found.got, found.want))
    sizes = lengths(engine) * lengths(own)
    # An engine may compute its prompt in a far finer arithmetic, and those tokens say nothing of this one.
    is_telling = (sizes > 0) & (MARGIN * lengths(engine) > lengths(own))
    return list(((engine * own).sum(axis=1) / np.maximum(sizes, TINY))[is_telling])
