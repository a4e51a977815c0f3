"""Runs a kernel on the cases that experiments make, and remembers each run."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parity.arrays import Array, first_place
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops.base import (
    ROOMY,
    Case,
    Diagnostics,
    Finding,
    History,
    Inconclusive,
    InLlama,
    Layout,
    Outcome,
    Sizes,
    require,
)
from parity.reference.oracle import Expected, Oracle
from parity.subjects.invocation import Invocation, NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.subject import Subject

MAX_OUTPUTS = 1 << 16
Prepare = Callable[[Invocation], None]  # changes the buffers just before the call


@dataclass(frozen=True)
class Trial:
    """One run that an experiment asked for."""

    case: Case
    layout: Layout
    prepare: Prepare | None = None
    described: Kernel | None = None  # in place of the manifest's line

    def on(self, subject: Subject) -> Outcome:
        if not (self.prepare or self.described):
            return subject.run(self.case, self.layout)
        if not isinstance(subject, NativeSubject):
            raise Inconclusive
        return NativeSubject(self.described or subject.kernel, subject.library).run(
            self.case, self.layout, self.prepare
        )


def _rows_around_fault(finding: Finding) -> Finding:
    """Cuts a large finding to its first wrong row and the two beside it, which are cheap to run again and again."""
    case, output, bad, ideal = finding.case, finding.output, finding.bad, finding.ideal
    if output is None or bad is None or bad.size <= MAX_OUTPUTS or case.op.out.axes != ("rows", "k"):
        return finding
    first, _ = first_place(bad)
    rows = slice(max(first - 1, 0), first + 2)
    ideal = None if ideal is None else ideal[rows]
    return replace(finding, case=case.take(rows=rows), output=output[rows], bad=bad[rows], ideal=ideal)


class Trials:
    """The kernel under diagnosis, as experiments see it. `log` has every run that they made."""

    def __init__(self, tally: Tally, finding: Finding, oracle: Oracle) -> None:
        self.tally, self.oracle, self.subject, self.kernel = tally, oracle, tally.subject, tally.subject.kernel
        self.finding = finding if InLlama.of(finding.case.op).needs_reference else _rows_around_fault(finding)
        self.case, self.takes = self.finding.case, self.subject.takes
        self.log: list[tuple[Trial, Outcome]] = []
        sees_batch = bool(self.kernel.axes) or not self.subject.in_worker
        facts = tally.findings, tally.lengths, tally.allowed, tally.closest, tally.matches, tally.strict, sees_batch
        self.lab = Diagnostics.of(self.case.op).lab(
            self, self.kernel.x, self.finding, History(*facts, self.kernel.on_device)
        )

    def fitted(self, sizes: Sizes) -> Sizes:
        return self.kernel.fitted(sizes)

    def run(
        self, case: Case, layout: Layout = ROOMY, prepare: Prepare | None = None, described: Kernel | None = None
    ) -> Outcome:
        # A hang costs the whole time limit, and a leak the whole memory limit, so there is no second one.
        require(not any(outcome.fault and outcome.fault.is_runaway for _, outcome in self.log[-1:]))
        # NumPy may have widened what an experiment computed. The kernel would read doubles as garbage, and be blamed.
        if doubles := [role for role, array in case.operands.items() if array.dtype == "float64" and role in self.case]:
            case = case.having(**{role: case[role].astype(self.case[role].dtype) for role in doubles})
        trial = Trial(case, layout, prepare, described)
        self.log.append((trial, trial.on(self.subject)))
        return self.log[-1][1]

    def output(self, case: Case, layout: Layout = ROOMY, prepare: Prepare | None = None) -> Array:
        """The output of a run. Raises Inconclusive if the kernel crashes."""
        output = self.run(case, layout, prepare).output
        if output is None:
            raise Inconclusive
        return output

    def attempt(self, case: Case) -> Array | None:
        """The output of a run, or None if the kernel crashes."""
        return self.run(case).output

    def restart(self) -> None:
        """The next run is the first in a new process."""
        self.subject.restart()

    def judge(self, case: Case, got: Array, described: Kernel | None = None) -> Finding:
        references = self.tally.allowed if case is self.case or case.fixed else ()
        return CaseJudge(case, self.oracle).finding(described or self.kernel, Outcome(got), ROOMY, references)

    def expected(self, case: Case) -> Array | None:
        """The bits of the reference that the kernel is closest to, if it has any for this case."""
        expected = self.oracle.expect(self.tally.closest, case, {}) if self.tally.closest else None
        return expected.values if isinstance(expected, Expected) else None
