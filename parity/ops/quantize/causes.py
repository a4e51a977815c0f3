"""Says in which fields a quantizer's bytes differ, and which way of scaling, rounding or packing gives them."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Activation, Coded, Format, Plain
from parity.formats.base import offset_of
from parity.formats.coded import read_bits
from parity.inputs.noise import Noise
from parity.numeric.precision import F16_LEAST_NORMAL, half_toward_zero
from parity.ops.base import Diagnosis, Lab, close, require
from parity.ops.blocks.bits import bit_places, find_bits, name_bits
from parity.ops.blocks.scales import field_orders
from parity.ops.quantize.arithmetic import searches
from parity.ops.quantize.cases import quantize_cases
from parity.ops.quantize.recipes import Recipe, differences, peak_of, recipes_for, scales_for
from parity.words import listed, ranges

ORDINARY_CASES = ("real", "blocks-9", "blocks-3")
ROUNDING_CASES = ("equal-peaks", "ties", "tiny-and-large", "bf16-valued")
FIRST_PASS_VALUES = 1024  # values that a recipe must get right before it is tried on all


@dataclass(frozen=True)
class Blocks:
    """One block a row."""

    format: Format
    x: Floats
    got: Bytes
    want: Bytes

    def __getitem__(self, index: Array | slice) -> "Blocks":
        return Blocks(self.format, self.x[index], self.got[index], self.want[index])

    def field(self, name: str) -> tuple[Array, Array]:
        return self.format.blocks(self.got)[name][:, 0], self.format.blocks(self.want)[name][:, 0]

    @property
    def differ(self) -> Array:
        return np.asarray((self.got != self.want).any(axis=1))

    def by_field(self) -> dict[str, int]:
        ends = [offset_of(self.format, name) for name, *_ in self.format.fields[1:]]
        counts = (int(part.any(axis=1).sum()) for part in np.hsplit(self.got != self.want, ends))
        return {name: count for (name, *_), count in zip(self.format.fields, counts, strict=True) if count}


def _gather(lab: Lab, names: tuple[str, ...], with_failure: bool) -> Blocks:
    fmt, finding, parts = lab.format, lab.finding, []
    if with_failure and finding.output is not None and finding.ideal is not None:
        parts.append((lab.case.x, finding.output, finding.ideal))
    cases = {case.name: case for case in quantize_cases(lab.op, Noise(str(lab.op)))}
    for case in (cases[name] for name in names if name in cases):
        if (expected := lab.kernel.expected(case)) is not None:
            parts.append((case.x, case.canonical(lab.output(case)), expected))
    require(parts)
    widths = fmt.block_size, fmt.block_bytes, fmt.block_bytes
    x, got, want = (np.vstack([part[at].reshape(-1, width) for part in parts]) for at, width in enumerate(widths))
    return Blocks(fmt, x, got, want)


def _conversion(fmt: Plain, blocks: Blocks) -> Diagnosis | None:
    differing = blocks[blocks.differ]
    x, got, want = differing.x[:, 0], fmt.exact_values(differing.got)[:, 0], fmt.exact_values(differing.want)[:, 0]
    example = f"{x[0]:.9g} becomes {got[0]:.9g}, not {want[0]:.9g}"
    tiny = F16_LEAST_NORMAL if fmt.name == "F16" else np.finfo(np.float32).tiny
    normal = (np.abs(x) >= tiny) & np.isfinite(want)
    if (np.abs(x) < tiny).all():
        return Diagnosis("subnormal-scale", f"{'misrounds' if got.any() else 'flushes'} subnormal results: {example}")
    if not np.isfinite(want).any():
        return Diagnosis(
            "saturation", f"keeps no Inf or NaN: {example}", "give Inf for what is too large, and keep NaN"
        )
    if normal.any() and (2 * x == got + want)[normal].all():
        rule = "away from" if (np.abs(got) > np.abs(want))[normal].all() else "toward"
        return Diagnosis("tie-rule", f"rounds ties {rule} zero, not to even: {example}", "round ties to even")
    next_to_it = np.abs(differing.got.view("<i2").astype(int) - differing.want.view("<i2"))[:, 0] == 1
    if normal.any() and (next_to_it & (np.abs(got) < np.abs(x)))[normal].all():
        return Diagnosis("truncation", f"cuts off the low bits where the reference rounds to nearest: {example}")
    return None


def _packing(blocks: Blocks) -> Diagnosis | None:
    """The right values in the wrong places."""
    fmt = blocks.format
    if blocks.differ.mean() < 0.5:
        return None
    for order, seen in field_orders(fmt, blocks.got):
        if (seen == blocks.want).all(axis=1).mean() > 0.9:
            return Diagnosis("field-offset", f"writes a block's fields in the order {order}")
    if not isinstance(fmt, Coded):
        return None
    parts = (
        ("layout", "code", fmt.code_bits),
        ("group-scales", "scale", fmt.scale_bits),
        ("mins", "min", fmt.min_bits),
    )
    for cause, noun, pieces in parts:
        if not pieces:
            continue
        places, some = bit_places(fmt, pieces), blocks[:48]
        found = find_bits(read_bits(fmt, fmt.blocks(some.want), pieces, len(places))[:, 0], places, some.got)
        if found is not None and (wrong := (found != places) & (found >= 0)).any():
            first = int(wrong.any(axis=1).argmax())
            bits, moved = np.flatnonzero(wrong[first]), ranges(noun, np.flatnonzero(wrong.any(axis=1)))
            return Diagnosis(
                "high-bits" if noun == "code" and not wrong[:, : pieces[0].width].any() else cause,
                f"stores {ranges('bit', bits)} of {noun} {first} in {name_bits(fmt, found[first, bits])}, not in "
                f"{name_bits(fmt, places[first, bits])}; misplaced: {moved}",
            )
    return None


def _fitting(fmt: Coded, x: Floats, data: Bytes, half_cut: bool = False) -> list[Recipe]:
    """The recipes that give these blocks' scales and codes."""
    parts, ends = fmt.unpack(data), (min(fmt.levels), max(fmt.levels))
    d, q, few = parts.d[:, 0], parts.q[:, 0], max(FIRST_PASS_VALUES // fmt.block_size, 8)
    peaks = {kind: peak_of(x, kind) for kind in {scale.peak for scale in scales_for(fmt)}}

    def stored(values: Floats) -> Array:
        return half_toward_zero(values) if half_cut else values.astype(fmt.dtype["d"])

    scales = [scale for scale in scales_for(fmt) if np.array_equal(stored(scale.of(peaks[scale.peak])), d)]
    sieve = np.linspace(0, len(x) - 1, few).astype(int)
    for clamps, spills in ((True, False), (False, False), *([(False, True)] if len(fmt.levels) == 16 else [])):
        recipes = (replace(recipe, clamps=clamps, spills=spills) for scale in scales for recipe in recipes_for(scale))
        likely = [recipe for recipe in recipes if np.array_equal(recipe.levels(x[sieve], *ends), q[sieve])]
        if found := [recipe for recipe in likely if np.array_equal(recipe.levels(x, *ends), q)]:
            return found
    return []


def _recipe(fmt: Coded, blocks: Blocks) -> Diagnosis | None:
    ours = _fitting(fmt, blocks.x, blocks.got)
    if not ours and _fitting(fmt, blocks.x, blocks.got, half_cut=True):
        return Diagnosis("truncation", "cuts its scale to half precision, where the reference rounds to nearest")
    theirs = _fitting(fmt, blocks.x, blocks.want) if ours else []
    found = min((differences(*pair) for pair in product(ours, theirs)), key=len, default=None)
    return Diagnosis(next(iter(found)), "; ".join(found.values()).removeprefix("it ")) if found else None


def _sums(fmt: Activation, blocks: Blocks, field: str) -> Diagnosis:
    parts = fmt.unpack(blocks.got)
    got, d, q = blocks.field(field)[0], parts.d[:, 0], parts.q[:, 0]
    formulas: dict[str, Array] = {
        "0": 0 * got,
        "the sum of the floats": blocks.x.astype(np.float64).sum(axis=1),
        "the sum of the codes times d after d is rounded to half precision": d * q.sum(axis=1).astype(np.float32),
        "the sum of the codes, without d": q.sum(axis=1),
    }
    for name, values in formulas.items():
        if values.shape == got.shape and (values.astype(got.dtype) == got).mean() > 0.95:
            return Diagnosis("block-sum", f"has the right d and codes, but its {field} is {name}")
    return Diagnosis("block-sum", f"has the right d and codes, but not the right {field}")


def _only_scales(blocks: Blocks) -> Diagnosis | None:
    got, want = (scales.astype(np.float64) for scales in blocks.field("d"))
    usable = (np.abs(got) >= F16_LEAST_NORMAL) & np.isfinite(got)
    if "qs" in blocks.by_field() or usable.mean() < 0.5:
        return None
    got, want = got[usable], want[usable]
    if close(got * want, np.ones(1), within=2.0**-9).all():
        return Diagnosis(
            "scale-misread", "has the right codes, but stores 1 / d as the scale", "store d, not its inverse"
        )
    factor = np.median(got / want)
    if abs(factor - 1) > 2.0**-9 and close(got, factor * want, within=2.0**-9).all():
        return Diagnosis("constant-factor", f"has the right codes, but its scale is {factor:.3g} times the right one")
    return None


def _tiny_blocks(blocks: Blocks) -> Diagnosis:
    (got, want), peaks = blocks.field("d"), np.abs(blocks.x).max(axis=1)
    first = int((got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}")).argmax())
    example = (
        f"a block whose largest magnitude is {peaks[first]:.3g} gets the scale {got[first]:.6g}, not {want[first]:.6g}"
    )
    is_subnormal = np.abs(want[got != want]) < np.finfo(want.dtype).tiny
    if np.isfinite(got).all() and (got != want)[want != 0].any() and is_subnormal.all():
        return Diagnosis("subnormal-scale", f"{'misrounds' if got.any() else 'flushes'} subnormal scales: {example}")
    if "d" not in blocks.by_field():
        example = f"a block whose largest magnitude is {peaks[0]:.3g} has the right scale, but other codes"
    return Diagnosis("zero-block", f"differs only in zero and tiny blocks: {example}")


def _cause(lab: Lab, blocks: Blocks) -> Diagnosis | None:
    fmt = lab.format
    if found := _packing(_gather(lab, (*ORDINARY_CASES, "bf16-valued"), with_failure=False)):
        return found
    if not fmt.has_field("d"):
        return None
    ordinary = blocks[np.abs(blocks.field("d")[1]) >= F16_LEAST_NORMAL]
    tiny = blocks[blocks.differ & (np.abs(blocks.field("d")[1]) < F16_LEAST_NORMAL)]
    is_edge = np.abs(lab.case.x).reshape(-1, fmt.block_size).max(axis=1).min() < 1e-2 and lab.finding.verdict == "wrong"
    if len(tiny.x) and (not ordinary.differ.any() or (is_edge and not np.isfinite(tiny.field("d")[0]).all())):
        return _tiny_blocks(tiny)
    if isinstance(fmt, Activation) and len(fields := ordinary.by_field()) == 1 and not fields.keys() & {"d", "qs"}:
        return _sums(fmt, ordinary, *fields)
    if isinstance(fmt, Coded) and fmt.groups == 1 and (np.diff(fmt.levels) % 256 == 1).all():
        return _recipe(fmt, ordinary) or _only_scales(ordinary)
    return _only_scales(ordinary)


def _same_search(blocks: Blocks) -> Diagnosis:
    if np.array_equal(blocks.format.exact_values(blocks.got), blocks.format.exact_values(blocks.want)):
        fix = "where a scale is stored as 0, keep the codes that the search chose, or pass --accept rounding"
        return Diagnosis("zero-block", "gives llama.cpp's values, and differs only in what a scale of 0 hides", fix)
    how = "follows llama.cpp's search, and takes another branch at near-ties, as fused multiply-adds (FMA) make it"
    return Diagnosis("fused-multiply-add", how)


def diagnose_quantizer(lab: Lab) -> Diagnosis:
    fmt = lab.format
    if isinstance(fmt, Plain):
        blocks = _gather(lab, ("rounding-borders",), with_failure=True)
        require(blocks.differ.any())
        found, where = _conversion(fmt, blocks), f"{blocks.differ.sum():,} of {len(blocks.x):,} probed values differ"
    else:
        blocks = _gather(lab, ROUNDING_CASES, with_failure=True)
        fields = listed(f"{name} in {count}" for name, count in blocks.by_field().items())
        found, where = _cause(lab, blocks), f"Of {len(blocks.x)} probed blocks, {blocks.differ.sum()} differ: {fields}"
    if searches(fmt) and lab.finding.verdict == "rounding" and not lab.finding.cause:
        found = _same_search(blocks)
    if lab.finding.verdict == "approximate" and not found:
        real = _gather(lab, ("real",), with_failure=False)
        ours, theirs = (
            np.linalg.norm(fmt.exact_values(data) - real.x) / np.linalg.norm(real.x) for data in (real.got, real.want)
        )
        where = f"On real weights its relative error is {ours:.3g}, beside llama.cpp's {theirs:.3g}. {where}"
    if found:
        return replace(found, detail=f"{found.detail}. {where}")
    if lab.finding.cause:
        return Diagnosis(lab.finding.cause, f"{lab.finding.detail}. {where}")
    return Diagnosis("unexplained", f"{where}. None of the usual ways to scale, round and pack gives its bytes")
