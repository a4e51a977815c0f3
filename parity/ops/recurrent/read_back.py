"""Reads back how a kernel carries its state. The result is the sum of the given state's share and each token's, so
with the others at zero, each share can be followed alone."""

from collections.abc import Callable, Mapping
from itertools import combinations

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, Diagnosis, Lab, case_text
from parity.ops.base.witnesses import telling_witness, wrong_witnesses
from parity.words import listed, ranges

MOST_TOKENS_FOLLOWED = 8
MOST_CURES = 3  # more point nowhere


def _only(case: Case, token: int | None) -> Case:
    """The case with x at only one token and a state of zeros, or for None with only the state."""
    x = np.zeros_like(case.x)
    if token is None:
        return case.having(x=x)
    x[:, token] = case.x[:, token]
    return case.having(x=x, state=np.zeros_like(case["state"]))


def _fate(got: Array, right: Array) -> str:
    """What became of the share that these wrong values should hold."""
    if not got.any():
        return "is lost"
    if not right.any():
        return "appears, though it does not belong there"
    ratios = (got / right)[right != 0]
    low, high = np.quantile(ratios, [0.05, 0.95])
    if len(ratios) > 1 and abs(high - low) <= 0.01 * abs(high - 1):
        return f"is {high:.4g} times the right one"
    if len(ratios) >= 4 and (ratios > 0).all() and ((ratios > 1).all() or (ratios < 1).all()):
        return f"is too {'large' if low > 1 else 'small'} ({low:.3g} to {high:.3g} times the right one)"
    return "is wrong"


def _follow(lab: Lab, case: Case, source: int | None) -> tuple[int | None, str] | None:
    """The first token at which one share is wrong, or None for the new state, and the words for that. None if the share
    is right throughout."""
    probe = _only(case, source)
    got = lab.output(probe)
    judged = lab.judge(probe, got)
    if judged.bad is None or judged.ideal is None:
        return None
    (out, state), (right_out, right_state), (bad_out, bad_state) = map(probe.split, (got, judged.ideal, judged.bad))
    if not bad_out.any():
        return None, f"is right in out, but in the new state it {_fate(state[bad_state], right_state[bad_state])}"
    token = int(bad_out.nonzero()[1].min())
    is_bad = bad_out[:, token]
    fate = _fate(out[:, token][is_bad], right_out[:, token][is_bad])
    words = f"{fate} in the output of token {token:,}"
    if token > (source or 0):
        words = f"is right up to token {token - 1:,}, but {words}"
    return token, words if bad_state.any() else f"{words}, though it is right in the new state"


def _cures(lab: Lab, case: Case, of_op: Mapping[str, Case]) -> list[str]:
    """The simpler inputs on which the case is right. An index that is wrong does no harm where nothing varies."""
    simpler = dict(of_op)
    operands = [operand for operand in case.op.operands if operand.role in case]
    for operand in operands:
        values = case[operand.role]
        for place, axis in enumerate(operand.axes):
            if values.shape[place] > 1:
                constant = values.take(np.zeros(values.shape[place], int), place)
                simpler[f"when {operand.role} is constant along {axis}"] = case.having(**{operand.role: constant})
    for one, other in combinations(operands, 2):
        if one.axes == other.axes:
            simpler[f"when {one.role} equals {other.role}"] = case.having(**{one.role: case[other.role]})
    return [words for words, probe in simpler.items() if lab.kernel.takes(probe) and lab.is_right(probe)]


def _is_out_ever_wrong(lab: Lab) -> bool:
    return any(case.split(bad)[0].any() for case, _, bad, _ in wrong_witnesses(lab) if bad is not None)


def carrying(lab: Lab, simpler_cases: Callable[[Case], Mapping[str, Case]]) -> Diagnosis | None:
    case, _, bad, _ = telling_witness(lab)
    assert bad is not None
    bad_out = case.split(bad)[0]
    last = int(bad_out.nonzero()[1].min()) if bad_out.any() else case.tokens - 1
    # The tokens just before the first wrong output, and the very first.
    sources = sorted({0, *range(max(last + 1 - MOST_TOKENS_FOLLOWED, 0), last + 1)}, reverse=True)
    of_state = _follow(lab, case, None)
    of_tokens = {source: found for source in sources if (found := _follow(lab, case, source))}
    if not of_tokens and not of_state:
        return None
    facts = [f"the given state's share {of_state[1]}" if of_state else "the given state's share is right"]
    if of_tokens:
        source, (_, words) = next(iter(of_tokens.items()))
        facts.append(f"token {source:,}'s share {words}")
    if right := sorted(set(sources) - of_tokens.keys()):
        facts.append(f"the share of {ranges('token', right)} is right")
    is_wrong_at_once = any(token == source for source, (token, _) in of_tokens.items())
    if not bad_out.any():
        start = "leaves the wrong state" if _is_out_ever_wrong(lab) else "has right outputs, but leaves the wrong state"
    elif is_wrong_at_once:
        start = f"goes wrong at token {last:,}, even with nothing carried into it"
    else:
        start = f"goes wrong at token {last:,}, in what it carries into that token"
    cause = "size-dependent" if bad_out.any() and last > 1 else "wrong-state"
    detail = f"with {case_text(case)}, it {start}: {'; '.join(facts)}"
    if 0 < len(cures := _cures(lab, case, simpler_cases(case))) <= MOST_CURES:
        detail += f". That case is right {listed(cures)}"
    return Diagnosis(cause, detail, is_partial=True)
