"""Holds a tensor in all its steps to real runs of the engine's arithmetic.

A narrow arithmetic's limits allow every rounding to be at its worst, which is many times a real token's error. Real
runs are tighter and cheaper. So they clear the steps after the first, and withdraw a pass that could hide a fault.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.formats import F32
from parity.jobs.audit.long_spans import LongSpan
from parity.jobs.audit.precision import FLOAT32, RESULT_NAMES
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.tokens import MAX_TOLERANCE, Comparison
from parity.jobs.audit.trials import Trial
from parity.numeric.precision import Precision
from parity.trace.graph import Node

USUAL_LAYER_LIMIT = 0.04  # that of a layer of SmolLM2 in bfloat16
LARGE_ERROR = "its error is large, and rounding could explain that as well as a fault"
NOISIER_THAN_SOUND = (
    "its error is several times that of a sound engine, but too small to prove a fault. "
    "Save the tensors before it too, or run the engine in float32"
)


@dataclass(frozen=True)
class PassReview:
    graph: Graph
    recomputer: Recomputer
    spans: Mapping[Node, Span]  # of each tensor that was judged
    saved: Collection[Node]
    _runs: dict[tuple[Node, ...], LongSpan] = field(default_factory=dict)

    def run_of(self, nodes: Sequence[Node]) -> LongSpan:
        """`nodes` are one tensor's steps. Only the tensor that was asked for last keeps its values in memory."""
        for others, run in self._runs.items():
            if others != tuple(nodes):
                run.release()
        if tuple(nodes) not in self._runs:
            self._runs[tuple(nodes)] = LongSpan(self.recomputer, self.graph, self.graph.span(nodes, self.saved), nodes)
        return self._runs[tuple(nodes)]

    def cleared(self, nodes: Sequence[Node], precision: Precision, limit: float) -> Iterator[tuple[Node, float, float]]:
        """The steps that are plainly right in this arithmetic, each with its worst token's error and limit.

        `limit` is that of a step which was judged in full. It serves for float32, which has no real run to go by.
        """
        run = self.run_of(nodes)
        limits, is_off = np.full_like(run.errors, limit), ~(run.errors <= limit)
        if sound := self._sound_runs([precision]):
            measured = run.after_one_run(sound)
            limits = np.minimum(measured.own_limits, MAX_TOLERANCE)
            is_off = measured.standing_out() | ~(run.errors <= limits)
        for node, tokens in run.by_step(np.arange(len(limits))).items():
            if not is_off[tokens].any():
                worst = tokens[np.nan_to_num(run.errors / limits)[tokens].argmax()]
                yield node, float(run.errors[worst]), float(limits[worst])

    def why_no_pass(
        self, nodes: Sequence[Node], trials: Sequence[Trial], arithmetics: Sequence[Precision]
    ) -> str | None:
        """Why a tensor's pass must be withdrawn, or None.

        `nodes` are its steps, `trials` those that fit them, and `arithmetics` the engine's likeliest in each.
        """
        if _has_large_error(trials):
            return LARGE_ERROR
        if self._is_noisier_than_sound(nodes, arithmetics):
            return NOISIER_THAN_SOUND
        return None

    def first_to_stand_out(
        self, nodes: Sequence[Node], arithmetics: Sequence[Precision]
    ) -> tuple[Node, Comparison] | None:
        """The first step with a token that is well beyond its own real rounding, and that step against those limits."""
        run = self.run_of(nodes)
        stands_out, measured = run.standing_out(self._sound_runs(arithmetics))
        node = next((node for node, tokens in run.by_step(stands_out).items() if tokens.any()), None)
        return (node, run.held_to(node, measured.own_limits)) if node else None

    def _sound_runs(self, arithmetics: Sequence[Precision]) -> list[Precision]:
        """The runs that stand for an engine with these arithmetics. There are none for float32 or a coarse function."""
        results = self.recomputer.results
        if any(precision.is_coarse for precision in arithmetics):
            return []
        sound = [replace(precision, results=results) for precision in arithmetics if precision is not FLOAT32]
        if results is not F32:
            sound.append(Precision(RESULT_NAMES[results], results, results, results=results))
        return list(dict.fromkeys(sound))

    def _is_noisier_than_sound(self, nodes: Sequence[Node], arithmetics: Sequence[Precision]) -> bool:
        if not (sound := self._sound_runs(arithmetics)):
            return False
        run = self.run_of(nodes)
        if any(self.spans[node].layers > 1 for node in nodes) and not run.has_choices:
            return not run.measure(sound).fits
        return bool(run.standing_out(sound)[0].any())


def _has_large_error(trials: Sequence[Trial]) -> bool:
    """Whether any token is too far off to pass, or the typical one has both a useless limit and an unusual error.

    Near ties among experts widen most tokens' limits, but few go the other way, so small errors still pass.
    """
    typical_limit = np.median(np.concatenate([trial.limits for trial in trials]))
    errors = np.concatenate([trial.errors for trial in trials])
    is_loose = typical_limit >= MAX_TOLERANCE and np.median(errors) > USUAL_LAYER_LIMIT
    return bool(is_loose or errors.max() >= MAX_TOLERANCE)
