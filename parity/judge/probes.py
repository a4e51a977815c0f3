"""Runs a case again in parts and in other places in memory, where no value may change."""

from collections.abc import Mapping
from dataclasses import dataclass

from parity.ops.base import GUARDED, Case, CaseMaker, Layout
from parity.subjects.kernel import Kernel
from parity.subjects.refusals import size_refusal

LAYOUTS = (Layout("start", splits=2), Layout("odd", padded=True, splits=3), Layout("roomy", splits=7))


@dataclass(frozen=True)
class Probe:
    case: Case
    layout: Layout = GUARDED
    part: Mapping[str, slice] | None = None  # of the whole case; None for other values, which only the bound judges


def probes_of(case: Case) -> list[Probe]:
    if case.row_numbers is not None and not case.fixed and case.tokens > 1:  # a model is also decoded
        return [Probe(case.take(tokens=slice(1)), part={"tokens": slice(1)})]
    if not case.probed:
        return []
    own = (
        Probe(probe) if isinstance(probe, Case) else Probe(case.take(**probe), part=probe)
        for probe in CaseMaker.of(case.op).probes(case)
    )
    return [*(Probe(case, layout, {}) for layout in LAYOUTS), *own]


def probes_for(kernel: Kernel, probes: list[Probe]) -> list[Probe]:
    """A kernel that computes one line a call cannot tell a part from the whole."""
    fitting = (probe for probe in probes if not size_refusal(kernel, probe.case))
    return [probe for probe in fitting if kernel.axes or not probe.part or probe.case.out_shape == (1, 1)]
