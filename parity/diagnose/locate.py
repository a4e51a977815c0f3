"""Finds at which sizes, and with which features of its call, a generated case starts to fail."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from parity.arrays import POISON
from parity.diagnose.offsets import diagnose_offset
from parity.diagnose.redraws import Redraws
from parity.generated.plan import Draw, Signature
from parity.generated.sizes import step_of
from parity.ops.base import CaseMaker, Diagnosis, Finding, Number, case_text, setting_words, size_text, size_words
from parity.shrink import ALL_TRIED_BELOW, Sizes, smallest_failing
from parity.subjects.kernel import form_of
from parity.words import listed

VALUES_TO_CONFIRM = 4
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
    features: tuple[str, ...] = ()  # each change to the call with which it was right
    start: str = ""  # the failing call from which `sizes` and `features` were found, by one change each
    diagnosis: Diagnosis | None = None  # where locating it shows the cause, or nothing more can be tried


def _with_layout(draw: Draw, **changes: Any) -> Draw:
    return replace(draw, layout=replace(draw.layout, **changes))


def _with_setting(draw: Draw, name: str, value: Number) -> Draw:
    return replace(draw, given=tuple((dict(draw.given) | {name: value}).items()))


def _chosen_settings(runs: Redraws, draw: Draw) -> dict[str, Number]:
    """The draw's settings that the kernel takes as arguments, and that are not at their defaults."""
    settings, told = runs.op.settings, runs.subject.kernel.told
    passed = ((name, value) for name, value in draw.given if name in told and not settings[name].is_hint)
    return {name: value for name, value in passed if value != settings[name].default}


def _sizes_text(draw: Draw) -> str:
    return ", ".join(size_words(axis, size) for axis, size in draw.sizes.items())


def _step(runs: Redraws, axis: str) -> int:
    return step_of(axis, CaseMaker.of(runs.op).k_unit(runs.subject.kernel.x))


def _always_fails(runs: Redraws, draw: Draw) -> bool:
    return all(runs.fails(draw) for _ in range(RUNS_TO_CONFIRM))


def _failing(runs: Redraws, draw: Draw) -> Draw | None:
    """The draw, or one like it with other values, that fails."""
    return next(filter(runs.fails, [draw, *runs.with_other_values(draw)[:VALUES_TO_CONFIRM]]), None)


def _without(draw: Draw, dropped: str) -> Draw:
    return replace(draw, optional=tuple(role for role in draw.optional if role != dropped))


def _plainest(runs: Redraws, draw: Draw) -> Draw:
    """The failing draw without each feature of its layout, and each optional operand, that the failure can spare."""
    for feature, plain in PLAIN_LAYOUT.items():
        plainer = _with_layout(draw, **{feature: plain})
        if plainer != draw and runs.fails(plainer):
            draw = plainer
    for role in draw.optional:
        draw = _failing(runs, _without(draw, role)) or draw
    if draw.hard and runs.fails(plainer := replace(draw, hard=None)):
        draw = plainer
    for name in _chosen_settings(runs, draw):
        draw = _failing(runs, _with_setting(draw, name, runs.op.settings[name].default)) or draw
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
            resized = replace(draw, sizes=fitted)
            passes = runs.always_passes(resized)
            if runs.can_run(resized) and fitted not in runs.declined:
                yield size, passes


def _exceeded(runs: Redraws, draw: Draw, axis: str, right_below: int) -> str | None:
    """The setting or other axis with which the largest right size moves, so that it is no boundary in itself."""
    size, step = draw.sizes[axis], _step(runs, axis)
    below = replace(draw, sizes=draw.sizes | {axis: right_below})
    for name, value in _chosen_settings(runs, draw).items():
        if isinstance(value, int) and value <= right_below and runs.always_passes(_with_setting(draw, name, size)):
            lowered = _with_setting(below, name, value // (2 * step) * step)
            if value == right_below or any(map(runs.fails, runs.with_other_values(lowered))):
                return name
    for other, length in draw.sizes.items():
        sizes = draw.sizes | {other: size}
        go_together = runs.subject.kernel.fitted(sizes) == sizes == CaseMaker.of(runs.op).fitted(sizes)
        if length == right_below and go_together and runs.always_passes(replace(draw, sizes=sizes)):
            doubled = dict(runs.subject.kernel.fitted(sizes | {axis: 2 * size}))
            if doubled[other] == size and _failing(runs, replace(draw, sizes=doubled)):
                return other
    return None


def _fails_reliably(runs: Redraws, draw: Draw) -> bool:
    """Whether the draw's sizes fail with most values, or with those that aim at the last line. A fault that only grows
    with a size, as rounding does, passes and fails by chance around the smallest failing one."""
    if not CaseMaker.of(runs.op).has_own_pools:  # every size has the same values
        return True
    turns = range(draw.turn + 1, draw.turn + 1 + VALUES_TO_CONFIRM)
    return any(
        sum(runs.fails(replace(variant, turn=turn)) for turn in turns) >= VALUES_TO_CONFIRM - 1
        for variant in (draw, *runs.aimed(draw))
    )


def _where_it_starts(runs: Redraws, draw: Draw, axis: str) -> str | None:
    """Says which sizes beside the smallest failing one are right. None if this axis does not decide the failure."""
    size, step = draw.sizes[axis], _step(runs, axis)
    limit = dict(Signature.of(runs.subject).limits).get(axis, math.inf)
    nearby = (size + step, size + 2 * step, size + 3 * step, 2 * size + step, 4 * size)
    larger = _try_sizes(runs, draw, axis, (other for other in nearby if other <= limit))
    right_above = next((other for other, passes in larger if passes), None)
    smaller = _try_sizes(runs, draw, axis, range(size - step, 0, -step)[:ALL_TRIED_BELOW])
    right_below, passes = next(smaller, (None, True))
    if not passes or not _fails_reliably(runs, draw):
        return None
    if right_below and (other := _exceeded(runs, draw, axis, right_below)):
        name, other = ("K" if word == "k" else word for word in (axis, other))
        return f"wrong with {name} > {other}, right with {name} = {other}"
    if right_above is None:
        return f"right up to {size_words(axis, right_below)}, wrong from {size:,}" if right_below else None
    if any(axis == operand.points_into for operand in runs.op.operands):  # a table of another size gets other indices
        return None
    right = [f"{other:,}" for other in (right_below, right_above) if other]
    return f"wrong at {size_words(axis, size)}, right at {listed(right)}" if right else None


def _right_settings(runs: Redraws, draw: Draw) -> Iterator[str]:
    """Names each setting with whose default the draw is right, and each mode in whose other values it is."""
    given, kernel = dict(draw.given), runs.subject.kernel
    for name, setting in runs.op.settings.items():
        if name not in kernel.told or setting.is_hint:
            continue
        is_mode = bool(setting.names) or setting.is_flag
        others = {setting.default, *(setting.tried if is_mode else ())} - {given.get(name, setting.default)}
        variants = {other: _with_setting(draw, name, other) for other in sorted(others)}
        variants = {other: variant for other, variant in variants.items() if runs.can_run(variant)}
        if variants and all(map(runs.always_passes, variants.values())):
            values = listed((setting_words(runs.op, name, other) for other in variants), "or")
            form = form_of(kernel, name)
            yield f"right when its {form} is made for {values}" if form else f"right with {values}"


def _right_features(runs: Redraws, draw: Draw) -> Iterator[str]:
    """Names each single change with which a failing draw is right. Another change may do as well, so these are what
    was seen, and no claim that the failure needs a feature."""
    layout = draw.layout
    changes = {f"right without {role}": _without(draw, role) for role in draw.optional}
    if draw.hard and not draw.hard.aims_at_end:
        changes[f"wrong {draw.hard.words}, right on ordinary values"] = replace(draw, hard=None)
    if layout.splits > 1:
        order = " that run from last to first" if layout.order == "backwards" else ""
        changes[f"wrong in {layout.splits} parts{order}, right in one"] = _with_layout(draw, splits=1)
    if layout.padded:
        changes["wrong with gaps between rows, right without"] = _with_layout(draw, padded=False)
    if layout.position == "roomy" and runs.subject.in_worker:
        changes["wrong when its buffers are aligned, right when they are not"] = _with_layout(draw, position="odd")
    yield from (words for words, changed in changes.items() if runs.always_passes(changed))
    yield from _right_settings(runs, draw)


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
    if draw.layout.lead:
        if not runs.fails(without := _with_layout(draw, lead=None)):
            return Located(first, diagnosis=diagnose_offset(runs, draw))
        draw = without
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
    plainest = _plainest(runs, draw)
    smallest = _smallest(runs, next(filter(runs.fails, runs.aimed(plainest)), plainest))
    starts = {axis: text for axis in smallest.sizes if (text := _where_it_starts(runs, smallest, axis))}
    features = tuple(_right_features(runs, smallest))
    if not _always_fails(runs, smallest):
        return _unsteady(runs, draw, first)
    finding = runs.latest_finding()
    return Located(finding, starts, features, case_text(finding.case))
