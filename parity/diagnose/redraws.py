"""Runs generated calls again, one at a time, and says whether each fails."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.generated.judge import judge_copies
from parity.generated.plan import Draw, Pools
from parity.judge.case_judge import CaseJudge
from parity.ops.base import Bound, CaseMaker, Extremes, Finding, Inconclusive, Layout, Outcome, Pool, Sizes, written_out
from parity.reference.oracle import Oracle
from parity.subjects.subject import Subject

MAX_WORK_FOR_EXPERIMENTS = 1 << 22  # a case of more work is never written out in full
MAX_KEPT_OUTPUTS = 1 << 24
MAX_OTHER_POOLS, WORK_FOR_OTHER_POOLS = 32, 1 << 25


class _Failure(NamedTuple):
    pool: Pool
    layout: Layout
    finding: Finding  # on the pool's small case, unless the kernel crashed
    output: Array | None  # of the large case, unless there is none or it is too large to keep


class Redraws:
    def __init__(self, subject: Subject, pools: Pools, oracle: Oracle) -> None:
        self.subject, self.op, self._pools, self._oracle = subject, pools.op, pools, oracle
        self.declined: list[Sizes] = []  # a backend is neither right nor wrong at these
        self._latest_failure: _Failure | None = None

    def can_run(self, draw: Draw) -> bool:
        """Whether the draw's sizes and settings go together, and the kernel takes them."""
        pool = self._pools.pool(draw)
        return pool is not None and self.subject.takes(pool.small)

    def always_passes(self, draw: Draw) -> bool:
        """Whether the draw runs and is right, with other values too."""
        others = self.with_other_values(draw)
        return self.can_run(draw) and not any(map(self.fails, others)) and draw.sizes not in self.declined

    def aimed(self, draw: Draw) -> list[Draw]:
        """The draw with each of the op's inputs that make the last line of an axis count."""
        aimed = (hard for hard in Extremes.of(self.op).hard_inputs() if hard.aims_at_end)
        return [] if draw.hard else [replace(draw, hard=hard) for hard in aimed]

    def restart(self) -> None:
        """Makes the next call the first in a new process, where the subject has one."""
        with suppress(Inconclusive):
            self.subject.restart()

    def fails(self, draw: Draw, after_other_values: bool = False) -> bool:
        """With `after_other_values`, a call with other values at the same addresses comes first."""
        pool = self._pools.pool(draw)
        if pool is None or not self.subject.takes(pool.small):
            return False
        try:
            if after_other_values and (earlier := self._pools.pool(replace(draw, turn=draw.turn + 1))):
                self.subject.run(earlier.case, draw.layout)
            outcome = self.subject.run(pool.case, draw.layout)
        except Inconclusive:
            self.declined.append(draw.sizes)
            return False
        finding = self._conviction(pool, draw.layout, outcome)
        if finding is None:
            return False
        is_kept = outcome.output is not None and outcome.output.size <= MAX_KEPT_OUTPUTS
        self._latest_failure = _Failure(pool, draw.layout, finding, np.array(outcome.output) if is_kept else None)
        return True

    def _conviction(self, pool: Pool, layout: Layout, outcome: Outcome) -> Finding | None:
        if fault := outcome.fault:
            return Finding(fault.verdict, pool.case, layout, fault=fault, cause=fault.cause, detail=fault.what)
        if outcome.output is not None:
            for folded in pool.unlike(outcome.output):
                if finding := judge_copies(pool, folded, self.subject.kernel, self._oracle):
                    return finding
        return None

    def with_other_values(self, draw: Draw) -> list[Draw]:
        """The draw, and others of its sizes that put each line of the pool in each place, or have other pools."""
        case_maker = CaseMaker.of(self.op)
        if case_maker.has_own_pools:
            turns = min(MAX_OTHER_POOLS, 1 + WORK_FOR_OTHER_POOLS // self.op.work(draw.sizes))
        elif math.prod(draw.sizes.values()) <= MAX_WORK_FOR_EXPERIMENTS:
            turns = max(case_maker.pool_lines.values())
        else:
            turns = 1
        plain = replace(draw, hard=None) if draw.hard and draw.hard.aims_at_end else draw
        return [*self.aimed(plain), *(replace(plain, turn=draw.turn + turn) for turn in range(turns))]

    @property
    def has_failed(self) -> bool:
        return self._latest_failure is not None

    def latest_finding(self) -> Finding:
        """The finding of the latest call that failed, with the outputs where they lie in the large case."""
        assert self._latest_failure
        pool, layout, found, output = self._latest_failure
        case, kernel = pool.case, self.subject.kernel
        if found.fault or output is None:
            return replace(found, case=case, layout=layout, output=None, bad=None)
        if max(case.work, max(case.sizes.values()) * case.k) <= MAX_WORK_FOR_EXPERIMENTS:
            return CaseJudge(written_out(case), self._oracle).finding(kernel, Outcome(output), layout)
        with np.errstate(all="ignore"):
            arithmetic = pool.small.op.arithmetic(pool.small, kernel.x)
            if (value := arithmetic.value) is None:
                return replace(found, case=case, output=None, bad=None)
            ideal, bound = pool.expand(pool.small.canonical(value.astype(output.dtype))), arithmetic.widest_bound
        if bound:
            bad = Bound(*map(pool.expand, (bound.exact, bound.allowed, bound.applies))).outside(output)
        else:
            bad = output != ideal
        return replace(found, case=case, layout=layout, output=output, bad=bad, ideal=ideal)
