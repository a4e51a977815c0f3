"""Finds the fault with which a span gives the recorded tensor. A fault is named only if it explains the error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from parity.arrays import Bytes, Doubles
from parity.faults.rewrites import Rewrite, misread_sources, params_of, with_param, wrong_params
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause
from parity.jobs.audit.spans import Span
from parity.jobs.audit.tokens import Comparison, by_token
from parity.numeric.precision import Precision
from parity.ops.base import Case, KnownFaults, Setting
from parity.ops.base.faults import Change, NodeFault, with_setting
from parity.ops.base.fit_value import fit_value, roundest_first
from parity.trace.formulas import FLOAT_TYPES, is_move
from parity.trace.graph import Node

LONGEST_SPAN = 96  # nodes; each fault costs a run of them all
SHORT_SPAN = 2
MOST_WORK = 30_000  # nodes times runs, in one search; that is enough for two layers
CLEARLY_BETTER, BEYOND_DOUBT = 2.5, 8
MANY_TOKENS = 8
USUAL_WORK = 500  # nodes times tokens; a search with more counts as several
FRUITFUL = 0.125  # of a search: one that finds a fault counts for less
AS_GOOD = 1.5
# A wrong op changes the size of what follows it, and so of the rounding there, which was measured without the fault.
ROOM = 3
Fault = NodeFault | Rewrite
WithValue = Callable[[str, float, str], Fault]  # from a setting's name, its value and a detail
Run = Callable[[Mapping[Node, Change | Rewrite]], Doubles]
Search = Literal["always", "a few times", "never"]  # beyond the faults that are already found


@dataclass(frozen=True)
class _Explanation:
    fault: Fault
    nodes: tuple[Node, ...]
    left: float


def role_of(node: Node) -> tuple[str, str]:
    """What nodes have in common across layers and steps."""
    return node.op, "".join(it for it in node.name if not it.isdigit())


class CauseSearch:
    """It tries a full search only a few times, and then only the faults that it has found."""

    def __init__(self, recomputer: Recomputer, searches: float = 3, reads_views: bool = False) -> None:
        """`reads_views`: the subject gets the graph's own strides, as a backend does and an engine does not."""
        self._reads_views = reads_views
        self._recomputer, self._searches = recomputer, searches
        self._found: dict[tuple[Fault, frozenset[tuple[str, str]]], None] = {}
        self._in_vain: dict[str, Node] = {}  # by label, the first tensor in which a search found nothing

    def cause(
        self,
        span: Span,
        precision: Precision,
        wrong: Comparison,
        tokens: int,
        search: Search = "a few times",
        other_steps: Iterable[tuple[Span, Comparison]] = (),
    ) -> Cause | None:
        if len(span.nodes) > LONGEST_SPAN or not np.isfinite(wrong.errors).all():
            return None

        unchanged: dict[Node, Bytes] = {}

        def run(changes: Mapping[Node, Change | Rewrite]) -> Doubles:
            return by_token(self._recomputer.changed(span, precision, changes, unchanged), tokens)

        trials = _Trials(run, wrong, MOST_WORK // len(span.nodes))
        again = ((fault, tuple(it for it in span.nodes if role_of(it) in roles)) for fault, roles in self._found)
        found = [it for fault, nodes in again if nodes and (it := trials.explanation(fault, nodes))]
        is_new = self._in_vain.get(span.target.label, span.target) is span.target
        if not found and (search == "always" or (search == "a few times" and self._searches > 0 and is_new)):
            found = list(trials.explanations(span.nodes, self._reads_views))
            if search != "always":
                self._searches -= max(1, len(span.nodes) * tokens / USUAL_WORK) * (FRUITFUL if found else 1)
            if not found and not wrong.fits:
                self._in_vain.setdefault(span.target.label, span.target)
        for other in other_steps if found else ():
            found = [it for it in found if not self._is_contradicted(it, precision, *other)]
        if not found:
            return None
        least = min(it.left for it in found)
        # Settings of different ops can have one effect, and then only the chance of a cache's rounding parts them.
        are_twins = all(it.fault.cause == "setting" for it in found) and len({it.nodes[0].op for it in found}) > 1
        best, *alike = (it for it in found if it.left <= (ROOM if are_twins else AS_GOOD) * least + 1e-7)
        self._found[best.fault, frozenset(map(role_of, best.nodes))] = None
        others = (f"{it.nodes[0].op} {it.fault.detail}" for it in alike if it.fault != best.fault)
        return cause_in(best.nodes, best.fault, best.left, others)

    def _is_contradicted(self, found: _Explanation, precision: Precision, span: Span, there: Comparison) -> bool:
        """Two faults can give the same values in one step, as at the position after the prompt."""
        labels = {it.label for it in found.nodes}
        changes = {it: _change_of(found.fault) for it in span.nodes if it.label in labels}
        if not changes:
            return False
        want = by_token(self._recomputer.changed(span, precision, changes, {}), len(there.got))
        return bool(replace(there, want=want, limits=ROOM * there.limits).is_off[_judged_tokens(there)].any())


def _change_of(fault: Fault) -> Change | Rewrite:
    return fault if isinstance(fault, Rewrite) else fault.change


def _judged_tokens(wrong: Comparison) -> slice:
    """An engine that ran the whole sequence at once may have let a step's last token see later ones."""
    return slice(-1 if len(wrong.got) >= MANY_TOKENS and wrong.is_off[:-1].any() else None)


def groups_of(nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """Each alone, with its like in earlier steps, and then all together."""
    by_label: dict[str, tuple[Node, ...]] = {}
    for node in nodes:
        by_label[node.label] = (*by_label.get(node.label, ()), node)
    return list(dict.fromkeys([*by_label.values(), tuple(nodes)]))


@dataclass(frozen=True)
class Survey:
    """What can be wrong in a span, and in which nodes."""

    output: Doubles  # with nothing wrong
    faults: dict[NodeFault, list[Node]]
    settings: dict[tuple[str, str, float], tuple[Setting, list[Node]]]  # by op, name and value
    with_cases: set[Node]  # the nodes that an op of the C kernels takes; the others have only a formula


def survey(run: Run, nodes: Sequence[Node], with_faults: bool = True) -> Survey:
    faults: dict[NodeFault, list[Node]] = {}
    settings: dict[tuple[str, str, float], tuple[Setting, list[Node]]] = {}

    with_cases: set[Node] = set()

    def look(node: Node, cases: list[Case]) -> list[Case]:
        op = cases[0].op
        with_cases.add(node)
        for fault in dict.fromkeys(KnownFaults.of(op).node_faults(cases, node.output.shape) if with_faults else ()):
            faults.setdefault(fault, []).append(node)
        for name, value in cases[0].settings.items():
            if isinstance(value, float) and 0 < value < np.inf and name in op.settings:
                settings.setdefault((node.op, name, value), (op.settings[name], []))[1].append(node)
        return cases

    return Survey(run({node: partial(look, node) for node in nodes if not is_move(node)}), faults, settings, with_cases)


def cause_in(nodes: Sequence[Node], fault: Fault, left: float, alike: Iterable[str] = ()) -> Cause:
    labels = tuple(dict.fromkeys(it.label for it in nodes))
    return Cause(fault.cause, fault.detail, nodes[0].op, labels, left, tuple(dict.fromkeys(alike)), nodes[0].layer)


@dataclass
class _Trials:
    run: Run
    wrong: Comparison
    runs_left: int  # a fit that has begun is finished

    def _with(self, fault: Fault, nodes: Sequence[Node]) -> Comparison:
        self.runs_left -= 1
        return replace(
            self.wrong, want=self.run(dict.fromkeys(nodes, _change_of(fault))), limits=ROOM * self.wrong.limits
        )

    def explanation(self, fault: Fault, nodes: tuple[Node, ...]) -> _Explanation | None:
        changed = self._with(fault, nodes)
        judged = _judged_tokens(self.wrong)
        left, before = (float((it.errors / self.wrong.sizes)[judged].mean()) for it in (changed, self.wrong))
        is_explained = not changed.is_off[judged].any() and left * CLEARLY_BETTER < before
        return _Explanation(fault, nodes, left) if is_explained else None

    def explanations(self, nodes: Sequence[Node], reads_views: bool) -> Iterator[_Explanation]:
        """Those in later nodes first. A value is fitted only if no named fault fits, since it would fit then too."""
        seen = survey(self.run, nodes)
        by_op: dict[str, list[tuple[NodeFault, tuple[Node, ...]]]] = {}
        for fault, have in seen.faults.items():
            by_op.setdefault(have[0].op, []).extend((fault, group) for group in groups_of(have))
        found: list[_Explanation] = []
        for faults in sorted(by_op.values(), key=len):
            found += [it for pair in faults if self.runs_left > 0 and (it := self.explanation(*pair))]
            if any(it.left * BEYOND_DOUBT < self.wrong.mean_error for it in found):
                break
        rewritable = [node for node in nodes if node.output.format in FLOAT_TYPES and node.op != "SET_ROWS"]
        by_formula = [node for node in rewritable if node not in seen.with_cases]
        if not found:
            rewrites = [(rewrite, (node,)) for node in by_formula for rewrite in wrong_params(node)]
            if reads_views:
                rewrites += [(rewrite, (node,)) for node in rewritable for rewrite in misread_sources(node)]
            found = [explained for pair in rewrites if self.runs_left > 0 and (explained := self.explanation(*pair))]
        if not found:
            to_fit: list[tuple[WithValue, str, float, tuple[Node, ...]]] = [
                (with_setting, name, given, group)
                for (_, name, given), (_, have) in seen.settings.items()
                for group in groups_of(have)
            ]
            for node in by_formula:
                floats = {
                    name: given for name, given in params_of(node).items() if isinstance(given, float) and given > 0
                }
                to_fit += [(with_param, name, given, (node,)) for name, given in floats.items()]
            found = [fitted for task in to_fit if self.runs_left > 0 and (fitted := self._fitted(*task))]
        yield from sorted(found, key=lambda it: (-nodes.index(it.nodes[-1]), len(it.nodes)))

    def _fitted(self, with_value: WithValue, name: str, given: float, nodes: tuple[Node, ...]) -> _Explanation | None:
        """Fits one setting of these nodes, and then takes the roundest value that does as well."""

        def residual(value: float) -> Doubles:
            want = self._with(with_value(name, value, ""), nodes).want
            return np.nan_to_num((self.wrong.got - want) / self.wrong.sizes[:, None], posinf=0, neginf=0).ravel()

        value = fit_value(residual, [given])
        if value == given:
            return None
        found = []
        for near in dict.fromkeys(reversed(list(roundest_first(value, 6)))):
            detail = f"acts as if {name} were {near:g} where it is {given:g} ({near / given:.4g} times as much)"
            if not (fitting := self.explanation(with_value(name, near, detail), nodes)):
                break
            found.append(fitting)
        return next((it for it in reversed(found) if it.left <= 1.2 * found[0].left), None)
