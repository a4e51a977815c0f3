"""Looks for the faults that stay within a tensor's limits: a wrong setting, or a formula that is nearly right."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from operator import itemgetter

import numpy as np

from parity.arrays import Doubles
from parity.jobs.audit.amount_faults import usual_score_caps
from parity.jobs.audit.by_bits import fault_by_bits
from parity.jobs.audit.causes import MAX_SEARCHED_NODES, survey
from parity.jobs.audit.fault_kinds import Candidate, cause_in
from parity.jobs.audit.formula_faults import formula_faults
from parity.jobs.audit.pooled_fits import PooledFits
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Unseen
from parity.jobs.audit.rope_faults import rope_faults, table_roundings
from parity.jobs.audit.settings import FITTED_NODES, WrongValue, fit_settings, settings_in, usual_values
from parity.jobs.audit.spans import Graph, Role, Span, role_of
from parity.jobs.audit.tokens import Comparison, lengths
from parity.jobs.audit.weighted_error import (
    LIKELY_STANDARD_ERRORS,
    MIN_TOKENS,
    SURE_STANDARD_ERRORS,
    Amount,
    Fit,
    SmallFault,
    WeightedError,
)
from parity.numeric.precision import Precision
from parity.ops import OPS
from parity.ops.activation import Activation
from parity.ops.base import InLlama
from parity.trace.graph import Node

# The ggml ops whose formula an engine may get nearly right, beside those that have a setting.
CURVE_NODES = frozenset(name for op in OPS.values() if issubclass(op, Activation) for name in InLlama.of(op).nodes)
MAX_RIVAL_SEARCHES = 3  # in an audit, since each runs every named fault
# A formula that takes up more of the typical token's limit makes the tensor a suspect, which gets a full search.
MAX_SHARE_OF_LIMIT = 0.3
MIN_POOLED_TENSORS = 4  # fewer say too little of how far they disagree
# An error with less of a formula's move is nearer to the right formula. One with more has another source.
MIN_AMOUNT, MAX_AMOUNT = 0.5, 2.0
AMOUNT_TOLERANCE = 0.1  # beside the standard errors; a formula is named only if its amount is this near to 1
_Formula = tuple[Role, str, frozenset[Role]]  # a tensor's role, a fault's detail, and the roles of the fault's nodes


class SmallFaultSearch:
    """Looks into the tensors of one audit."""

    def __init__(self, graph: Graph, recomputer: Recomputer) -> None:
        self._graph, self._recomputer = graph, recomputer
        self._settled: set[Role] = set()  # roles in which a setting has beaten every named fault
        self._rival_searches_left = MAX_RIVAL_SEARCHES
        self.truncated: set[Node] = set()  # the tensors whose error is as if the engine cut its results off
        self._pools: dict[_Formula, PooledFits] = defaultdict(PooledFits)

    def measure(
        self, span: Span, precision: Precision, found: Comparison, with_formulas: bool
    ) -> tuple[SmallFault | None, tuple[Unseen, ...]]:
        """The span's fault, if it surely has one; or else how far off each setting could be without showing."""
        if self._graph.tokens(span.target) < MIN_TOKENS or len(span.nodes) > MAX_SEARCHED_NODES:
            return None, ()
        if (perturbed := found.perturbed) is None or not np.isfinite(found.got + found.want + perturbed).all():
            return None, ()
        if not any(node.op in FITTED_NODES or node.op in CURVE_NODES for node in span.nodes):
            return None, ()
        error = WeightedError(self._recomputer, span, precision, found, perturbed)
        settings = settings_in(error)
        if by_bits := fault_by_bits(error, chain(usual_values(settings), self._formulas(error))):
            return by_bits, ()
        wrong_value, unseen = fit_settings(error, settings)
        if wrong_value:
            return SmallFault(wrong_value.fit.fact, self._setting_or_rival(error, wrong_value)), ()
        if with_formulas and (wrong_formula := self._wrong_formula(error)):
            return wrong_formula, ()
        if error.seems_truncated:
            self.truncated.add(span.target)
        return None, unseen

    def _setting_or_rival(self, error: WeightedError, wrong_value: WrongValue) -> Cause | None:
        """The wrong value, or a named fault that fits clearly better, since one may lie partly in the same direction.

        None if no search of the named faults is left, or if more error remains than rounding explains.
        """
        if (role := role_of(wrong_value.nodes[0])) not in self._settled:
            if not self._rival_searches_left:
                return None
            self._rival_searches_left -= 1
            declared = survey(error.run, error.span.nodes).candidates()
            rivals = chain(declared, self._engine_formulas(error.span), table_roundings(error.span))
            gain, rival = max(((error.gain(error.move(*each)), each) for each in rivals), key=itemgetter(0))
            lead = gain - wrong_value.fit.gain
            if lead > wrong_value.fit.clear_lead:
                return error.cause(*rival)
            if lead > -wrong_value.fit.clear_lead and rival[0].setting != wrong_value.fault.setting:
                return error.cause(wrong_value.fault, wrong_value.nodes, (_described(rival),))
            self._settled.add(role)
        return error.cause(wrong_value.fault, wrong_value.nodes)

    def _formulas(self, error: WeightedError) -> Iterator[Candidate]:
        """The wrong formulas that the span's nodes can have."""
        declared = survey(error.run, error.span.nodes).candidates()
        yield from ((fault, nodes) for fault, nodes in declared if fault.kind in ("formula", "other op"))
        yield from self._engine_formulas(error.span)

    def _engine_formulas(self, span: Span) -> Iterator[Candidate]:
        """The wrong formulas that no op declares, since only an engine can have them."""
        yield from rope_faults(self._graph, self._recomputer, span)
        yield from formula_faults(span)
        yield from usual_score_caps(span)

    def _wrong_formula(self, error: WeightedError) -> SmallFault | None:
        """The wrong formula whose move the error surely contains, with any others that fit as well."""
        shown: list[tuple[float, Fit, Candidate]] = []
        for candidate, move in self._likely_moves(error, self._formulas(error)):
            if (fit := error.fit(move, thoroughly=True)) and error.is_sure(fit):
                shown.append((error.gain(move), fit, candidate))
        if not shown:
            return None
        (gain, fit, best), *others = sorted(shown, key=lambda each: -each[0])
        if not _is_whole(fit):
            return SmallFault(fit.fact, None)
        alike = tuple(
            _described(other)
            for other_gain, _, other in others
            if other_gain + fit.clear_lead > gain and other[0].detail != best[0].detail
        )
        return SmallFault(fit.fact, error.cause(*best, alike))

    def _likely_moves(
        self, error: WeightedError, candidates: Iterable[Candidate]
    ) -> Iterator[tuple[Candidate, Doubles]]:
        """Each candidate that a quick fit finds in the error, with its move. Every fit is kept for pooling."""
        target = error.span.target
        for fault, nodes in candidates:
            pool = self._pools[role_of(target), fault.detail, frozenset(map(role_of, nodes))]
            if not pool.is_worth_fitting:
                continue
            move = error.move(fault, nodes)
            if not (fit := error.fit(move)):
                pool.add_no_move()
                continue
            pool.add(target, Amount(fit.value, fit.standard_error), cause_in(nodes, fault, error.residual(move)))
            if _shows(fit, LIKELY_STANDARD_ERRORS):
                yield (fault, nodes), move
            elif np.median(lengths(move) / error.found.limits) > MAX_SHARE_OF_LIMIT:
                pool.is_too_large = True

    def fault_of_all_layers(self, right: Container[Node]) -> tuple[Node, SmallFault] | None:
        """A wrong formula that the tensors which are right alone prove together, with the first of them that has it."""
        pools = (pool.among(right) for pool in self._pools.values())
        pooled = [(pool.pooled(), pool) for pool in pools if len(pool.fits) >= MIN_POOLED_TENSORS]
        shown = [(amount, pool) for amount, pool in pooled if _shows(amount, SURE_STANDARD_ERRORS)]
        if not shown or self.truncated:  # that bias adds up over the layers as a fault does
            return None
        shown.sort(key=lambda each: -_lead_over_none(each[0]))
        (amount, pool), *others = shown
        tensor, cause = next((node, cause) for node, (own, cause) in pool.fits.items() if own.value > MIN_AMOUNT)
        alike = [
            str(next(iter(other.fits.values()))[1])
            for other_amount, other in others
            if _lead_over_none(other_amount) + SURE_STANDARD_ERRORS**2 > _lead_over_none(amount)
        ]
        cause = replace(cause, alike=tuple(words for words in dict.fromkeys(alike) if words != str(cause)))
        fact = (
            f"its error could be rounding, but the errors of {len(pool.fits)} tensors like it share a direction,"
            f" by {amount.standard_errors:.0f} standard errors"
        )
        return tensor, SmallFault(fact, cause if _is_whole(amount) else None)


def _shows(amount: Amount, standard_errors: float) -> bool:
    """Whether the error has about this formula's move, by more than so many standard errors."""
    return amount.standard_errors > standard_errors and MIN_AMOUNT < amount.value < MAX_AMOUNT


def _is_whole(amount: Amount) -> bool:
    """Whether the error has the move exactly once, so that the formula can be named as the cause."""
    return abs(amount.value - 1) <= AMOUNT_TOLERANCE + LIKELY_STANDARD_ERRORS * amount.standard_error


def _lead_over_none(amount: Amount) -> float:
    """How much better the whole move fits than no move does, in squared standard errors."""
    return (2 * amount.value - 1) / amount.standard_error**2


def _described(candidate: Candidate) -> str:
    fault, nodes = candidate
    return str(cause_in(nodes, fault, 0))
