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
from parity.jobs.audit.trials import SUSPICIOUS_USAGE, Trial
from parity.numeric.precision import Precision
from parity.trace.graph import Node

SUSPICIOUS_TOKEN_USAGE = 0.4  # of a single token's limit, where sound engines reach about 0.3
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

    def why_no_pass(self, nodes: Sequence[Node], trials: Sequence[Trial]) -> str | None:
        """Why a tensor's pass must be withdrawn, or None. `nodes` are its steps, and `trials` those that fit them."""
        if _has_large_error(trials):
            return LARGE_ERROR
        if self._is_noisier_than_sound(nodes, trials):
            return NOISIER_THAN_SOUND
        return None

    def _is_noisier_than_sound(self, nodes: Sequence[Node], trials: Sequence[Trial]) -> bool:
        """Whether the tensor is further off than real runs of the arithmetics that it fits.

        That is asked only where a limit is many times a sound engine's error: where every result is rounded, and over
        two layers in a narrow arithmetic.
        """
        results = self.recomputer.results
        sound = list(dict.fromkeys(replace(trial.precision, results=results) for trial in trials))
        usage = np.concatenate([trial.shares_of_limits for trial in trials])
        is_usual = np.median(usage) <= SUSPICIOUS_USAGE and usage.max() <= SUSPICIOUS_TOKEN_USAGE
        is_narrow = results is not F32 or any(precision.operands is not F32 for precision in sound)
        is_over_layers = is_narrow and any(self.spans[node].layers > 1 for node in nodes)
        is_in_doubt = is_over_layers or (results is not F32 and not is_usual)
        if not is_in_doubt or any(precision.is_coarse for precision in sound):
            return False
        if results is not F32:
            sound.append(Precision(RESULT_NAMES[results], results, results, results=results))
        run = LongSpan(self.recomputer, self.graph.span(nodes, self.saved), nodes, self.graph.tokens)
        measured = run.measure(sound)
        if is_over_layers and not run.has_choices:
            return not measured.fits
        return measured.is_noisier_than_sound(run.has_choices)


def _has_large_error(trials: Sequence[Trial]) -> bool:
    """Whether any token is too far off to pass, or the typical one has both a useless limit and an unusual error.

    Near ties among experts widen most tokens' limits, but few go the other way, so small errors still pass.
    """
    typical_limit = np.median(np.concatenate([trial.limits for trial in trials]))
    errors = np.concatenate([trial.errors for trial in trials])
    is_loose = typical_limit >= MAX_TOLERANCE and np.median(errors) > USUAL_LAYER_LIMIT
    return bool(is_loose or errors.max() >= MAX_TOLERANCE)
