"""Runs a kernel's generated cases. A large output must be a copy of the kernel's own answer on its pool; the judge
holds that answer to the bound and the reference, and any copy that is unlike it to the bound."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from threading import Lock

from parity.generated.plan import Draw, Pools
from parity.native.process import OutOfAddresses
from parity.ops.base import GUARDED, Case, CaseMaker, Fault, Outcome, Pool
from parity.ops.base.pool import Folded
from parity.subjects.subject import Subject

# Such a case may take half of the memory, so it cannot lie beside the buffers of the one before.
HUGE_ELEMENTS = 1 << 31
_ONE_LARGE_CASE_AT_A_TIME = Lock()


@dataclass
class GeneratedRuns:
    """What one kernel gave on its generated cases, before any of it is judged."""

    answers: dict[Case, tuple[Draw | None, Outcome]] = field(default_factory=dict)  # on pools and sweeps
    unlike: list[tuple[Draw, Pool, Folded]] = field(default_factory=list)  # outputs that are no copy of an answer
    fault: tuple[Draw, Pool, Fault] | None = None
    count: int = 0
    largest: Counter[str] = field(default_factory=Counter)

    def count_run(self, case: Case) -> None:
        self.count += 1
        sizes = {axis: case.sizes[axis] for axis in CaseMaker.of(case.op).largest} | {
            "outputs": math.prod(case.out_shape)
        }
        self.largest |= Counter(sizes)


def run_generated(subject: Subject, pools: Pools, draws: Sequence[Draw], goes_on: Callable[[], bool]) -> GeneratedRuns:
    """Runs sweeps, draws and near repeats up to the first fault. `goes_on` is asked before each draw."""
    runs = GeneratedRuns()

    def answer(case: Case, draw: Draw | None) -> Outcome:
        if case not in runs.answers:
            runs.answers[case] = draw, subject.run(case)
            runs.count_run(case)
        return runs.answers[case][1]

    def run_all(draws: Iterable[Draw]) -> bool:
        """Runs each draw on its small case and then on its large one. Returns False at a fault."""
        for draw in takewhile(lambda _: goes_on(), draws):
            if (pool := pools.pool(draw)) is None or not subject.takes(pool.small):
                continue
            small_sizes = {axis: pool.small.sizes[axis] for axis in draw.sizes}
            turn = draw.turn if CaseMaker.of(pools.op).has_own_pools else 0
            on_pool = answer(pool.small, replace(draw, sizes=small_sizes, layout=GUARDED, turn=turn, is_large=False))
            if on_pool.fault:
                return False
            if draw.is_large and math.prod(draw.sizes.values()) >= HUGE_ELEMENTS:
                subject.release()
            try:
                outcome = subject.run(pool.case, draw.layout)
            except OutOfAddresses:  # it is not counted, so the report's largest sizes show what did run
                subject.release()
                continue
            if draw.layout.lead and outcome.fault and outcome.fault.is_runaway:  # it may only be slow, or copy a buffer
                continue
            runs.count_run(pool.case)
            if outcome.fault:
                runs.fault = draw, pool, outcome.fault
                return False
            assert outcome.output is not None
            runs.unlike += ((draw, pool, folded) for folded in pool.unlike(outcome.output, on_pool.output))
        return True

    def near_repeats() -> list[Case]:
        """The two nearly equal calls of the first pool that has run, and whose rows are long enough for them."""
        for case, (draw, _) in runs.answers.items():
            if draw and (repeats := pools.near_repeats(case, subject.kernel.x)):
                return repeats
        return []

    if any(answer(case, None).fault for case in pools.sweeps(subject.kernel)):
        return runs
    if not run_all(draw for draw in draws if not draw.is_large):
        return runs
    if any(answer(case, None).fault for case in near_repeats() if subject.takes(case)):
        return runs
    if large := [draw for draw in draws if draw.is_large]:
        with _ONE_LARGE_CASE_AT_A_TIME:
            run_all(large)
            subject.release()
    return runs
