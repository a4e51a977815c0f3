"""Gives each of an engine's tensors its verdict, and each wrong one its cause."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.formats import BF16, F16, F32, Format
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.causes import MAX_SHORT_SPAN_NODES, CauseSearch, Search
from parity.jobs.audit.long_spans import LongSpan, LongSpanJudge, Outcome
from parity.jobs.audit.matching import EngineArrays
from parity.jobs.audit.precision import COARSE, FLOAT32, RESULT_NAMES, Arithmetic, precisions
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Judged, Unseen
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.tokens import Comparison
from parity.jobs.audit.trials import NEAR_MISS_EXCESS, SUSPICIOUS_USAGE, ArithmeticSearch, Trial
from parity.jobs.audit.weak_passes import PassReview
from parity.numeric.precision import Precision, narrowest_type
from parity.ops.base import NoKernel
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.trace.nonfinite import describe_nonfinite
from parity.verdicts import NodeVerdict

MAX_SUSPECTS = 2  # tensors within their limits that are searched for a fault all the same
MAX_OTHER_STEPS = 2  # that a cause is held against
WITHIN_LIMITS = "each token is within its limit, but this fault explains most of the error"


class EngineJudge:
    def __init__(self, model: GgufFile, graph: Graph, arrays: EngineArrays, stated: Arithmetic | None) -> None:
        self._graph, self._arrays = graph, arrays
        self._recomputer = Recomputer(partial(Memory, model), arrays.values, _type_of_results(arrays, stated))
        allowed = [precision for precision in precisions(graph.cache_types) if not stated or stated.allows(precision)]
        self._search = ArithmeticSearch(graph, self._recomputer, allowed)
        self._long = LongSpanJudge(stated, self._recomputer.results, list(graph.cache_types))
        self._causes = CauseSearch(self._recomputer)
        self._spans = {node: graph.span([node], arrays.matches) for node in arrays.targets}
        self._verdicts: dict[Node, Judged] = {}

    def judge_all(self, after_each: Callable[[str], object]) -> list[Judged]:
        """It passes over the tensors twice, and calls `after_each` in both."""
        with np.errstate(all="ignore"):
            # Layer by layer through all steps, so that each weight is decoded once.
            by_layer = sorted(self._spans, key=lambda node: -1 if node.layer is None else node.layer)
            for node in by_layer:
                self._try_arithmetics(node)
                after_each(node.label)
            self._search.reconsider()
            searched = [node for node in self._spans if node in self._search.trials]
            # The first misfit and the suspects go first, so that what is found in them is then tried on their like.
            misfits = [node for node in searched if not self._search.fitting(node)]
            suspects = self._suspects(searched)
            for node in dict.fromkeys((*misfits[:1], *suspects, *by_layer)):
                if node in self._search.trials:
                    self._verdicts[node] = self._verdict(node, node in suspects)
                after_each(node.label)
            for nodes in _by_label([node for node in self._spans if node not in self._verdicts]):
                self._judge_long_span(nodes)
            self._withdraw_weak_passes()
            self._convict_first_nonfinite()
            self._judge_sum_of_errors()
        return [self._verdicts[node] for node in self._spans]

    @property
    def checked(self) -> set[Node]:
        """The trace's nodes that were judged, or lie in the span of one that was."""
        spans = (self._spans[node] for node, judged in self._verdicts.items() if judged.verdict != "unchecked")
        return {self._graph.traced(node) for span in spans for node in span.nodes}

    def _try_arithmetics(self, node: Node) -> None:
        """A long span is left without a verdict or trials, unless it fits float32."""
        span = self._spans[node]
        if name := self._graph.missing_input(span):
            self._leave_unchecked(node, f"it needs {name}, which the trace's filter left out and the arrays lack")
            return
        try:
            if not span.is_long:
                self._search.search(span)
            elif (found := self._search.compare(span, FLOAT32)).fits and self._recomputer.results is F32:
                self._verdicts[node] = self._judged(node, "right", FLOAT32.name, *found.worst())
        except NoKernel as why:
            self._leave_unchecked(node, f"it depends on a node that is unsupported {why}".strip())

    def _judged(
        self, node: Node, verdict: NodeVerdict, arithmetic: str, error: float | None, allowed: float | None
    ) -> Judged:
        span, label = self._spans[node], self._arrays.matches[node].named.label
        step = self._graph.step_of[node]
        judged = Judged(step, node.layer, label, node.op, verdict, arithmetic, error, allowed, len(span.nodes))
        if verdict != "wrong":
            return judged
        sources = tuple(dict.fromkeys(self._arrays.matches[given].named.label for given in span.given))
        return replace(judged, sources=sources, narrow_with=tuple(self._graph.savable(span)))

    def _leave_unchecked(self, node: Node, why: str) -> None:
        self._verdicts[node] = replace(self._judged(node, "unchecked", "", None, None), facts=(why,))

    def _name(self, precision: Precision) -> str:
        if not (results := RESULT_NAMES.get(self._recomputer.results)):
            return precision.name
        return results if precision is FLOAT32 else f"{results} with {precision.name}"

    def _suspects(self, nodes: Sequence[Node]) -> list[Node]:
        """A narrow arithmetic's limit has room for small faults. Where the engine takes up much of it in most tokens,
        a fault that removes most of the error convicts it."""
        usage = {node: trial.usage for node in nodes if (trial := self._search.fitting(node))}
        noisy = [node for node in usage if usage[node] > SUSPICIOUS_USAGE and self._graph.tokens(node) > 1]
        convicted = self._search.with_wrong_settings
        return sorted((node for node in noisy if node not in convicted), key=lambda node: -usage[node])[:MAX_SUSPECTS]

    def _in_other_steps(self, node: Node, precision: Precision) -> Iterator[tuple[Span, Comparison]]:
        """The same tensor in steps of its kind. An engine may well have other code for one token than for several."""
        is_single = self._graph.tokens(node) == 1
        alike = [
            other
            for other in self._spans
            if other is not node and other in self._search.trials
            if other.label == node.label and (self._graph.tokens(other) == 1) == is_single
        ]
        for other in alike[:MAX_OTHER_STEPS]:
            yield self._spans[other], self._search.compare(self._spans[other], precision)

    def _doubted(self, node: Node, is_suspect: bool) -> tuple[list[Trial], Search]:
        """The trials in which to look for a fault, and how hard."""
        fitting = self._search.fitting(node)
        if fitting is None:
            nearest = self._search.nearest(node)
            if len(self._spans[node].nodes) > MAX_SHORT_SPAN_NODES:
                return [nearest], "a few times"
            # A fault may hide which arithmetic the op has. In a short span it costs little to try the others.
            others = sorted((each for each in self._search.trials[node] if each is not nearest), key=_mean_error)
            return [nearest, *(trial for trial in others[:2] if trial.precision is not COARSE)], "a few times"
        if fitting.precision is COARSE:
            return [self._search.nearest(node)], "always"
        doubted = [fitting] if fitting.usage > SUSPICIOUS_USAGE else []
        return doubted, "always" if is_suspect else "never"

    def _verdict(self, node: Node, is_suspect: bool) -> Judged:
        span, fitting = self._spans[node], self._search.fitting(node)

        def judged(verdict: NodeVerdict, trial: Trial) -> Judged:
            return self._judged(node, verdict, self._name(trial.precision), trial.error, trial.allowed)

        unseen: tuple[Unseen, ...] = ()
        if fitting and fitting.precision is not COARSE:
            setting, unseen = self._search.measure_settings(span, fitting.precision)
            if setting:
                return replace(judged("wrong", fitting), facts=(setting.fact,), cause=setting.cause)
        doubted, search = self._doubted(node, is_suspect)
        comparisons = []
        for trial in doubted:
            comparisons.append(found := self._search.compare(span, trial.precision))
            alike = () if found.fits else self._in_other_steps(node, trial.precision)
            if cause := self._causes.cause(span, trial.precision, found, self._graph.tokens(node), search, alike):
                return _with_cause(judged("wrong", trial), found, cause)
        if fitting:
            return replace(judged("right", fitting), unseen=unseen)
        trial, found = doubted[0], comparisons[0]
        facts = (*(() if found.fits else found.facts()), *self._hints(node))
        setting = (
            self._search.measure_settings(span, trial.precision, found)[0] if found.excess < NEAR_MISS_EXCESS else None
        )
        return replace(judged("wrong", trial), facts=facts, cause=setting.cause if setting else None)

    def _hints(self, node: Node) -> Iterator[str]:
        span, trials = self._spans[node], self._search.trials[node]
        # A limit is several times an arithmetic's own error, so to fit it is not yet to be as small.
        as_large = (trial for trial in trials if trial.fits and trials[0].mean_error <= trial.departure)
        if name := next((trial.precision.name for trial in as_large), None):
            yield f"the error is no larger than that of {name}, but nothing in the run shows that arithmetic"
        if not span.given and len(span.products) <= 1:
            yield "it comes from the tokens and the weights alone: check that the engine has the same ones"

    def _judge_long_span(self, nodes: Sequence[Node]) -> None:
        """`nodes` are one tensor's steps."""
        run = LongSpan(self._recomputer, self._graph.span(nodes, self._arrays.matches), nodes, self._graph.tokens)
        outcome = self._long.judge(run)
        for node, found in run.comparisons(outcome.measured):
            self._record(node, found, outcome)
            span, tokens = self._spans[node], self._graph.tokens(node)
            if outcome.verdict != "right" and (cause := self._causes.cause(span, FLOAT32, found, tokens)):
                self._verdicts[node] = _with_cause(
                    self._judged(node, "wrong", outcome.arithmetic, *found.worst()), found, cause
                )

    def _record(self, node: Node, found: Comparison, outcome: Outcome) -> None:
        """A step of a wrong tensor that is itself within its limits is neither wrong nor cleared."""
        verdict = "unchecked" if outcome.verdict == "wrong" and found.fits else outcome.verdict
        facts = (*outcome.facts, *(found.facts() if verdict == "wrong" else ()))
        self._verdicts[node] = replace(self._judged(node, verdict, outcome.arithmetic, *found.worst()), facts=facts)

    def _withdraw_weak_passes(self) -> None:
        """Leaves unchecked each tensor that is within its limits, if those have room for a fault of its size."""
        review = PassReview(self._graph, self._recomputer, self._spans, self._arrays.matches)
        right = [node for node in self._search.trials if self._verdicts[node].verdict == "right"]
        for nodes in _by_label(right):
            trials = [trial for node in nodes if (trial := self._search.fitting(node))]
            if why := review.why_no_pass(nodes, trials, [self._search.likeliest(node) for node in nodes]):
                for node in nodes:
                    self._leave_unchecked(node, why)

    def _convict_first_nonfinite(self) -> None:
        """A model whose weights overflow gives NaN in the recomputation too, and the two then agree."""
        for node in self._spans:
            judged = self._verdicts[node]
            if judged.verdict == "wrong":
                return
            if detail := describe_nonfinite(self._arrays.values(node), may_mask=node not in self._graph.results):
                wrong = self._judged(node, "wrong", judged.arithmetic or FLOAT32.name, None, judged.allowed)
                self._verdicts[node] = replace(wrong, facts=(f"it has {detail}",))
                return

    def _judge_sum_of_errors(self) -> None:
        """A fault in every layer can stay within each layer's limit, and still ruin the result."""
        if any(judged.verdict != "right" for judged in self._verdicts.values()):
            return
        results = self._recomputer.results
        shown = [
            replace(precision, results=results) for precision in +self._search.successes if precision is not COARSE
        ]
        if not any(precision.roundoff for precision in shown):
            return
        inputs = [node for node in self._arrays.matches if not node.sources]  # that a filter left out
        for nodes in _by_label([node for node in self._spans if self._graph.traced(node) in self._graph.results]):
            run = LongSpan(self._recomputer, self._graph.span(nodes, inputs), nodes, self._graph.tokens)
            if outcome := self._long.judge_sum_of_errors(run, shown):
                for node, found in run.comparisons(outcome.measured):
                    self._spans[node] = self._graph.span([node], inputs)
                    self._record(node, found, outcome)


def _type_of_results(arrays: EngineArrays, stated: Arithmetic | None) -> Format:
    """The type that the engine rounds each result to. A few narrow arrays, as of a cache, do not make it narrow."""
    if stated and stated.operands:
        return stated.operands
    types = Counter(narrowest_type(arrays.values(node)) for node in arrays.targets)
    return next((narrow for narrow in (BF16, F16) if 3 * types[narrow] > types.total()), F32)


def _by_label(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups the nodes so that each group is one tensor in all its steps."""
    groups: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        groups[node.label].append(node)
    return list(groups.values())


def _mean_error(trial: Trial) -> float:
    return trial.mean_error


def _with_cause(wrong: Judged, found: Comparison, cause: Cause) -> Judged:
    return replace(wrong, facts=(WITHIN_LIMITS,) if found.fits else tuple(found.facts()), cause=cause)
