"""Finds the offset at which a kernel goes wrong, given that it fails on a case at the end of very long buffers."""

from dataclasses import replace

from parity.diagnose.redraws import Redraws
from parity.generated.extremes import line_size
from parity.generated.plan import Draw
from parity.ops.base import Diagnosis, last_passing, size_words
from parity.words import axis_noun, listed

LIMITS = (1 << 31, 1 << 32)
SPARE_LINES = 8  # more than the case itself has


def diagnose_offset(runs: Redraws, draw: Draw) -> Diagnosis:
    """`draw` fails with its lead, and passes without."""
    lead, kernel = draw.layout.lead, runs.subject.kernel
    assert lead
    noun, roles = axis_noun(lead.axis), [role for role in lead.buffers if role in kernel.buffers.roles]
    line_sizes = {role: line_size(kernel, role, lead.axis, draw.sizes) for role in roles}

    def passes(lines: int) -> bool:
        return not runs.fails(replace(draw, layout=replace(draw.layout, lead=replace(lead, lines=lines))))

    longest = max(size for _, size in line_sizes.values())
    if lead.indices:
        right = last_passing(passes, 0, lead.lines)
    else:  # each run reads gigabytes, so there is only one, just short of the limit
        right = LIMITS[0] // longest - SPARE_LINES
        right = right if passes(right) else 0
    wrong = right + 1 if lead.indices else lead.lines
    crossed = [
        (f"2^{limit.bit_length() - 1} {unit}", role)
        for limit in LIMITS
        for role, sizes in line_sizes.items()
        for unit, size in zip(("elements", "bytes"), sizes, strict=True)
        if right * size <= limit <= (wrong + SPARE_LINES) * size and right
    ]
    sizes = ", ".join(size_words(axis, size) for axis, size in draw.sizes.items() if axis != lead.axis)
    detail = (
        f"is right on a case whose first {noun} is number {right:,}, and wrong when it is number {wrong:,} ({sizes})"
    )
    if not crossed:
        return Diagnosis("size-dependent", detail)
    limit = crossed[0][0]
    buffers = listed((role for reached, role in crossed if reached == limit), "or")
    return Diagnosis("offset-overflow", f"overflows an offset at {limit} into {buffers}: it {detail}")
