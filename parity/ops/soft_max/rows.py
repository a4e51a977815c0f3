"""The softmax of each row of x * scale + mask."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import F16, F32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Graph,
    InLlama,
    KnownFaults,
    Lab,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
    fitting,
    floats,
    sound_formulas,
)
from parity.ops.base.faults import mask_faults
from parity.ops.base.floats import LENGTHS, NOT_FINITE
from parity.ops.base.op import Op
from parity.ops.base.roles import Operand, Setting
from parity.ops.base.soundness import Arithmetic
from parity.ops.soft_max.arithmetic import estimate, usual_formulas
from parity.ops.soft_max.scores import ScoresSoftMax

HEADS = "heads"  # in the `given` of a traced node whose heads share one mask


def _scores(case: Case) -> Floats:
    return np.asarray(case.x * np.float32(case.settings["scale"]) + case.operands.get("mask", 0))


def _overflows(lab: Lab) -> Diagnosis | None:
    scores = _scores(lab.case)
    # Masked places stay masked, or a fault in handling them would vanish too.
    mask = np.where(np.isneginf(lab.case["mask"]), lab.case["mask"], 0) if "mask" in lab.case else None
    x = scores - scores.max(axis=1, keepdims=True)
    shifted = replace(lab.case.having(x=x if mask is None else np.where(mask < 0, 0, x), mask=mask), given={})
    if not np.isfinite(lab.got).all() and lab.is_right(shifted):
        return Diagnosis("not-stabilized", "overflows or underflows in exp: it is right once the row's largest is 0")
    return None


class SoftMax(Op):
    name = "soft_max"
    operands = (Operand("x"), Operand("mask", optional=True, neutral=0))
    settings: ClassVar = {"scale": Setting(1.0, usual=(1.0,), tried=(0.125, 0.08838834764), nudge=0.05)}

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return estimate(case.doubles("x") * case.settings["scale"], case.doubles("mask", 0.0))


class SoftMaxSignature(CSignature, of=SoftMax):
    def equivalent(self, case: Case) -> Case | None:
        """A traced node's scores, for a kernel that takes them by heads."""
        if HEADS not in case.given:
            return None
        x = case.x.reshape(int(case.given[HEADS]), -1, case.k)
        return replace(case.having(x=x, mask=case["mask"][: x.shape[1]]), op=ScoresSoftMax())


class SoftMaxCases(CaseMaker, of=SoftMax):
    # Attention's scores, and a vocabulary's logits.
    model_shapes = ((32, 4096), (512, 2304), (64, 32768), (1, 128_256))
    spread = 16

    def cases(self, noise: Noise) -> Iterator[Case]:
        causal = np.where(np.arange(256) <= np.array([[0], [9], [130]]), 0, -np.inf).astype(np.float32)
        yield self.op.case("real", x=real_activations(1, 576))
        yield self.op.case("causal", {"scale": 0.125}, x=noise.floats(3, 256) * 64, mask=causal)
        scaled = {"scale": 0.08838834764}
        yield self.op.case("scaled", scaled, x=noise.floats(8, 32) * 64)
        yield replace(
            self.op.case("biased", scaled, x=noise.floats(4, 45) * 64, mask=noise.floats(4, 45) * 8), probed=True
        )
        for k in LENGTHS:
            yield replace(self.op.case(f"length-{k}", x=noise.floats(3, k) * 8), probed=k > 3)
        yield self.op.case("far-from-zero", x=noise.floats(2, 32) * 8 + floats.both_signs(1000)[:, None])
        yield self.op.case("underflow", x=-np.abs(floats.EXP_EDGES)[None])
        hidden = np.full((1, 16), -np.inf, np.float32)
        yield replace(self.op.case("all-masked", x=noise.floats(1, 16), mask=hidden), advisory=NOT_FINITE)

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = super().pool(noise, sizes, optional, given)
        case.x[0] -= 2000  # a largest value that starts from 0 is then wrong
        if "mask" in case:
            # Padding on the left, a sliding window, and a causal mask. Each leaves a key.
            mask, (_, middle, _) = case["mask"], floats.start_middle_and_tail(noise, sizes["k"])
            mask[1, :-1] = mask[2, : middle.start] = mask[2, middle.stop :] = mask[3, middle.stop :] = -np.inf
            mask[5, 1:] = mask[-1, : middle.start] = -np.inf
        return case

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k if "mask" in case else 1  # a part of a row may be all masked


class SoftMaxInLlama(InLlama, of=SoftMax):
    nodes = ("SOFT_MAX",)
    libm = ("expf",)

    def ggml_graph(self, case: Case) -> Graph:
        no_alibi = 0.0
        return Graph("ggml_soft_max_ext", "x", "mask", case.settings["scale"], no_alibi)

    def quick_values(self, case: Case) -> Array:
        values = np.multiply(case.x, case.settings["scale"], dtype=np.float64)
        if "mask" in case:
            values += case["mask"]
        values -= values.max(axis=-1, keepdims=True)
        np.exp(values, out=values)
        values /= values.sum(axis=-1, keepdims=True)
        return np.asarray(values.reshape(-1, case.k))

    def of_node(self, node: TracedNode) -> list[Case]:
        node.refuse(node.float_param(1) > 0, "with ALiBi")
        node.refuse(node.format(2), "with sinks")
        x, given = node.numbers(0), {"scale": node.float_param(0)}
        if not node.format(1):
            return [node.by_rows(self.op, given, x=x)]
        mask = node.numbers(1, F32, F16)[:, :, : x.shape[2]]  # older releases pad it with more rows
        given |= {HEADS: x.shape[0] * x.shape[1]} if mask.shape[:2] == (1, 1) else {}
        return [node.by_rows(self.op, given, x=x, mask=node.repeated(mask, x.shape))]


class SoftMaxFaults(KnownFaults, of=SoftMax):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from mask_faults(case)
        yield from sound_formulas(usual_formulas(_scores))


class SoftMaxDiagnostics(Diagnostics, of=SoftMax):
    experiments: ClassVar = {**fitting.EXPERIMENTS, "an exp that overflows": _overflows}
