"""Reads back each pair's angle and gain. A pair (1, 0) comes out as the gain times its cosine and sine."""

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, Diagnosis, Lab, case_text, require
from parity.ops.base.witnesses import telling_witness
from parity.ops.rope.arithmetic import estimate
from parity.ops.rope.pairs import all_heads, pair_positions, pairs_of
from parity.words import ranges

ALIKE = 1e-3  # relative, of gains and frequencies
LEAST_ANGLE = 3e-7  # what a float32 sine may be off by
COORDINATES = ("first (t)", "second (h)", "third (w)", "fourth (e)")


def _with_ones(case: Case, elements: Array) -> Case:
    """The case with ones at these elements of every head, and zeros elsewhere."""
    head = np.isin(np.arange(case.k), elements).astype(np.float32)
    return case.having(**{role: np.zeros_like(case[role]) + head for role in ("x", "y") if role in case})


def _turns(lab: Lab, case: Case, of_second: bool = False) -> tuple[Array, Array, Array]:
    """What each pair is multiplied by, as complex numbers [tokens, heads, pairs]: the kernel's, the right ones, and
    where those differ by more than rounding. They are read from each pair's first element, or from its second."""
    first, second, *_ = pairs_of(case.settings)
    probe, shape = _with_ones(case, second if of_second else first), all_heads(case).shape
    require(lab.kernel.takes(probe))
    output, bound = lab.output(probe), estimate(probe).bounds[0]
    got, right, bad = (array.reshape(shape) for array in (output, bound.exact, bound.outside(output)))
    require(np.isfinite(got).all())
    start = 1j if of_second else 1
    got, right = ((array[..., first] + 1j * array[..., second]) / start for array in (got.astype(np.float64), right))
    return got, right, bad[..., first] | bad[..., second]


def _where(case: Case, wrong: Array) -> str:
    """Names the pairs that are wrong, and the heads and tokens unless all are."""
    tokens, heads, pairs = (np.unique(indices) for indices in wrong.nonzero())
    parts = ["every pair" if len(pairs) == wrong.shape[2] else ranges("pair", pairs)]
    if "y" in case and heads[0] >= case.x.shape[1]:
        parts.append("y alone")
    elif len(heads) < wrong.shape[1]:
        parts.append(ranges("head", heads))
    if len(tokens) < wrong.shape[0] and not np.array_equal(tokens, np.flatnonzero(pair_positions(case).any(axis=1))):
        parts.append(ranges("token", tokens))
    return f"{' of '.join(parts)} (with {case_text(case)})"


def _wrong_partner(lab: Lab, case: Case, pair: int) -> Diagnosis | None:
    first, second = (int(places[pair]) for places in pairs_of(case.settings)[:2])
    got = lab.output(_with_ones(case, np.array([first]))).reshape(-1, case.k)
    others = np.setdiff1d(np.flatnonzero((np.abs(got) > 0).any(axis=0)), [first, second])
    if len(others) != 1 or got[got[:, others[0]] != 0, second].any():
        return None
    detail = f"pairs the wrong elements: at K = {case.k} and dims = {case.settings['dims']}, element {first} goes into"
    return Diagnosis("wrong-rotation", f"{detail} element {others[0]}, and its partner is {second}", is_partial=True)


def sections(lab: Lab) -> Diagnosis | None:
    """With several positions for a token, sets one at a time, and sees which pairs turn."""
    token = telling_witness(lab).case.take(tokens=slice(1))
    require(token["positions"].ndim > 1 and lab.kernel.takes(token))
    right = pairs_of(token.settings).coordinate
    alone = (token.having(positions=np.eye(4, dtype=np.int32)[:, [index]] * 1000) for index in range(4))
    turned = np.array([_turns(lab, case)[0][0, 0].imag != 0 for case in alone])
    wrong = np.flatnonzero((turned.sum(axis=0) == 1) & (turned.argmax(axis=0) != right))
    if not wrong.size:
        return None
    pair, lengths = wrong[0], [token.settings[name] for name in token.settings if name.startswith("section_")]
    detail = (
        f"turns {ranges('pair', wrong)} by another section's position: with sections {lengths}, pair {pair} takes the "
        f"{COORDINATES[turned[:, pair].argmax()]} position, and should take the {COORDINATES[right[pair]]}"
    )
    return Diagnosis("wrong-rotation", detail, is_partial=True)


def _at(case: Case, position: int) -> Case:
    return case.having(positions=np.full_like(case["positions"], position))


def _wrong_frequencies(lab: Lab, token: Case, is_suspect: Array) -> Diagnosis | None:
    """At position 1, a pair's angle is its frequency. `is_suspect` marks the pairs that were wrong before."""
    got, right = map(np.angle, _turns(lab, _at(token, 1))[:2])
    wrong = is_suspect & (np.abs(got - right) > ALIKE * np.abs(right) + LEAST_ANGLE)
    # An angle that does not grow in step with the position comes from a wrong position.
    drift = np.angle(_turns(lab, _at(token, 3))[0] * np.exp(-3j * got))
    if not wrong.any() or (np.abs(drift) > np.abs(got - right) / 4)[wrong].any():
        return None
    first = tuple(np.argwhere(wrong)[0])
    ratios, others = (got / right)[wrong], np.flatnonzero(np.isclose(right[first[:2]], got[first], rtol=ALIKE, atol=0))
    if not got[wrong].any():
        return Diagnosis("wrong-rotation", f"does not turn {_where(token, wrong)}", is_partial=True)
    detail = f"has the wrong frequency for {_where(token, wrong)}: pair {first[2]} turns by {got[first]:.5g}"
    detail += f" for each position, not by {right[first]:.5g}"
    if len(ratios) > 1 and np.allclose(ratios, ratios[0], rtol=10 * ALIKE):
        detail += f", and each has {ratios[0]:.4g} times its own"
    if others.size:
        detail += f"; that is the frequency of pair {others[0]}"
    elif token.settings["ext_factor"] and not wrong[..., [0, -1]].any():
        detail += "; the first and the last pair, at the ends of YaRN's ramp, are right"
    return Diagnosis("wrong-rotation", detail, is_partial=True)


def _position_used(turns: Array, frequencies: Array) -> int | None:
    """The one whole position that gives these turns of a head's pairs, if there is one. The slowest pair gives it
    roughly, and each faster one refines that."""
    position = 0.0
    for pair in np.argsort(frequencies):
        position += float(np.angle(turns[pair] * np.exp(-1j * position * frequencies[pair])) / frequencies[pair])
    errors = np.angle(turns * np.exp(-1j * round(position) * frequencies))
    return round(position) if len(turns) > 1 and (np.abs(errors) < 0.02).all() else None


def angles_and_gains(lab: Lab) -> Diagnosis | None:
    case, _, bad, _ = telling_witness(lab)
    assert bad is not None
    elements = np.flatnonzero(bad.reshape(-1, case.k).any(axis=0))
    if not np.isin(elements, pairs_of(case.settings)[:2]).any():
        detail = (
            f"is wrong in {ranges('element', elements)}, which it should only copy, at dims = {case.settings['dims']}"
        )
        return Diagnosis("wrong-rotation", detail, is_partial=True)
    (got, right, wrong), (of_second, _, second_is_wrong) = _turns(lab, case), _turns(lab, case, of_second=True)
    require((wrong | second_is_wrong).any())
    first = tuple(np.argwhere(wrong | second_is_wrong)[0])
    if found := _wrong_partner(lab, case, first[2]):
        return found
    if (is_skewed := np.abs(got - of_second) > 10 * ALIKE * np.abs(right)).any():
        first = tuple(np.argwhere(is_skewed)[0])
        one, other = (f"({turn.real:.4g}, {turn.imag:.4g})" for turn in (got[first], 1j * of_second[first]))
        detail = f"is no rotation in {_where(case, is_skewed)}: it takes (1, 0) to {one}, but (0, 1) to {other}"
        return Diagnosis("wrong-rotation", detail, is_partial=True)
    gains, right_gains = np.abs(got), np.abs(right)
    if (wrong_gain := np.abs(gains - right_gains) > ALIKE * right_gains).any():
        first = tuple(np.argwhere(wrong_gain)[0])
        detail = f"has a gain of {gains[first]:.5g}, not {right_gains[first]:.5g}, in {_where(case, wrong_gain)}"
        return Diagnosis("wrong-rotation", detail, is_partial=True)
    require(wrong.any())
    return _wrong_angles(lab, case, got, right, wrong)


def _wrong_angles(lab: Lab, case: Case, got: Array, right: Array, wrong: Array) -> Diagnosis | None:
    """For a kernel that rotates with the right gain, tells a wrong frequency from a wrong position."""
    errors = np.abs(np.angle(got / right)) * wrong
    place, head, pair = np.unravel_index(errors.argmax(), errors.shape)
    token, has_sections = case.take(tokens=slice(place, place + 1)), case["positions"].ndim > 1
    if found := _wrong_frequencies(lab, token, np.asarray(wrong.any(axis=0))):
        return found
    _, at_one, is_wrong_at_one = _turns(lab, _at(token, 1))
    frequencies = np.angle(at_one[0, 0])
    position = int(pair_positions(case)[place, pair])
    used = None if has_sections else _position_used(got[place, head], frequencies)
    if used is not None and used != position:
        detail = f"turns token {place} as if its position were {used:,}, not {position:,}, in {_where(case, wrong)}"
    else:
        detail = (
            f"has wrong angles in {_where(case, wrong)}: at position {position:,}, pair {pair} is off by "
            f"{errors.max():.2g} radians"
        )
        if not is_wrong_at_one.any():
            detail += "; that token alone is right at position 1"
    return Diagnosis("wrong-rotation", detail, is_partial=True)
