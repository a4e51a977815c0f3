"""Reads back which keys a kernel uses, and with what weight. With one-hot values, the output is the weights."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.arrays import Array, Doubles
from parity.formats import BF16, Coded, Format, Plain
from parity.numeric.alibi import slopes
from parity.ops.base import Case, CaseMaker, Diagnosis, Inconclusive, Lab, case_text, require, size_text
from parity.ops.base.witnesses import case_like, telling_witness
from parity.ops.base.wording import wrong_places
from parity.ops.flash_attn.causes import with_mask
from parity.ops.flash_attn.scores import cache_format, groups, llamas_queries, softmax
from parity.words import listed, ranges

MOST_CALLS, MOST_WORK = 2100, 1 << 32  # for one reading
LEAST_WEIGHT = 1e-9  # a smaller one is too coarse to take a logarithm of
ALIKE = 4e-3  # logarithms of weights that are this close are equal, even after sums in F16
MOST_LISTED_RUNS = 4
LEAST_KEYS_FOR_RUNS = 6
LEAST_ORDINARY_KEYS = 24  # enough to tell one factor on every score from any other fault
CLEARLY_WRONG = 0.05  # relative, of a weight; rounding the queries in another way changes it by less


class _Weights(NamedTuple):
    """Arrays are [heads, tokens, keys]."""

    case: Case
    got: Doubles
    right: Doubles
    scores: Doubles  # scaled and capped
    bias: Doubles  # -inf for a hidden key

    def query_text(self, head: int, token: int) -> str:
        return f"with {case_text(self.case)}, token {token} of head {head}"

    @property
    def log_ratios(self) -> Doubles:
        """Of each weight to the right one. NaN where either is too small to tell."""
        return np.where(np.minimum(self.got, self.right) > LEAST_WEIGHT, np.log(self.got / self.right), np.nan)


def _encoded(fmt: Format, values: Array) -> Array:
    """A cache that holds these values. Where its type has blocks, they must be 0 and 1."""
    if isinstance(fmt, Plain):
        data = fmt.encode(values.astype(np.float32))
        return data if fmt is BF16 else data.view(fmt.dtype["value"])
    if not (isinstance(fmt, Coded) and {0, 1} <= set(fmt.levels)):
        raise Inconclusive
    codes = np.where(values, fmt.levels.index(1), fmt.levels.index(0)).astype(np.uint8)
    return fmt.pack(codes.reshape(-1, values.shape[-1] // fmt.block_size, fmt.block_size)).reshape(
        *values.shape[:2], -1
    )


def _read_weights(lab: Lab, case: Case) -> _Weights:
    """Each call reads as many keys as a value has elements."""
    keys, kv_heads, v_size = (case.sizes[axis] for axis in ("keys", "kv_heads", "v_size"))
    calls = -(-keys // v_size)
    require(calls <= MOST_CALLS and calls * case.work <= MOST_WORK)
    one_hot = _encoded(cache_format(case, "v_cache"), np.eye(v_size)[:, None].repeat(kv_heads, axis=1))
    outputs = []
    for first in range(0, keys, v_size):
        v_cache = np.zeros_like(case["v_cache"])
        v_cache[first : first + v_size] = one_hot[: keys - first]
        outputs.append(lab.output(case.having(v_cache=v_cache)).reshape(case.out_extents))
    got = np.concatenate(outputs, axis=-1).swapaxes(0, 1).astype(np.float64)
    # Other values must not be taken for weights, as from a kernel that misreads the elements of v_cache.
    require(np.isfinite(got).all() and (got >= 0).all() and not got[..., keys:].any())
    parts = [
        (softmax(group.scores, group.sinks)[0], group.capped, group.bias + np.zeros(group.capped.shape))
        for group in groups(case, llamas_queries(case))
    ]
    return _Weights(case, got[..., :keys], *map(np.concatenate, zip(*parts, strict=True)))


def _misplaced_mask(lab: Lab, even: _Weights, head: int, token: int, suspect: int) -> Diagnosis | None:
    """Hides one key at a time from one query, in a kernel that takes a mask, and sees which keys go."""

    def lost_without(hidden: list[int]) -> Array | None:
        mask = np.zeros(even.got.shape[1:], np.float32)
        mask[token, hidden] = -np.inf
        if not lab.kernel.takes(probe := with_mask(even.case, mask)):
            return None
        try:
            return np.flatnonzero(_read_weights(lab, probe).got[head, token] == 0)
        except Inconclusive:
            return None

    if even.got.shape[2] == 1 or (lost := lost_without([])) is None or lost.size:
        return None
    for key in dict.fromkeys((0, suspect)):
        if (lost := lost_without([key])) is not None and lost.tolist() != [key]:
            detail = (
                f"misapplies the mask: with {size_text(even.case)}, a mask that hides only key {key} from token "
                f"{token} hides {ranges('key', lost) if lost.size else 'no key'}. With a mask of zeros, it uses all"
            )
            return Diagnosis("wrong-keys", detail, is_partial=True)
    return None


def _scores_count(lab: Lab, case: Case, head: int, token: int, keys: Array) -> bool:
    """Whether a query's output depends on these rows of k_cache."""
    k_cache = case["k_cache"].copy()
    k_cache[keys] = 0
    before, after = (
        lab.output(probe).reshape(case.out_extents)[token, head] for probe in (case, case.having(k_cache=k_cache))
    )
    return bool(np.abs(after - before).max() > ALIKE * np.abs(before).max())


def _wrong_keys(lab: Lab, case: Case, even: _Weights) -> Diagnosis | None:
    """From queries of zeros, to which every visible key matters."""
    is_visible = even.bias > -np.inf
    is_used = np.where(is_visible & (even.right < LEAST_WEIGHT), True, even.got > 0)
    wrong = (is_used != is_visible).any(axis=-1)
    if not wrong.any():
        return None
    head, token = np.argwhere(wrong)[0]
    extra = np.flatnonzero(is_used[head, token] & ~is_visible[head, token])
    lost = np.flatnonzero(~is_used[head, token] & is_visible[head, token])
    if found := _misplaced_mask(lab, even, head, token, min([*extra, *lost])):
        return found
    if lost.size and not extra.size and _scores_count(lab, case, head, token, lost):
        detail = f"{even.query_text(head, token)} depends on {ranges('key', lost)} of k_cache, but gets none of their"
        return Diagnosis("wrong-keys", f"{detail} values from v_cache", is_partial=True)
    faults = [
        f"{verb} {ranges('key', keys)}" for verb, keys in (("also uses", extra), ("leaves out", lost)) if keys.size
    ]
    detail = f"uses the wrong keys: {even.query_text(head, token)} should see"
    detail += f" {ranges('key', np.flatnonzero(is_visible[head, token]))}, but {listed(faults)}"
    if wrong.shape[1] > 1 and not wrong.all():
        detail += f" (wrong for {ranges('token', np.flatnonzero(wrong.any(axis=0)))})"
    return Diagnosis("wrong-keys", detail, is_partial=True)


def _finite_mask(weights: _Weights) -> Diagnosis | None:
    """For a kernel that hides the right keys from queries of zeros."""
    leaks = np.argwhere((weights.bias == -np.inf) & (weights.got > 0.01))
    if not leaks.size:
        return None
    head, token, key = leaks[0]
    top = (weights.scores + weights.bias)[head, token].max()
    detail = (
        f"gives hidden keys a finite score: the hidden key {key} takes {weights.got[head, token, key]:.2g} of the "
        f"weight when the best visible score is {top:,.0f}"
    )
    return Diagnosis("finite-mask", detail) if top < 0 else None


def _wrong_total(weights: _Weights) -> Diagnosis | None:
    ratios = weights.log_ratios
    low, high = np.fmin.reduce(ratios, axis=-1), np.fmax.reduce(ratios, axis=-1)
    wrong = np.argwhere(np.abs(high) > 4 * ALIKE)
    if (high - low > ALIKE).any() or not wrong.size:
        return None
    head, token = wrong[np.abs(high[tuple(wrong.T)]).argmax()]
    total, right = weights.got[head, token].sum(), weights.right[head, token].sum()
    if abs(np.log(total / right) - high[head, token]) > ALIKE:  # the weights that are too small to read are wrong
        return None
    detail = (
        f"weights the keys in the right ratios, but to the wrong total: {weights.query_text(head, token)} has "
        f"weights that add up to {total:.4g}, not {right:.4g}"
    )
    if "sinks" in weights.case and total < 1 - ALIKE:
        scores = np.logaddexp.reduce((weights.scores + weights.bias)[head, token])
        sink = scores + np.log(1 / total - 1)
        detail += f", as with a sink of {sink:.4g} in place of {weights.case['sinks'][head]:.4g}"
    return Diagnosis("wrong-weights", detail, is_partial=True)


def _centred(values: Doubles, is_known: Array) -> Doubles:
    """Less each query's mean over its known keys, since a softmax ignores what they share. Unknown ones become 0."""
    known = np.where(is_known, values, 0)
    return np.where(is_known, known - known.sum(axis=-1, keepdims=True) / is_known.sum(axis=-1, keepdims=True), 0)


def _scaled_term(weights: _Weights) -> Diagnosis | None:
    """Finds a factor, for each head, on the scores or on the mask."""
    is_known = ~np.isnan(weights.log_ratios)
    errors = _centred(weights.log_ratios, is_known)
    wrong = np.flatnonzero(np.abs(errors).max(axis=(1, 2)) > 4 * ALIKE)
    if not wrong.size or (is_known[wrong].sum(axis=-1) - 1).clip(0).sum() < 3 * wrong.size:
        return None
    settings = weights.case.settings
    for term in (weights.scores, weights.bias):
        centred = _centred(term, is_known)[wrong]
        excess = (errors[wrong] * centred).sum(axis=(1, 2)) / (centred * centred).sum(axis=(1, 2))
        if not (np.abs(errors[wrong] - excess[:, None, None] * centred) <= ALIKE).all():
            continue
        head, factor = wrong[0], 1 + excess[0]
        where = f"with {case_text(weights.case)}, for {ranges('head', wrong)}"
        if term is weights.bias and settings["max_bias"]:
            slope = slopes(settings["max_bias"], len(errors))[head]
            detail = f"has the wrong ALiBi slope {where}: head {head} has {factor * slope:.4g}, not {slope:.4g}"
        else:
            name = "mask" if term is weights.bias else "scores"
            detail = f"scales the {name} wrongly {where}: head {head} has {factor:.4g} times the right values"
        return Diagnosis("wrong-weights", detail, is_partial=True)
    return None


def _runs_of_keys(ratios: Doubles) -> list[Array]:
    """One query's keys of known weight, in runs whose weights have the right ratios to each other."""
    keys = np.flatnonzero(~np.isnan(ratios))
    return np.split(keys, np.flatnonzero(np.abs(np.diff(ratios[keys])) > ALIKE) + 1)


def _wrong_between_runs(weights: _Weights) -> Diagnosis | None:
    """Finds runs of keys that are right among themselves, as tiles are whose sums are joined wrongly."""
    ratios = weights.log_ratios
    spread = np.nan_to_num(np.fmax.reduce(ratios, axis=-1) - np.fmin.reduce(ratios, axis=-1))
    head, token = np.unravel_index(spread.argmax(), spread.shape)
    runs = _runs_of_keys(ratios[head, token])
    keys = sum(map(len, runs))
    if spread.max() <= 4 * ALIKE or keys < LEAST_KEYS_FOR_RUNS or len(runs) > keys / 2 + 0.5:
        return None
    if sum(len(run) == 1 for run in runs) > MOST_LISTED_RUNS:  # these keys are wrong each in its own way
        return None
    longest = ratios[head, token, max(runs, key=len)[0]]
    factors = [
        f"{ranges('key', range(run[0], run[-1] + 1))} by {np.exp(ratios[head, token, run[0]] - longest):.3g}"
        for run in runs[:MOST_LISTED_RUNS]
    ]
    detail = (
        "weights the keys rightly within runs, but not between them: "
        f"{weights.query_text(int(head), int(token))} multiplies {listed(factors)}"
    )
    return Diagnosis("wrong-weights", detail, is_partial=True)


def _are_right(weights: _Weights) -> bool:
    return bool((np.abs(weights.got - weights.right) <= ALIKE * weights.right + LEAST_WEIGHT).all())


def _misread_values(lab: Lab, even: _Weights) -> Diagnosis | None:
    """Finds a kernel whose weights are right, and whose output for the same queries is not."""
    got = lab.output(even.case)
    if not _are_right(even) or (bad := lab.judge(even.case, got).bad) is None:
        return None
    detail = "with queries of zeros, it is right when v_cache holds one-hot rows, and wrong for other values of v_cache"
    return Diagnosis("operand", f"{detail}: {wrong_places(even.case, got, bad)}", is_partial=True)


def _wrong_for_real_queries(weights: _Weights) -> Diagnosis | None:
    """For a kernel that is right for queries of zeros."""
    errors = np.abs(weights.got - weights.right)
    head, token, key = np.unravel_index(errors.argmax(), errors.shape)
    got, right = weights.got[head, token, key], weights.right[head, token, key]
    if abs(got - right) <= CLEARLY_WRONG * right + LEAST_WEIGHT:
        return None
    detail = (
        f"is right for queries of zeros, whose products with k_cache are all 0, but has wrong weights for others: "
        f"{weights.query_text(int(head), int(token))} gives key {key} a weight of {got:.3g}, not {right:.3g}"
    )
    runs = _runs_of_keys(weights.log_ratios[head, token])
    if len(runs) > 1 and len(longest := max(runs, key=len)) >= LEAST_KEYS_FOR_RUNS:
        detail += f". Among {ranges('key', range(longest[0], longest[-1] + 1))}, the weights have the right ratios"
    return Diagnosis("wrong-weights", detail, is_partial=True)


def _mildly(lab: Lab, case: Case) -> _Weights:
    """Mild scores leave more keys with a weight that can be read."""
    largest = max(np.abs(group.capped).max() for group in groups(case, llamas_queries(case)))
    return _read_weights(lab, case.having(x=case.x / np.float32(2 ** np.ceil(np.log2(1 + largest / 6)))))


def _telling_readings(lab: Lab, failing: _Weights) -> list[_Weights]:
    """Readings whose scores vary. Where one key has all the weight, any fault fits a factor or a run of keys."""
    case, readings = failing.case, []
    sizes = lab.kernel.fitted(case.sizes | {"keys": max(case.sizes["keys"], LEAST_ORDINARY_KEYS)})
    if lab.kernel.takes(ordinary := case_like(case, sizes, lab.noise)):
        with suppress(Inconclusive):
            readings.append(_mildly(lab, ordinary))
    if case.sizes["keys"] == 1 or case["k_cache"][:-1].any():
        readings += _mildly(lab, case), failing
    return readings


def keys_and_weights(lab: Lab) -> Diagnosis | None:
    case = telling_witness(lab).case
    even = _read_weights(lab, case.having(x=np.zeros_like(case.x)))
    if found := _wrong_keys(lab, case, even) or _misread_values(lab, even):
        return found
    weights = _read_weights(lab, case)
    if found := _finite_mask(weights):
        return found
    readings = _telling_readings(lab, weights)
    for reading in (*readings, even):
        if found := _wrong_total(reading) or _scaled_term(reading) or _wrong_between_runs(reading):
            return found
    return next(filter(None, map(_wrong_for_real_queries, (*readings, weights))), None) if _are_right(even) else None


def narrow_scores(lab: Lab) -> Diagnosis | None:
    """Finds scores that are summed or kept in 16 bits. Eight keys differ by eighths, which are lost beside 1,024."""
    sizes = lab.kernel.fitted(lab.case.sizes | {"tokens": 1, "keys": 8})
    case = replace(CaseMaker.of(lab.op).random(lab.noise, sizes), given=lab.case.given, fixed=False)
    plain = case.having(window=0, max_bias=0.0, softcap=0.0)
    require(isinstance(lab.format, Plain) and sizes["keys"] == 8 and lab.kernel.takes(plain))

    def weights_beside(shared: float) -> _Weights:
        x, keys = np.zeros_like(case.x), np.zeros((8, sizes["kv_heads"], case.k))
        x[..., :2], keys[..., 0], keys[..., 1] = 1, shared, np.arange(8)[:, None] / 8
        return _read_weights(lab, plain.having(x=x, k_cache=_encoded(lab.format, keys)))

    weights = weights_beside(1024).got[0, -1]
    if not (_are_right(weights_beside(0)) and weights.all() and np.unique(weights).size <= 3):
        return None
    detail = "sums or keeps the scores in half precision: it cannot tell a product of 1024.125 from one of 1024.25"
    return Diagnosis("half-precision", detail, "sum the products of a query and a key in float32")
