"""Faults that depend on how many rows and tokens a call has."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.inputs.case import Case
from parity.judge.bound import Bounds
from parity.judge.compare import differing, unwritten
from parity.judge.diagnosis.causes import Diagnosis
from parity.judge.diagnosis.lab import Lab, last_passing, require
from parity.judge.diagnosis.words import counted, listed, ranges

# Multiples of every usual tile size.
FULL_ROWS, FULL_TOKENS = 192, 48
TILES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def _repeated(single: Case, tokens: int, rows: int) -> Case:
    def repeat(array: Array | None, count: int) -> Array | None:
        return None if array is None else np.repeat(array, count, axis=0)

    x, w, bias = np.repeat(single.x, tokens, axis=0), repeat(single.w, rows), repeat(single.bias, rows)
    return replace(single, x=x, w=w, bias=bias, x_float=repeat(single.x_float, tokens), row_numbers=None)


def _leftovers(lab: Lab, single: Case) -> Diagnosis | None:
    """A value is wrong alone. Is it right inside a full tile?"""

    def right_in(tokens: int, rows: int) -> bool:
        return lab.explains(single, lab.output(_repeated(single, tokens, rows))[:1, :1])

    if single.k > 2048 or not right_in(FULL_TOKENS, FULL_ROWS):
        return None
    rows = next((it for it in TILES if right_in(FULL_TOKENS, it)), FULL_ROWS)
    tokens = next((it for it in TILES if right_in(it, rows)), FULL_TOKENS)
    tile = listed(counted(count, noun) for count, noun in ((rows, "row"), (tokens, "token")) if count > 1)
    fate = "not written" if unwritten(lab.output(single)).all() else "wrong"
    return Diagnosis("tile-leftover", f"is right in full tiles of {tile}; what is left over is {fate}")


def _mixed_up(lab: Lab) -> Diagnosis | None:
    """Looks for each wrong value among the right values of the other outputs."""
    case = lab.random(lab.case.k, min(lab.case.rows, 24), min(lab.case.tokens, 12))
    got = lab.output(case)
    if (bad := lab.judge(case, got).bad) is None:
        return None
    bound = Bounds(case).given(lab.op.activations, case.x)
    for axis in (None, 1, 0):
        sums, allowed = (np.cumsum(it, axis=axis).reshape(got.shape) for it in (bound.exact, bound.allowed))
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


def shape(lab: Lab) -> Diagnosis | None:
    require(lab.op.section in ("matmul", "dequantize"))
    require(not lab.is_native or lab.subject.roles & {"rows", "tokens", "row_end"})
    case, (token, row) = lab.case, lab.first_bad
    if not lab.is_matmul:
        if not lab.is_right(case.cut(rows=slice(token, token + 1))):
            return None
        return Diagnosis("wrong-in-batch", f"is right for one row a call, but row {token} of {case.rows} is wrong")
    single = case.cut(rows=slice(row, row + 1), tokens=slice(token, token + 1))
    if not lab.is_right(single):
        return _leftovers(lab, single)
    if found := _mixed_up(lab):
        return found
    bad, got = lab.finding.bad, lab.finding.output
    assert bad is not None
    assert got is not None
    where = f"{ranges('token', np.flatnonzero(bad.any(axis=1)))}, {ranges('row', np.flatnonzero(bad.any(axis=0)))}"
    fate = "not written" if unwritten(got)[bad].all() else "wrong"
    return Diagnosis(
        "wrong-in-batch",
        f"is right for one token and one row, but in a batch of {case.tokens} x {case.rows}, {where} are {fate}",
    )


def batch_dependence(lab: Lab) -> Diagnosis:
    """No value is wrong, but the same output has other bits in another batch."""
    case = lab.random(lab.unit * (9 if lab.unit < 256 else 3), 64, 32)

    def agrees(part: Case, alone: Case) -> bool:
        return not differing(lab.output(part)[: alone.tokens, : alone.rows], lab.output(alone)).any()

    def tokens_agree(count: int) -> bool:
        return agrees(case.cut(tokens=slice(count)), case.cut(tokens=slice(1)))

    def rows_agree(count: int) -> bool:
        return agrees(case.cut(rows=slice(count)), case.cut(rows=slice(1)))

    for noun, agree, most in (("token", tokens_agree, case.tokens), ("row", rows_agree, case.rows)):
        if not agree(most):
            least = last_passing(agree, 1, most) + 1
            return Diagnosis("batch-dependent", f"a {noun} has other bits alone than in a call with {least} {noun}s")
    return Diagnosis("batch-dependent", lab.finding.detail)
