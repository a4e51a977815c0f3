"""Finds the tensors that are within their limits and still give no pass, since a fault could hide in their error."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.formats import F32
from parity.jobs.audit.long_spans import LongSpan
from parity.jobs.audit.precision import RESULT_NAMES
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.tokens import MAX_TOLERANCE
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

    def _is_noisier_than_sound(self, nodes: Sequence[Node], arithmetics: Sequence[Precision]) -> bool:
        """Whether the tensor is further off than real runs of these arithmetics.

        A narrow arithmetic's limits allow every rounding to be at its worst, which is many times a real token's error.
        """
        results = self.recomputer.results
        sound = list(dict.fromkeys(replace(precision, results=results) for precision in arithmetics))
        if not any(precision.roundoff for precision in sound) or any(precision.is_coarse for precision in sound):
            return False
        if results is not F32:
            sound.append(Precision(RESULT_NAMES[results], results, results, results=results))
        run = LongSpan(self.recomputer, self.graph.span(nodes, self.saved), nodes, self.graph.tokens)
        if any(self.spans[node].layers > 1 for node in nodes) and not run.has_choices:
            return not run.measure(sound).fits
        return run.has_token_that_stands_out(sound)


def _has_large_error(trials: Sequence[Trial]) -> bool:
    """Whether any token is too far off to pass, or the typical one has both a useless limit and an unusual error.

    Near ties among experts widen most tokens' limits, but few go the other way, so small errors still pass.
    """
    typical_limit = np.median(np.concatenate([trial.limits for trial in trials]))
    errors = np.concatenate([trial.errors for trial in trials])
    is_loose = typical_limit >= MAX_TOLERANCE and np.median(errors) > USUAL_LAYER_LIMIT
    return bool(is_loose or errors.max() >= MAX_TOLERANCE)
