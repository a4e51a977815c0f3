"""What a matmul that takes float activations does with them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from parity.arrays import as_bytes
from parity.formats import F32, Activation
from parity.inputs.real import real_activations, real_weights
from parity.ops.base import RECORDED_BUILDS, Diagnosis, Inconclusive, close, last_passing, require
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul.arithmetic import NEAREST, MatmulArithmetic
from parity.ops.matmul.bound import bound_of
from parity.ops.quantize import quantizer_rounding
from parity.ops.quantize.recipes import Recipe, Scale, differences, peak_of
from parity.words import listed

BATCH = 32
MAX_ERROR_RATIO = 4  # a method whose mean error is within this factor of the best one's fits as well
MOST_ULPS = 32  # of the terms' total size: on long rows the bound itself is wide enough for a wrong method


def _methods_at(lab: BlockLab, k: int, tokens: int = 2) -> dict[str, str | None]:
    """The methods that give the kernel's values at one K, each with its cause."""
    case = lab.times(lab.weights(8, k), lab.noise.floats(1 if k > 2048 else tokens, k))
    got, soundness = lab.output(case), MatmulArithmetic(case, F32)
    usual = f"quantizes to {lab.activations}" if lab.activations.block_size > 1 else f"uses {lab.activations}"
    methods = [method for method in soundness.methods if not method.bound.outside(got).any()]
    errors = [np.abs(got - method.bound.exact).mean() for method in methods]
    fitting = {}
    for method, error in zip(methods, errors, strict=True):
        largest_misfit = 1 if method.may_fill_bound else MOST_ULPS / (k + 8)
        if error <= MAX_ERROR_RATIO * min(errors) and method.bound.misfit(got) <= largest_misfit:
            fitting[method.how or f"{usual}, as llama.cpp does"] = method.cause
    return fitting


def with_error(lab: BlockLab, found: Diagnosis) -> Diagnosis:
    """Adds how far a sound method is from the product with the unquantized activations, beside llama.cpp's."""
    require(lab.finding.verdict == "approximate")
    case = lab.times(real_weights(lab.format), real_activations(9, 1536))
    true = bound_of(case, F32, as_bytes(case["x_float"])).exact
    ours, theirs = (
        np.linalg.norm(output - true) / np.linalg.norm(true) for output in (lab.output(case), bound_of(case).exact)
    )
    beside = f"beside {theirs:.1e} with {lab.activations} activations as in the pinned llama.cpp"
    return replace(found, detail=f"{found.detail}. On real weights its relative error is {ours:.1e}, {beside}")


def with_methods(lab: BlockLab, found: Diagnosis) -> Diagnosis:
    """Adds, for each K that was run, whether and how the kernel quantizes."""
    require(lab.x_format is F32 and (lab.activations is not F32 or lab.finding.verdict == "approximate"))
    methods_at = cache(partial(_methods_at, lab))
    lengths = sorted(k for k in lab.history.lengths if k % lab.unit == 0)
    require(lengths and (methods_at(lengths[0]) or lab.finding.verdict != "wrong"))
    left, groups = [k for k in lengths if methods_at(k)], dict[str, list[int]]()
    require(left)
    while left:
        names = dict.fromkeys(name for k in left for name in methods_at(k))
        name = max(names, key=lambda method: sum(method in methods_at(k) for k in left))
        groups[name], left = [k for k in left if name in methods_at(k)], [k for k in left if name not in methods_at(k)]
    (low, below), *others = sorted(groups.items(), key=lambda group: group[1])
    if below == lengths:
        summary = f"at every K tried ({listed(lengths)}) it {low}"
    elif len(others) == 1 and below + others[0][1] == lengths:
        limit = last_passing(lambda k: low in methods_at(k), below[-1], others[0][1][0], lab.unit)
        summary = f"up to K = {limit} it {low}; above that it {others[0][0]}"
    else:
        summary = "; ".join(f"at K = {listed(where)} it {name}" for name, where in groups.items())
    in_batch = _methods_at(lab, below[0], BATCH) if lab.history.sees_batch else {}
    if in_batch and low not in in_batch:
        summary += f"; in a batch of {BATCH} tokens it {next(iter(in_batch))}"
    if lab.finding.verdict != "approximate":
        return replace(found, detail=f"{found.detail}. {summary[0].upper()}{summary[1:]}")
    cause = "method-depends-on-k" if others else methods_at(below[0])[low]
    if cause is None:
        return found
    return Diagnosis(cause, f"{summary}. llama.cpp uses {lab.activations} activations")


def _wrong_recipes() -> Iterator[Recipe]:
    peaks, ties = (("magnitude", 1), ("first", -1), ("largest", 1), ("half", 1)), ("away", "truncate", "floor", "nudge")
    for (peak, sign), top, tie in product(peaks, (127, 128, 127.5), ties):
        # Where it cuts, the last bit of the scaled peak decides between 127 and 126.
        scalings = ("direct", "reciprocal", "divide") if tie != "away" or top == 127.5 else ("direct",)
        for scaling, clamps in product(scalings, (True, False) if top > 127 else (True,)):
            yield Recipe(Scale(peak, sign * top, "quotient"), scaling, tie, clamps=clamps)


def wrong_quantizer(lab: BlockLab) -> Diagnosis | None:
    """A diagnosis if a kernel that takes float activations quantizes them by a known wrong recipe, and else None."""
    require(lab.x_format is F32 and isinstance(x_format := lab.activations, Activation))
    w, x = lab.with_scales(lab.weights(8, 2 * lab.unit), dmin=0), lab.noise.floats(2, 2 * lab.unit)
    got = lab.output(case := lab.times(w, x))
    if lab.explains(case, got):
        for size in (0, 1e-30, 1e-8):
            if not np.isfinite(lab.output(lab.times(w, x * np.float32(size)))).all():
                return Diagnosis("zero-block", f"gives NaN or Inf for activations whose largest magnitude is {size:g}")
        return None
    unquantized, weights = bound_of(case, F32, as_bytes(x)), lab.format.exact_values(w)
    if unquantized.misfit(got) * (case.k + 8) > 2**20:  # off by 1/16 of the terms' size, more than any wrong rounding
        return None
    for width, recipe in product(dict.fromkeys((x_format.block_size, 32, case.k)), _wrong_recipes()):
        blocks, scale = x.reshape(-1, width), recipe.scale
        d, levels = scale.of(peak_of(blocks, scale.peak))[:, None], recipe.levels(blocks, -128, 127)
        tried = (
            np.einsum("tk,rk->tr", (levels * stored).reshape(x.shape), weights) for stored in (d, d.astype(np.float16))
        )
        if any(close(got, values, unquantized.allowed, 1).all() for values in tried):
            sound = Scale("first", -127, "quotient") if scale.top < 0 else Scale("magnitude", 127, "quotient")
            if found := differences(recipe, Recipe(sound, recipe.scaling, "away")):
                return Diagnosis(next(iter(found)), f"in quantizing the activations, {listed(found.values())}")
    return None


def tie_rule(lab: BlockLab) -> Diagnosis | None:
    """A diagnosis if the kernel breaks ties otherwise when it quantizes activations. Its sums are the reference's, for
    it differs first where activations lie halfway between two codes."""
    case, x_format, closest = lab.case, lab.activations, lab.history.closest
    if not (isinstance(x_format, Activation) and closest and closest.build in RECORDED_BUILDS):
        raise Inconclusive
    scale = Scale("magnitude", 127, "quotient")
    rule = quantizer_rounding(closest.build, x_format)
    found = [
        differences(
            Recipe(scale, rounding.scaling, rounding.ties, rounding.fused),
            Recipe(scale, rule.scaling, rule.ties, rule.fused),
        )
        for rounding in NEAREST
        if not bound_of(case, x_format, x_format.quantize(case["x_float"], rounding)).outside(lab.got).any()
    ]
    if not (fewest := min(found, key=len, default=None)):
        return None
    return Diagnosis(
        next(iter(fewest)), f"sums as {closest} does, but in quantizing the activations {listed(fewest.values())}"
    )
