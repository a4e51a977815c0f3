"""Finds a small fault by the bits of a float16 or bfloat16 tensor.

A short span's results can be had to the bit, if the engine rounds after each node or once.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from parity.arrays import Doubles
from parity.faults.rewrite import Rewrite
from parity.formats import F32
from parity.jobs.audit.causes import MAX_SHORT_SPAN_NODES
from parity.jobs.audit.fault_kinds import Candidate, cause_in
from parity.jobs.audit.precision import FLOAT32, rounded
from parity.jobs.audit.tokens import by_token, lengths
from parity.jobs.audit.weighted_error import SmallFault, WeightedError
from parity.trace.graph import Node

MIN_MISMATCHES = 30  # values with other bits than ours; fewer could be near ties that rounded the other way
MIN_MISMATCH_REDUCTION = 10  # a fault must divide the mismatches by this


def fault_by_bits(error: WeightedError, candidates: Iterable[Candidate]) -> SmallFault | None:
    """The candidate that gives the recorded bits, where the span without a fault does not."""
    narrow, got = error.recomputer.results, error.found.got
    if narrow is F32 or len(error.span.nodes) > MAX_SHORT_SPAN_NODES:
        return None

    def outputs(changes: Mapping[Node, Rewrite]) -> Iterator[Doubles]:
        for precision in (replace(FLOAT32, results=narrow), FLOAT32):
            values = error.recomputer.changed(error.span, precision, changes, {})
            yield by_token(rounded(narrow, values), len(got))

    def mismatches(output: Doubles) -> int:
        return int((output != got).sum())

    before = min(map(mismatches, outputs({})))
    if before < MIN_MISMATCHES:
        return None
    found = [(min(outputs(dict.fromkeys(nodes, fault)), key=mismatches), fault, nodes) for fault, nodes in candidates]
    if not found:
        return None
    output, fault, nodes = min(found, key=lambda candidate: mismatches(candidate[0]))
    after = mismatches(output)
    if after * MIN_MISMATCH_REDUCTION > before:
        return None
    fact = f"it could be rounding, but {before:,} values have other bits, and {after:,} with this cause"
    residuals = lengths(got - output) / error.found.sizes
    return SmallFault(fact, cause_in(nodes, fault, float(residuals.mean())))
