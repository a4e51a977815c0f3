"""Finds the fault with which a span gives the recorded tensor. A fault is named only if it explains the error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from heapq import merge
from itertools import chain, takewhile
from typing import Literal

import numpy as np

from parity.arrays import Bytes, Doubles, Floats
from parity.faults.fit_value import fit_value, roundest_first
from parity.faults.rewrite import Kind, Rewrite, with_setting
from parity.jobs.audit.array_rows import NUMBER
from parity.jobs.audit.engine_faults import EngineFaults
from parity.jobs.audit.fault_kinds import (
    AmountFault,
    Candidate,
    TokenFault,
    WeightFault,
    cause_in,
    groups_of,
    places_for,
)
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING, Cause
from parity.jobs.audit.spans import Role, Span, role_of
from parity.jobs.audit.tokens import HUGE, Comparison, by_token
from parity.numeric.precision import Precision
from parity.ops.base import Case, KnownFaults, Op, Setting
from parity.trace.formulas import FLOAT_TYPES, is_move
from parity.trace.graph import Node
from parity.trace.node_faults import node_faults, params_of
from parity.words import listed

MAX_SEARCHED_NODES = 96  # in a span, since each fault that is tried costs a run of them all
MAX_SHORT_SPAN_NODES = 2  # a span this short is cheap enough to run in several arithmetics
MAX_NODE_RUNS = 30_000  # nodes times runs in one search, which is enough for two layers
NODE_TOKENS_PER_SEARCH = 500  # a search of more nodes times tokens is charged as several
SUCCESSFUL_SEARCH_COST = 0.125  # as a share of a failed one, so that an engine's next fault is searched for too
MIN_ERROR_REDUCTION = 2.5  # a fault must divide the error by this, or it may only have fitted the rounding
DECISIVE_ERROR_REDUCTION = 8  # once a fault divides the error by this, no further op is tried
# A wrong op changes the size of what follows it, and so of the rounding there, which was measured without the fault.
LIMIT_FACTOR_WITH_FAULT = 3
# A fault fits as well as the closest one if its residual is at most so many times as large.
TIED_RESIDUAL_RATIO = 1.5
# Settings of different ops can have the same effect, and then only the chance of a cache's rounding tells them apart.
TIED_RESIDUAL_RATIO_ACROSS_OPS = 3
TIED_RESIDUAL_FLOOR = 1e-7  # residuals this close differ only by float32 rounding
SAME_VALUES = 1e-4  # two faults whose nodes differ by less than this share are one fault
ROUNDER_VALUE_RESIDUAL_RATIO = 1.2  # how much worse a rounder value of a setting may fit, and still be the one named
LIMITS_BESIDE_EXTREMES = 1e-6, 0.05  # the least and the most, as shares of a token whose own limit says little
MIN_TOKENS_TO_SKIP_LAST = 8  # with fewer, a step has no token to spare
MIN_RIGHT_TOKENS = 2  # before the first wrong one, for a fault to count as starting there; rope leaves token 0 alone
# An engine that is wrong in every layer does not show its arithmetic. So a fault of its weights or inputs is named
# too if it divides the error by this, and leaves no more than the noisiest rounding.
SWAMPING_ERROR_REDUCTION, MAX_ROUNDING = 12, 0.05
# A whole cause leaves only rounding, which takes up less than a tenth of a limit. One that is not decisive must do so.
MAX_SHARE_OF_LIMIT_LEFT = 0.3
MAX_SHARE_OF_MEASURED_LIMIT_LEFT = 0.6  # rounding takes up 0.4 of a limit that comes from real runs
LOOSE_LIMIT = 1e-3  # as a share of a token; within a wider one, two different faults can both fit
MAX_NEAR_MISSES = 6  # faults that remove most of the error, and are tried again in the engine's other arithmetics
MIN_GAIN_OF_ARITHMETIC = 1.15  # such an arithmetic must divide the residual by this, which shows that the engine has it
PLAINEST_CAUSES = ("positions", WIRING)  # in an engine's own terms, where an op's fault speaks of its operands
Run = Callable[[Mapping[Node, Rewrite]], Doubles]  # gives a span's result, by token, with these nodes changed
Search = Literal["always", "a few times", "state only", "near misses", "never"]  # what to try beside known faults


@dataclass(frozen=True)
class _Explanation:
    """A fault that gives the recorded tensor when it is put into these nodes."""

    fault: Rewrite
    nodes: tuple[Node, ...]
    residual: float  # the mean relative error that remains with the fault
    spoils_earlier: bool = False  # the tokens before the first wrong one do not have the fault
    is_rough: bool = False  # it leaves more than the usual rounding, here or in another tensor, so the search goes on


@dataclass(frozen=True)
class _NearMiss:
    """A fault that removes most of the error, but leaves more than the arithmetic in which it was tried explains."""

    residual: float
    fault: Candidate | AmountFault


class CauseSearch:
    """Names the causes of one audit's errors.

    A full search tries every known fault, which is slow, so the audit has a budget of them. An engine usually repeats
    its fault in every layer, so the faults that were found before are tried first, and at no charge.
    """

    def __init__(self, recomputer: Recomputer, searches: float = 3, engine: EngineFaults | None = None) -> None:
        """`searches` is the budget of full searches.

        Without `engine` the subject is a backend, which gets the graph's own strides, weights and state.
        """
        self._engine = engine
        self.is_exact = False  # the engine has shown that it computes in float32, so a whole cause leaves no more
        self._recomputer, self._searches_left = recomputer, searches
        self._named_faults: dict[tuple[Rewrite, frozenset[Role]], None] = {}  # an ordered set
        self._first_unexplained: dict[str, Node] = {}  # by label, the first tensor in which a search found nothing
        self._near_misses: dict[Node, list[_NearMiss]] = {}

    def has_near_misses(self, target: Node) -> bool:
        """Whether `cause` is worth calling again in another arithmetic, where it tries only those."""
        return bool(self._near_misses.get(target))

    def cause(
        self,
        span: Span,
        precision: Precision,
        comparison: Comparison,
        tokens: int,
        search: Search = "a few times",
        other_steps: Iterable[tuple[Span, Comparison]] = (),
        siblings: Iterable[tuple[Span, Comparison]] = (),
    ) -> Cause | None:
        """The fault with which the span, run in `precision`, gives the recorded tensor. None if none is found.

        `comparison` holds the recorded tensor against the span's result without a fault. It may be within its limits,
        since a loose limit can hide a fault. `other_steps` has the same tensor in other steps, where the fault must
        hold too. `siblings` has the other tensors whose spans share nodes with this one: a fault must spoil none
        that is right, and goes first if it explains a wrong one. Both are read only if a fault is found.
        """
        is_too_long = len(span.nodes) > MAX_SEARCHED_NODES
        if np.isnan(comparison.got).any() or (is_too_long and (span.given or search == "never")):
            return None
        comparison, tame = _without_extremes(comparison)
        unchanged: dict[Node, Bytes] = {}

        def run(changes: Mapping[Node, Rewrite]) -> Doubles:
            return tame(by_token(self._recomputer.changed(span, precision, changes, unchanged), tokens))

        all_siblings = cache(lambda: list(siblings))

        def holds_in_siblings(explanation: _Explanation, that_fit: bool) -> Iterator[bool]:
            for other, found in all_siblings():
                if found.fits == that_fit and not set(explanation.nodes).isdisjoint(
                    places_for(explanation.fault, other)
                ):
                    yield not self._is_contradicted(explanation, precision, other, found)

        trials = _FaultTrials(
            run,
            comparison,
            MAX_NODE_RUNS // len(span.nodes),
            is_engine=self._engine is not None,
            allows_rough=not self.is_exact,
            holds_in_siblings=holds_in_siblings,
        )
        if search == "near misses":
            explanations = trials.again(self._near_misses[span.target])
        else:
            explanations = trials.explaining(self._named_faults_in(span))
        if not explanations and self._may_search(span.target, search):
            explanations = self._searched(trials, span, "inputs only" if is_too_long else search)
            if search != "always" and not is_too_long:
                self._searches_left -= _search_cost(span, tokens, succeeded=bool(explanations))
            if not explanations and not comparison.fits:
                self._first_unexplained.setdefault(span.target.label, span.target)
        if not explanations:
            if search != "near misses":
                self._near_misses[span.target] = sorted(trials.near_misses, key=_residual)[:MAX_NEAR_MISSES]
            return None
        for other_span, other_comparison in other_steps:
            explanations = [
                explanation
                for explanation in explanations
                if not self._is_contradicted(explanation, precision, other_span, other_comparison)
            ]
        if not explanations:
            return None
        # One fault that explains several wrong tensors is likelier than one fault in each.
        reach = [sum(holds_in_siblings(each, that_fit=False)) for each in explanations]
        explanations = [each for each, count in zip(explanations, reach, strict=True) if count == max(reach)]
        tied = _tied_for_closest(explanations)
        tied = [each for each in tied if not each.spoils_earlier] or tied
        distinct = self._distinct(tied, span, precision, unchanged)
        return self._name_one(distinct, self._first_wrong(span, comparison))

    def _distinct(
        self, explanations: Sequence[_Explanation], span: Span, precision: Precision, unchanged: dict[Node, Bytes]
    ) -> list[_Explanation]:
        """Leaves out each fault of an engine that only says in other words what an earlier one does to its nodes."""

        @cache
        def effect(index: int, node: Node) -> Floats:
            changes = dict.fromkeys(explanations[index].nodes, explanations[index].fault)
            return self._recomputer.changed_node(span, precision, changes, unchanged, node)

        def repeats(index: int, earlier: int) -> bool:
            one, other = explanations[index], explanations[earlier]
            if one.nodes != other.nodes or type(one.fault) is not type(other.fault) or one.nodes[-1] in span.given:
                return False
            effects = ((effect(index, node), effect(earlier, node)) for node in one.nodes[-2:])
            return all(np.linalg.norm(own - its) <= SAME_VALUES * np.linalg.norm(own) for own, its in effects)

        return [
            explanation
            for index, explanation in enumerate(explanations)
            if not self._engine or not any(repeats(index, earlier) for earlier in range(index))
        ]

    def _first_wrong(self, span: Span, comparison: Comparison) -> int:
        """The position in the sequence."""
        return int(comparison.is_off.argmax()) + (self._engine.first_position(span) if self._engine else 0)

    def _searched(
        self, trials: "_FaultTrials", span: Span, search: Search | Literal["inputs only"]
    ) -> list[_Explanation]:
        """The explanations, those in later nodes first and then those in fewer.

        Families of faults are tried from the likeliest on. A setting's value is fitted last, since one would often fit
        where a named fault is the true cause.
        """
        engine, nodes, first_wrong = self._engine, span.nodes, self._first_wrong(span, trials.without_fault)
        if search == "inputs only":
            return trials.until_decisive([engine.of_inputs(span)] if engine else [])
        is_off = not trials.without_fault.fits
        state = engine.of_state(span, trials.without_fault) if engine and is_off else iter(())
        if search == "state only":
            return trials.until_decisive(state)
        surveyed = survey(trials.run, nodes)
        rewritable = [node for node in nodes if node.output.format in FLOAT_TYPES and node.op != "SET_ROWS"]
        by_formula = [node for node in rewritable if node not in surveyed.with_cases]

        def families() -> Iterator[Iterable[Candidate]]:
            if first_wrong >= MIN_RIGHT_TOKENS:
                yield from state
            if engine:
                yield engine.of_inputs(span)
            of_engine = (
                [*engine.of_weights(span), *engine.of_structure(span, trials.without_fault)]
                if engine and is_off
                else []
            )
            yield from merge(_declared_faults(surveyed), sorted(of_engine, key=len), key=len)
            yield from state

        reads_views = not engine and search != "always"
        of_nodes = _node_faults(rewritable, by_formula, reads_views)
        # A wrong stride can give the same values as an op's own fault, as where all sequences get the first one's mask.
        of_strides = [candidate for candidate in of_nodes if candidate[0].cause == "stride"]
        others = [candidate for candidate in of_nodes if candidate[0].cause != "stride"]
        untried = chain([of_strides], families(), [others])
        found = trials.until_decisive(untried)
        if engine and found:
            # A fault next door can give the same values, as rope's pairing and the order of Q's and K's rows do.
            near = _with_neighbours(min(found, key=_residual).nodes, nodes)
            found += trials.explaining(each for each in chain.from_iterable(untried) if near.issuperset(each[1]))
        amounts = engine.with_amounts(span, surveyed.with_cases, trials.without_fault) if engine and is_off else ()
        for family in chain([_setting_faults(surveyed, by_formula)], amounts):
            if trials.is_decisive(found) or (found and not engine):
                break
            found += trials.by_fitted_amounts(family)
        if engine and is_off and not trials.is_decisive(found):
            found += trials.until_decisive(engine.rare(span))
        found.sort(key=lambda explanation: explanation.fault.cause not in PLAINEST_CAUSES)
        places = {node: place for place, node in enumerate((*span.given, *nodes))}
        return sorted(found, key=lambda explanation: (-places[explanation.nodes[-1]], len(explanation.nodes)))

    def _named_faults_in(self, span: Span) -> Iterator[Candidate]:
        """Each fault that was named for an earlier tensor, with this span's nodes of the same roles."""
        for fault, roles in self._named_faults:
            if nodes := tuple(node for node in places_for(fault, span) if role_of(node) in roles):
                yield fault, nodes

    def _may_search(self, target: Node, search: Search) -> bool:
        """Whether a tensor gets a full search. One that failed is not repeated for the same tensor of another step."""
        if search in ("always", "near misses", "never"):
            return search == "always"
        unexplained = self._first_unexplained.get(target.label)
        failed_in_another_step = unexplained is not None and unexplained is not target
        return self._searches_left > 0 and not failed_in_another_step

    def _is_contradicted(
        self, explanation: _Explanation, precision: Precision, span: Span, comparison: Comparison
    ) -> bool:
        """Whether the fault fails to give the recorded tensor of another step, which `span` and `comparison` are of.

        Two faults can give the same values in one step, as at the position after the prompt.
        """
        labels = {node.label for node in explanation.nodes}
        changes = {node: explanation.fault for node in places_for(explanation.fault, span) if node.label in labels}
        if not changes:
            return False
        comparison, tame = _without_extremes(comparison)
        want = tame(by_token(self._recomputer.changed(span, precision, changes, {}), len(comparison.got)))
        return bool(_against_faulty(comparison, want).is_off[_judged_tokens(comparison)].any())

    def _name_one(self, explanations: Sequence[_Explanation], first_wrong: int) -> Cause:
        """Makes a cause of the explanations that fit about equally well, and remembers its fault for later tensors.

        Their residuals differ only by chance, so the first in the given order is named, and not the closest.
        """
        named, *alternatives = explanations
        self._named_faults[named.fault, frozenset(map(role_of, named.nodes))] = None
        # The same fault in other nodes, or from an earlier position, says nothing new.
        wording = NUMBER.sub("", named.fault.detail)
        alternatives = [other for other in alternatives if NUMBER.sub("", other.fault.detail) != wording]

        def described(other: _Explanation) -> str:
            found = cause_in(other.nodes, other.fault, 0)
            is_elsewhere = self._engine and other.nodes != named.nodes and not found.is_of_engine
            return f"{found}, in {listed(found.labels)}" if is_elsewhere and found.stage == "op" else str(found)

        cause = cause_in(named.nodes, named.fault, named.residual, map(described, alternatives))
        return (
            replace(cause, detail=f"{cause.detail}, from position {first_wrong} on") if named.spoils_earlier else cause
        )


def _residual(tried: _NearMiss | _Explanation) -> float:
    return tried.residual


def _with_neighbours(chosen: Sequence[Node], nodes: Sequence[Node]) -> set[Node]:
    """The chosen nodes, and those of `nodes` that they read or that read them."""
    written = {node.output.storage for node in chosen}
    read = {source.storage for node in chosen for source in node.sources if source}
    return {
        node
        for node in nodes
        if node in chosen
        or node.output.storage in read
        or any(source and source.storage in written for source in node.sources)
    }


def _without_extremes(comparison: Comparison) -> tuple[Comparison, Callable[[Doubles], Doubles]]:
    """The comparison with its infinite and huge values clipped, and the function that clips other results alike.

    One value of minus infinity or -FLT_MAX, as a mask or an empty window of a pooling gives, would make every error
    infinite, or every limit so wide that any fault fits.
    """
    sizes = np.abs([comparison.got, comparison.want])
    if not (sizes > HUGE).any():
        return comparison, np.asarray
    edge = 4 * sizes[sizes <= HUGE].max(initial=1)

    def tame(lines: Doubles) -> Doubles:
        return np.asarray(np.where(np.abs(lines) > HUGE, np.sign(lines) * edge, lines))

    tamed = Comparison(tame(comparison.got), tame(comparison.want), comparison.limits)
    shares = np.nan_to_num(comparison.limits / comparison.sizes).clip(*LIMITS_BESIDE_EXTREMES)
    return replace(tamed, limits=shares * tamed.sizes), tame


def _search_cost(span: Span, tokens: int, succeeded: bool) -> float:
    """How much of the budget of full searches this one uses."""
    cost = max(1, len(span.nodes) * tokens / NODE_TOKENS_PER_SEARCH)
    return cost * SUCCESSFUL_SEARCH_COST if succeeded else cost


def _tied_for_closest(explanations: Sequence[_Explanation]) -> list[_Explanation]:
    """The explanations whose residual is about as small as the smallest, in their given order."""
    smallest = min(explanation.residual for explanation in explanations)
    are_settings = all(explanation.fault.cause == "setting" for explanation in explanations)
    ops = {explanation.nodes[0].op for explanation in explanations}
    ratio = TIED_RESIDUAL_RATIO_ACROSS_OPS if are_settings and len(ops) > 1 else TIED_RESIDUAL_RATIO
    largest = ratio * smallest + TIED_RESIDUAL_FLOOR
    return [explanation for explanation in explanations if explanation.residual <= largest]


def _against_faulty(comparison: Comparison, faulty_result: Doubles) -> Comparison:
    """The same recorded tensor, held against a result that was computed with a fault."""
    faulty = replace(comparison, want=faulty_result)
    growth = np.maximum(faulty.sizes / comparison.sizes, 1)  # rounding errors grow with the values
    return replace(faulty, limits=LIMIT_FACTOR_WITH_FAULT * growth * comparison.limits)


def _judged_tokens(comparison: Comparison) -> slice:
    """The tokens that a fault must explain.

    Right ones before the first wrong one are left out, since an engine may have other code for its prompt. So is the
    last if earlier ones are wrong too: an engine that ran the whole sequence at once may have let it see later ones.
    """
    first = int(comparison.is_off.argmax())
    skips_last = len(comparison.got) >= MIN_TOKENS_TO_SKIP_LAST and comparison.is_off[:-2].any()
    return slice(first if first >= MIN_RIGHT_TOKENS else 0, -1 if skips_last else None)


def _declared_faults(surveyed: "Survey") -> list[list[Candidate]]:
    """The faults that the ops declare, op by op, starting with the op that has the fewest."""
    by_op: dict[str, list[Candidate]] = {}
    for fault, nodes in surveyed.candidates():
        by_op.setdefault(nodes[0].op, []).append((fault, nodes))
    return sorted(by_op.values(), key=len)


def _node_faults(nodes: Sequence[Node], by_formula: Sequence[Node], reads_views: bool) -> list[Candidate]:
    """Wrong broadcasts, wrong parameters in the nodes that have only a formula, and misread sources."""
    faults: dict[tuple[str, Rewrite], list[Node]] = {}
    for node in nodes:
        for fault in node_faults(node, node in by_formula, reads_views):
            faults.setdefault((node.op, fault), []).append(node)
    return [(fault, group) for (_, fault), having_it in faults.items() for group in groups_of(having_it)]


def _setting_faults(surveyed: "Survey", by_formula: Sequence[Node]) -> Iterator[AmountFault]:
    """Any value of an op's setting, or of a positive float parameter of a node that has only a formula."""

    def with_value(kind: Kind, name: str, given: float, value: float) -> Rewrite:
        detail = f"acts as if {name} were {value:g} where it is {given:g} ({value / given:.4g} times as much)"
        return replace(with_setting(name, value, detail), kind=kind)

    for (_, name, given), (_, nodes) in surveyed.settings.items():
        for group in groups_of(nodes):
            yield AmountFault(partial(with_value, "input", name, given), given, group)
    for node in by_formula:
        for name, value in params_of(node).items():
            if isinstance(value, float) and value > 0:
                yield AmountFault(partial(with_value, "node", name, value), value, (node,))


@dataclass(frozen=True)
class Survey:
    """What can be wrong in a span, and in which nodes."""

    output: Doubles  # with nothing wrong
    faults: dict[tuple[str, Rewrite], list[Node]]  # by op too, since faults of two ops can have the same words
    settings: dict[tuple[str, str, float], tuple[Setting, list[Node]]]  # by op, name and value
    with_cases: dict[Node, Op]  # the nodes that an op of the C kernels takes; the others have only a formula

    def candidates(self) -> Iterator[Candidate]:
        """Each fault that the ops declare, with each set of nodes to try it in."""
        for (_, fault), nodes in self.faults.items():
            yield from ((fault, group) for group in groups_of(nodes))


def survey(run: Run, nodes: Sequence[Node], with_faults: bool = True) -> Survey:
    """Runs a span once, unchanged, to list the faults and the positive float settings that these nodes can have."""
    faults: dict[tuple[str, Rewrite], list[Node]] = {}
    settings: dict[tuple[str, str, float], tuple[Setting, list[Node]]] = {}
    with_cases: dict[Node, Op] = {}

    def note(node: Node, case: Case) -> Case:
        if node in with_cases:  # its first case stands for all
            return case
        with_cases[node] = op = case.op
        if with_faults:
            for fault in dict.fromkeys(KnownFaults.of(op).for_audit(case)):
                faults.setdefault((node.op, fault), []).append(node)
        for name, value in case.settings.items():
            if isinstance(value, float) and 0 < value < np.inf and name in op.settings:
                settings.setdefault((node.op, name, value), (op.settings[name], []))[1].append(node)
        return case

    unchanged = {node: Rewrite("input", "", "", partial(note, node)) for node in nodes if not is_move(node)}
    return Survey(run(unchanged), faults, settings, with_cases)


@dataclass
class _FaultTrials:
    """Runs one span with one fault after another, and compares each result with the recorded tensor."""

    run: Run
    without_fault: Comparison
    runs_left: int  # it may fall below 0, since a fit that has begun is finished
    is_engine: bool
    allows_rough: bool
    # Whether a fault gives each of the other tensors that it reaches: the right ones, or else the wrong ones.
    holds_in_siblings: Callable[[_Explanation, bool], Iterable[bool]]
    near_misses: list[_NearMiss] = field(default_factory=list)

    def again(self, misses: Iterable[_NearMiss]) -> list[_Explanation]:
        """Those of another arithmetic's near misses that explain the error in this one."""
        found = []
        for miss in misses:
            fault = miss.fault
            explanation = self._fitted(fault) if isinstance(fault, AmountFault) else self._explanation(*fault)
            if explanation and explanation.residual * MIN_GAIN_OF_ARITHMETIC < miss.residual:
                found.append(explanation)
        return found

    def explaining(self, candidates: Iterable[Candidate]) -> list[_Explanation]:
        """The candidates that explain the error. Each is a fault, with the nodes to put it into."""
        tried = (self._explanation(fault, nodes) for fault, nodes in candidates)
        return [explanation for explanation in tried if explanation]

    def until_decisive(self, families: Iterable[Iterable[Candidate]]) -> list[_Explanation]:
        """The explanations in each family of faults, up to the first where one removes nearly all the error."""
        found: list[_Explanation] = []
        for candidates in families:
            found += self.explaining(takewhile(lambda _: self.runs_left > 0, candidates))
            if self.is_decisive(found):
                break
        return found

    def is_decisive(self, found: Sequence[_Explanation]) -> bool:
        error = self._mean_error(self.without_fault)
        return any(each.residual * DECISIVE_ERROR_REDUCTION < error and not each.is_rough for each in found)

    def _mean_error(self, comparison: Comparison) -> float:
        """Over the judged tokens. Of a fault that starts late, over the wrong ones, since it may spare the rest."""
        judged, before = _judged_tokens(self.without_fault), self.without_fault
        shares = (comparison.errors / before.sizes)[judged]
        return float((shares[before.is_off[judged]] if judged.start else shares).mean())

    def by_fitted_amounts(self, faults: Iterable[AmountFault]) -> list[_Explanation]:
        return [fitted for fault in faults if self.runs_left > 0 and (fitted := self._fitted(fault))]

    def _compare_with(self, fault: Rewrite, nodes: Sequence[Node]) -> Comparison:
        self.runs_left -= 1
        return _against_faulty(self.without_fault, self.run(dict.fromkeys(nodes, fault)))

    def _explanation(
        self, fault: Rewrite, nodes: tuple[Node, ...], fitted: AmountFault | None = None
    ) -> _Explanation | None:
        """None unless the fault brings the tokens within their limits, and also removes most of their error."""
        with_fault = self._compare_with(fault, nodes)
        judged = _judged_tokens(self.without_fault)
        error, residual = self._mean_error(self.without_fault), self._mean_error(with_fault)
        is_explained = not with_fault.is_off[judged].any() and residual * MIN_ERROR_REDUCTION < error
        limit = (with_fault.limits / self.without_fault.sizes)[judged].mean() / LIMIT_FACTOR_WITH_FAULT
        share = MAX_SHARE_OF_MEASURED_LIMIT_LEFT if with_fault.has_measured_limits else MAX_SHARE_OF_LIMIT_LEFT
        is_loose = self.is_engine and limit > LOOSE_LIMIT
        if is_loose or (self.is_engine and residual * DECISIVE_ERROR_REDUCTION > error):
            is_explained &= bool(residual < share * limit)
        is_rough = bool(is_loose and residual > share * limit / 2)
        if self.allows_rough and not is_explained and isinstance(fault, WeightFault | TokenFault):
            left = np.median((with_fault.errors / with_fault.sizes)[judged])
            is_explained = is_rough = bool(residual * SWAMPING_ERROR_REDUCTION < error and left < MAX_ROUNDING)
        if not is_explained and residual * MIN_ERROR_REDUCTION < error:
            self.near_misses.append(_NearMiss(residual, fitted or (fault, nodes)))
        spoils_earlier = bool(with_fault.is_off[: judged.start].any())
        explanation = _Explanation(fault, nodes, residual, spoils_earlier, is_rough)
        if not is_explained or not all(self.holds_in_siblings(explanation, True)):
            return None
        return explanation if all(self.holds_in_siblings(explanation, False)) else replace(explanation, is_rough=True)

    def _fitted(self, fault: AmountFault) -> _Explanation | None:
        """Fits the fault's amount, and then takes the roundest value that does as well."""

        def relative_errors(value: float) -> Doubles:
            want = self._compare_with(fault.with_amount(value), fault.nodes).want
            errors = (self.without_fault.got - want) / self.without_fault.sizes[:, None]
            return np.nan_to_num(errors[_judged_tokens(self.without_fault)], posinf=0, neginf=0).ravel()

        value = fit_value(relative_errors, [fault.guess])
        found: list[_Explanation] = []  # from the most exact value to the roundest
        for near in dict.fromkeys(reversed(list(roundest_first(value, 6)))):
            if not (explanation := self._explanation(fault.with_amount(near), fault.nodes, None if found else fault)):
                break
            found.append(explanation)
        for explanation in reversed(found):
            if explanation.residual <= ROUNDER_VALUE_RESIDUAL_RATIO * found[0].residual:
                return explanation
        return None
