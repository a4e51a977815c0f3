"""Faults in the floats of a block: where they lie, how they are decoded, and how precisely they are multiplied."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, permutations

import numpy as np

from parity.arrays import Array, Bytes, Doubles
from parity.formats import Activation, Coded, Format, Plain
from parity.formats.plain import BF16, F16, F32
from parity.inputs.decoder_case import DecoderCase
from parity.judge.diagnosis.causes import Diagnosis
from parity.judge.diagnosis.lab import Lab, close, require

LEAST_NORMAL_HALF = 2.0**-14
_MAGNITUDES = (np.arange(31)[:, None] << 10 | np.array([0, 1, 0x200, 0x355, 0x3FF])).ravel()
HALVES = np.concatenate([_MAGNITUDES, _MAGNITUDES | 0x8000]).astype(np.uint16).view(np.float16).astype(np.float64)


def constant_factor(lab: Lab) -> Diagnosis | None:
    if isinstance(lab.case, DecoderCase):
        # A norm or a soft_max with any fault in its sum is off by one factor within each row, so all cases must agree.
        failed = sorted((it for it in lab.tally.findings if it.verdict == "wrong"), key=lambda it: -it.case.x.size)
    else:
        case = lab.random(3 * lab.unit)
        failed = [lab.judge(case, lab.output(case))]
    runs = [(it.case, it.output, it.ideal) for it in failed if it.output is not None and it.ideal is not None]
    if not runs:
        return None
    _, got, ideal = runs[0]
    usable = np.isfinite(ideal) & (ideal != 0)
    require(usable.sum() >= 8)
    factor = float(np.median(got[usable] / ideal[usable].astype(np.float64)))
    if not np.isfinite(factor) or factor == 0 or abs(factor - 1) < 2**-20:
        return None
    for case, got, ideal in runs:
        if not (
            close(got, factor * ideal)[np.isfinite(got)].all() or lab.explains(case, (got / factor).astype(got.dtype))
        ):
            return None
    ratio = Fraction(factor).limit_denominator(256)
    shown = str(ratio) if abs(ratio / Fraction(factor) - 1) < 2**-20 else f"{factor:.7g}"
    return Diagnosis("constant-factor", f"every value is {shown} times the right one")


def field_orders(fmt: Format, data: Bytes) -> Iterator[tuple[str, Bytes]]:
    """The blocks that a kernel sees if its struct lists the fields in another order."""
    names = [name for name, *_ in fmt.fields]
    for fields in list(permutations(fmt.fields))[1:]:
        theirs, seen = np.ascontiguousarray(data).view(np.dtype(list(fields))), np.empty_like(fmt.blocks(data))
        for name in names:
            seen[name] = theirs[name]
        yield f"{', '.join(name for name, *_ in fields)}; {fmt} has {', '.join(names)}", seen.view(np.uint8)


def _moved_scales(fmt: Format, data: Bytes) -> Iterator[tuple[str, Bytes]]:
    """The blocks that a kernel sees if it takes one scale from near its place, or from another field's."""
    starts = {fmt.offset_of(name) for name, *_ in fmt.fields}
    for field in filter(fmt.has_field, ("d", "dmin", "m")):
        own, size = fmt.offset_of(field), fmt.dtype[field].itemsize
        for offset in sorted({*starts, *range(own - 2, own + 3), fmt.block_bytes - size} - {own}):
            if 0 <= offset <= fmt.block_bytes - size:
                seen = data.reshape(len(data), -1, fmt.block_bytes).copy()
                seen[..., own : own + size] = seen[..., offset : offset + size]
                yield (
                    f"{field} at byte {offset} of a block ({fmt.field_at(offset)}), not {own}",
                    seen.reshape(data.shape),
                )


def tame_bytes(lab: Lab, rows: int, count: int) -> Bytes:
    """Bytes that make a finite, normal scale at whichever offset one is read."""
    return lab.noise.integers(0x28, 0x47, rows, count).astype(np.uint8)


def field_offsets(lab: Lab) -> Diagnosis | None:
    w = tame_bytes(lab, 4, lab.format.row_bytes(lab.unit))
    if lab.format.has_field("e"):
        w += 0x48
    case = replace(lab.random(lab.unit, 4), w=w) if lab.is_matmul else lab.unpacking(w)
    got = lab.output(case)
    if lab.explains(case, got):
        return None
    reordered = ((f"a block's fields in the order {order}", seen) for order, seen in field_orders(lab.format, w))
    for what, seen in chain(_moved_scales(lab.format, w), reordered):
        if lab.reproduces(replace(case, w=seen) if lab.is_matmul else lab.unpacking(seen), got):
            return Diagnosis("field-offset", f"reads {what}")
    if lab.takes_codes:
        case = replace(lab.random(lab.unit, 4), x=tame_bytes(lab, 4, lab.op.activations.row_bytes(lab.unit)))
        got = lab.output(case)
        for order, seen in field_orders(lab.op.activations, case.x):
            if not lab.explains(case, got) and lab.reproduces(replace(case, x=seen), got):
                return Diagnosis("field-offset", f"reads the activations' fields in the order {order}")
    return None


def precision(lab: Lab) -> Diagnosis | None:
    """Single products, all nearly right and most of them not quite."""
    require(lab.x_format is None or isinstance(lab.x_format, Activation) or lab.x_format is F32)
    d = lab.noise.halves(16, lab.unit // lab.format.block_size, spread=0) * 8
    w, positions = lab.with_scales(lab.weights(16), d, dmin=0), np.arange(0, lab.unit, lab.unit // 16)
    scales = lab.noise.halves(len(positions), spread=0) * 8 if lab.is_matmul else np.ones(1)
    got, want = lab.read(w, positions, scales), lab.format.exact_values(w)[:, positions] * scales
    size = lab.format.magnitudes(w)[:, positions] * scales
    if close(got, want, size)[want != 0].mean() > 0.5 or not close(got, want, np.maximum(size, 2**-14), 2.0**-6).all():
        return None
    kept = -np.log2((np.abs(got - want) / np.maximum(size, 2**-14)).max())
    like = "bfloat16" if kept < 9 else "half precision" if kept < 13 else "a narrow float"
    return Diagnosis("half-precision", f"a single product is good to only {kept:.0f} bits, as in {like}")


def _misread(name: str, stored: Doubles, seen: Doubles, wrong: Array) -> Diagnosis:
    given, taken = stored[wrong], seen[wrong]
    shown = int(np.argmin(np.abs(np.log2(np.abs(given) + 1e-300))))
    example = f"{given[shown]:.6g} acts as {taken[shown] + 0:.6g}"
    if (np.abs(given) < LEAST_NORMAL_HALF).all():
        ratios = {0.0: "flushes it to zero", 0.5: "halves it", 2.0: "doubles it"}
        how = next((words for ratio, words in ratios.items() if close(taken, ratio * given).all()), "misreads it")
        what = "subnormal" if given.all() else "subnormal or zero" if given.any() else "zero"
        return Diagnosis("subnormal-scale", f"where {name} is {what}, {how}: {example}")
    as_brain = BF16.dequantize(stored.astype(np.float16)[None].view(np.uint8))[0] / np.float64(2.0**-7)
    hows = {
        f"drops the sign of {name}": np.abs(stored),
        f"ignores {name}": np.ones_like(stored),
        f"multiplies twice by {name}": stored**2,
        f"divides by {name}": 1 / stored,
        f"reads {name} as a bfloat16": as_brain,
        f"reads {name} as an F16": F16.dequantize(BF16.encode(stored.astype(np.float32)[None]))[0] / np.float64(1.875),
    }
    usual = (np.abs(stored) > 2**-6) & (np.abs(stored) < 2**6)
    for how, values in hows.items():
        if wrong[usual].any() and close(seen, values)[usual].all():
            return Diagnosis("scale-misread", how)
    span = f"from {np.abs(given).min():.3g} to {np.abs(given).max():.3g}"
    return Diagnosis(
        "scale-misread", f"misreads {name} at {wrong.sum()} of {wrong.size} values, in size {span}: {example}"
    )


def _sweeps(lab: Lab) -> Iterator[tuple[str, Doubles, Doubles]]:
    """A scale's name, its values, and what one product is under each. The first value is 1."""
    fmt, block, stored = lab.format, lab.weights(1), np.concatenate([[1.0], HALVES])
    bases = {"d": lab.with_scales(block, d=1, dmin=0)}
    if isinstance(fmt, Coded) and fmt.min_field:
        bases[fmt.min_field] = lab.with_scales(block, d=0, dmin=1)
    for field, base in bases.items():
        position = np.nan_to_num(np.abs(lab.read(base)[0]), posinf=0).argmax()[None]
        if isinstance(fmt, Plain):
            values = np.array([*stored, *[2.0**-130, np.inf] * (not lab.is_matmul)], np.float32)
            w = fmt.encode(np.repeat(values[:, None], lab.unit, axis=1))
            yield "a weight", fmt.exact_values(w)[:, 0], lab.read(w, position)[:, 0]
        elif fmt.has_field("e"):
            powers = 2.0 ** np.array([0, *(range(-100, 100) if lab.is_matmul else range(-128, 124))])
            w = lab.with_scales(np.repeat(base, len(powers), axis=0), d=powers[:, None])
            yield "the scale 2^(e - 128)", powers, lab.read(w, position)[:, 0]
        elif fmt.has_field(field):
            w = lab.with_scales(
                np.repeat(base, len(stored), axis=0), **{"d" if field == "d" else "dmin": stored[:, None]}
            )
            yield f"the weights' scale {field}", stored, lab.read(w, position)[:, 0]
        if lab.takes_codes or (lab.x_format is F32 and field == "d"):
            name = "the activations' scale" + " in the term of the mins" * (field != "d")
            yield name, stored, lab.read(base, np.repeat(position, len(stored)), stored)[0]


def _scale_values(lab: Lab, ordinary: bool | None) -> Diagnosis | None:
    """Faults that show at ordinary values, those that do not, or for None both."""
    found = []
    for name, stored, products in _sweeps(lab):
        seen = products / products[0]
        wrong = ~close(seen, stored)
        usual = (np.abs(stored) > 2**-8) & (np.abs(stored) < 4)
        if np.isfinite(products[0]) and products[0] and wrong.any() and ordinary in (None, (wrong & usual).any()):
            found.append(_misread(name, stored, seen, wrong))
    return Diagnosis(found[0].cause, "; ".join(it.detail for it in found[:2])) if found else None


def ordinary_scales(lab: Lab) -> Diagnosis | None:
    """Only if the rest of a block is read right: a kernel that drops all signs drops the scale's too."""
    if not (found := _scale_values(lab, ordinary=None if isinstance(lab.format, Plain) else True)):
        return None
    w = lab.with_scales(lab.weights(4), d=1, dmin=0)
    got, want = lab.read(w), lab.format.exact_values(w)
    factor = (got * want).sum() / (want * want).sum()
    require(isinstance(lab.format, Plain) or close(got, factor * want, factor * lab.format.magnitudes(w)).all())
    return found


def extreme_scales(lab: Lab) -> Diagnosis | None:
    return _scale_values(lab, ordinary=False)
