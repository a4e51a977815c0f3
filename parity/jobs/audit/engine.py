"""Gives each of an engine's tensors its verdict, and each wrong one its cause."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from parity.formats import BF16, F16, F32, Format
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.causes import MAX_SHORT_SPAN_NODES, CauseSearch, Search
from parity.jobs.audit.engine_faults import EngineFaults
from parity.jobs.audit.finer_weights import may_have_finer_weights
from parity.jobs.audit.long_spans import LongSpan, LongSpanJudge, Outcome
from parity.jobs.audit.matching import SavedTensors
from parity.jobs.audit.precision import COARSE, FLOAT32, RESULT_NAMES, Arithmetic, precisions
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Judged, LogitReport, Unseen
from parity.jobs.audit.spans import Graph, Span, reads_cache, reads_f16_weight, weights_of
from parity.jobs.audit.tokens import Comparison
from parity.jobs.audit.trials import NEAR_MISS_EXCESS, SUSPICIOUS_USAGE, ArithmeticSearch, Trial
from parity.jobs.audit.weak_passes import NOISIER_THAN_SOUND, PassReview
from parity.jobs.audit.wiring_faults import SKIPS_LAYER
from parity.numeric.precision import Precision, narrowest_type
from parity.ops.base import NoKernel
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.trace.nonfinite import describe_nonfinite
from parity.verdicts import NodeVerdict

MAX_SUSPECTS = 2  # tensors within their limits that are searched for a fault all the same
MAX_OTHER_STEPS = 2  # that a cause is held against
MAX_SIBLINGS = 6  # likewise
MAX_ATTENTION_NODES = 16  # in a span that has no more than attention
AFTER_A_WRONG_STEP = "later positions were skipped, since earlier ones are wrong already"
SEEMS_TRUNCATED = (
    "its values are a little too small, as if the engine cut its results off toward zero, and that hides small faults."
    " Round to nearest, or run the engine in float32"
)
WITHIN_LIMITS = "each token is within its limit, but this fault explains most of the error"


class EngineJudge:
    def __init__(
        self, model: GgufFile, graph: Graph, arrays: SavedTensors, stated: Arithmetic | None, searches: float = 3
    ) -> None:
        """`searches` is the budget of full searches for a cause."""
        self._model, self._graph, self._arrays = model, graph, arrays
        self._recomputer = Recomputer(partial(Memory, model), arrays.values, _type_of_results(arrays, stated))
        allowed = [precision for precision in precisions(graph.cache_types) if not stated or stated.allows(precision)]
        self._search = ArithmeticSearch(graph, self._recomputer, allowed, stated)
        self._long = LongSpanJudge(stated, self._recomputer.results, list(graph.cache_types))
        self._causes = CauseSearch(
            self._recomputer, searches, EngineFaults(model, graph, self._recomputer, arrays.matches)
        )
        self._spans = {node: graph.span([node], arrays.matches) for node in arrays.targets}
        self._review = PassReview(graph, self._recomputer, self._spans, arrays.matches)
        self._float32_limits: dict[Node, float] = {}  # of the typical token, in the long spans that fit float32
        self.logits: LogitReport | None = None
        self._verdicts: dict[Node, Judged] = {}

    def judge_all(self, after_each: Callable[[str], object]) -> list[Judged]:
        """It passes over the tensors twice, and calls `after_each` in both."""
        with np.errstate(all="ignore"):
            spans = [span for span in self._spans.values() if not self._graph.missing_input(span)]
            self._recomputer.has_finer_weights = may_have_finer_weights(self._model, self._recomputer, spans)
            # Layer by layer through all steps, so that each weight is decoded once.
            by_layer = sorted(self._spans, key=lambda node: -1 if node.layer is None else node.layer)
            put_off = []
            for nodes in _by_label(by_layer):
                put_off += self._try_steps(nodes)
                for node in nodes:
                    after_each(node.label)
            self._search.reconsider()
            for node in put_off:
                if self._follows_a_misfit(node):
                    self._leave_unchecked(node, AFTER_A_WRONG_STEP)
                else:
                    self._try_arithmetics(node)
                    self._search.reconsider()
            searched = [node for node in self._spans if node in self._search.trials]
            fits = (self._search.fitting(node) for node in searched if self._spans[node].products)
            shown = {trial.precision for trial in fits if trial}
            self._causes.is_exact = shown == {FLOAT32} and self._recomputer.results is F32
            # The first misfit and the suspects go first, so that what is found in them is then tried on their like.
            misfits = [node for node in searched if not self._search.fitting(node)]
            suspects = self._suspects(searched)
            for node in dict.fromkeys((*misfits[:1], *suspects, *by_layer)):
                if node in self._search.trials:
                    self._verdicts[node] = self._verdict(node, node in suspects)
                after_each(node.label)
            self._try_later_causes()
            for nodes in _by_label([node for node in self._spans if node not in self._verdicts]):
                self._judge_long_span(nodes)
            self._convict_by_all_layers()
            self._withdraw_weak_passes()
            self._convict_first_nonfinite()
            self._judge_sum_of_errors()
            self._judge_next_step()
            self._narrow_parts()
            results = [node for node in self._spans if self._graph.traced(node) in self._graph.results]
            if results and len(results) == len(self._spans) and not self._graph.is_filtered:
                with suppress(NoKernel):
                    self.logits = self._review.run_of(results).logit_report(self._long.sound_runs)
        return [self._verdicts[node] for node in self._spans]

    @property
    def checked(self) -> set[Node]:
        """The trace's nodes that were judged, or lie in the span of one that was."""
        spans = (self._spans[node] for node, judged in self._verdicts.items() if judged.verdict != "unchecked")
        return {self._graph.traced(node) for span in spans for node in span.nodes}

    def _try_steps(self, nodes: Sequence[Node]) -> list[Node]:
        """Judges one tensor's first step in full, and each later one that real runs do not clear.

        Returns the large steps that it put off, since they follow one that seems wrong.
        """
        put_off = []
        for index, node in enumerate(nodes):
            if node in self._verdicts:
                continue
            if self._graph.tokens(node) > 1 and self._follows_a_misfit(node):
                put_off.append(node)
                continue
            self._try_arithmetics(node)
            if self._spans[node].is_long and node not in self._verdicts:
                break  # its steps are judged together
            if nodes[index + 1 :] and not any(self._graph.missing_input(self._spans[other]) for other in nodes):
                self._clear_steps_like(node, nodes)
        return put_off

    def _follows_a_misfit(self, node: Node) -> bool:
        earlier = (other for other in self._search.trials if other.label == node.label)
        order = self._graph.order
        return any(order[other] < order[node] and not self._search.fitting(other) for other in earlier)

    def _clear_steps_like(self, judged: Node, nodes: Sequence[Node]) -> None:
        """Passes the steps of a tensor that are plainly right in the arithmetic of one that was judged in full."""
        if judged in self._float32_limits:
            precision, limit = FLOAT32, self._float32_limits[judged]
        elif judged in self._search.trials and (trial := self._search.fitting(judged)):
            precision, limit = self._search.likeliest(judged), float(np.median(trial.limits))
        else:
            return
        if precision is COARSE or judged in self._search.with_small_faults:
            return
        with suppress(NoKernel):  # of a later step, which says so when its turn comes
            for node, error, allowed in self._review.cleared(nodes, precision, limit):
                if node not in self._search.trials and node not in self._verdicts:
                    self._verdicts[node] = self._judged(node, "right", self._name(precision), error, allowed)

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
                self._float32_limits[node] = float(np.median(found.limits / found.sizes))
        except NoKernel as why:
            self._leave_unchecked(node, f"it depends on a node that is unsupported {why}".strip())

    def _judged(
        self, node: Node, verdict: NodeVerdict, arithmetic: str, error: float | None, allowed: float | None
    ) -> Judged:
        span, label = self._spans[node], self._arrays.matches[node].named.label
        step = self._graph.step_of[node]
        if arithmetic == FLOAT32.name and self._recomputer.has_finer_weights and any(map(reads_f16_weight, span.nodes)):
            arithmetic += " with unrounded weights"
        judged = Judged(step, node.layer, label, node.op, verdict, arithmetic, error, allowed, len(span.nodes))
        judged = replace(judged, array=self._arrays.matches[node].key)
        if verdict != "wrong":
            return judged
        sources = tuple(dict.fromkeys(self._arrays.matches[given].key for given in span.given))
        judged = replace(judged, stage="op", part=self._graph.part_of(span.nodes))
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
        convicted = self._search.with_small_faults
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

    def _siblings(self, node: Node, precision: Precision) -> Iterator[tuple[Span, Comparison]]:
        """The step's other tensors that are recomputed from or through some of the same nodes."""
        step_of, nodes = self._graph.step_of, _involved(self._spans[node])
        others = (other for other in self._search.trials if other is not node and step_of[other] == step_of[node])
        for other in [other for other in others if nodes & _involved(self._spans[other]) - {node, other}][
            :MAX_SIBLINGS
        ]:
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
            small, unseen = self._search.small_fault(span, fitting.precision)
            if small:
                return self._with_cause(replace(judged("wrong", fitting), facts=(small.fact,)), node, small.cause)
            if node in self._search.small_faults.truncated:
                return replace(judged("unchecked", fitting), facts=(SEEMS_TRUNCATED,))
        doubted, search = self._doubted(node, is_suspect)
        comparisons = []
        for trial in doubted:
            comparisons.append(found := self._search.compare(span, trial.precision))
            alike = () if found.fits else self._in_other_steps(node, trial.precision)
            siblings, tokens = self._siblings(node, trial.precision), self._graph.tokens(node)
            if cause := self._causes.cause(span, trial.precision, found, tokens, search, alike, siblings):
                return self._with_evidence(judged("wrong", trial), node, found, cause)
        if fitting:
            return replace(judged("right", fitting), unseen=unseen)
        for trial in self._search.others(node, doubted) if self._causes.has_near_misses(node) else ():
            found, tokens = self._search.compare(span, trial.precision), self._graph.tokens(node)
            alike = self._in_other_steps(node, trial.precision)
            if cause := self._causes.cause(span, trial.precision, found, tokens, "near misses", alike):
                self._search.shown_by_causes.add(trial.precision)
                return self._with_evidence(judged("wrong", trial), node, found, cause)
        trial, found = doubted[0], comparisons[0]
        small = self._search.small_fault(span, trial.precision, found)[0] if found.excess < NEAR_MISS_EXCESS else None
        wrong = self._with_evidence(judged("wrong", trial), node, found, small.cause if small else None)
        return replace(wrong, facts=(*wrong.facts, *self._hints(node)))

    def _try_later_causes(self) -> None:
        """Tries the causes of later tensors on the first wrong ones.

        A fault may show more plainly in a later layer. And what seems a fault of its own may only follow from another:
        after a scaled embedding, the first norm differs just as if its eps were wrong.
        """
        wrong = [
            node for node in self._spans if node in self._search.trials and self._verdicts[node].verdict == "wrong"
        ]
        causes = [cause for node in wrong if (cause := self._verdicts[node].cause)]
        for node in wrong[:MAX_SIBLINGS] if causes else ():
            own, span = self._verdicts[node].cause, self._spans[node]
            labels = {other.label for other in _involved(span) - {node}}
            rivals = [cause for cause in causes if own and cause.cause != own.cause and labels & {*cause.labels}]
            if rivals and self._search.fitting(node):  # a setting's fit can tell the two apart no better than that
                self._verdicts[node] = self._with_cause(self._verdicts[node], node, rivals[0])
            elif rivals or (not own and node is wrong[0]):
                precision, tokens = self._search.nearest(node).precision, self._graph.tokens(node)
                found, alike = self._search.compare(span, precision), self._in_other_steps(node, precision)
                siblings = self._siblings(node, precision)
                cause = self._causes.cause(span, precision, found, tokens, "never", alike, siblings)
                self._verdicts[node] = self._with_cause(self._verdicts[node], node, cause)

    def _convict_by_all_layers(self) -> None:
        """A small fault may show only in all layers together, or alone in a later layer than its first."""
        right = {node for node, judged in self._verdicts.items() if judged.verdict == "right"}
        if not (found := self._search.small_faults.fault_of_all_layers(right)):
            return
        node, small = found
        causes = {str(judged.cause) for judged in self._verdicts.values() if judged.verdict == "wrong"}
        if not causes or str(small.cause) in causes:
            alone = self._verdicts[node]
            wrong = self._judged(node, "wrong", alone.arithmetic, alone.error, alone.allowed)
            self._verdicts[node] = self._with_cause(replace(wrong, facts=(small.fact,)), node, small.cause)

    def _judge_next_step(self) -> None:
        """Judges one skipped step of the first wrong tensor, which tells whether only the prompt has the fault."""
        first = next((node for node in self._spans if self._verdicts[node].verdict == "wrong"), None)
        if first is None or first not in self._search.trials:
            return
        alike = (node for node in self._spans if node.label == first.label)
        if node := next((node for node in alike if AFTER_A_WRONG_STEP in self._verdicts[node].facts), None):
            precision = self._search.nearest(first).precision
            with suppress(NoKernel):
                found = self._search.compare(self._spans[node], precision)
                judged = self._judged(node, "right" if found.fits else "wrong", self._name(precision), *found.worst())
                self._verdicts[node] = self._with_evidence(judged, node, found)

    def _narrow_parts(self) -> None:
        """Places a fault without a cause in the part of the model whose nodes no right tensor has cleared."""
        right = (self._spans[node] for node, judged in self._verdicts.items() if judged.verdict == "right")
        cleared = {node for span in right for node in span.nodes}
        for node, judged in self._verdicts.items():
            if judged.verdict == "wrong" and not judged.part:
                suspects = (other for other in self._spans[node].nodes if other not in cleared)
                self._verdicts[node] = replace(judged, part=self._graph.part_of(suspects))

    def _with_cause(self, wrong: Judged, node: Node, cause: Cause | None) -> Judged:
        if not cause:
            return wrong
        at_fault = (other for other in _involved(self._spans[node]) if other.label in cause.labels)
        part = "" if cause.detail == SKIPS_LAYER else self._graph.part_of(at_fault)
        return replace(wrong, cause=replace(cause, part=part))

    def _with_evidence(self, wrong: Judged, node: Node, found: Comparison, cause: Cause | None = None) -> Judged:
        """Adds where the tensor is wrong, and the cause if there is one."""
        is_pooled = self._graph.output_kind == "embeddings" and len(found.got) < self._graph.tokens(node)
        positions = range(0) if is_pooled else self._graph.positions(node)
        if found.fits:
            wrong = replace(wrong, facts=(*wrong.facts, WITHIN_LIMITS) if cause else wrong.facts)
        else:
            first = positions[int(found.is_off.argmax())] if len(found.got) == len(positions) else None
            wrong = replace(wrong, facts=(*wrong.facts, *found.facts(positions)), position=first)
        return self._with_cause(wrong, node, cause)

    def _hints(self, node: Node) -> Iterator[str]:
        span, trials = self._spans[node], self._search.trials[node]
        # A limit is several times an arithmetic's own error, so to fit it is not yet to be as small.
        as_large = (trial for trial in trials if trial.fits and trials[0].mean_error <= trial.departure)
        if name := next((trial.precision.name for trial in as_large), None):
            yield f"the error is no larger than that of {name}, but nothing in the run shows that arithmetic"
        if len(span.nodes) <= MAX_ATTENTION_NODES and any(map(reads_cache, span.nodes)):
            yield "it is computed from the KV cache, so also check where the engine writes and reads that"
        if not span.given and len(span.products) <= 1:
            yield "it comes from the tokens and the weights alone: check that the engine has the same ones"
        is_quantized = any(weight.format.block_size > 1 for other in span.nodes for weight in weights_of(other))
        if is_quantized and not any(self._search.fitting(other) for other in self._search.trials):
            yield "no tensor is right; if the engine runs the checkpoint, audit it against a GGUF that is not quantized"

    def _judge_long_span(self, nodes: Sequence[Node]) -> None:
        """`nodes` are one tensor's steps."""
        run = self._review.run_of(nodes)
        outcome = self._long.judge(run)
        for node, found in run.comparisons(outcome.measured):
            self._record(node, found, outcome)
            span, tokens = self._spans[node], self._graph.tokens(node)
            is_worth_a_search = outcome.verdict != "right" and node is nodes[0]
            if is_worth_a_search and (cause := self._causes.cause(span, FLOAT32, found, tokens)):
                wrong = self._judged(node, "wrong", outcome.arithmetic, *found.worst())
                self._verdicts[node] = self._with_evidence(wrong, node, found, cause)

    def _record(self, node: Node, found: Comparison, outcome: Outcome) -> None:
        """A step of a wrong tensor that is itself within its limits is neither wrong nor cleared."""
        verdict = "unchecked" if outcome.verdict == "wrong" and found.fits else outcome.verdict
        judged = replace(self._judged(node, verdict, outcome.arithmetic, *found.worst()), facts=outcome.facts)
        self._verdicts[node] = self._with_evidence(judged, node, found) if verdict == "wrong" else judged

    def _withdraw_weak_passes(self) -> None:
        """Leaves unchecked each tensor that is within its limits, if those have room for a fault of its size."""
        for nodes in _by_label([node for node in self._spans if self._verdicts[node].verdict == "right"]):
            searched = [node for node in nodes if node in self._search.trials]
            trials = [trial for node in searched if (trial := self._search.fitting(node))]
            arithmetics = [self._search.likeliest(node) for node in searched]
            if not trials or not (why := self._review.why_no_pass(nodes, trials, arithmetics)):
                continue
            for node in nodes:
                self._leave_unchecked(node, why)
            if why == NOISIER_THAN_SOUND and (first := self._review.first_to_stand_out(nodes, arithmetics)):
                self._look_into(nodes, *first, arithmetics[0])

    def _look_into(self, nodes: Sequence[Node], first: Node, found: Comparison, precision: Precision) -> None:
        """Says where a noisy tensor first stands out, and convicts it if a fault of state explains that."""
        position = self._graph.positions(first)[int(found.is_off.argmax())]
        for node in nodes if not found.fits else ():
            self._leave_unchecked(node, f"at position {position} {NOISIER_THAN_SOUND}")
        if cause := self._causes.cause(self._spans[first], FLOAT32, found, self._graph.tokens(first), "state only"):
            wrong = self._judged(first, "wrong", self._name(precision), *found.worst())
            self._verdicts[first] = self._with_evidence(wrong, first, found, cause)

    def _convict_first_nonfinite(self) -> None:
        """A model whose weights overflow gives NaN in the recomputation too, and the two then agree."""
        found = {
            node: detail
            for nodes in _by_label(list(self._spans))  # so that each array is loaded once
            for node in nodes
            if (detail := describe_nonfinite(self._arrays.values(node), may_mask=node not in self._graph.results))
        }
        node = next((node for node in self._spans if node in found or self._verdicts[node].verdict == "wrong"), None)
        if node and (judged := self._verdicts[node]).verdict != "wrong":
            wrong = self._judged(node, "wrong", judged.arithmetic or FLOAT32.name, None, judged.allowed)
            self._verdicts[node] = replace(wrong, facts=(f"it has {found[node]}",))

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
            run = LongSpan(self._recomputer, self._graph, self._graph.span(nodes, inputs), nodes)
            if outcome := self._long.judge_sum_of_errors(run, shown):
                for node, found in run.comparisons(outcome.measured):
                    self._spans[node] = self._graph.span([node], inputs)
                    self._record(node, found, outcome)


def _type_of_results(arrays: SavedTensors, stated: Arithmetic | None) -> Format:
    """The type that the engine rounds each result to. A few narrow arrays, as of a cache, do not make it narrow."""
    if stated and stated.operands:
        return stated.operands
    types = Counter(narrowest_type(arrays.values(nodes[0])) for nodes in _by_label(arrays.targets))
    return next((narrow for narrow in (BF16, F16) if 3 * types[narrow] > types.total()), F32)


def _by_label(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups the nodes so that each group is one tensor in all its steps."""
    groups: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        groups[node.label].append(node)
    return list(groups.values())


def _involved(span: Span) -> set[Node]:
    return {*span.given, *span.nodes}


def _mean_error(trial: Trial) -> float:
    return trial.mean_error
