"""The faults that attention kernels have: as the case that such a kernel really answers, or as its formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from parity.arrays import Array, Doubles
from parity.ops.base import Case, Diagnosis, Lab, Number, alibi, close, fitting, require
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
Slip = Callable[[Case, Group], Doubles]


def _with_mask(case: Case, mask: Array | None) -> Case:
    """In place of its own and of the settings that stand for one."""
    return replace(case.having(mask=mask), given={**case.given, "causal": 0, "window": 0})


def _seeing(case: Case, is_seen: Array) -> Case:
    mask = whole_mask(case)
    return _with_mask(case, np.where(is_seen, 0 if mask is None else mask, -np.inf) + np.zeros(distances(case).shape))


def _edges_moved(case: Case, newest: int, oldest: int = 0) -> Case:
    """A causal query sees so many more keys at each end."""
    if not case.settings["causal"]:
        return case
    behind, window = distances(case), case.settings["window"] or np.inf
    bias = -behind if case.settings["max_bias"] > 0 else 0
    mask = np.where((behind >= -newest) & (behind < window + oldest), bias, -np.inf)
    return _with_mask(case, mask + case.operands.get("mask", 0))


def misreadings(case: Case) -> dict[str, Case]:
    def setting(**changes: Number) -> Case:
        return replace(case, given={**case.given, **changes})

    def using(kv_heads: Array, *roles: str) -> Case:
        right = head * case.sizes["kv_heads"] // len(head)
        return case.having(**{it: case[it][:, kv_heads if it in roles else right] for it in ("k_cache", "v_cache")})

    head, mask, past = np.arange(case.sizes["heads"]), whole_mask(case), case.sizes["keys"] - case.tokens
    by_remainder, can_swap = head % case.sizes["kv_heads"], case.k == case.sizes["v_size"] and not case.op.second_format
    first_row = None if mask is None else mask[:1].repeat(case.tokens, axis=0)
    return {
        "ignores the mask": _with_mask(case, None),
        "gives head h the KV head h % kv_heads, not h / (heads / kv_heads)": using(by_remainder, "k_cache", "v_cache"),
        "takes head h's keys from the KV head h % kv_heads": using(by_remainder, "k_cache"),
        "takes head h's values from the KV head h % kv_heads": using(by_remainder, "v_cache"),
        "gives every head the first KV head": using(0 * head, "k_cache", "v_cache"),
        "has k_cache and v_cache swapped": (
            case.having(k_cache=case["v_cache"], v_cache=case["k_cache"]) if can_swap else case
        ),
        "lets each query see the key after its own": _edges_moved(case, 1),
        "hides each query's own key from it": _edges_moved(case, -1),
        "lets query i see keys 0 to i, though the queries are the last of the keys": _edges_moved(case, -past, past),
        "has a window that is one key too long": _edges_moved(case, 0, 1),
        "has a window that is one key too short": _edges_moved(case, 0, -1),
        "uses the mask's first row for every query": _with_mask(case, first_row),
        "takes the mask only as seen or hidden, and adds no finite value": (
            case.having(mask=np.where(np.isinf(case["mask"]), case["mask"], 0)) if "mask" in case else case
        ),
        "multiplies the mask by scale too": _with_mask(case, None if mask is None else mask * case.settings["scale"]),
        "multiplies the sinks by scale too": (
            case.having(sinks=case["sinks"] * case.settings["scale"]) if "sinks" in case else case
        ),
        "scales by 1 / k, not by 1 / sqrt(k)": setting(scale=1 / case.k),
        "scales by 1 / sqrt(v_size)": setting(scale=case.sizes["v_size"] ** -0.5),
        "applies the scale twice": setting(scale=case.settings["scale"] ** 2),
    }


def _attended(group: Group, scores: Doubles) -> Doubles:
    return softmax(scores, group.sinks)[0] @ group.values


def _not_rescaled(case: Case, group: Group, tile: int, sums: bool) -> Doubles:
    """Each tile's weights stay relative to the largest score up to that tile: in the sums, or else in the total."""
    scores, keys = group.scores, case.sizes["keys"]
    tops = np.maximum.accumulate(scores, axis=-1)[..., np.minimum(np.arange(keys) // tile * tile + tile, keys) - 1]
    top = np.maximum(tops[..., -1:], group.sinks)
    stale, right = (np.nan_to_num(np.exp(scores - it)) for it in (tops, top))
    total = (right if sums else stale).sum(axis=-1, keepdims=True) + np.exp(group.sinks - top)
    return np.asarray((stale if sums else right) @ group.values / total)


def _with_slopes(slopes: Callable[[float, int], Doubles], case: Case, group: Group) -> Doubles:
    max_bias, heads = case.settings["max_bias"], case.sizes["heads"]
    change = slopes(max_bias, heads) / alibi.slopes(max_bias, heads)
    return _attended(group, group.capped + group.bias * change[group.heads, None, None])


def _capped_last(case: Case, group: Group) -> Doubles:
    return _attended(group, soft_capped(case, group.scaled + group.bias))


def _capped_first(case: Case, group: Group) -> Doubles:
    scale = case.settings["scale"]
    return _attended(group, soft_capped(case, group.scaled / scale) * scale + group.bias)


def _not_divided_by_cap(case: Case, group: Group) -> Doubles:
    return _attended(group, soft_capped(case, group.scaled * (case.settings["softcap"] or 1)) + group.bias)


def _not_normalised(case: Case, group: Group) -> Doubles:
    return np.asarray(np.exp(group.scores - group.scores.max(axis=-1, keepdims=True)) @ group.values)


def _slips() -> Iterator[tuple[str, Slip]]:
    yield "soft-caps after adding the mask, which lets hidden keys in", _capped_last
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


def _rounded_runs(lab: Lab) -> list[fitting.Run]:
    """Those whose scores do not depend on how a kernel converts the queries, or on when it takes in a sink."""
    deciding, *others = fitting.runs_of(lab)
    runs = [deciding, *(run for run in others if "sinks" not in run[0])]
    return [run for run in runs if np.array_equal(run[0].x, llamas_queries(run[0]))]


def wrong_step(lab: Lab) -> Diagnosis | None:
    runs = _rounded_runs(lab)
    require(any(not lab.explains(*run) for run in runs))

    def fits(slip: Slip, case: Case, got: Array) -> bool:
        want = by_token([slip(case, group) for group in groups(case, case.x)])
        return bool(close(got, want, np.abs(want).max(axis=-1, keepdims=True), 2.0**-7).all())

    found = next((words for words, slip in _slips() if all(fits(slip, *run) for run in runs)), None)
    return Diagnosis("wrong-formula", found) if found else None


def lost_keys(lab: Lab) -> Diagnosis | None:
    runs = fitting.runs_of(lab)

    def fits(seen: Callable[[int], range]) -> bool:
        tells = False
        for case, got in runs:
            lacking = _seeing(case, np.isin(np.arange(case.sizes["keys"]), seen(case.sizes["keys"])))
            if (lacking["mask"] > -np.inf).any(axis=1).all():
                if not lab.explains(lacking, got):
                    return False
                tells = tells or not lab.explains(case, got)
            elif lab.explains(case, got):  # a query with no key left may give anything but the right answer
                return False
        return tells

    for width in (2, *TILES[1:]):
        if fits(lambda keys: range(keys // width * width)):  # noqa: B023
            return Diagnosis("dropped-tail", f"leaves out the keys after the last whole step of {width}")
    for words, seen in (("last", lambda keys: range(keys - 1)), ("first", lambda keys: range(1, keys))):
        if fits(seen):
            return Diagnosis("dropped-tail", f"leaves out the {words} key")
    return None


def not_finite(lab: Lab) -> Diagnosis | None:
    case = lab.case
    require(not np.isfinite(lab.got[lab.bad]).any())
    if lab.is_right(case.having(x=case.x / 1024)):
        return Diagnosis("not-stabilized", "overflows or underflows in exp: it is right once the scores are small")
    mask = whole_mask(case)
    if mask is not None and np.isinf(mask[:, 0]).any() and lab.is_right(_with_mask(case, None)):
        fix = "skip hidden keys, or keep the largest score finite: -inf minus -inf is NaN"
        return Diagnosis("not-stabilized", "gives NaN where a query's first keys are all hidden", fix)
    return None
