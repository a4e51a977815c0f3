"""Compares logits as a sampler sees them: by their distribution, and by their top token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Doubles
from parity.jobs.audit.results import Agreement, ChangedToken, LogitReport
from parity.jobs.audit.tokens import finite

TOP_LOGITS = 8  # whose moves against each other say how near a tie must be to go either way
NEAR_TIE_MARGIN = 2


@dataclass(frozen=True)
class LogitShift:
    """What differs from float32's logits, for each token."""

    divergences: Doubles
    top: Array
    right_top: Array
    gaps: Doubles  # between those two tokens' logits in float32
    moves: Doubles  # the most that the top logits have moved against each other


def _log_shares(logits: Doubles) -> Doubles:
    below_top = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(below_top - np.log(np.exp(below_top).sum(axis=1, keepdims=True)))


def logit_shift(got: Doubles, want: Doubles) -> LogitShift:
    """Both are [tokens, vocabulary]."""
    right = _log_shares(want)
    divergences = np.where(right > -np.inf, np.exp(right) * (right - _log_shares(got)), 0).sum(axis=1)
    leading = np.argpartition(want, -min(TOP_LOGITS, want.shape[1]), axis=1)[:, -TOP_LOGITS:]
    moves = np.ptp(np.take_along_axis(got, leading, 1) - np.take_along_axis(want, leading, 1), axis=1)
    top = got.argmax(axis=1)
    return LogitShift(divergences, top, want.argmax(axis=1), want.max(axis=1) - want[np.arange(len(top)), top], moves)


def _joined(steps: Sequence[LogitShift]) -> LogitShift:
    return LogitShift(*map(np.concatenate, zip(*(vars(step).values() for step in steps), strict=True)))


def _agreement(name: str, shift: LogitShift) -> Agreement:
    return Agreement(name, finite(np.maximum(shift.divergences.mean(), 0)), float(np.mean(shift.gaps == 0)))


def logit_report(
    positions: Sequence[int], engine: Sequence[LogitShift], sound: Mapping[str, Sequence[LogitShift]]
) -> LogitReport:
    """Each sequence of shifts has one for each step. `sound` has those of sound engines, by their arithmetic."""
    own, others = _joined(engine), {name: _joined(steps) for name, steps in sound.items()}
    moves = np.nan_to_num([shift.moves for shift in others.values()], posinf=0).max(axis=0)
    reach = NEAR_TIE_MARGIN * np.maximum(moves, np.median(moves))
    changed = tuple(
        ChangedToken(positions[at], int(own.top[at]), int(own.right_top[at]), float(gap), bool(gap <= reach[at]))
        for at, gap in enumerate(own.gaps)
        if 0 < gap < np.inf
    )
    return LogitReport(_agreement("the engine", own), tuple(map(_agreement, others, others.values())), changed)
