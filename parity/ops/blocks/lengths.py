"""Faults that depend on the length of a row: dropped tails, fixed limits, and blocks that meet the wrong partner."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from parity.arrays import Array, Bytes, differing, unwritten
from parity.formats import Format
from parity.ops.base import Case, Diagnosis, Inconclusive, last_passing, require
from parity.ops.blocks.lab import BlockLab
from parity.ops.blocks.scales import tame_bytes
from parity.words import counted, listed, ranges

SCALE_FIELDS = ("d", "dmin", "m", "e", "s")
LONGEST_STEP = 16  # units in one turn of a main loop
MOST_BLOCKS = 40
SOURCES: dict[str, Callable[[Array], Array]] = {
    "the first block": lambda block: 0 * block,
    "the last block": lambda block: 0 * block + block[-1],
    "the block before": lambda block: np.maximum(block - 1, 0),
    "the first block of its pair": lambda block: block & ~1,
    "the second block of its pair": lambda block: np.minimum(block | 1, block[-1]),
    "the other block of its pair": lambda block: np.minimum(block ^ 1, block[-1]),
}


def _step(lab: BlockLab) -> int:
    return max(lab.format.block_size, lab.x_format.block_size if lab.x_format else 1)


def _covered(lab: BlockLab, k: int) -> int:
    """How many elements of a row the kernel deals with before it stops."""
    rows, step = min(lab.case.rows, 4), _step(lab)
    if not lab.multiplies:
        got = lab.output(lab.random(k, rows))
        untouched = (unwritten(got) | (got == 0)).reshape(rows, k // step, -1).all(axis=(0, 2))
        return step * len(np.trim_zeros(~untouched, "b"))
    w, other_w, codes = lab.weights(rows, k), lab.weights(rows, k), lab.noise.integers(1, 127, 1, k)
    before = lab.output(lab.times_codes(w, codes))

    def counts_from(start: int) -> bool:
        """Whether other weights and activations from there on make any difference."""
        kept = lab.format.row_bytes(start)
        changed = lab.times_codes(
            np.hstack([w[:, :kept], other_w[:, kept:]]), np.where(np.arange(k) < start, codes, -codes)
        )
        return bool(differing(lab.output(changed), before).any())

    if counts_from(k - step):
        return k
    return last_passing(counts_from, 0, k - step, step) + step if counts_from(0) else 0


def _sums_only(lab: BlockLab, covered: int) -> bool:
    """Whether a matmul gives the sum over just so many elements. One that reads garbage can ignore them too."""
    case = lab.random(lab.case.k, min(lab.case.rows, 4), 1)
    got = lab.output(case)
    head = lab.times(case["w"], case["x_float"] * (np.arange(case.k) < covered))
    return bool(unwritten(got).all()) or lab.explains(head, got)


def coverage(lab: BlockLab) -> Diagnosis | None:
    """A diagnosis if the kernel leaves out the end of a row, as a dropped tail or past a length limit, and else
    None."""
    k, step, covered = lab.case.k, _step(lab), cache(partial(_covered, lab))
    if covered(k) == k:
        return None
    require(not lab.multiplies or _sums_only(lab, covered(k)))
    silent = unwritten(lab.got).any()
    noun = "block" if step > 1 else "element"
    for period in (step << shift for shift in range(1, (LONGEST_STEP * lab.unit // step).bit_length())):
        if k % period and covered(period) == period and covered(2 * period) == 2 * period:
            if covered(2 * period - step) == period:
                verb = "does not write" if silent else "drops"
                return Diagnosis(
                    "dropped-tail",
                    f"{verb} the tail that is left after whole steps of {period // step} {noun}s: "
                    f"at K = {k}, {ranges('element', range(covered(k), k))}",
                )
            if covered(2 * period - step) == 0:
                what = "writes nothing" if silent else "gives 0"
                return Diagnosis("dropped-tail", f"{what} unless K is a multiple of {period}")
    if k > lab.unit and covered(lab.unit) == lab.unit:
        limit = last_passing(lambda length: covered(length) == length, lab.unit, k, step)
        if covered(2 * limit + 2 * lab.unit) <= limit:
            if covered(k):
                return Diagnosis("length-limit", f"stops after {covered(k)} elements: the rest of a row is left out")
            return Diagnosis("length-limit", f"the output is {'not written' if silent else '0'} for K > {limit}")
    longer = k + 4 * lab.unit
    if covered(longer) in (0, longer):
        return None
    dropped = [f"{counted((length - covered(length)) // step, noun)} at K = {length}" for length in (k, longer)]
    fix = "check the end of the loop over a row, and whether the manifest should pass k or blocks"
    return Diagnosis("dropped-tail", f"drops the tail of a row: the last {listed(dropped)}", fix)


def block_stride(lab: BlockLab) -> Diagnosis | None:
    """A row of bytes that repeat with some period. If that is the kernel's block size, its first two blocks agree."""
    require(lab.format.block_size == lab.unit)
    case, two = lab.random(4 * lab.unit, 2, 2), np.eye(2, 4, dtype=np.float32)

    def agree(role: str, fmt: Format, period: int) -> bool:
        row = np.resize(tame_bytes(lab, 1, period), (1, fmt.row_bytes(case.k)))
        if not lab.multiplies:
            first, second = lab.output(lab.with_weights(row)).reshape(4, -1)[:2]
        elif role == "w":
            codes = np.repeat(two, lab.unit, axis=1) * np.tile(lab.noise.integers(1, 127, lab.unit), 4)
            first, second = lab.output(lab.times_codes(row, codes))
        else:
            w = lab.with_scales(np.tile(lab.weights(1), (2, 4)), d=two, dmin=0)
            first, second = lab.output(case.having(w=w, x=row))[0]
        require(period != fmt.block_bytes or (np.any(first) and np.isfinite(first).all()) or np.any(first != second))
        return bool(np.all(first == second) and np.any(first) and np.isfinite(first).all())

    operands = {lab.weights_role: lab.format}
    if lab.takes_codes and lab.activations.block_size == lab.unit and lab.format.has_field("d"):
        operands["x"] = lab.activations
    for role, fmt in operands.items():
        size = fmt.block_bytes
        if not agree(role, fmt, size):
            periods = (
                period for period in (*range(size - 4, size + 9), size - 32) if period > size / 2 and period != size
            )
            if period := next((other for other in periods if agree(role, fmt, other)), None):
                return Diagnosis(
                    "block-stride", f"takes a block of {role} to be {period} bytes; one of {fmt} has {size}"
                )
            raise Inconclusive
    return None


def _misreadings(fmt: Format, data: Bytes, role: str) -> Iterator[tuple[Diagnosis, Bytes]]:
    blocks, names = fmt.blocks(data), [name for name, *_ in fmt.fields]
    index = np.arange(blocks.shape[1])
    parts = {"block": names, "codes": [name for name in names if name not in SCALE_FIELDS]}
    parts |= {name: [name] for name in names if len(names) > 1}
    for part, fields in parts.items():
        for source, pick in SOURCES.items():
            changed = blocks.copy()
            for field in fields:
                changed[field] = blocks[field][:, pick(index)]
            what = role if part == "block" else f"{role}'s {part}"
            yield Diagnosis("block-pairing", f"takes {what} from {source}, for every block"), changed.view(np.uint8)


def _pairing(lab: BlockLab, case: Case) -> Diagnosis | None:
    got, role = lab.output(case), lab.weights_role
    rewritten = [(found, case.having(**{role: w})) for found, w in _misreadings(lab.format, case[role], role)]
    for found, x in _misreadings(lab.activations, case.x, "x") if lab.multiplies else ():
        rewritten.append((found, case.having(x=x, x_float=lab.activations.dequantize(x))))
    return next((found for found, other in rewritten if lab.reproduces(other, got)), None)


def _tiled(one: Case, k: int) -> Case:
    along_k = (operand.role for operand in one.op.operands if "k" in operand.axes and operand.role in one)
    return one.having(**{role: np.tile(one[role], -(-k // one.k)) for role in along_k}).take(k=slice(k))


def several_blocks(lab: BlockLab, miscounts: Callable[..., Diagnosis | None] = lambda *_: None) -> Diagnosis | None:
    """Blocks that are right alone are wrong in one row."""
    k, unit, step = lab.case.k, lab.unit, _step(lab)
    for count in dict.fromkeys((4, min(max(k // unit, 2), MOST_BLOCKS))):
        case = lab.random(count * unit, 4, 4)
        if not lab.is_right(case):
            right_alone = all(lab.is_right(case.take(k=slice(at, at + unit))) for at in range(0, case.k, unit))
            found = (_pairing(lab, case) if right_alone else None) or miscounts(lab, case)
            if found or not right_alone:
                return found
    one = lab.random(unit, 4, 4)

    def right_at(length: int) -> bool:
        return lab.is_right(_tiled(one, length))

    if k <= unit or not right_at(unit) or right_at(k):
        return None
    limit = last_passing(right_at, unit, k, step)
    longer = 1 << (2 * limit).bit_length()
    rest = f"wrong at K = {limit + step} and {'right again' if right_at(longer) else 'still wrong'} at K = {longer}"
    return Diagnosis("length-dependent", f"the same values are right at K = {limit}, {rest}")
