"""The faults that attention kernels have: as the case that such a kernel really answers, or as its formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from parity.arrays import Array, Doubles
from parity.numeric import alibi
from parity.ops.base import (
    NO_FIX,
    Case,
    Diagnosis,
    Estimate,
    Lab,
    Rewrite,
    misreadings,
    require,
)
from parity.ops.base.extremes import LOW_SCORE
from parity.ops.base.faults import dropped_tails
from parity.ops.flash_attn.scores import (
    Group,
    by_token,
    distances,
    groups,
    llamas_queries,
    soft_capped,
    softmax,
    whole_mask,
)

TILES = (1, 4, 8, 16, 32, 64, 128, 256)
GroupFormula = Callable[[Case, Group], Doubles]


def with_mask(case: Case, mask: Array | None) -> Case:
    """The case with `mask` in place of its own, and of the settings that stand for one."""
    return replace(case.having(mask=mask), given={**case.given, "causal": 0, "window": 0})


def _seeing(case: Case, is_seen: Array) -> Case:
    mask = whole_mask(case)
    return with_mask(case, np.where(is_seen, 0 if mask is None else mask, -np.inf) + np.zeros(distances(case).shape))


def _edges_moved(case: Case, newest: int, oldest: int = 0) -> Case:
    """A causal query sees so many more keys at each end."""
    if not case.settings["causal"]:
        return case
    behind, window = distances(case), case.settings["window"] or np.inf
    bias = -behind if case.settings["max_bias"] > 0 else 0
    mask = np.where((behind >= -newest) & (behind < window + oldest), bias, -np.inf)
    return with_mask(case, mask + case.operands.get("mask", 0))


def _with_changed_mask(change: Callable[[Array, Case], Array], case: Case) -> Case:
    mask = whole_mask(case)
    return with_mask(case, None if mask is None else change(mask, case))


def _with_queries_first(case: Case) -> Case:
    past = case.sizes["keys"] - case.tokens
    return _edges_moved(case, -past, past)


def _without_finite_mask(case: Case) -> Case:
    return case.having(mask=np.where(np.isinf(case["mask"]), case["mask"], 0)) if "mask" in case else case


def misread_inputs() -> Iterator[Rewrite]:
    """The known faults in which attention is computed right, but from a misread operand or setting."""
    yield from misreadings({"ignores the mask": lambda case: with_mask(case, None)}, "setting")
    yield from misreadings(
        {
            "lets each query see the key after its own": partial(_edges_moved, newest=1),
            "hides each query's own key from it": partial(_edges_moved, newest=-1),
            "lets query i see keys 0 to i, though the queries are the last of the keys": _with_queries_first,
            "has a window that is one key too long": partial(_edges_moved, newest=0, oldest=1),
            "has a window that is one key too short": partial(_edges_moved, newest=0, oldest=-1),
            "uses the mask's first row for every query": partial(
                _with_changed_mask, lambda mask, case: mask[:1].repeat(case.tokens, axis=0)
            ),
        },
        "setting",
    )
    yield from misreadings({"takes the mask only as seen or hidden, and adds no finite value": _without_finite_mask})
    scaled_mask = partial(_with_changed_mask, lambda mask, case: mask * case.settings["scale"])
    yield from misreadings({"multiplies the mask by scale too": scaled_mask}, "setting")
    yield from misreadings(
        {
            "scales by 1 / k, not by 1 / sqrt(k)": lambda case: case.having(scale=1 / case.k),
            "scales by 1 / sqrt(v_size)": lambda case: case.having(scale=case.sizes["v_size"] ** -0.5),
        },
        "setting",
    )


def _attended(group: Group, scores: Doubles) -> Doubles:
    return softmax(scores, group.sinks)[0] @ group.values


def _not_rescaled(case: Case, group: Group, tile: int, sums: bool) -> Doubles:
    """Each tile's weights stay relative to the largest score up to that tile: in the sums, or else in the total."""
    scores, keys = group.scores, case.sizes["keys"]
    tops = np.maximum.accumulate(scores, axis=-1)[..., np.minimum(np.arange(keys) // tile * tile + tile, keys) - 1]
    top = np.maximum(tops[..., -1:], group.sinks)
    stale, right = (np.nan_to_num(np.exp(scores - largest)) for largest in (tops, top))
    total = (right if sums else stale).sum(axis=-1, keepdims=True) + np.exp(group.sinks - top)
    return np.asarray((stale if sums else right) @ group.values / total)


def _with_slopes(slopes: Callable[[float, int], Doubles], case: Case, group: Group) -> Doubles:
    max_bias, heads = case.settings["max_bias"], case.sizes["heads"]
    change = slopes(max_bias, heads) / alibi.slopes(max_bias, heads)
    return _attended(group, group.capped + group.bias * change[group.heads, None, None])


def _capped_last(case: Case, group: Group) -> Doubles:
    return _attended(group, soft_capped(case, group.scaled + group.bias))


def _visible_capped_last(case: Case, group: Group) -> Doubles:
    return _attended(group, np.where(group.bias > -np.inf, soft_capped(case, group.scaled + group.bias), -np.inf))


def _capped_first(case: Case, group: Group) -> Doubles:
    scale = case.settings["scale"]
    return _attended(group, soft_capped(case, group.scaled / scale) * scale + group.bias)


def _not_divided_by_cap(case: Case, group: Group) -> Doubles:
    return _attended(group, soft_capped(case, group.scaled * (case.settings["softcap"] or 1)) + group.bias)


def _not_normalised(case: Case, group: Group) -> Doubles:
    return np.asarray(np.exp(group.scores - group.scores.max(axis=-1, keepdims=True)) @ group.values)


def _wrong_formulas() -> Iterator[tuple[str, GroupFormula]]:
    yield "soft-caps after adding the mask, which lets hidden keys in", _capped_last
    yield "soft-caps after adding the mask's finite values or ALiBi's bias", _visible_capped_last
    yield "soft-caps before scaling", _capped_first
    yield "does not divide by softcap before tanh", _not_divided_by_cap
    yield "does not divide by the weights' total", _not_normalised
    yield "takes powers of 2 in place of exp", lambda _, group: _attended(group, group.scores * np.log(2))
    yield (
        "takes ALiBi's slopes as 2^(-max_bias (h + 1) / heads), which holds only where heads is a power of two",
        partial(_with_slopes, lambda bias, heads: 2 ** (-bias * np.arange(1, heads + 1) / heads)),
    )
    yield (
        "takes ALiBi's slopes one power too low, from 1 for head 0",
        partial(_with_slopes, lambda bias, heads: alibi.slopes(bias, heads) / alibi.slopes(bias, heads)[0]),
    )
    for tile, (what, sums) in product(TILES, (("weighted sums", True), ("total", False))):
        step = "" if tile == 1 else f", from one tile of {tile} keys to the next"
        yield (
            f"does not rescale its {what} when the largest score rises{step}",
            partial(_not_rescaled, tile=tile, sums=sums),
        )


def _has_one_set_of_scores(case: Case) -> bool:
    """Whether the scores do not depend on how a kernel converts the queries, or on when it takes in a sink."""
    return "sinks" not in case and np.array_equal(case.x, llamas_queries(case))


def wrong_steps() -> Iterator[Rewrite]:
    def estimate(formula: GroupFormula, case: Case) -> Estimate:
        values = by_token([formula(case, group) for group in groups(case, case.x)])
        largest = np.abs(values).max(axis=-1, keepdims=True)
        return Estimate(values, np.broadcast_to(largest * 2.0**-7, values.shape))

    for detail, formula in _wrong_formulas():
        rewrite = partial(estimate, formula)
        yield Rewrite("formula", "wrong-formula", detail, rewrite, in_audit=False, shows_on=_has_one_set_of_scores)


def _with_keys(case: Case, kept: range) -> Case | None:
    """The case with only these keys seen. None if that leaves a query with no key, whose output is undefined."""
    lacking = _seeing(case, np.isin(np.arange(case.sizes["keys"]), kept))
    return lacking if (lacking["mask"] > -np.inf).any(axis=1).all() else None


def lost_keys() -> Iterator[Rewrite]:
    def whole_steps(width: int, case: Case) -> Case | None:
        return _with_keys(case, range(case.sizes["keys"] // width * width))

    def without_end(kept: slice, case: Case) -> Case | None:
        return _with_keys(case, range(case.sizes["keys"])[kept])

    yield from dropped_tails("leaves out the keys after the last whole step of {}", whole_steps, (2, *TILES[1:]))
    for word, kept in (("last", slice(-1)), ("first", slice(1, None))):
        detail = f"leaves out the {word} key"
        yield Rewrite("tail", "dropped-tail", detail, partial(without_end, kept), in_audit=False)


def not_finite(lab: Lab) -> Diagnosis | None:
    case = lab.case
    require(not np.isfinite(lab.got[lab.bad]).any())
    if lab.is_right(case.having(x=case.x / 2**16)):
        top = max(group.scores.max() for group in groups(case, case.x))
        if top < LOW_SCORE / 100 and lab.is_right(case.having(x=-case.x)):
            detail = f"gives NaN when the largest score is {top:,.0f}, and is right when the scores are as far above 0"
            return Diagnosis("not-stabilized", detail, "start the largest score, and that of a hidden key, at -inf")
        if (
            case.settings["softcap"]
            and lab.kernel.takes(uncapped := case.having(softcap=0.0))
            and lab.is_right(uncapped)
        ):
            detail = "gives Inf or NaN when it soft-caps large scores: it is right for small ones, and with softcap = 0"
            return Diagnosis("not-stabilized", detail, NO_FIX)
        detail = "gives Inf or NaN, as when exp overflows or underflows: it is right once the scores are small"
        return Diagnosis("not-stabilized", detail, NO_FIX, is_partial=True)
    mask = whole_mask(case)
    if mask is not None and np.isinf(mask[:, 0]).any() and lab.is_right(with_mask(case, None)):
        fix = "skip hidden keys, or keep the largest score finite: -inf minus -inf is NaN"
        return Diagnosis("not-stabilized", "gives NaN where a query's first keys are all hidden", fix)
    return None
