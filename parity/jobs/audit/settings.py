"""Measures the settings that an engine really has, such as eps or attention's scale.

A wrong value may move each token by less than its rounding does. But it moves every value of every token in one known
direction, and along that direction the rounding averages out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.arrays import Bytes, Doubles
from parity.faults.rewrites import Rewrite
from parity.formats import F32
from parity.jobs.audit.causes import (
    MAX_SEARCHED_NODES,
    MAX_SHORT_SPAN_NODES,
    Survey,
    cause_in,
    groups_of,
    role_of,
    survey,
)
from parity.jobs.audit.precision import FLOAT32, rounded
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Unseen
from parity.jobs.audit.spans import Span
from parity.jobs.audit.tokens import TINY, Comparison, by_token, lengths
from parity.numeric.precision import ROUNDOFF, Precision
from parity.ops import OPS
from parity.ops.base import InLlama, Setting
from parity.ops.base.faults import Change, NodeFault, with_setting
from parity.ops.base.fit_value import roundest_first
from parity.trace.graph import Node

LEAST_TOKENS = 4
LIKELY, SURE = 3.5, 6  # standard errors
LEAST_SHARE = 0.015  # rounding a setting to bfloat16, or cutting results off, moves it by less
LEAST_MOVE = 1e-5  # of a tensor; a smaller one is lost in our own float32
QUIETEST = 1 / 3  # the twin takes every liberty in full, so an engine's noise is taken to be at least this share of it
LOUDEST = 1.5
AS_GOOD = 0.97
LEAST_MISSES, FAR_FEWER = 30, 10
TWINS = 8
RIVALS_TRIED = 3  # times, since each costs a search
FITTED_NODES = frozenset(
    name for op in OPS.values() if any(it.nudge for it in op.settings.values()) for name in InLlama.of(op).nodes
)


@dataclass(frozen=True)
class _Fit:
    """Of the error, as a multiple of one direction."""

    amount: float
    doubt: float  # its standard error
    gain: float  # how much of the error's square it removes
    loudness: float  # of what is left, over the twin's noise

    @property
    def reach(self) -> float:
        """The most that the true amount may be, unless it is surely not 0."""
        return max(SURE * self.doubt, abs(self.amount) + 2 * self.doubt)

    def is_beyond(self, doubts: float) -> bool:
        return abs(self.amount) > doubts * self.doubt


@dataclass(frozen=True)
class WrongSetting:
    fact: str
    cause: Cause | None


class SettingSearch:
    def __init__(self, recomputer: Recomputer) -> None:
        self._recomputer = recomputer
        self._settled: set[tuple[str, str]] = set()  # roles in which a setting has beaten every named fault
        self._rivals_left = RIVALS_TRIED

    def measure(
        self, span: Span, precision: Precision, found: Comparison, tokens: int
    ) -> tuple[WrongSetting | None, tuple[Unseen, ...]]:
        """The setting that is surely wrong, if one is, and how far off each could be without showing."""
        has_settings = any(node.op in FITTED_NODES for node in span.nodes)
        if not has_settings or tokens < LEAST_TOKENS or len(span.nodes) > MAX_SEARCHED_NODES:
            return None, ()
        if (twin := found.twin) is None or not np.isfinite(found.got + found.want + twin).all():
            return None, ()
        error = _Error(self._recomputer, span, precision, found, twin, tokens)
        if wrong := error.by_its_bits():
            return wrong, ()
        unseen = []
        likely: dict[tuple[str, float, tuple[Node, ...]], tuple[Setting, float]] = {}  # with a first guess
        for (op, name, given), (setting, nodes) in error.survey.settings.items():
            for label in dict.fromkeys(it.label for it in nodes if setting.nudge):
                group = tuple(it for it in nodes if it.label == label)
                move = error.move(with_setting(name, given * (1 + setting.nudge)), group)
                fit = error.fit(move, thoroughly=len(move) < LEAST_TOKENS)
                if fit and fit.is_beyond(LIKELY) and abs(fit.amount) * setting.nudge > LEAST_SHARE:
                    guess = given * (1 + fit.amount * setting.nudge)
                    likely |= {(name, given, it): (setting, guess) for it in (group, tuple(nodes))}
                    fit = error.fit(move, thoroughly=True)
                share = max(fit.reach * setting.nudge, LEAST_SHARE) if fit else None
                unseen.append(Unseen(op, name, label, share))
        values = [it for key, start in likely.items() if (it := error.value(*key, *start))]
        if not values:
            return None, tuple(unseen)
        return self._named(error, max(values, key=lambda it: it.fit.gain)), ()

    def _named(self, error: "_Error", best: "_Value") -> WrongSetting:
        """Another fault may lie partly in the same direction, so the named ones get their turn."""
        doubts = abs(best.fit.amount) / best.fit.doubt
        fact = f"each token's error could be rounding, but they share a direction, by {doubts:.0f} standard errors"
        fault, nodes, role = best.fault, best.nodes, role_of(best.nodes[0])
        if role not in self._settled and self._rivals_left:
            self._rivals_left -= 1
            gain, rival, its_nodes = max(error.rivals(), key=lambda it: it[0])
            if gain > best.fit.gain + SURE**2 * max(best.fit.loudness, QUIETEST) ** 2:
                fault, nodes = rival, its_nodes
            else:
                self._settled.add(role)
        elif role not in self._settled:
            return WrongSetting(fact, None)
        move = error.move(fault, nodes)
        if error.loudness(move) > LOUDEST:
            return WrongSetting(fact, None)
        left = lengths(error.found.got - error.found.want - move) / error.found.sizes
        return WrongSetting(fact, cause_in(nodes, fault, float(left.mean())))


@dataclass(frozen=True)
class _Value:
    fault: NodeFault
    nodes: tuple[Node, ...]
    fit: _Fit


class _Error:
    """A tensor's error. Each value is weighted by how little noise it has."""

    def __init__(
        self, recomputer: Recomputer, span: Span, precision: Precision, found: Comparison, twin: Doubles, tokens: int
    ) -> None:
        self._recomputer, self._span, self._precision, self._tokens = recomputer, span, precision, tokens
        self.found, self._unchanged = found, dict[Node, Bytes]()
        noise = (twin - found.want) ** 2
        of_token = noise.mean(axis=1, keepdims=True) + TINY
        of_element = (noise / of_token).mean(axis=0)
        # A few tokens say little about one element's noise, so no element is trusted far above the others.
        usual = of_token * (of_element + np.median(of_element) / 2)
        self._weights = (usual + (ROUNDOFF[recomputer.results] * found.want) ** 2 + TINY) ** -0.5
        self._error, self._noise = ((it - found.want) * self._weights for it in (found.got, twin))
        self.survey: Survey = survey(self._run, [it for it in span.nodes if it.op in FITTED_NODES], False)

    def _run(self, changes: Mapping[Node, Change | Rewrite]) -> Doubles:
        """In float32, since a quantizer would add noise of its own to a small move."""
        return by_token(self._recomputer.changed(self._span, FLOAT32, changes, self._unchanged), self._tokens)

    def move(self, fault: NodeFault, nodes: tuple[Node, ...]) -> Doubles:
        return np.nan_to_num(self._run(dict.fromkeys(nodes, fault.change)) - self.survey.output, posinf=0, neginf=0)

    def loudness(self, move: Doubles) -> float:
        return float(np.linalg.norm(self._error - move * self._weights) / (np.linalg.norm(self._noise) + TINY))

    @cached_property
    def _more_noise(self) -> list[Doubles]:
        twins = (self._recomputer.with_twin(self._span, self._precision, seed)[1] for seed in range(1, TWINS))
        return [np.nan_to_num(by_token(it, self._tokens) - self.found.want) * self._weights for it in twins]

    def fit(self, move: Doubles, thoroughly: bool = False) -> _Fit | None:
        if not (lengths(move) > LEAST_MOVE * self.found.sizes).any():
            return None
        direction = move * self._weights
        squares = lengths(direction) ** 2
        gain = np.vdot(self._error, direction) ** 2 / squares.sum()
        # A token that the setting moves far is also moved far by the rounding before it, so none may dominate.
        probe = direction / (squares + squares.mean() / 2)[:, None]
        along, squares, of_twin = (np.einsum("tk,tk->t", it, probe) for it in (self._error, direction, self._noise))
        amount = float(along.sum() / squares.sum())
        loudness = self.loudness(amount * move)
        # The largest of several estimates: if values erred apart, if tokens did, and as far as the tokens disagree.
        of_twins = [np.sqrt(np.vdot(probe, probe) * np.mean(self._noise**2)), np.linalg.norm(of_twin)]
        if thoroughly:  # an error in one key reaches all later tokens, which only whole runs show
            of_twins.append(np.sqrt(np.mean([np.vdot(it, probe) ** 2 for it in (self._noise, *self._more_noise)])))
        doubt = max(max(loudness, QUIETEST) * max(of_twins), np.linalg.norm(along - amount * squares), TINY)
        return _Fit(amount, float(doubt / squares.sum()), float(gain), loudness)

    def value(self, name: str, given: float, nodes: tuple[Node, ...], setting: Setting, guess: float) -> _Value | None:
        """The roundest that the error allows, if it surely is not the given one."""
        # Far from the given value, as near as a linear guess gets; and never so near that the move is lost.
        for far in (max(guess, given / 100), given * (1 + setting.nudge)):
            if fit := self.fit(self.move(with_setting(name, far), nodes), thoroughly=True):
                break
        if not fit or not fit.is_beyond(SURE):
            return None
        # Results that are cut off are all a little too small, and a rounded factor is off for a whole token.
        scaling = self.fit(self.found.want)
        if scaling and scaling.gain >= AS_GOOD * fit.gain:
            return None
        value, doubt = given + (far - given) * fit.amount, abs(far - given) * fit.doubt
        if abs(value - given) < LEAST_SHARE * given:
            return None
        roundest = roundest_first(value, 6)
        usual = sorted(setting.usual, key=lambda it: abs(it - value))[:1]
        near = next((it for it in (*usual, *roundest) if it >= 0 and abs(it - value) <= doubt), max(value, 0))
        detail = f"acts as if {name} were {near:g} (± {2 * doubt:.1g}) where it is {given:g}"
        return _Value(with_setting(name, near, detail), nodes, fit)

    def by_its_bits(self) -> WrongSetting | None:
        """Narrow results of a short span can be had to the bit, if the engine rounds after each node or only once."""
        narrow = self._recomputer.results
        if narrow is F32 or len(self._span.nodes) > MAX_SHORT_SPAN_NODES:
            return None

        def outputs(changes: Mapping[Node, Change]) -> Iterator[Doubles]:
            for precision in (replace(FLOAT32, results=narrow), FLOAT32):
                values = self._recomputer.changed(self._span, precision, changes, {})
                yield by_token(rounded(narrow, values), self._tokens)

        def misses(output: Doubles) -> int:
            return int((output != self.found.got).sum())

        before = min(map(misses, outputs({})))
        if before < LEAST_MISSES:
            return None
        found = []
        for (_, name, given), (setting, nodes) in self.survey.settings.items():
            for value in setting.usual if setting.nudge else ():
                fault = with_setting(name, value, f"acts as if {name} were {value:g} where it is {given:g}")
                found.append((min(outputs(dict.fromkeys(nodes, fault.change)), key=misses), fault, nodes))
        if not found:
            return None
        output, fault, nodes = min(found, key=lambda it: misses(it[0]))
        if misses(output) * FAR_FEWER > before:
            return None
        fact = f"it could be rounding, but {before:,} values have other bits, and {misses(output):,} with this cause"
        left = lengths(self.found.got - output) / self.found.sizes
        return WrongSetting(fact, cause_in(nodes, fault, float(left.mean())))

    def rivals(self) -> Iterator[tuple[float, NodeFault, tuple[Node, ...]]]:
        """Each named fault, with how much of the error's square it removes."""
        for fault, have in survey(self._run, self._span.nodes).faults.items():
            for nodes in groups_of(have):
                move = self.move(fault, nodes) * self._weights
                yield float(np.vdot(move, 2 * self._error - move)), fault, nodes
