"""Reads back how a kernel carries its state. The result is the sum of the given state's share and each token's, so
with the others at zero, each share can be followed alone."""

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, Diagnosis, Lab, size_text
from parity.ops.base.witnesses import telling_witness
from parity.words import ranges

MOST_TOKENS_FOLLOWED = 8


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
        return f"has decayed too {'little' if low > 1 else 'much'} ({low:.3g} to {high:.3g} times the right one)"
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


def carrying(lab: Lab) -> Diagnosis | None:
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
        start = "its outputs are right, but it leaves the wrong state"
    elif is_wrong_at_once:
        start = f"goes wrong at token {last:,}, even with nothing carried into it"
    else:
        start = f"goes wrong at token {last:,}, in what it carries into that token"
    cause = "size-dependent" if bad_out.any() and last > 1 else "wrong-state"
    return Diagnosis(cause, f"{start}: with {size_text(case)}, {'; '.join(facts)}", is_partial=True)
