"""Finds at which sizes, and with which features of its call, a generated case starts to fail."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.arrays import POISON, Array
from parity.generated.judge import judge_copies
from parity.generated.plan import Draw, Pools, Signature
from parity.generated.sizes import LADDER, step_of
from parity.judge.case_judge import CaseJudge
from parity.ops.base import Bound, Diagnosis, Finding, Inconclusive, Outcome, Pool, Sizes, size_words
from parity.reference.oracle import Oracle
from parity.subjects.subject import Subject
from parity.words import listed

MOST_WRITTEN_OUT = 1 << 22  # a case of less work goes on to the other experiments
MOST_MAPPED = 1 << 24
SCANNED = 40  # so many of the least sizes are all tried
RETRIES = 20
OWN_POOLS, OWN_POOLS_WORK = 32, 1 << 25
PLAINER: dict[str, Any] = {"poison": POISON, "order": "forwards", "splits": 1, "padded": False, "position": "roomy"}


@dataclass(frozen=True)
class Located:
    finding: Finding
    sizes: dict[str, str] = field(default_factory=dict)  # by axis, where it starts; none if at the least size
    features: str = ""  # of the call, without which it passes
    diagnosis: Diagnosis | None = None  # where locating it shows the cause, or nothing more can be tried


class Locator:
    def __init__(self, subject: Subject, pools: Pools, oracle: Oracle, draw: Draw) -> None:
        self.subject, self.pools, self.oracle, self.draw = subject, pools, oracle, draw
        self._unit = pools.op.k_unit(subject.kernel.x)
        self._primed = False  # each call follows one with other values at the same addresses
        self._last: tuple[Pool, Finding, Array | None] | None = None  # the latest failure, and its whole output
        self._declined: list[Sizes] = []  # a backend is neither right nor wrong at these

    def fails(self, draw: Draw) -> bool:
        if (pool := self.pools.pool(draw)) is None or not self.subject.takes(pool.small):
            return False
        try:
            if self._primed and (earlier := self.pools.pool(replace(draw, turn=draw.turn + 1))):
                self.subject.run(earlier.case, draw.layout)
            outcome, kernel = self.subject.run(pool.case, draw.layout), self.subject.kernel
        except Inconclusive:
            self._declined.append(draw.sizes)
            return False
        found: Finding | None = None
        if fault := outcome.fault:
            found = Finding(fault.verdict, pool.case, draw.layout, fault=fault, cause=fault.cause, detail=fault.what)
        elif outcome.output is not None:
            found = next(
                filter(None, (judge_copies(pool, it, kernel, self.oracle) for it in pool.unlike(outcome.output))), None
            )
        if found:
            is_kept = outcome.output is not None and outcome.output.size <= MOST_MAPPED
            self._last = pool, found, np.array(outcome.output) if is_kept else None
        return bool(found)

    def _failing_turn(self, draw: Draw) -> Draw | None:
        """A size is called right only if it is so with each line of the pool in each place, or with many pools."""
        op = self.pools.op
        if op.has_own_pools:
            turns = min(OWN_POOLS, 1 + OWN_POOLS_WORK // op.work(draw.sizes))
        else:
            turns = max(op.pool_lines.values()) if math.prod(draw.sizes.values()) <= MOST_WRITTEN_OUT else 1
        return next(filter(self.fails, (replace(draw, turn=draw.turn + turn) for turn in range(turns))), None)

    def _keep_if_fails(self, draw: Draw) -> bool:
        if fails := self.fails(draw):
            self.draw = draw
        return fails

    def _restart(self) -> None:
        with suppress(Inconclusive):
            self.subject.restart()

    def _simplify(self) -> None:
        for feature, plain in PLAINER.items():
            if getattr(self.draw.layout, feature) != plain:
                self._keep_if_fails(replace(self.draw, layout=replace(self.draw.layout, **{feature: plain})))
        for role in self.draw.optional:
            self._keep_if_fails(replace(self.draw, optional=tuple(it for it in self.draw.optional if it != role)))

    def _step(self, axis: str) -> int:
        return step_of(axis, self._unit)

    def _resized(self, draw: Draw, axis: str, size: int) -> Draw | None:
        """None if that size does not go with the others."""
        sizes = dict(self.subject.kernel.fitted(draw.sizes | {axis: size}))
        return replace(draw, sizes=sizes) if sizes[axis] == size and self.pools.op.fitted(sizes) == sizes else None

    def _beside(self, axis: str, sizes: Iterable[int]) -> Iterator[Draw]:
        return filter(None, (self._resized(self.draw, axis, size) for size in sizes))

    def _tried(self, axis: str, sizes: Iterable[int]) -> Iterator[tuple[int, bool]]:
        """Each size that runs, and whether it passes."""
        for draw in self._beside(axis, sizes):
            passes = not self._failing_turn(draw)
            if draw.sizes not in self._declined:
                yield draw.sizes[axis], passes

    def _lower(self, axis: str) -> None:
        """Faults follow remainders as well as thresholds, so this goes up from below, and bisects only at the end."""
        step, start = self._step(axis), self.draw
        count = start.sizes[axis] // step
        powers = [1 << bit for bit in range(count.bit_length())]
        counts = {*range(1, SCANNED), *LADDER, *powers, *(it + 1 for it in powers), *(count % it for it in powers)}
        passing = 0
        for size in sorted(it * step for it in counts if 0 < it < count):
            if (draw := self._resized(start, axis, size)) and self._keep_if_fails(draw):
                break
            passing = size
        is_by_chance = self.pools.op.has_own_pools  # a size that passed may have had kinder values
        passing *= not is_by_chance
        while (failing := self.draw.sizes[axis]) - passing > step:
            middle = (passing + failing) // 2 // step * step
            draw = self._resized(self.draw, axis, middle)
            if draw and is_by_chance:
                draw = self._failing_turn(draw)
            if not (draw and self._keep_if_fails(draw)):
                passing = middle

    def _fact(self, axis: str) -> str | None:
        size, step = self.draw.sizes[axis], self._step(axis)
        most = dict(Signature.of(self.subject).limits).get(axis, math.inf)
        larger = [it for it in (size + step, size + 2 * step, size + 3 * step, 2 * size + step, 4 * size) if it <= most]
        right = next((it for it, passes in self._tried(axis, larger) if passes), None)
        smaller, passes = next(self._tried(axis, range(size - step, 0, -step)[:SCANNED]), (None, True))
        if not passes:
            return None
        below = [smaller] if smaller else []
        if right is None:
            return f"right up to {size_words(axis, below[0])}, wrong from {size:,}" if below else None
        if any(axis == it.points_into for it in self.pools.op.operands):  # a table of another size gets other indices
            return None
        other_values = (replace(self.draw, turn=self.draw.turn + turn) for turn in range(1, 4))
        if self.pools.op.has_own_pools and not all(map(self.fails, other_values)):  # then `right` may be luck
            return f"wrong at {size_words(axis, size)}, right at {below[0]:,}" if below else None
        sides = [*below, right]
        return f"wrong at {size_words(axis, size)}, right at {listed(f'{it:,}' for it in sides)}"

    def _features(self) -> list[str]:
        draw, layout, found = self.draw, self.draw.layout, []
        if draw.optional:
            found.append(f"with {listed(draw.optional)}")
        if layout.splits > 1:
            order = " that run from last to first" * (layout.order == "backwards")
            found.append(f"when it is split, here into {layout.splits} parts{order}")
        if layout.padded:
            found.append("with gaps between rows")
        if (
            layout.position == "roomy"
            and self.subject.in_worker
            and not self.fails(replace(draw, layout=replace(layout, position="odd")))
        ):
            found.append("when its buffers are aligned")
        return found

    def _search(self) -> tuple[dict[str, str], str]:
        self._simplify()
        for _ in range(2):  # one axis may have hidden a smaller size of another
            for axis in sorted(self.draw.sizes, key=self.draw.sizes.__getitem__, reverse=True):
                self._lower(axis)
        sizes = {axis: fact for axis in self.draw.sizes if (fact := self._fact(axis))}
        return sizes, listed(found) if (found := self._features()) else ""

    def _whole_finding(self) -> Finding:
        """Of the latest failure, with its outputs where they lie in the large case."""
        assert self._last
        pool, found, output = self._last
        kernel = self.subject.kernel
        if found.fault or output is None:
            return replace(found, case=pool.case, layout=self.draw.layout, output=None, bad=None)
        if pool.case.work <= MOST_WRITTEN_OUT and max(pool.case.sizes.values()) * pool.case.k <= MOST_WRITTEN_OUT:
            return CaseJudge(pool.case.written_out, self.oracle).finding(kernel, Outcome(output), self.draw.layout)
        # Poison is wrong everywhere, which makes the judge give all that is right.
        poison = np.full(pool.small.out_shape, np.frombuffer(bytes([POISON]) * output.itemsize, output.dtype))
        sound = CaseJudge(pool.small, self.oracle).soundness(poison, kernel.x)
        if sound.ideal is None:
            return replace(found, case=pool.case, output=None, bad=None)
        ideal, bound = pool.expand(sound.ideal), sound.bound
        bad = (
            Bound(*map(pool.expand, (bound.exact, bound.allowed, bound.applies))).outside(output)
            if bound
            else output != ideal
        )
        return replace(found, case=pool.case, layout=self.draw.layout, output=output, bad=bad, ideal=ideal)

    def _unsteady(self, first: Finding) -> Located:
        """It did not fail each time."""
        draw, where = self.draw, ", ".join(size_words(*it) for it in self.draw.sizes.items())
        self._restart()
        failures = sum(self.fails(draw) for _ in range(RETRIES))
        finding = self._whole_finding() if self._last else first
        if draw.layout.order == "together":
            in_turn = replace(draw, layout=replace(draw.layout, order="forwards"))
            if not any(self.fails(in_turn) for _ in range(RETRIES)):
                detail = f"fails when {draw.layout.splits} parts run at once, and never when they run in turn ({where})"
                return Located(finding, diagnosis=Diagnosis("race", detail))
        if failures:
            detail = f"is not repeatable: {failures} of {RETRIES} runs of one call fail ({where})"
            return Located(finding, diagnosis=Diagnosis("not-repeatable", detail))
        detail = f"is right as the first call in a new process, and was wrong after other calls ({where})"
        return Located(finding, diagnosis=Diagnosis("stateful", detail))

    def locate(self, first: Finding) -> Located:
        if first.fault and first.fault.is_runaway:  # each try would cost the whole limit
            where = ", ".join(size_words(*it) for it in self.draw.sizes.items())
            return Located(first, diagnosis=Diagnosis(first.fault.cause, f"{first.detail} ({where})"))
        self._restart()
        is_steady = all(self.fails(self.draw) for _ in range(3))
        if not is_steady and not self._last and self.draw.layout.order != "together":
            self._restart()
            self._primed = True
            is_steady = self._primed = self.fails(self.draw)
        if not is_steady:
            return self._unsteady(first)
        if self.draw.layout.order == "together" and not self._keep_if_fails(
            replace(self.draw, layout=replace(self.draw.layout, order="forwards"))
        ):
            return self._unsteady(first)
        start, facts = self.draw, ({}, "") if self._primed else self._search()
        if not self._primed and not all(self.fails(self.draw) for _ in range(3)):
            self.draw = start
            return self._unsteady(first)
        finding = self._whole_finding()
        if self._primed:
            detail = f"is wrong after a call with other values at the same addresses ({finding.case.size_text})"
            return Located(finding, diagnosis=Diagnosis("stateful", detail))
        return Located(finding, *facts)
