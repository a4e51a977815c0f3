"""Faults in how a matmul puts its sums together: across rows and tokens, across blocks, and with the bias."""

import numpy as np

from parity.arrays import differing, unwritten
from parity.numeric.bounded import ULP
from parity.ops.base import Case, Diagnosis, Inconclusive, close, last_passing, require
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul.bound import bound_of
from parity.words import counted, listed, ranges

# Multiples of every usual tile size.
FULL_ROWS, FULL_TOKENS = 192, 48
OUTPUTS_RUN_ALONE = 4  # so many wrong outputs are computed alone
ALIKE_ALONE = 2.0**-16  # relative; an output that is this close alone owes nothing to the batch
TILES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def _repeated(single: Case, tokens: int, rows: int) -> Case:
    return single.take(tokens=np.zeros(tokens, int), rows=np.zeros(rows, int))


def _leftovers(lab: BlockLab, single: Case) -> Diagnosis | None:
    """A value is wrong alone. Is it right inside a full tile?"""

    def right_in(tokens: int, rows: int) -> bool:
        return lab.explains(single, lab.output(_repeated(single, tokens, rows))[:1, :1])

    if single.k > 2048 or not right_in(FULL_TOKENS, FULL_ROWS):
        return None
    rows = next((tile for tile in TILES if right_in(FULL_TOKENS, tile)), FULL_ROWS)
    tokens = next((tile for tile in TILES if right_in(tile, rows)), FULL_TOKENS)
    # A path for small sizes alone would leave the last of a larger call right.
    more_tokens, more_rows = (count + 1 if count > 1 else count for count in (tokens, rows))
    larger = lab.output(_repeated(single, more_tokens, more_rows))
    if all(lab.explains(single, value.reshape(1, 1)) for value in np.unique(larger)):
        return None
    tile = listed(counted(count, noun) for count, noun in ((rows, "row"), (tokens, "token")) if count > 1)
    fate = "not written" if unwritten(lab.output(single)).all() else "wrong"
    return Diagnosis("tile-leftover", f"is right in full tiles of {tile}; what is left over is {fate}")


def _mixed_up(lab: BlockLab) -> Diagnosis | None:
    """Looks for each wrong value among the right values of the other outputs."""
    case = lab.random(lab.case.k, min(lab.case.rows, 24), min(lab.case.tokens, 12))
    got = lab.output(case)
    if (bad := lab.judge(case, got).bad) is None:
        return None
    bound = bound_of(case)
    for axis in (None, 1, 0):
        sums, allowed = (np.cumsum(array, axis=axis).reshape(got.shape) for array in (bound.exact, bound.allowed))
        if (np.abs(got - sums) <= allowed).all():
            return Diagnosis("sum-not-reset", "carries each output's sum over into the next output")
    if (np.abs(got - bound.exact.T.reshape(got.shape)) <= bound.allowed.T.reshape(got.shape)).all():
        return Diagnosis("misplaced-output", "writes out transposed, as [rows, tokens]")
    moved = bad & ~unwritten(got)
    errors = np.abs(got[moved][:, None] - bound.exact.ravel()) / bound.allowed.ravel()
    if not moved.any() or not (errors.min(axis=1) <= 1).all():
        return None
    (token, row), source = np.argwhere(moved)[0], divmod(int(errors[0].argmin()), case.rows)
    return Diagnosis(
        "misplaced-output", f"the output for token {token}, row {row} is that of token {source[0]}, row {source[1]}"
    )


def shape(lab: BlockLab) -> Diagnosis | None:
    require(lab.history.sees_batch)
    case, bad = lab.case, lab.bad
    # One wrong value may fit one of the many sound methods by chance.
    for token, row in np.argwhere(bad)[:OUTPUTS_RUN_ALONE]:
        if not lab.is_right(single := case.take(rows=slice(row, row + 1), tokens=slice(token, token + 1))):
            return _leftovers(lab, single)
        if close(lab.output(single), lab.got[token, row], within=ALIKE_ALONE).all():
            return None
    if found := _mixed_up(lab):
        return found
    where = f"{ranges('token', np.flatnonzero(bad.any(axis=1)))}, {ranges('row', np.flatnonzero(bad.any(axis=0)))}"
    fate = "not written" if unwritten(lab.got)[bad].all() else "wrong"
    return Diagnosis(
        "wrong-in-batch",
        f"is right for one token and one row, but in a batch of {case.tokens} x {case.rows}, {where} are {fate}",
        is_partial=True,
    )


def batch_dependence(lab: BlockLab) -> Diagnosis:
    """Diagnoses a kernel that has no wrong value, but gives the same output other bits in another batch."""
    case = lab.random(lab.unit * (9 if lab.unit < 256 else 3), 64, 32)

    def agrees(part: Case, alone: Case) -> bool:
        return not differing(lab.output(part)[: alone.tokens, : alone.rows], lab.output(alone)).any()

    def tokens_agree(count: int) -> bool:
        return agrees(case.take(tokens=slice(count)), case.take(tokens=slice(1)))

    def rows_agree(count: int) -> bool:
        return agrees(case.take(rows=slice(count)), case.take(rows=slice(1)))

    for noun, agree, most in (("token", tokens_agree, case.tokens), ("row", rows_agree, case.rows)):
        if not agree(most):
            least = last_passing(agree, 1, most) + 1
            return Diagnosis("batch-dependent", f"a {noun} has other bits alone than in a call with {least} {noun}s")
    return Diagnosis("batch-dependent", lab.finding.detail)


def block_counts(lab: BlockLab, case: Case) -> Diagnosis | None:
    """Token i has only block i, so each output shows how often that block is added."""
    count = case.k // lab.unit
    probe = lab.times(case["w"], case["x_float"][0] * np.repeat(np.eye(count, dtype=np.float32), lab.unit, axis=1))
    got, bound = lab.output(probe), bound_of(probe)
    times = np.rint(np.median(got / bound.exact, axis=1))
    if (times == 1).all() or (times != 1).all() or not close(got, times[:, None] * bound.exact, bound.allowed, 4).all():
        return None
    if not times[:-1].any():
        return Diagnosis("block-count", "keeps only the last block: each block overwrites the sum")
    odd = times[times != 1][0]
    how = {0: "leaves out {}", -1: "subtracts {}"}.get(odd, f"adds {{}} {odd:g} times")
    return Diagnosis("block-count", f"of {count} blocks, {how.format(ranges('block', np.flatnonzero(times == odd)))}")


def bias(lab: BlockLab) -> Diagnosis | None:
    """Diagnoses a kernel that is right with a bias of zeros and wrong with another. None if it is wrong with both."""
    require("bias" in lab.case)
    failing = (
        finding.case
        for finding in lab.history.findings
        if "bias" in finding.case and finding.layout == lab.finding.layout
    )
    case = max(failing, key=lambda case: case.rows * case.tokens)
    if not lab.is_right(unbiased := case.having(bias=np.zeros(case.rows, np.float32))):
        return None
    b, got, plain = case["bias"], lab.output(case), lab.output(unbiased)
    blocks, token = case.k // lab.format.block_size, np.arange(case.tokens)[:, None]
    added = {
        "ignores the bias": 0 * b,
        "subtracts the bias": -b,
        "adds the bias twice": 2 * b,
        f"adds the bias once for each block ({blocks} times at K = {case.k})": blocks * b,
        "adds bias[token] in place of bias[row]": b[token % len(b)],
        "adds bias[0] to every row": b[0],
        "adds the bias to the first token only": b * (token == 0),
    }
    slack = (case.k + 8) * ULP * (np.abs(plain) + np.abs(b).max() * blocks)
    for detail, amount in added.items():
        if (np.abs(got - plain - amount) <= slack).all():
            return Diagnosis("bias", detail)
    if (bad := lab.judge(case, got).bad) is None:
        raise Inconclusive
    rows = ranges("row", np.flatnonzero(bad.any(axis=0)))
    return Diagnosis("bias", f"is right with a bias of zeros; with another, it is wrong in {rows} of {case.rows}")
