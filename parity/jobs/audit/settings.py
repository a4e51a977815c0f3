"""Measures the settings that an engine really has, such as eps or attention's scale.

A wrong value may move each token by less than its rounding does. But it moves every value of every token in one known
direction, and along that direction the rounding averages out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np

from parity.arrays import Bytes, Doubles
from parity.faults.fit_value import amount_of, fit_value, roundest_first
from parity.faults.rewrite import Rewrite, with_setting
from parity.formats import F32
from parity.jobs.audit.causes import MAX_SEARCHED_NODES, MAX_SHORT_SPAN_NODES, Survey, survey
from parity.jobs.audit.fault_kinds import Candidate, cause_in, groups_of
from parity.jobs.audit.formula_faults import formula_faults
from parity.jobs.audit.precision import FLOAT32, rounded
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Cause, Unseen
from parity.jobs.audit.rope_faults import rope_faults
from parity.jobs.audit.spans import Graph, Role, Span, role_of
from parity.jobs.audit.tokens import TINY, Comparison, by_token, lengths
from parity.numeric.precision import ROUNDOFF, Precision
from parity.ops import OPS
from parity.ops.base import InLlama, Setting
from parity.trace.graph import Node

MIN_TOKENS = 4  # in a step; over fewer, rounding does not average out
LIKELY_STANDARD_ERRORS = 3.5  # a setting this far off in the quick fit gets a thorough one
SURE_STANDARD_ERRORS = 6  # one this far off in the thorough fit is wrong
MIN_RELATIVE_CHANGE = 0.015  # of a setting; rounding it to bfloat16, or truncating results, moves it by less
MIN_RELATIVE_MOVE = 1e-5  # of a token; a smaller move is lost in our own float32
# A noise ratio is the error that a fit leaves, over that of a perturbed run, which makes every rounding error in full.
MIN_NOISE_RATIO = 1 / 3  # an engine is taken to be at least this noisy, so that no standard error is too small
MAX_NOISE_RATIO = 1.5  # a fault that leaves more is not the whole cause, and is not named
MIN_SCALING_GAIN_SHARE = 0.97  # if one common factor removes this share of what a setting does, truncation may be why
MIN_MISMATCHES = 30  # values with other bits than ours; fewer could be near ties that rounded the other way
MIN_MISMATCH_REDUCTION = 10  # another value of a setting must divide the mismatches by this
PERTURBED_RUNS = 8  # in a thorough fit, whose standard error includes their spread
MAX_RIVAL_SEARCHES = 3  # in an audit, since each runs every named fault
# The ggml ops that have a setting to fit.
FITTED_NODES = frozenset(
    name
    for op in OPS.values()
    if any(setting.nudge for setting in op.settings.values())
    for name in InLlama.of(op).nodes
)


@dataclass(frozen=True)
class _Fit:
    """How much of one direction, such as the move that another eps makes, a tensor's error contains."""

    amount: float  # as a multiple of the direction
    standard_error: float  # of the amount
    gain: float  # how much of the error's square it removes
    noise_ratio: float  # the error that remains, over that of a perturbed run
    probe: Doubles  # its dot product with a weighted error is, up to a factor, how much of the direction that has

    @property
    def largest_possible(self) -> float:
        """The most that the true amount may be, unless it is surely not 0."""
        return max(SURE_STANDARD_ERRORS * self.standard_error, abs(self.amount) + 2 * self.standard_error)

    def is_beyond(self, standard_errors: float) -> bool:
        return abs(self.amount) > standard_errors * self.standard_error


@dataclass(frozen=True)
class WrongSetting:
    """The evidence that a tensor within its limits is wrong, and the fault, if one explains the whole error."""

    fact: str
    cause: Cause | None


@dataclass(frozen=True)
class _WrongValue:
    """Another value of a setting in these nodes, and the fit that shows it."""

    fault: Rewrite
    nodes: tuple[Node, ...]
    fit: _Fit


# From a setting's name, its given value and the nodes that have it, to the setting and a guess at its real value.
_Suspects = dict[tuple[str, float, tuple[Node, ...]], tuple[Setting, float]]


class SettingSearch:
    """Looks for wrong settings in the tensors of one audit."""

    def __init__(self, graph: Graph, recomputer: Recomputer) -> None:
        self._graph, self._recomputer = graph, recomputer
        self._settled: set[Role] = set()  # roles in which a setting has beaten every named fault
        self._rival_searches_left = MAX_RIVAL_SEARCHES

    def measure(
        self, span: Span, precision: Precision, found: Comparison, tokens: int
    ) -> tuple[WrongSetting | None, tuple[Unseen, ...]]:
        """The span's setting that is surely wrong; or if none is, how far off each could be without showing."""
        has_settings = any(node.op in FITTED_NODES for node in span.nodes)
        if not has_settings or tokens < MIN_TOKENS or len(span.nodes) > MAX_SEARCHED_NODES:
            return None, ()
        if (perturbed := found.perturbed) is None or not np.isfinite(found.got + found.want + perturbed).all():
            return None, ()
        error = _WeightedError(self._recomputer, span, precision, found, perturbed, tokens)
        if wrong := error.wrong_setting_by_bits():
            return wrong, ()
        suspects, unseen = _screen_settings(error)
        wrong_values = [
            wrong_value
            for (name, given, nodes), (setting, guess) in suspects.items()
            if (wrong_value := error.wrong_value(name, given, nodes, setting, guess))
        ]
        if not wrong_values:
            return None, unseen
        best = max(wrong_values, key=lambda wrong_value: wrong_value.fit.gain)
        distance = abs(best.fit.amount) / best.fit.standard_error
        fact = f"each token's error could be rounding, but they share a direction, by {distance:.0f} standard errors"
        return WrongSetting(fact, self._cause(error, best)), ()

    def _cause(self, error: "_WeightedError", wrong_value: _WrongValue) -> Cause | None:
        """The wrong value, or a named fault that fits clearly better, since one may lie partly in the same direction.

        None if no search of the named faults is left, or if more error remains than rounding explains.
        """
        fault, nodes, fit = wrong_value.fault, wrong_value.nodes, wrong_value.fit
        if (role := role_of(nodes[0])) not in self._settled:
            if not self._rival_searches_left:
                return None
            self._rival_searches_left -= 1
            of_engines = [*rope_faults(self._graph, self._recomputer, error.span), *formula_faults(error.span)]
            rival_gain, rival, rival_nodes = max(error.rivals(of_engines), key=itemgetter(0))
            if rival_gain > fit.gain + SURE_STANDARD_ERRORS**2 * max(fit.noise_ratio, MIN_NOISE_RATIO) ** 2:
                fault, nodes = rival, rival_nodes
            else:
                self._settled.add(role)
        move = error.move(fault, nodes)
        if error.noise_ratio(move) > MAX_NOISE_RATIO:
            return None
        residuals = lengths(error.found.got - error.found.want - move) / error.found.sizes
        return cause_in(nodes, fault, float(residuals.mean()))


def _screen_settings(error: "_WeightedError") -> tuple[_Suspects, tuple[Unseen, ...]]:
    """Fits a small change of each setting to the error, in the nodes of one label at a time.

    Returns the settings that are likely to be wrong, and for every setting how far off it could be without showing.
    """
    suspects: _Suspects = {}
    unseen = []
    for (op, name, given), (setting, nodes) in error.survey.settings.items():
        if not setting.nudge:
            continue
        for label in dict.fromkeys(node.label for node in nodes):
            group = tuple(node for node in nodes if node.label == label)
            move = error.move(with_setting(name, given * (1 + setting.nudge)), group)
            fit = error.fit(move, thoroughly=len(move) < MIN_TOKENS)
            if fit and fit.is_beyond(LIKELY_STANDARD_ERRORS) and abs(fit.amount) * setting.nudge > MIN_RELATIVE_CHANGE:
                guess = given * (1 + fit.amount * setting.nudge)
                # The value may be wrong in this label's nodes alone, or in all that have the setting.
                suspects[name, given, group] = setting, guess
                suspects[name, given, tuple(nodes)] = setting, guess
                fit = error.fit(move, thoroughly=True)
            share = max(fit.largest_possible * setting.nudge, MIN_RELATIVE_CHANGE) if fit else None
            unseen.append(Unseen(op, name, label, share))
    return suspects, tuple(unseen)


class _WeightedError:
    """A tensor's error, in which each value is weighted by how little rounding noise it has."""

    def __init__(
        self,
        recomputer: Recomputer,
        span: Span,
        precision: Precision,
        found: Comparison,
        perturbed: Doubles,
        tokens: int,
    ) -> None:
        self._recomputer, self.span, self._precision, self._tokens = recomputer, span, precision, tokens
        self.found, self._unchanged = found, dict[Node, Bytes]()
        noise = (perturbed - found.want) ** 2
        of_token = noise.mean(axis=1, keepdims=True) + TINY
        of_element = (noise / of_token).mean(axis=0)
        # A few tokens say little about one element's noise, so no element is trusted far above the others.
        usual = of_token * (of_element + np.median(of_element) / 2)
        self._weights = (usual + (ROUNDOFF[recomputer.results] * found.want) ** 2 + TINY) ** -0.5
        self._error = (found.got - found.want) * self._weights
        self._noise = (perturbed - found.want) * self._weights
        with_settings = [node for node in span.nodes if node.op in FITTED_NODES]
        self.survey: Survey = survey(self._run, with_settings, with_faults=False)

    def _run(self, changes: Mapping[Node, Rewrite]) -> Doubles:
        """The span's result with these changes, in float32, since a quantizer's noise would hide a small move."""
        return by_token(self._recomputer.changed(self.span, FLOAT32, changes, self._unchanged), self._tokens)

    def move(self, fault: Rewrite, nodes: tuple[Node, ...]) -> Doubles:
        """How the fault, put into these nodes, changes each value of the span's result."""
        return np.nan_to_num(self._run(dict.fromkeys(nodes, fault)) - self.survey.output, posinf=0, neginf=0)

    def noise_ratio(self, move: Doubles) -> float:
        """The error that remains once `move` is taken out, over that of a perturbed run."""
        return float(np.linalg.norm(self._error - move * self._weights) / (np.linalg.norm(self._noise) + TINY))

    @cached_property
    def _more_noise(self) -> list[Doubles]:
        """The weighted errors of the perturbed runs after the first."""
        runs = (
            self._recomputer.plain_and_perturbed(self.span, self._precision, seed)[1]
            for seed in range(1, PERTURBED_RUNS)
        )
        return [np.nan_to_num(by_token(run, self._tokens) - self.found.want) * self._weights for run in runs]

    def fit(self, move: Doubles, thoroughly: bool = False) -> _Fit | None:
        """How many times `move` the error contains. None if the move is too small to measure.

        `thoroughly` makes more perturbed runs, for a safer standard error.
        """
        if not (lengths(move) > MIN_RELATIVE_MOVE * self.found.sizes).any():
            return None
        direction = move * self._weights
        squares = lengths(direction) ** 2
        gain = amount_of(direction, self._error) ** 2 * squares.sum()
        # A token that the setting moves far is also moved far by the rounding before it, so none may dominate.
        damping = (squares + squares.mean() / 2)[:, None] ** -0.5
        amount, probe = amount_of(direction * damping, self._error * damping), direction * damping**2
        along, squares, noise_along = (
            np.einsum("tk,tk->t", lines, probe) for lines in (self._error, direction, self._noise)
        )
        noise_ratio = self.noise_ratio(amount * move)
        # The largest of several estimates: if values erred apart, if tokens did, and as far as the tokens disagree.
        spreads = [np.sqrt(np.vdot(probe, probe) * np.mean(self._noise**2)), np.linalg.norm(noise_along)]
        if thoroughly:  # an error in one key reaches all later tokens, which only whole runs show
            spreads.append(np.sqrt(np.mean([np.vdot(noise, probe) ** 2 for noise in (self._noise, *self._more_noise)])))
        standard_error = max(
            max(noise_ratio, MIN_NOISE_RATIO) * max(spreads), np.linalg.norm(along - amount * squares), TINY
        )
        return _Fit(amount, float(standard_error / squares.sum()), float(gain), noise_ratio, probe)

    def wrong_value(
        self, name: str, given: float, nodes: tuple[Node, ...], setting: Setting, guess: float
    ) -> _WrongValue | None:
        """The setting's real value in these nodes, as round as the error allows. None if it could be `given`."""
        # Far from the given value, as near as a linear guess gets; and never so near that the move is lost.
        for far in (max(guess, given / 100), given * (1 + setting.nudge)):
            if fit := self.fit(self.move(with_setting(name, far), nodes), thoroughly=True):
                break
        if not fit or not fit.is_beyond(SURE_STANDARD_ERRORS):
            return None
        # Results that are cut off are all a little too small, and a rounded factor is off for a whole token.
        scaling = self.fit(self.found.want)
        if scaling and scaling.gain >= MIN_SCALING_GAIN_SHARE * fit.gain:
            return None
        probe, standard_error = fit.probe, abs(far - given) * fit.standard_error

        def left_along_probe(value: float) -> Doubles:
            """One number, in which the rounding has averaged out. It would swamp each value of the error itself."""
            move = self.move(with_setting(name, value), nodes) * self._weights
            return np.atleast_1d(np.vdot(probe, self._error - move))

        value = fit_value(left_along_probe, [far])
        if abs(value - given) < MIN_RELATIVE_CHANGE * given:
            return None
        near = _plainest_near(value, standard_error, setting)
        detail = f"acts as if {name} were {near:g} (± {2 * standard_error:.1g}) where it is {given:g}"
        return _WrongValue(with_setting(name, near, detail), nodes, fit)

    def wrong_setting_by_bits(self) -> WrongSetting | None:
        """Finds a usual value of a setting that gives the recorded bits, where the given value does not.

        A short span's float16 or bfloat16 results can be had to the bit, if the engine rounds after each node or once.
        """
        narrow = self._recomputer.results
        if narrow is F32 or len(self.span.nodes) > MAX_SHORT_SPAN_NODES:
            return None

        def outputs(changes: Mapping[Node, Rewrite]) -> Iterator[Doubles]:
            for precision in (replace(FLOAT32, results=narrow), FLOAT32):
                values = self._recomputer.changed(self.span, precision, changes, {})
                yield by_token(rounded(narrow, values), self._tokens)

        def mismatches(output: Doubles) -> int:
            return int((output != self.found.got).sum())

        before = min(map(mismatches, outputs({})))
        if before < MIN_MISMATCHES:
            return None
        found = []
        for (_, name, given), (setting, nodes) in self.survey.settings.items():
            if not setting.nudge:
                continue
            for value in setting.usual:
                fault = with_setting(name, value, f"acts as if {name} were {value:g} where it is {given:g}")
                found.append((min(outputs(dict.fromkeys(nodes, fault)), key=mismatches), fault, nodes))
        if not found:
            return None
        output, fault, nodes = min(found, key=lambda candidate: mismatches(candidate[0]))
        after = mismatches(output)
        if after * MIN_MISMATCH_REDUCTION > before:
            return None
        fact = f"it could be rounding, but {before:,} values have other bits, and {after:,} with this cause"
        residuals = lengths(self.found.got - output) / self.found.sizes
        return WrongSetting(fact, cause_in(nodes, fault, float(residuals.mean())))

    def rivals(self, others: Sequence[Candidate]) -> Iterator[tuple[float, Rewrite, tuple[Node, ...]]]:
        """For each named fault of the span: how much of the error's square it removes, the fault, and its nodes."""
        declared = survey(self._run, self.span.nodes).faults.items()
        for fault, nodes in (*((fault, nodes) for fault, places in declared for nodes in groups_of(places)), *others):
            move = self.move(fault, nodes) * self._weights
            yield float(np.vdot(move, 2 * self._error - move)), fault, nodes


def _plainest_near(value: float, standard_error: float, setting: Setting) -> float:
    """The setting's nearest usual value, or else the roundest number, that is within a standard error of `value`."""
    nearest_usual = sorted(setting.usual, key=lambda usual: abs(usual - value))[:1]
    for candidate in (*nearest_usual, *roundest_first(value, 6)):
        if candidate >= 0 and abs(candidate - value) <= standard_error:
            return candidate
    return max(value, 0)
