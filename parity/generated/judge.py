"""Hands what generated cases gave to the judge."""

from collections.abc import Callable, Mapping

from parity.arrays import Array, differing
from parity.generated.plan import Draw
from parity.generated.run import GeneratedRuns
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops.base import Bound, Case, Finding, Outcome, Pool
from parity.ops.base.pool import Folded
from parity.reference.oracle import Oracle
from parity.subjects.kernel import Kernel


def judge_copies(pool: Pool, folded: Folded, kernel: Kernel, oracle: Oracle) -> Finding | None:
    """Judges part of a large output against the pool's lines that it copies. None if it is sound."""
    judge = CaseJudge(pool.small.take(**folded.lines), oracle)
    findings = (judge.finding(kernel, Outcome(output)) for output in folded.outputs)
    return next((finding for finding in findings if finding.convicts), None)


def _copies_are_within(bound: Bound | None, pool: Pool, folded: Folded) -> bool:
    """Whether the copies lie within the pool's bound. It spares a kernel whose float order depends on the batch the
    full judge."""
    if bound is None:
        return False
    part = Bound(*(pool.small.part_of(array, **folded.lines) for array in (bound.exact, bound.allowed, bound.applies)))
    return not any(part.outside(output).any() for output in folded.outputs)


def _copies_equal(pool: Pool, folded: Folded, answer: Array) -> bool:
    """Whether the copies have the bits of `answer`, apart from bytes that llama.cpp leaves unset."""
    part, own = pool.small.take(**folded.lines), pool.small.part_of(answer, **folded.lines)
    return not any(differing(part.canonical(output), part.canonical(own)).any() for output in folded.outputs)


def add_generated(
    all_runs: Mapping[Tally, GeneratedRuns], oracle: Oracle, judge_of: Callable[[Case], CaseJudge]
) -> dict[Tally, Draw]:
    """Adds each kernel's generated runs to its tally. Returns the draw on which each convicted kernel first failed."""
    failed: dict[Tally, Draw] = {}
    bounds: dict[tuple[Tally, Case], Bound | None] = {}
    # Pool by pool, so that all builds share each bound and few are held at once.
    for case in dict.fromkeys(case for runs in all_runs.values() for case in runs.answers):
        judge = judge_of(case)
        for tally, runs in all_runs.items():
            if case in runs.answers and not tally.is_over:
                draw, outcome = runs.answers[case]
                tally.add(judge, outcome)
                if draw and tally.is_over:
                    failed[tally] = draw
                elif outcome.output is not None and any(pool.small is case for _, pool, _ in runs.unlike):
                    bounds[tally, case] = judge.soundness(outcome.output, tally.subject.kernel.x).bound
    for tally, runs in all_runs.items():
        tally.generated, tally.largest = runs.count, dict(runs.largest)
        for draw, pool, folded in runs.unlike:
            if tally.is_over:
                break
            answer, kernel = runs.answers[pool.small][1].output, tally.subject.kernel
            assert answer is not None
            is_sound = _copies_are_within(bounds[tally, pool.small], pool, folded)
            if not is_sound and (finding := judge_copies(pool, folded, kernel, oracle)):
                tally.findings.append(finding)
                failed[tally] = draw
            elif not tally.varies and not _copies_equal(pool, folded, answer):
                tally.add_variation(Finding("rounding", pool.small, output=answer), pool.case, draw.layout)
        if runs.fault and not tally.is_over:
            failed[tally], pool, fault = runs.fault
            tally.findings.append(Finding(fault.verdict, pool.small, fault=fault, cause=fault.cause, detail=fault.what))
    return failed
