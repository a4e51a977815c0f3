"""The generated cases at the edge of what models do: rare values, counts past 16 bits, and offsets past 31 bits."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.generated.plan import Draw, pinned_axes
from parity.generated.sizes import Sizes, step_of
from parity.inputs.noise import Noise
from parity.ops.base import ROOMY, CaseMaker, Extremes, Lead
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.narrow import Narrowed
from parity.subjects.subject import Subject

DRAWS_FOR_A_HARD_INPUT = 24
PAST_16_BITS = (1 << 16) + 67
# An axis whose usual sizes end here or sooner counts heads or experts, for which kernels may well have fixed arrays.
LONGEST_SHORT_AXIS = 1024
MAX_COST_PAST_16_BITS = 1 << 31
# A kernel reads all of a long buffer, so that only just passes 2^31 bytes. Of a table it reads a few lines.
LONG_BUFFER_BYTES, LONG_TABLE_BYTES, LONG_TABLE_ELEMENTS = 1 << 31, 1 << 32, 1 << 31
MAX_LEADING_LINES = 1 << 17
MAX_WORK_WITH_A_LEAD = 10 << 30


def _hard_draws(kernel: Kernel, draws: Sequence[Draw], seed: int) -> Iterator[Draw]:
    """Some of the cheaper draws again, with each of the op's hard inputs."""
    if isinstance(kernel.op, Narrowed):  # its types may not hold such values
        return
    for hard in Extremes.of(kernel.op).hard_inputs():
        suited = [draw for draw in draws if not draw.is_large and hard.suits(draw.sizes)]
        cheaper = suited[: max(len(suited) // 2, DRAWS_FOR_A_HARD_INPUT)]
        for draw in random.Random(seed).sample(cheaper, min(len(cheaper), DRAWS_FOR_A_HARD_INPUT)):
            yield replace(draw, hard=hard)


def _least_sizes(kernel: Kernel) -> Sizes:
    case_maker = CaseMaker.of(kernel.op)
    return dict(kernel.fitted({axis: step_of(axis, case_maker.k_unit(kernel.x)) for axis in case_maker.largest}))


def _is_free(kernel: Kernel, axis: str) -> bool:
    """Whether one call covers the axis, at any length."""
    return axis not in kernel.steps and axis not in dict(kernel.ties)


def _suits(kernel: Kernel, sizes: Sizes) -> bool:
    is_allowed = all(sizes.get(axis, 0) <= most for axis, most in kernel.limits)
    return is_allowed and CaseMaker.of(kernel.op).fitted(sizes) == sizes


def _plain_draw(kernel: Kernel, sizes: Sizes) -> Draw:
    return Draw(sizes, kernel.built_in, pinned=pinned_axes(kernel.op, kernel.ties), is_large=True)


def _past_16_bits(kernel: Kernel) -> Iterator[Draw]:
    """Each long axis with more lines than 16 bits can count, unless its usual sizes have as many."""
    case_maker = CaseMaker.of(kernel.op)
    for axis, most in case_maker.largest.items():
        if axis != "k" and LONGEST_SHORT_AXIS < most < PAST_16_BITS and _is_free(kernel, axis):
            sizes = dict(kernel.fitted(_least_sizes(kernel) | {axis: PAST_16_BITS}))
            if _suits(kernel, sizes) and kernel.op.work(sizes) * case_maker.cost <= MAX_COST_PAST_16_BITS:
                yield _plain_draw(kernel, sizes)


def line_size(kernel: Kernel, role: str, axis: str, sizes: Sizes) -> tuple[int, int]:
    """The elements and the bytes in one line of a buffer's axis."""
    storage = kernel.buffers.storages[role]
    if kernel.op.pieces and not set(storage.axes) <= sizes.keys():  # a state has axes that follow from the others
        sizes = CaseMaker.of(kernel.op).random(Noise("sizes"), sizes).sizes
    elements = math.prod(sizes.get(other, 1) for other in storage.axes if other != axis)
    return elements, storage.format.row_bytes(elements)


def _lines_needed(kernel: Kernel, lead: Lead, role: str, sizes: Sizes) -> int:
    elements, size = line_size(kernel, role, lead.axis, sizes)
    if lead.is_vast:
        return max(LONG_TABLE_BYTES // size, LONG_TABLE_ELEMENTS // elements) + 1
    return LONG_BUFFER_BYTES // size + 1


def _sizes_for(kernel: Kernel, lead: Lead, role: str) -> Sizes | None:
    """The least sizes at which one buffer's lines are so long that not too many of them are needed."""
    largest, storage = CaseMaker.of(kernel.op).largest, kernel.buffers.storages[role]
    most_lines = largest[lead.axis] if lead.is_vast else MAX_LEADING_LINES
    sizes = dict(kernel.fitted(_least_sizes(kernel) | {lead.axis: 2}))
    for axis in reversed(storage.axes[storage.axes.index(lead.axis) + 1 :]):
        while axis in largest and _lines_needed(kernel, lead, role, sizes) > most_lines + 1:
            doubled = dict(kernel.fitted(sizes | {axis: 2 * sizes[axis]}))
            if not sizes[axis] < doubled[axis] <= largest[axis] or not _suits(kernel, doubled):
                break
            sizes = doubled
    return sizes if _lines_needed(kernel, lead, role, sizes) <= most_lines + 1 and _suits(kernel, sizes) else None


def _past_31_bits(kernel: Kernel) -> Iterator[Draw]:
    """For each buffer that can be so long, a small case that starts over 2^31 bytes into it."""
    limited = {axis for axis, _ in kernel.limits} | {role for role, _ in kernel.call.narrow_integers}
    reached: set[str] = set()
    for lead in Extremes.of(kernel.op).leads(kernel.roles):
        if lead.axis in limited or not (lead.indices or _is_free(kernel, lead.axis)) or lead.axis in dict(kernel.fixed):
            continue
        roles = [role for role in lead.buffers if role in kernel.buffers.roles]
        for role in roles:
            if role in reached or not (sizes := _sizes_for(kernel, lead, role)):
                continue
            lines = _lines_needed(kernel, lead, role, sizes)
            if lead.indices or kernel.op.work(sizes | {lead.axis: lines}) <= MAX_WORK_WITH_A_LEAD:
                reached.update(other for other in roles if _lines_needed(kernel, lead, other, sizes) <= lines)
                yield replace(_plain_draw(kernel, sizes), layout=replace(ROOMY, lead=replace(lead, lines=lines)))


def extreme_draws(subject: Subject, draws: Sequence[Draw], seed: int) -> list[Draw]:
    """The calls that follow a kernel's usual `draws`. Only a C function gets the long ones, and only one that runs
    natively the longest."""
    found = list(_hard_draws(subject.kernel, draws, seed))
    if isinstance(subject, NativeSubject):
        found += _past_16_bits(subject.kernel)
        if subject.ran == "native":
            found += _past_31_bits(subject.kernel)
    return found
