"""Measures the settings that an engine really has, such as eps or attention's scale."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from parity.arrays import Doubles
from parity.faults.fit_value import fit_value, roundest_first
from parity.faults.rewrite import Rewrite, with_setting
from parity.jobs.audit.causes import survey
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.results import Unseen
from parity.jobs.audit.weighted_error import LIKELY_STANDARD_ERRORS, MIN_TOKENS, Fit, WeightedError
from parity.ops import OPS
from parity.ops.base import InLlama, Setting
from parity.trace.graph import Node

MIN_RELATIVE_CHANGE = 0.015  # of a setting; rounding it to bfloat16, or truncating results, moves it by less
# The ggml ops that have a setting to fit.
FITTED_NODES = frozenset(
    name
    for op in OPS.values()
    if any(setting.nudge for setting in op.settings.values())
    for name in InLlama.of(op).nodes
)


@dataclass(frozen=True)
class WrongValue:
    """Another value of a setting in these nodes, and the fit that shows it."""

    fault: Rewrite
    nodes: tuple[Node, ...]
    fit: Fit


# From an op, a setting's name and its given value, to the setting and the nodes that have it.
_Settings = Mapping[tuple[str, str, float], tuple[Setting, list[Node]]]
# From a setting's name, its given value and the nodes that have it, to the setting and a guess at its real value.
_Suspects = dict[tuple[str, float, tuple[Node, ...]], tuple[Setting, float]]


def settings_in(error: WeightedError) -> _Settings:
    """The settings of the tensor's span that can be fitted."""
    if not (nodes := [node for node in error.span.nodes if node.op in FITTED_NODES]):
        return {}
    settings = survey(error.run, nodes, with_faults=False).settings
    return {key: (setting, having_it) for key, (setting, having_it) in settings.items() if setting.nudge}


def fit_settings(error: WeightedError, settings: _Settings) -> tuple[WrongValue | None, tuple[Unseen, ...]]:
    """The setting that is surely wrong, if one is, and how far off each could be without showing."""
    suspects, unseen = _screen_settings(error, settings)
    wrong_values = [
        wrong_value
        for (name, given, nodes), (setting, guess) in suspects.items()
        if (wrong_value := _wrong_value(error, name, given, nodes, setting, guess))
    ]
    return max(wrong_values, key=lambda wrong_value: wrong_value.fit.gain, default=None), unseen


def _screen_settings(error: WeightedError, settings: _Settings) -> tuple[_Suspects, tuple[Unseen, ...]]:
    """Fits a small change of each setting to the error, in the nodes of one label at a time.

    Returns the settings that are likely to be wrong, and for every setting how far off it could be without showing.
    """
    suspects: _Suspects = {}
    unseen = []
    for (op, name, given), (setting, nodes) in settings.items():
        for label in dict.fromkeys(node.label for node in nodes):
            group = tuple(node for node in nodes if node.label == label)
            move = error.move(with_setting(name, given * (1 + setting.nudge)), group)
            fit = error.fit(move, thoroughly=len(move) < MIN_TOKENS)
            is_likely = fit is not None and fit.standard_errors > LIKELY_STANDARD_ERRORS
            if fit and is_likely and abs(fit.value) * setting.nudge > MIN_RELATIVE_CHANGE:
                guess = given * (1 + fit.value * setting.nudge)
                # The value may be wrong in this label's nodes alone, or in all that have the setting.
                suspects[name, given, group] = setting, guess
                suspects[name, given, tuple(nodes)] = setting, guess
                fit = error.fit(move, thoroughly=True)
            share = max(fit.largest_possible * setting.nudge, MIN_RELATIVE_CHANGE) if fit else None
            unseen.append(Unseen(op, name, label, share))
    return suspects, tuple(unseen)


def _wrong_value(
    error: WeightedError, name: str, given: float, nodes: tuple[Node, ...], setting: Setting, guess: float
) -> WrongValue | None:
    """The setting's real value in these nodes, as round as the error allows. None if it could be `given`."""
    # Far from the given value, as near as a linear guess gets; and never so near that the move is lost.
    for far in (max(guess, given / 100), given * (1 + setting.nudge)):
        if fit := error.fit(error.move(with_setting(name, far), nodes), thoroughly=True):
            break
    if not fit or not error.is_sure(fit):
        return None
    probe, standard_error = fit.probe, abs(far - given) * fit.standard_error

    def left_along_probe(value: float) -> Doubles:
        """One number, in which the rounding has averaged out. It would swamp each value of the error itself."""
        return np.atleast_1d(np.vdot(probe, error.left_after(error.move(with_setting(name, value), nodes))))

    value = fit_value(left_along_probe, [far])
    if abs(value - given) < MIN_RELATIVE_CHANGE * given:
        return None
    near = _plainest_near(value, standard_error, setting)
    detail = f"acts as if {name} were {near:g} (± {2 * standard_error:.1g}) where it is {given:g}"
    return WrongValue(with_setting(name, near, detail), nodes, fit)


def usual_values(settings: _Settings) -> Iterator[Candidate]:
    """The faults of having another model's value for a setting."""
    for (_, name, given), (setting, nodes) in settings.items():
        for value in setting.usual:
            yield with_setting(name, value, f"acts as if {name} were {value:g} where it is {given:g}"), tuple(nodes)


def _plainest_near(value: float, standard_error: float, setting: Setting) -> float:
    """The setting's nearest usual value, or else the roundest number, that is within a standard error of `value`."""
    nearest_usual = sorted(setting.usual, key=lambda usual: abs(usual - value))[:1]
    for candidate in (*nearest_usual, *roundest_first(value, 6)):
        if candidate >= 0 and abs(candidate - value) <= standard_error:
            return candidate
    return max(value, 0)
