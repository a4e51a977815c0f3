"""Judges an engine's arrays. Each is recomputed from the nearest earlier ones, in one arithmetic after another."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.arrays import Doubles
from parity.formats import BF16, F16, F32, Format
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.causes import SHORT_SPAN, CauseSearch, Search, role_of
from parity.jobs.audit.matching import EngineArrays
from parity.jobs.audit.precision import COARSE, FLOAT32, ROUNDOFF, Precision, narrowest_type, precisions
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.results import Cause, Judged, Unseen
from parity.jobs.audit.settings import SettingSearch, WrongSetting
from parity.jobs.audit.spans import Graph, Span, reads_cache
from parity.jobs.audit.tokens import TINY, Comparison, by_token, differences, lengths
from parity.ops import OPS
from parity.ops.base import ULP, NoKernel
from parity.trace.file import Trace
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.trace.moves import is_move

TWINS = 4  # one twin may land close by chance, so a near miss gets more
NEAR_MISS = 8
HOPELESS = 3  # tensors of one role that fit no arithmetic
SUSPICIOUS = 0.16  # of a limit, on average. Sound engines take up less than 0.1
SUSPECTS = 2  # tensors within their limits that are searched for a fault all the same
OTHER_STEPS = 2  # that a cause is held against
LIKENESS, LEAST_EVIDENCE = 0.4, 2.0  # a mean cosine, and a sum of them
PRODUCT_NODES = frozenset(name for op in OPS.values() if op.packs for name in op.nodes)
WITHIN_LIMITS = "each token is within its limit, but this fault explains most of the error"
RESULT_NAMES: dict[Format, str] = {F16: "float16", BF16: "bfloat16"}


@dataclass(frozen=True)
class _Trial:
    precision: Precision
    fits: bool
    error: float | None
    allowed: float | None
    mean_error: float
    usage: float
    needs_evidence: bool
    departure: float  # the mean error of the arithmetic itself, against float32


def _multiplied(span: Span) -> list[Node]:
    return [node for node in span.nodes if node.op in PRODUCT_NODES and not reads_cache(node) and not is_move(node)]


def _effect(precision: Precision, span: Span) -> object:
    """Equal for two arithmetics that compute this span alike."""
    operands = [precision.operands_for(it.source(0).format, it.source(0).shape[-1]) for it in _multiplied(span)]
    return tuple(operands), precision.cache if any(map(reads_cache, span.nodes)) else None


class EngineJudge:
    """A coarse arithmetic's noise is as large as many a fault. So it excuses an error only in a run that shows it:
    where the engine departs from float32 in the direction in which that arithmetic does."""

    def __init__(self, trace: Trace, model: GgufFile, graph: Graph, arrays: EngineArrays) -> None:
        self._trace, self._graph, self._arrays = trace, graph, arrays
        self._precisions = precisions(graph.cache_types)
        self._recomputer = Recomputer(partial(Memory, model), arrays.values, self._type_of_results())
        self._causes = CauseSearch(self._recomputer)
        self._settings = SettingSearch(self._recomputer)
        self._measured: dict[tuple[Node, Precision], tuple[WrongSetting | None, tuple[Unseen, ...]]] = {}
        self._hopeless: dict[tuple[str, str], list[tuple[Node, Precision]]] = {}  # by role, with the nearest
        self._cosines: dict[Precision, list[float]] = {}
        self._successes: Counter[Precision] = Counter()
        self._ended_at: dict[Node, _Trial] = {}  # the trial that seemed to count, so that no more were made
        self.covered: set[Node] = set()

    def _type_of_results(self) -> Format:
        """A few narrow arrays, as of a cache, do not make a narrow engine."""
        types = Counter(narrowest_type(self._arrays.values(node)) for node in self._arrays.matches)
        return next((it for it in (BF16, F16) if 3 * types[it] > types.total()), F32)

    def judge_all(self, after_each: Callable[[str], object]) -> list[Judged]:
        """It passes over the tensors twice, and calls `after_each` in both."""
        in_order = sorted(self._arrays.matches, key=self._graph.order.__getitem__)
        tried: dict[Node, list[_Trial] | str] = {}
        with np.errstate(all="ignore"):
            # Layer by layer through all steps, so that each weight is decoded once.
            by_layer = sorted(in_order, key=lambda it: -1 if it.layer is None else it.layer)
            for node in by_layer:
                tried[node] = self._trials(self._span(node))
                after_each(node.label)
            # An arithmetic that the first tensors seemed to show may be belied by later ones. Then the search goes on.
            while belied := [node for node, trial in self._ended_at.items() if not self._counts(trial)]:
                for node in belied:
                    precision = self._ended_at.pop(node).precision
                    self._successes[precision] -= 1
                    self._measured.pop((node, precision), None)
                for node in belied:
                    made = tried[node]
                    assert not isinstance(made, str)
                    tried[node] = self._trials(self._span(node), made)
            # The first misfit and the suspects go first, so that what is found in them is then tried on their like.
            misfits = [node for node in in_order if not isinstance(tried[node], str) and not self._fitting(tried[node])]
            suspects = self._suspects(tried)
            verdicts = {}
            for node in dict.fromkeys((*misfits[:1], *suspects, *by_layer)):
                verdicts[node] = self._verdict(node, tried[node], node in suspects)
                after_each(node.label)
            return [verdicts[node] for node in in_order]

    def _span(self, node: Node) -> Span:
        return self._graph.span(node, self._arrays.matches)

    def _tokens(self, node: Node) -> int:
        return len(self._trace.steps[self._graph.step_of[node]].tokens)

    def _is_shown(self, precision: Precision) -> bool:
        cosines = self._cosines.get(precision, [])
        return sum(cosines) >= max(LEAST_EVIDENCE, LIKENESS * len(cosines))

    def _counts(self, trial: _Trial) -> bool:
        return not trial.needs_evidence or self._is_shown(trial.precision)

    def _compare(self, span: Span, precision: Precision) -> Comparison:
        tokens, values = self._tokens(span.target), self._arrays.values(span.target)
        got, noise, first_twin = by_token(values, tokens), np.zeros(1), np.zeros(1)
        has_choices = precision is not FLOAT32 or any(it.output.format is not F32 for it in span.nodes)
        for seed in range(TWINS):
            want, twin = (by_token(it, tokens) for it in self._recomputer.with_twin(span, precision, seed))
            noise = np.maximum(noise, np.nan_to_num(lengths(differences(twin, want)), posinf=0))
            sizes = Comparison(got, want, noise).sizes
            usual = np.median(noise / sizes) * sizes
            saving = (4 * ULP + ROUNDOFF[narrowest_type(values)]) * sizes
            first_twin = twin if seed == 0 else first_twin
            found = Comparison(got, want, MARGIN * np.maximum(noise, usual) + saving, first_twin)
            # Another twin may take a tie or a choice, as of experts, the other way, which changes a few tokens wholly.
            may_jump = has_choices and 4 * found.is_off.sum() <= max(len(got), 4)
            if found.fits or (found.excess > NEAR_MISS and not may_jump):
                break
        return found

    def _worth_trying(self, node: Node) -> list[Precision]:
        """After a fault has shown in several earlier layers, only the arithmetics that fit or came near."""
        order = self._graph.order
        earlier = [near for it, near in self._hopeless.get(role_of(node), ()) if order[it] < order[node]]
        if len(earlier) < HOPELESS:
            return self._precisions
        kept = {FLOAT32, *+self._successes, *earlier[:HOPELESS]}
        return [it for it in self._precisions if it in kept]

    def _measure(
        self, span: Span, precision: Precision, found: Comparison | None = None
    ) -> tuple[WrongSetting | None, tuple[Unseen, ...]]:
        if (key := (span.target, precision)) not in self._measured:
            found = found or self._compare(span, precision)
            self._measured[key] = self._settings.measure(span, precision, found, self._tokens(span.target))
        return self._measured[key]

    def _candidates(self, span: Span) -> Iterator[Precision]:
        effects = []
        for precision in sorted(
            self._worth_trying(span.target), key=lambda it: (it is not FLOAT32, -self._successes[it])
        ):
            is_idle = precision.operands is not F32 and not _multiplied(span)
            if not is_idle and (effect := _effect(precision, span)) not in effects:
                effects.append(effect)
                yield precision
        if len(effects) == 1 and not _multiplied(span):  # after a product, so wide a bound would hide too much
            yield COARSE

    def _trials(self, span: Span, made: Sequence[_Trial] = ()) -> list[_Trial] | str:
        """Or why there can be none."""
        if any(it and it.storage.kind == "omitted" for node in span.nodes for it in node.sources):
            return "it depends on nodes that the trace's filter left out"
        trials, known = list(made), {it.precision for it in made}
        for precision in (it for it in self._candidates(span) if it is FLOAT32 or it not in known):
            try:
                found = self._compare(span, precision)
            except NoKernel as why:
                return f"it depends on a node that is unsupported {why}".strip()
            if precision is FLOAT32:
                plain = found
            if precision in known:
                continue
            # Over several layers, two runs in one coarse arithmetic have nothing in common but the error's size.
            is_long = len({node.layer for node in _multiplied(span)} - {None}) > 2
            # Sums in F16 are chaotic too, and attention alone may always have them.
            is_attention = precision.cache is F16 and not _multiplied(span)
            needs_evidence = precision not in (FLOAT32, COARSE) and not is_long and not is_attention
            if found.fits:
                self._cosines.setdefault(precision, []).extend(_cosines(found, plain.want))
            needs_evidence = needs_evidence and not found.mean_error < plain.mean_error / 2
            departure = replace(plain, got=found.want).mean_error
            trials.append(
                _Trial(precision, found.fits, *found.worst(), found.mean_error, found.usage, needs_evidence, departure)
            )
            if found.fits and self._counts(trials[-1]):
                self._successes[precision] += 1
                self._ended_at[span.target] = trials[-1]
                if precision is not COARSE:
                    self._measure(span, precision, found)  # now, while its weights are at hand
                break
        else:
            nearest = min(trials, key=lambda it: it.mean_error).precision
            self._hopeless.setdefault(role_of(span.target), []).append((span.target, nearest))
        self.covered.update(span.nodes)
        return trials

    def _name(self, precision: Precision) -> str:
        if not (results := RESULT_NAMES.get(self._recomputer.results)):
            return precision.name
        return results if precision is FLOAT32 else f"{results} with {precision.name}"

    def _fitting(self, trials: list[_Trial] | str) -> _Trial | None:
        return None if isinstance(trials, str) else next((it for it in trials if it.fits and self._counts(it)), None)

    def _suspects(self, tried: Mapping[Node, list[_Trial] | str]) -> list[Node]:
        """A coarse arithmetic's limit has room for small faults. Where the engine takes up much of it in
        most tokens, a fault that removes most of the error convicts it."""
        fitting = {node: it for node, trials in tried.items() if (it := self._fitting(trials))}
        convicted = {node for (node, _), (setting, _) in self._measured.items() if setting}
        noisy = {node for node, it in fitting.items() if it.usage > SUSPICIOUS and self._tokens(node) > 1} - convicted
        return sorted(noisy, key=lambda it: -fitting[it].usage)[:SUSPECTS]

    def _nearest(self, trials: list[_Trial]) -> _Trial:
        """Where a fault swamps the differences between arithmetics, the rest of the run tells which one it has."""
        counting = [it for it in trials if self._counts(it) and it.precision is not COARSE]
        least = min(it.mean_error for it in counting)
        close = [it for it in counting if it.mean_error <= 1.5 * least]
        return max(close, key=lambda it: (it.precision is not FLOAT32) * self._successes[it.precision])

    def _in_other_steps(self, node: Node, precision: Precision) -> Iterator[tuple[Span, Comparison]]:
        """The same tensor in steps of its kind. An engine may well have other code for one token than for several."""
        kind = node.label, self._tokens(node) == 1
        others = [it for it in self._arrays.matches if it is not node and (it.label, self._tokens(it) == 1) == kind]
        for span in map(self._span, [it for it in others if it in self.covered][:OTHER_STEPS]):
            yield span, self._compare(span, precision)

    def _verdict(self, node: Node, trials: list[_Trial] | str, is_suspect: bool) -> Judged:
        step, span, named = self._graph.step_of[node], self._span(node), self._arrays.matches[node].named
        judged = partial(Judged, step, node.layer, named.label, node.op, span=len(span.nodes))
        if isinstance(trials, str):
            return judged("unchecked", facts=(trials,))
        fitting, tokens = self._fitting(trials), self._tokens(node)
        search: Search = "a few times"
        unseen: tuple[Unseen, ...] = ()
        if fitting and fitting.precision is not COARSE:
            setting, unseen = self._measure(span, fitting.precision)
            if setting:
                return self._wrong(judged, fitting, span, (setting.fact,), setting.cause)
        if fitting is None:
            nearest = self._nearest(trials)
            # A fault may hide which arithmetic the op has. In a short span it costs little to try the others.
            others = sorted((it for it in trials if it is not nearest), key=lambda it: it.mean_error)
            doubted = [
                nearest,
                *(it for it in others[:2] if len(span.nodes) <= SHORT_SPAN and it.precision is not COARSE),
            ]
        elif fitting.precision is COARSE:
            doubted, search = [self._nearest(trials)], "always"
        else:
            doubted = [fitting] if fitting.usage > SUSPICIOUS else []
            search = "always" if is_suspect else "never"
        compared = []
        for trial in doubted:
            compared.append(found := self._compare(span, trial.precision))
            alike = () if found.fits else self._in_other_steps(node, trial.precision)
            if cause := self._causes.cause(span, trial.precision, found, tokens, search, alike):
                facts = (WITHIN_LIMITS,) if found.fits else tuple(found.facts())
                break
        else:
            if fitting:
                return judged("right", self._name(fitting.precision), fitting.error, fitting.allowed, unseen=unseen)
            trial, found = doubted[0], compared[0]
            facts = (*(() if found.fits else found.facts()), *self._hints(span, trials))
            setting = self._measure(span, trial.precision, found)[0] if found.excess < NEAR_MISS else None
            cause = setting.cause if setting else None
        return self._wrong(judged, trial, span, facts, cause)

    def _wrong(
        self, judged: Callable[..., Judged], trial: _Trial, span: Span, facts: tuple[str, ...], cause: Cause | None
    ) -> Judged:
        return judged(
            "wrong",
            self._name(trial.precision),
            trial.error,
            trial.allowed,
            facts=facts,
            cause=cause,
            sources=tuple(dict.fromkeys(self._arrays.matches[it].named.label for it in span.given)),
            narrow_with=tuple(self._graph.savable(span)),
        )

    def _hints(self, span: Span, trials: list[_Trial]) -> Iterator[str]:
        # A limit is several times an arithmetic's own error, so to fit it is not yet to be as small.
        as_large = (it for it in trials if it.fits and trials[0].mean_error <= it.departure)
        if name := next((it.precision.name for it in as_large), None):
            yield f"the error is no larger than that of {name}, but nothing in the run shows that arithmetic"
        if not span.given and len(_multiplied(span)) <= 1:
            yield "it comes from the tokens and the weights alone: check that the engine has the same ones"


def _cosines(found: Comparison, in_float32: Doubles) -> list[float]:
    """For each token, between the engine's departure from float32 and the arithmetic's."""
    engine, own = (np.nan_to_num(differences(it, in_float32), posinf=0) for it in (found.got, found.want))
    sizes = lengths(engine) * lengths(own)
    return list(((engine * own).sum(axis=1) / np.maximum(sizes, TINY))[sizes > 0])
