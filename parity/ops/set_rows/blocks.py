"""A cache of blocks. The rows that are written are the quantize op's to judge and to diagnose."""

from dataclasses import dataclass, replace

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Activation, Coded, Format, Plain, encode_activations
from parity.formats.plain import F8_E4M3
from parity.ops.base import ROOMY, Arithmetic, Case, Diagnosis, Finding, Lab, Layout, Sizes, Soundness, require
from parity.ops.quantize import Quantize
from parity.ops.quantize.causes import diagnose_quantizer
from parity.ops.quantize.recipes import peak_of

F = np.float32
LEAST_PEAK = F(1e-15)  # of an IQ4_NL block that gets a scale


def _over(numerator: Array | int, denominator: Array) -> Array:
    return np.asarray(np.where(denominator != 0, numerator / np.where(denominator != 0, denominator, 1), 0), F)


def encode(fmt: Format, x: Floats) -> Bytes:
    """Quantizes rows of floats as llama.cpp's x64 build does to fill a cache. The tests hold it to the dumps."""
    if isinstance(fmt, Activation | Plain):
        return encode_activations(fmt, x)
    if fmt is F8_E4M3:
        return F8_E4M3.encode(x)
    assert isinstance(fmt, Coded)
    blocks, top = x.reshape(len(x), -1, fmt.block_size), len(fmt.levels) - 1
    if fmt.min_field:
        # The first of each, which decides the sign of a zero.
        least, most = (
            np.take_along_axis(blocks, find(blocks, -1)[..., None], -1)[..., 0] for find in (np.argmin, np.argmax)
        )
        d = (most - least) / F(top)
        return fmt.pack(((blocks - least[..., None]) * _over(1, d)[..., None] + F(0.5)).clip(max=top), d, dmin=least)
    peak = peak_of(blocks.reshape(-1, fmt.block_size), "first").reshape(blocks.shape[:2]) + F(0)
    d = peak / F(min(fmt.levels))
    scaled = blocks * _over(1, d)[..., None]
    if not fmt.table:
        return fmt.pack((scaled + F(fmt.zero_point + 0.5)).clip(max=top), d)
    # Each value takes its nearest level. The scale is then fitted to those, with the values' squares as weights.
    levels, has_scale = np.array(fmt.levels, F), np.abs(peak) >= LEAST_PEAK
    codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, scaled, "right")
    weighted = blocks * blocks * levels[codes]
    d = _over(*(np.cumsum(weighted * factor, axis=-1)[..., -1] for factor in (blocks, levels[codes])))
    return fmt.pack(codes * has_scale[..., None], np.where(has_scale, d, 0))


def as_quantizing(case: Case) -> Case:
    return replace(case, op=Quantize(case.op.format), operands={"x": case.x})


def stored(case: Case) -> Array:
    cache = case["cache"].copy()
    cache[case["indices"]] = encode(case.op.format, case.x) if case.op.writes_blocks else case.x
    return cache


@dataclass(frozen=True)
class StoredBlocks(Arithmetic):
    case: Case

    @property
    def value(self) -> Array:
        return self.case.canonical(stored(self.case))

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        rows, indices, ideal = as_quantizing(self.case), self.case["indices"], self.value
        # On generated values a quantizer is only held to their nearness, since any rare tie may be among them.
        sound = rows.op.arithmetic(rows).judge(got[indices], None if self.case.generated else ideal[indices])
        bad = got != ideal
        bad[indices] = False if sound.bad is None else sound.bad
        return Soundness("wrong", bad=bad, ideal=ideal) if bad.any() else sound


@dataclass(frozen=True)
class _AsQuantizer:
    """The kernel on trial, made to fill a whole cache in order."""

    lab: Lab

    def _storing(self, case: Case) -> Case:
        cache = np.zeros(case.out_shape, np.uint8)
        return replace(self.lab.op.case(case.name, x=case.x, indices=np.arange(case.rows), cache=cache), fixed=False)

    def takes(self, case: Case) -> bool:
        return self.lab.kernel.takes(self._storing(case))

    def fitted(self, sizes: Sizes) -> Sizes:
        return self.lab.kernel.fitted(sizes)

    def output(self, case: Case, layout: Layout = ROOMY) -> Array:
        return self.lab.output(self._storing(case), layout)

    def attempt(self, case: Case) -> Array | None:
        return self.lab.kernel.attempt(self._storing(case))

    def judge(self, case: Case, got: Array) -> Finding:
        return self.lab.judge(self._storing(case), got)

    def expected(self, case: Case) -> Array | None:
        return self.lab.kernel.expected(case) if self.takes(case) else None


def diagnose_blocks(lab: Lab) -> Diagnosis | None:
    require(lab.op.writes_blocks)
    finding, indices = lab.finding, lab.case["indices"]
    output, bad, ideal = (
        None if array is None else array[indices] for array in (finding.output, finding.bad, finding.ideal)
    )
    require(bad is None or bad.any())
    written = replace(finding, case=as_quantizing(lab.case), output=output, bad=bad, ideal=ideal)
    found = diagnose_quantizer(Lab(_AsQuantizer(lab), None, written, lab.history))
    return None if found.cause == "unexplained" else found
