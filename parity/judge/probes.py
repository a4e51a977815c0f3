"""Runs a case again in parts and in other places in memory, where no value may change."""

from dataclasses import dataclass, replace

from parity.arrays import as_bytes
from parity.formats.plain import F16
from parity.inputs.case import Case
from parity.native.placement import Layout
from parity.native.subject import GUARDED, Subject

# Tokens and rows: each small batch, and row counts around each tile width.
SHAPES = (
    *((1, 1), (2, 3), (3, 7), (4, 9), (5, 15), (6, 17), (7, 2), (8, 23), (9, 25), (1, 31)),
    *((2, 33), (3, 47), (1, 49), (4, 63), (5, 65), (15, 5), (16, 16), (17, 4), (32, 6)),
)
LAYOUTS = (Layout("start", splits=2), Layout("odd", padded=True, splits=3), Layout("roomy", splits=7))


@dataclass(frozen=True)
class Probe:
    case: Case
    layout: Layout = GUARDED
    # Of the whole case's output. None for other values, which only the bound judges.
    window: tuple[slice, slice] | None = (slice(None), slice(None))


def _with_subnormal_weights(case: Case) -> Case:
    """Among ordinary weights they are too small for a flush to show."""
    part = case.cut(rows=slice(4), tokens=slice(2), k=slice(32))
    assert part.w is not None
    return replace(part, w=as_bytes(F16.blocks(part.w).view("<u2") & 0x83FF))


def probes_of(case: Case) -> list[Probe]:
    if not case.probed:
        return []
    probes = [Probe(case, layout) for layout in LAYOUTS]
    for tokens, rows in SHAPES if case.op.section == "matmul" else ():
        if tokens <= case.tokens and rows <= case.rows:
            # The last ones, so that each also changes its place in the batch.
            window = slice(case.tokens - tokens, None), slice(case.rows - rows, None)
            probes.append(Probe(case.cut(tokens=window[0], rows=window[1]), window=window))
    if case.op.section == "matmul":
        # Other values at the same addresses, one call after another, show a cache that is keyed by a pointer.
        for window in ((slice(1), slice(1)), (slice(1, 2), slice(1, 2))):
            probes.append(Probe(case.cut(tokens=window[0], rows=window[1]), window=window))
    if case.op.section == "matmul" and case.op.format is F16 and case.bias is None:
        probes.append(Probe(_with_subnormal_weights(case), window=None))
    return probes


def probes_for(subject: Subject, probes: list[Probe]) -> list[Probe]:
    """A kernel that makes one dot product a call cannot tell a part from the whole."""
    sees_shape = subject.roles & {"rows", "tokens", "row_end"}
    return [it for it in probes if sees_shape or it.layout != GUARDED or not it.window or it.case.out_shape == (1, 1)]
