"""Looks for the faults that stay within a tensor's limits: a wrong setting, or a formula that is nearly right."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from parity.arrays import Doubles
from parity.jobs.audit.amount_faults import usual_score_caps
from parity.jobs.audit.by_bits import fault_by_bits
from parity.jobs.audit.causes import MAX_SEARCHED_NODES, survey
from parity.jobs.audit.fault_kinds import Candidate, cause_in, groups_of
from parity.jobs.audit.formula_faults import formula_faults
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Unseen
from parity.jobs.audit.rope_faults import rope_faults, table_roundings
from parity.jobs.audit.settings import FITTED_NODES, WrongValue, fit_settings, settings_in, usual_values
from parity.jobs.audit.spans import Graph, Role, Span, role_of
from parity.jobs.audit.tokens import Comparison, lengths
from parity.jobs.audit.weighted_error import LIKELY_STANDARD_ERRORS, MIN_TOKENS, Fit, SmallFault, WeightedError
from parity.numeric.precision import Precision
from parity.ops import OPS
from parity.ops.activation import Activation
from parity.ops.base import InLlama

# The ggml ops whose formula an engine may get nearly right, beside those that have a setting.
CURVE_NODES = frozenset(name for op in OPS.values() if issubclass(op, Activation) for name in InLlama.of(op).nodes)
MAX_RIVAL_SEARCHES = 3  # in an audit, since each runs every named fault
# A formula that takes up more of the typical token's limit makes the tensor a suspect, which gets a full search.
MAX_SHARE_OF_LIMIT = 0.3
MAX_IDLE_FITS = 3  # after so many tensors of one role in which a formula could not have shown, it is left out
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
        self._idle_fits: Counter[_Formula] = Counter()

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
        return None, unseen

    def _setting_or_rival(self, error: WeightedError, wrong_value: WrongValue) -> Cause | None:
        """The wrong value, or a named fault that fits clearly better, since one may lie partly in the same direction.

        None if no search of the named faults is left, or if more error remains than rounding explains.
        """
        if (role := role_of(wrong_value.nodes[0])) not in self._settled:
            if not self._rival_searches_left:
                return None
            self._rival_searches_left -= 1
            rivals = [*_declared_faults(error), *self._formulas(error), *table_roundings(error.span)]
            rival = max(rivals, key=lambda rival: error.gain(error.move(*rival)))
            lead = error.gain(error.move(*rival)) - wrong_value.fit.gain
            if lead > wrong_value.fit.clear_lead:
                return error.cause(*rival)
            if lead > -wrong_value.fit.clear_lead and rival[0].setting != wrong_value.fault.setting:
                return error.cause(wrong_value.fault, wrong_value.nodes, (_described(rival),))
            self._settled.add(role)
        return error.cause(wrong_value.fault, wrong_value.nodes)

    def _formulas(self, error: WeightedError) -> Iterator[Candidate]:
        """The wrong formulas that the span's nodes can have."""
        yield from (declared for declared in _declared_faults(error) if declared[0].kind in ("formula", "other op"))
        yield from rope_faults(self._graph, self._recomputer, error.span)
        yield from formula_faults(error.span)
        yield from usual_score_caps(error.span)

    def _wrong_formula(self, error: WeightedError) -> SmallFault | None:
        """The wrong formula whose move the error surely contains, with any others that fit as well."""
        shown: list[tuple[float, Fit, Candidate]] = []
        for candidate, move in self._likely_moves(error, self._formulas(error)):
            if (fit := error.fit(move, thoroughly=True)) and error.is_sure(fit):
                shown.append((error.gain(move), fit, candidate))
        if not shown:
            return None
        (gain, fit, best), *others = sorted(shown, key=lambda each: -each[0])
        if abs(fit.amount - 1) > AMOUNT_TOLERANCE + LIKELY_STANDARD_ERRORS * fit.standard_error:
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
        """Each candidate that a quick fit finds in the error, with its move."""
        for fault, nodes in candidates:
            formula = role_of(error.span.target), fault.detail, frozenset(map(role_of, nodes))
            if self._idle_fits[formula] >= MAX_IDLE_FITS:
                continue
            move = error.move(fault, nodes)
            fit = error.fit(move)
            if fit and fit.is_beyond(LIKELY_STANDARD_ERRORS) and MIN_AMOUNT < fit.amount < MAX_AMOUNT:
                yield (fault, nodes), move
            elif np.median(lengths(move) / error.found.limits) > MAX_SHARE_OF_LIMIT:
                self._idle_fits[formula] = MAX_IDLE_FITS
            elif not fit or fit.standard_error * LIKELY_STANDARD_ERRORS > 1:
                self._idle_fits[formula] += 1


def _declared_faults(error: WeightedError) -> Iterator[Candidate]:
    """The faults that the span's ops declare for any kernel."""
    for (_, fault), places in survey(error.run, error.span.nodes).faults.items():
        yield from ((fault, nodes) for nodes in groups_of(places))


def _described(candidate: Candidate) -> str:
    fault, nodes = candidate
    return str(cause_in(nodes, fault, 0))
