"""Faults in the floats of a block: where they lie, how they are decoded, and how precisely they are multiplied."""

from collections.abc import Iterator
from itertools import chain, permutations

import numpy as np

from parity.arrays import Array, Bytes, Doubles
from parity.formats import BF16, F16, F32, Activation, Coded, Format, Plain
from parity.formats.base import field_at, magnitudes, offset_of
from parity.numeric.precision import F16_LEAST_NORMAL
from parity.ops.base import Diagnosis, close, require
from parity.ops.blocks.lab import BlockLab

_MAGNITUDES = (np.arange(31)[:, None] << 10 | np.array([0, 1, 0x200, 0x355, 0x3FF])).ravel()
HALVES = np.concatenate([_MAGNITUDES, _MAGNITUDES | 0x8000]).astype(np.uint16).view(np.float16).astype(np.float64)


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
    starts = {offset_of(fmt, name) for name, *_ in fmt.fields}
    for field in filter(fmt.has_field, ("d", "dmin", "m")):
        own, size = offset_of(fmt, field), fmt.dtype[field].itemsize
        for offset in sorted({*starts, *range(own - 2, own + 3), fmt.block_bytes - size} - {own}):
            if 0 <= offset <= fmt.block_bytes - size:
                seen = data.reshape(len(data), -1, fmt.block_bytes).copy()
                seen[..., own : own + size] = seen[..., offset : offset + size]
                yield (
                    f"{field} at byte {offset} of a block ({field_at(fmt, offset)}), not {own}",
                    seen.reshape(data.shape),
                )


def tame_bytes(lab: BlockLab, rows: int, count: int) -> Bytes:
    """Bytes that make a finite, normal scale at whichever offset one is read."""
    return lab.noise.integers(0x28, 0x47, rows, count).astype(np.uint8)


def field_offsets(lab: BlockLab) -> Diagnosis | None:
    w = tame_bytes(lab, 4, lab.format.row_bytes(lab.unit))
    if lab.format.has_field("e"):
        w += 0x48
    case = lab.random(lab.unit, 4).having(**{lab.weights_role: w})
    got = lab.output(case)
    if lab.explains(case, got):
        return None
    reordered = ((f"a block's fields in the order {order}", seen) for order, seen in field_orders(lab.format, w))
    for what, seen in chain(_moved_scales(lab.format, w), reordered):
        if lab.reproduces(case.having(**{lab.weights_role: seen}), got):
            return Diagnosis("field-offset", f"reads {what}")
    if lab.takes_codes:
        case = lab.random(lab.unit, 4).having(x=tame_bytes(lab, 4, lab.activations.row_bytes(lab.unit)))
        got = lab.output(case)
        for order, seen in field_orders(lab.activations, case.x):
            if not lab.explains(case, got) and lab.reproduces(case.having(x=seen), got):
                return Diagnosis("field-offset", f"reads the activations' fields in the order {order}")
    return None


def precision(lab: BlockLab) -> Diagnosis | None:
    """Single products, all nearly right and most of them not quite."""
    require(lab.x_format is None or isinstance(lab.x_format, Activation) or lab.x_format is F32)
    require(not lab.history.on_device)  # it may hold scales in 16 bits, so that is not why it is wrong
    d = lab.noise.halves(16, lab.unit // lab.format.block_size, spread=0) * 8
    w, positions = lab.with_scales(lab.weights(16), d, dmin=0), np.arange(0, lab.unit, lab.unit // 16)
    scales = lab.noise.halves(len(positions), spread=0) * 8 if lab.multiplies else np.ones(1)
    got, want = lab.read(w, positions, scales), lab.format.exact_values(w)[:, positions] * scales
    size = magnitudes(lab.format, w)[:, positions] * scales
    if (
        close(got, want, size)[want != 0].mean() > 0.5
        or not close(got, want, np.maximum(size, F16_LEAST_NORMAL), 2.0**-6).all()
    ):
        return None
    kept = -np.log2((np.abs(got - want) / np.maximum(size, F16_LEAST_NORMAL)).max())
    like = next((name for name, most in (("bfloat16", 9), ("half precision", 13)) if kept < most), "a narrow float")
    return Diagnosis("half-precision", f"a single product is good to only {kept:.0f} bits, as in {like}")


def _misread(name: str, stored: Doubles, seen: Doubles, wrong: Array) -> Diagnosis:
    """Says how the scale field `name` is misread, from the values `stored` in it, those `seen` in the output, and a
    mask of the `wrong` ones."""
    given, taken = stored[wrong], seen[wrong]
    shown = int(np.argmin(np.abs(np.log2(np.abs(given) + 1e-300))))
    example = f"{given[shown]:.6g} acts as {taken[shown] + 0:.6g}"
    if (np.abs(given) < F16_LEAST_NORMAL).all():
        ratios = {0.0: "flushes it to zero", 0.5: "halves it", 2.0: "doubles it"}
        how = next((words for ratio, words in ratios.items() if close(taken, ratio * given).all()), "misreads it")
        what = " or ".join(kind for kind, some in (("subnormal", given.any()), ("zero", not given.all())) if some)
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


def _sweeps(lab: BlockLab) -> Iterator[tuple[str, Doubles, Doubles]]:
    """A scale's name, its values, and what one product is under each. The first value is 1."""
    fmt, block, stored = lab.format, lab.weights(1), np.concatenate([[1.0], HALVES])
    bases = {"d": lab.with_scales(block, d=1, dmin=0)}
    if isinstance(fmt, Coded) and fmt.min_field:
        bases[fmt.min_field] = lab.with_scales(block, d=0, dmin=1)
    for field, base in bases.items():
        position = np.nan_to_num(np.abs(lab.read(base)[0]), posinf=0).argmax()[None]
        if isinstance(fmt, Plain):
            values = np.array([*stored, *([2.0**-130, np.inf] if not lab.multiplies else [])], np.float32)
            w = fmt.encode(np.repeat(values[:, None], lab.unit, axis=1))
            yield "a weight", fmt.exact_values(w)[:, 0], lab.read(w, position)[:, 0]
        elif fmt.has_field("e"):
            powers = 2.0 ** np.array([0, *(range(-100, 100) if lab.multiplies else range(-128, 124))])
            w = lab.with_scales(np.repeat(base, len(powers), axis=0), d=powers[:, None])
            yield "the scale 2^(e - 128)", powers, lab.read(w, position)[:, 0]
        elif fmt.has_field(field):
            w = lab.with_scales(
                np.repeat(base, len(stored), axis=0), **{"d" if field == "d" else "dmin": stored[:, None]}
            )
            yield f"the weights' scale {field}", stored, lab.read(w, position)[:, 0]
        if lab.takes_codes or (lab.x_format is F32 and field == "d"):
            name = "the activations' scale" + (" in the term of the mins" if field != "d" else "")
            yield name, stored, lab.read(base, np.repeat(position, len(stored)), stored)[0]


def _scale_values(lab: BlockLab, ordinary: bool | None) -> Diagnosis | None:
    """Faults that show at ordinary values, those that do not, or for None both."""
    found = []
    for name, stored, products in _sweeps(lab):
        seen = products / products[0]
        # A device may round the activations' scales to BF16.
        wrong = ~(close(seen, stored, within=2.0**-6) if lab.history.on_device else close(seen, stored))
        usual = (np.abs(stored) > 2**-8) & (np.abs(stored) < 4)
        if np.isfinite(products[0]) and products[0] and wrong.any() and ordinary in (None, (wrong & usual).any()):
            found.append(_misread(name, stored, seen, wrong))
    return Diagnosis(found[0].cause, "; ".join(diagnosis.detail for diagnosis in found[:2])) if found else None


def ordinary_scales(lab: BlockLab) -> Diagnosis | None:
    """A diagnosis if the kernel misreads scales of ordinary size. It counts only if the rest of a block is read right:
    a kernel that drops all signs drops the scale's too."""
    if not (found := _scale_values(lab, ordinary=None if isinstance(lab.format, Plain) else True)):
        return None
    w = lab.with_scales(lab.weights(4), d=1, dmin=0)
    got, want = lab.read(w), lab.format.exact_values(w)
    factor = (got * want).sum() / (want * want).sum()
    require(isinstance(lab.format, Plain) or close(got, factor * want, factor * magnitudes(lab.format, w)).all())
    return found


def extreme_scales(lab: BlockLab) -> Diagnosis | None:
    return _scale_values(lab, ordinary=False)
