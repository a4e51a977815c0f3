"""Finds at which sizes, and with which features of its call, a generated case starts to fail."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from parity.arrays import POISON
from parity.diagnose.redraws import Redraws
from parity.generated.plan import Draw, Signature
from parity.generated.sizes import step_of
from parity.ops.base import CaseMaker, Diagnosis, Finding, size_text, size_words
from parity.shrink import ALL_TRIED_BELOW, Sizes, smallest_failing
from parity.words import listed

RUNS_TO_CONFIRM, RUNS_OF_AN_UNSTEADY_CALL = 3, 20
PLAIN_LAYOUT: dict[str, Any] = {
    "poison": POISON,
    "order": "forwards",
    "splits": 1,
    "padded": False,
    "position": "roomy",
}


@dataclass(frozen=True)
class Located:
    finding: Finding
    sizes: dict[str, str] = field(default_factory=dict)  # by axis, where the fault starts, unless at the least size
    features: str = ""  # of the call, without which it passes
    diagnosis: Diagnosis | None = None  # where locating it shows the cause, or nothing more can be tried


def _with_layout(draw: Draw, **changes: Any) -> Draw:
    return replace(draw, layout=replace(draw.layout, **changes))


def _sizes_text(draw: Draw) -> str:
    return ", ".join(size_words(axis, size) for axis, size in draw.sizes.items())


def _step(runs: Redraws, axis: str) -> int:
    return step_of(axis, CaseMaker.of(runs.op).k_unit(runs.subject.kernel.x))


def _always_fails(runs: Redraws, draw: Draw) -> bool:
    return all(runs.fails(draw) for _ in range(RUNS_TO_CONFIRM))


def _plainest(runs: Redraws, draw: Draw) -> Draw:
    """The failing draw without each feature of its layout, and each optional operand, that the failure can spare."""
    for feature, plain in PLAIN_LAYOUT.items():
        plainer = _with_layout(draw, **{feature: plain})
        if plainer != draw and runs.fails(plainer):
            draw = plainer
    for dropped in draw.optional:
        plainer = replace(draw, optional=tuple(role for role in draw.optional if role != dropped))
        if runs.fails(plainer):
            draw = plainer
    return draw


def _smallest(runs: Redraws, draw: Draw) -> Draw:
    """The failing draw at the smallest sizes that still fail."""
    tried: set[object] = set()

    case_maker = CaseMaker.of(runs.op)

    def fails(sizes: Sizes, with_any_values: bool = False) -> bool:
        nonlocal draw
        key = tuple(sizes.values()), draw.turn, with_any_values
        if key in tried or case_maker.fitted(sizes) != sizes:
            return False
        tried.add(key)
        resized = replace(draw, sizes=sizes)
        failing = next(filter(runs.fails, runs.with_other_values(resized) if with_any_values else [resized]), None)
        draw = failing or draw
        return failing is not None

    largest_first = sorted(draw.sizes, key=draw.sizes.__getitem__, reverse=True)
    smallest_failing(
        draw.sizes,
        {axis: _step(runs, axis) for axis in largest_first},
        fails,
        fit=runs.subject.kernel.fitted,
        # Where each size has values of its own, a size that passed may only have had kinder ones.
        fails_on_retry=partial(fails, with_any_values=True) if case_maker.has_own_pools else None,
    )
    return draw


def _try_sizes(runs: Redraws, draw: Draw, axis: str, sizes: Iterable[int]) -> Iterator[tuple[int, bool]]:
    """Each of these sizes of one axis that the subject can run, and whether it passes."""
    for size in sizes:
        fitted = dict(runs.subject.kernel.fitted(draw.sizes | {axis: size}))
        if fitted[axis] == size and CaseMaker.of(runs.op).fitted(fitted) == fitted:
            passes = not any(map(runs.fails, runs.with_other_values(replace(draw, sizes=fitted))))
            if fitted not in runs.declined:
                yield size, passes


def _where_it_starts(runs: Redraws, draw: Draw, axis: str) -> str | None:
    """Says which sizes beside the smallest failing one are right. None if this axis does not decide the failure."""
    size, step = draw.sizes[axis], _step(runs, axis)
    limit = dict(Signature.of(runs.subject).limits).get(axis, math.inf)
    nearby = (size + step, size + 2 * step, size + 3 * step, 2 * size + step, 4 * size)
    larger = _try_sizes(runs, draw, axis, (other for other in nearby if other <= limit))
    right_above = next((other for other, passes in larger if passes), None)
    smaller = _try_sizes(runs, draw, axis, range(size - step, 0, -step)[:ALL_TRIED_BELOW])
    right_below, passes = next(smaller, (None, True))
    if not passes:
        return None
    if right_above is None:
        return f"right up to {size_words(axis, right_below)}, wrong from {size:,}" if right_below else None
    if any(axis == operand.points_into for operand in runs.op.operands):  # a table of another size gets other indices
        return None
    other_values = (replace(draw, turn=draw.turn + turn) for turn in range(1, 4))
    if CaseMaker.of(runs.op).has_own_pools and not all(map(runs.fails, other_values)):
        right_above = None  # it may have passed by luck
    right = [f"{other:,}" for other in (right_below, right_above) if other]
    return f"wrong at {size_words(axis, size)}, right at {listed(right)}" if right else None


def _needed_features(runs: Redraws, draw: Draw) -> str:
    """Names what the plainest failing draw still has, and so needs in order to fail."""
    layout, features = draw.layout, []
    if draw.optional:
        features.append(f"with {listed(draw.optional)}")
    if layout.splits > 1:
        order = " that run from last to first" if layout.order == "backwards" else ""
        features.append(f"when it is split, here into {layout.splits} parts{order}")
    if layout.padded:
        features.append("with gaps between rows")
    if layout.position == "roomy" and runs.subject.in_worker and not runs.fails(_with_layout(draw, position="odd")):
        features.append("when its buffers are aligned")
    return listed(features) if features else ""


def _unsteady(runs: Redraws, draw: Draw, first: Finding) -> Located:
    """Tells a race from state and from chance, for a draw that does not fail every time."""
    where = _sizes_text(draw)
    runs.restart()
    failures = sum(runs.fails(draw) for _ in range(RUNS_OF_AN_UNSTEADY_CALL))
    finding = runs.latest_finding() if runs.has_failed else first
    if draw.layout.order == "together":
        in_turn = _with_layout(draw, order="forwards")
        if not any(runs.fails(in_turn) for _ in range(RUNS_OF_AN_UNSTEADY_CALL)):
            detail = f"fails when {draw.layout.splits} parts run at once, and never when they run in turn ({where})"
            return Located(finding, diagnosis=Diagnosis("race", detail))
    if failures:
        detail = f"is not repeatable: {failures} of {RUNS_OF_AN_UNSTEADY_CALL} runs of one call fail ({where})"
        return Located(finding, diagnosis=Diagnosis("not-repeatable", detail))
    detail = f"is right as the first call in a new process, and was wrong after other calls ({where})"
    return Located(finding, diagnosis=Diagnosis("stateful", detail))


def locate(runs: Redraws, draw: Draw, first: Finding) -> Located:
    """Runs the draw that gave the finding `first` again, and shrinks it if it fails every time."""
    if first.fault and first.fault.is_runaway:  # each try would cost the whole limit
        return Located(first, diagnosis=Diagnosis(first.fault.cause, f"{first.detail} ({_sizes_text(draw)})"))
    runs.restart()
    if not _always_fails(runs, draw):
        if not runs.has_failed and draw.layout.order != "together":
            runs.restart()
            if runs.fails(draw, after_other_values=True):
                finding = runs.latest_finding()
                detail = f"is wrong after a call with other values at the same addresses ({size_text(finding.case)})"
                return Located(finding, diagnosis=Diagnosis("stateful", detail))
        return _unsteady(runs, draw, first)
    if draw.layout.order == "together":
        in_turn = _with_layout(draw, order="forwards")
        if not runs.fails(in_turn):
            return _unsteady(runs, draw, first)
        draw = in_turn
    smallest = _smallest(runs, _plainest(runs, draw))
    starts = {axis: text for axis in smallest.sizes if (text := _where_it_starts(runs, smallest, axis))}
    features = _needed_features(runs, smallest)
    if not _always_fails(runs, smallest):
        return _unsteady(runs, draw, first)
    return Located(runs.latest_finding(), starts, features)
