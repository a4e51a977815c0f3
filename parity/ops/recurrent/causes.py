"""Why a recurrent kernel is wrong: the state that it leaves, what it carries over a border, or one of its steps."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.numeric.bounded import COARSE_EXP_ERROR
from parity.ops.base import (
    SOUND,
    Case,
    Diagnosis,
    Estimate,
    Experiments,
    Inconclusive,
    Lab,
    Rewrite,
    Soundness,
    fitting,
    require,
    wrong_formulas,
    wrong_places,
)
from parity.ops.base.faults import dropped_tails
from parity.ops.base.search import first_that_fits
from parity.ops.base.witnesses import runs_of, telling_witness, witnesses_of, wrong_witnesses
from parity.ops.recurrent.op import RecurrentDiagnostics, in_table
from parity.words import counted

CHUNKS = (2, 4, 8, 16, 32, 64, 128, 256)
NEAR_OVERFLOW = 1e30
CARRY = "start each chunk from the state that the one before it left, decayed over all of that chunk's tokens"
STORE = "store the state after the last token; if the kernel has another buffer for it, call that new_state in args"


def _pieces(case: Case) -> tuple[list[Array], list[Array]]:
    """The right values of `out` and `new_state`, and what each may be off by."""
    estimate = case.op.arithmetic(case)
    if not isinstance(estimate, Estimate):  # as for a kernel with narrow floats, whose bound is another
        raise Inconclusive
    assert estimate.rounding is not None
    return case.split(estimate.exact), case.split(estimate.rounding)


class _MayOverflow(Estimate):
    """A wrong recurrence may grow until float32 overflows, which no bound follows."""

    def outside_coarse(self, got: Array) -> Array:
        return np.asarray(super().outside_coarse(got) & ~(np.abs(self.value) > NEAR_OVERFLOW))

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        found = super().judge(got)
        return found if found.bad is not None and found.bad.any() else SOUND


def wrong_steps(recurrences: Mapping[str, Callable[[Case], Estimate]]) -> Iterator[Rewrite]:
    """Wrong recurrences that kernels have, by their details. Each has its own bound."""

    def rewrite(recurrence: Callable[[Case], Estimate], case: Case) -> Estimate:
        estimate = recurrence(case)
        return _MayOverflow(estimate.exact, estimate.rounding)

    return wrong_formulas({detail: partial(rewrite, wrong) for detail, wrong in recurrences.items()}, in_audit=False)


def _with_state_after(case: Case, left_out: int = 0, chunk: int = 1) -> Estimate:
    count = max(case.tokens - left_out, 0) // chunk * chunk
    unchanged = [[case["state"]], [np.zeros(case["state"].shape)]]
    earlier = _pieces(case.take(tokens=slice(count))) if count else unchanged
    exact, rounding = (case.joined([now[0], then[-1]]) for now, then in zip(_pieces(case), earlier, strict=True))
    return _MayOverflow(exact, rounding)


def _never_storing(case: Case) -> Estimate:
    """The result of a kernel that never stores its state. With one token a call, each then starts from the given
    state."""
    tokens = _restarting(case, chunk=1, share=1)
    assert tokens.rounding is not None
    exact = case.joined([case.split(tokens.exact)[0], case["state"]])
    return _MayOverflow(exact, case.joined([case.split(tokens.rounding)[0], np.zeros(case["state"].shape)]))


def stale_states() -> Iterator[Rewrite]:
    """Kernels that leave the state of an earlier token."""
    start = "its outputs are right, but the state that it leaves"
    unstored: dict[str, Callable[[Case], Estimate]] = {
        f"{start} is the one that it was given": lambda case: _with_state_after(case, left_out=case.tokens),
        "never stores the state, so each token starts from the given one": _never_storing,
    }
    for detail, rewrite in unstored.items():
        yield Rewrite("tail", "not-written", detail, rewrite, STORE, in_audit=False)
    one_short = partial(_with_state_after, left_out=1)
    yield Rewrite("tail", "dropped-tail", f"{start} lacks the last token", one_short, in_audit=False)
    detail = start + " lacks the tokens after the last whole chunk of {}"
    yield from dropped_tails(detail, lambda chunk, case: _with_state_after(case, chunk=chunk), CHUNKS)


def _restarting(case: Case, chunk: int, share: int) -> Estimate:
    """Each chunk after the first starts from that share of the given state."""
    starts = range(0, case.tokens, chunk)
    parts = (
        case.take(tokens=slice(first, first + chunk)).having(state=case["state"] * (share if first else 1))
        for first in starts
    )
    by_kind = zip(*map(_pieces, parts), strict=True)
    exact, rounding = (
        case.joined([np.concatenate([out for out, _ in chunks], axis=1), chunks[-1][1]]) for chunks in by_kind
    )
    return _MayOverflow(exact, rounding)


def _wrong_tokens(lab: Lab, case: Case, got: Array) -> Array:
    bad = lab.judge(case, got).bad
    return np.zeros(0, int) if bad is None else case.split(bad)[0].nonzero()[1]


def _first_wrong_token(lab: Lab) -> int:
    """The earliest token whose output is wrong in any run. It must not be the first."""
    marked = (case.split(bad)[0] for case, _, bad, _ in witnesses_of(lab) if bad is not None)
    first = min((int(bad.nonzero()[1].min()) for bad in marked if bad.any()), default=0)
    require(first)
    return first


def restarts(lab: Lab) -> Diagnosis | None:
    """Finds a kernel that drops its state at the start of each chunk."""
    chunk = _first_wrong_token(lab)
    faults = []
    for share, what in enumerate(("a state of zeros", "the state that it was given")):
        detail = f"starts again from {what} after every {counted(chunk, 'token')}"
        faults.append(
            Rewrite("formula", "size-dependent", detail, partial(_restarting, chunk=chunk, share=share), CARRY)
        )
    return first_that_fits(lab, faults)


def ignored_ids(lab: Lab) -> Diagnosis | None:
    """The outputs alone decide, since a kernel that works in place then also writes to the wrong entries."""
    runs = runs_of(lab)
    for roles in (("sequences", "tokens"), ("tokens",), ("new_state",)):  # each way of calling has its own table
        answered = ((case.having(state=in_table(case, roles)[0][: len(case.x)]), got) for case, got in runs)
        if _wrong_tokens(lab, *runs[0]).size and not any(_wrong_tokens(lab, *run).size for run in answered):
            return Diagnosis("operand", "ignores ids, and takes sequence i's state from entry i")
    return None


def kept_state(lab: Lab) -> Diagnosis | None:
    """Finds a kernel whose only wrong values are those of the given state, each still in its place."""
    for case, got, bad, _ in wrong_witnesses(lab):
        assert bad is not None
        (bad_out, bad_state), state = case.split(bad), case.split(got)[1]
        if bad_out.any() or (state != case["state"])[bad_state].any():
            return None
    case, got, bad, _ = telling_witness(lab)
    assert bad is not None
    require(got[bad].any())
    detail = f"leaves a part of the state as it was given: {wrong_places(case, got, bad)}"
    return Diagnosis("wrong-state", detail, is_partial=True)


def narrow_state(lab: Lab) -> Diagnosis | None:
    case = lab.random(lab.case.k, rows=8, tokens=2)
    state = case.split(lab.output(case))[1]
    require(np.unique(state).size >= 4)
    upper_halves: Array = (state.view(np.uint32) >> 16 << 16).view(np.float32)
    for name, values in (("bfloat16", upper_halves), ("half", state.astype(np.float16).astype(np.float32))):
        if np.array_equal(values, state):
            return Diagnosis("half-precision", f"rounds the state to {name} precision", "keep the state in float32")
    return None


def overflowing_decays(lab: Lab) -> Diagnosis | None:
    gentle = RecurrentDiagnostics.of(lab.op).slowly_decaying(lab.case)
    if np.isfinite(lab.got).all() or gentle is None or not lab.is_right(gentle):
        return None
    fix = "take exp of differences of the summed logs, and mask those above 0 first; never divide by a decay"
    return Diagnosis("not-stabilized", "gives Inf or NaN under strong decays, and is right under weak ones", fix)


def coarse_decay(lab: Lab) -> Diagnosis | None:
    case = RecurrentDiagnostics.of(lab.op).only_decaying(lab.random(lab.case.k, rows=32, tokens=1))
    if case is None:
        return None
    (_, exact), (_, allowed) = _pieces(case)
    error = np.abs(case.split(lab.output(case))[1] - exact)
    worst = (error / np.maximum(np.abs(exact), 1e-30)).max()
    if (error <= allowed).all() or not worst <= COARSE_EXP_ERROR:
        return None
    detail = f"with nothing added to the state, one token's decay is off by up to {worst:.1e} of itself"
    return Diagnosis("coarse-exp", detail, "use an exp that is good to a few ulp: its error compounds with each token")


OF_INPUTS: Experiments = {
    "unwritten output": fitting.not_written,
    "a state that lacks some tokens": fitting.dropped_tail,
    "a state that is partly kept": kept_state,
    "its settings and operands": fitting.other_inputs,
    "the use of ids": ignored_ids,
    "common slips in the formula": fitting.wrong_formula,
    "a state of fewer bits": narrow_state,
}
OF_BORDERS: Experiments = {
    "a state that starts again": restarts,
    "misread settings and operands": fitting.misread_inputs,
}
OF_CARRYING: Experiments = {
    "decays that overflow": overflowing_decays,
    "the precision of a decay": coarse_decay,
    **OF_BORDERS,
}
