"""Judges an engine's arrays. Each is recomputed from the nearest earlier ones, in one arithmetic after another."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.arrays import Doubles
from parity.formats import BF16, F16, F32, Format
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.causes import CauseSearch
from parity.jobs.audit.matching import EngineArrays
from parity.jobs.audit.precision import COARSE, FLOAT32, ROUNDOFF, Precision, narrowest_type, precisions
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.results import Judged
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
LIKENESS, LEAST_EVIDENCE = 0.15, 2.0  # a mean cosine, and a sum of them
PRODUCT_NODES = frozenset(name for op in OPS.values() if op.packs for name in op.nodes)
RESULT_NAMES = {F16: "float16", BF16: "bfloat16"}


@dataclass(frozen=True)
class _Trial:
    precision: Precision
    fits: bool
    error: float | None
    allowed: float | None
    mean_error: float
    needs_evidence: bool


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
        self._cosines: dict[Precision, list[float]] = {}
        self._successes: Counter[Precision] = Counter()
        self.covered: set[Node] = set()

    def _type_of_results(self) -> Format:
        """A few narrow arrays, as of a cache, do not make a narrow engine."""
        types = Counter(narrowest_type(self._arrays.values(node)) for node in self._arrays.matches)
        return next((it for it in (BF16, F16) if 3 * types[it] > types.total()), F32)

    def judge_all(self, after_each: Callable[[str], object]) -> list[Judged]:
        in_order = sorted(self._arrays.matches, key=self._graph.order.__getitem__)
        tried: dict[Node, list[_Trial] | str] = {}
        with np.errstate(all="ignore"):
            # Layer by layer through all steps, so that each weight is decoded once.
            for node in sorted(in_order, key=lambda it: -1 if it.layer is None else it.layer):
                tried[node] = self._trials(self._span(node))
                after_each(node.label)
            return [self._verdict(node, tried[node]) for node in in_order]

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
        got, noise = by_token(values, tokens), np.zeros(1)
        for seed in range(TWINS):
            want, twin = (by_token(it, tokens) for it in self._recomputer.with_twin(span, precision, seed))
            noise = np.maximum(noise, np.nan_to_num(lengths(differences(twin, want)), posinf=0))
            sizes = Comparison(got, want, noise).sizes
            usual = np.median(noise / sizes) * sizes
            saving = (4 * ULP + ROUNDOFF[narrowest_type(values)]) * sizes
            found = Comparison(got, want, MARGIN * np.maximum(noise, usual) + saving)
            # Another twin may also take a choice, as of experts, the other way, which changes a few tokens wholly.
            if found.fits or (found.excess > NEAR_MISS and 4 * found.is_off.sum() > max(len(got), 4)):
                break
        return found

    def _candidates(self, span: Span) -> Iterator[Precision]:
        effects = []
        for precision in sorted(self._precisions, key=lambda it: (it is not FLOAT32, -self._successes[it])):
            if (effect := _effect(precision, span)) not in effects:
                effects.append(effect)
                yield precision
        if len(effects) == 1:  # after a product, so wide a bound would hide too much
            yield COARSE

    def _trials(self, span: Span) -> list[_Trial] | str:
        """Or why there can be none."""
        if any(it and it.storage.kind == "omitted" for node in span.nodes for it in node.sources):
            return "it depends on nodes that the trace's filter left out"
        trials: list[_Trial] = []
        for precision in self._candidates(span):
            try:
                found = self._compare(span, precision)
            except NoKernel as why:
                return f"it depends on a node that is unsupported {why}".strip()
            if precision is FLOAT32:
                plain = found
            # Over several layers, two runs in one coarse arithmetic have nothing in common but the error's size.
            is_long = len({node.layer for node in _multiplied(span)} - {None}) > 2
            needs_evidence = precision not in (FLOAT32, COARSE) and not is_long
            if needs_evidence:
                self._cosines.setdefault(precision, []).extend(_cosines(found, plain.want))
                needs_evidence = not found.mean_error < plain.mean_error / 2
            trials.append(_Trial(precision, found.fits, *found.worst(), found.mean_error, needs_evidence))
            if found.fits and self._counts(trials[-1]):
                self._successes[precision] += 1
                break
        self.covered.update(span.nodes)
        return trials

    def _name(self, precision: Precision) -> str:
        if not (results := RESULT_NAMES.get(self._recomputer.results)):
            return precision.name
        return results if precision is FLOAT32 else f"{results} with {precision.name}"

    def _verdict(self, node: Node, trials: list[_Trial] | str) -> Judged:
        step, span, named = self._graph.step_of[node], self._span(node), self._arrays.matches[node].named
        judged = Judged(step, node.layer, named.label, node.op, "unchecked", span=len(span.nodes))
        if isinstance(trials, str):
            return replace(judged, facts=(trials,))
        counting = [it for it in trials if self._counts(it)]
        fitting = next((it for it in counting if it.fits), None)
        nearest = min((it for it in counting if it.precision is not COARSE), key=lambda it: it.mean_error)
        if fitting is None:
            # Where a fault swamps the differences between arithmetics, the rest of the run tells which one it has.
            close = (it for it in counting if it.precision is not COARSE and it.mean_error <= 1.5 * nearest.mean_error)
            nearest = max(
                close, key=lambda it: it.precision is not FLOAT32 and self._successes[it.precision], default=nearest
            )
        if fitting is None or fitting.precision is COARSE:
            found = self._compare(span, nearest.precision)
            cause = self._causes.cause(span, nearest.precision, found, self._tokens(node), is_free=bool(fitting))
            if cause or fitting is None:
                lookalikes = [it.precision.name for it in trials if it.fits and not self._counts(it)]
                facts = [*found.facts(), *self._hints(span, lookalikes, found)] if not cause else list(found.facts())
                between = (it for it in span.nodes[:-1] if it.output.storage.kind == "node" and not is_move(it))
                wrong = replace(judged, verdict="wrong", arithmetic=self._name(nearest.precision), cause=cause)
                return replace(
                    wrong,
                    error=nearest.error,
                    allowed=nearest.allowed,
                    facts=tuple(facts),
                    sources=tuple(dict.fromkeys(self._arrays.matches[it].named.label for it in span.given)),
                    narrow_with=tuple(
                        it.label for it in between if self._graph.step_of[it] == step and it.output.format is F32
                    ),
                )
        name = self._name(fitting.precision)
        return replace(judged, verdict="right", arithmetic=name, error=fitting.error, allowed=fitting.allowed)

    def _hints(self, span: Span, lookalikes: list[str], found: Comparison) -> Iterator[str]:
        if lookalikes:
            yield f"the error is no larger than that of {lookalikes[0]}, but nothing in the run shows that arithmetic"
        if not span.given:
            yield "it comes from the tokens and the weights alone: check that the engine has the trace's tokens and this file's weights"


def _cosines(found: Comparison, in_float32: Doubles) -> list[float]:
    """For each token, between the engine's departure from float32 and the arithmetic's."""
    engine, own = (np.nan_to_num(differences(it, in_float32), posinf=0) for it in (found.got, found.want))
    sizes = lengths(engine) * lengths(own)
    return list(((engine * own).sum(axis=1) / np.maximum(sizes, TINY))[sizes > 0])
