"""The softmax of attention's scores x [heads, tokens, k]: of x * scale + slope * mask, beside each head's sink."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import F16, F32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.alibi import ratios_and_powers, slope_roundings, slopes
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Estimate,
    Ggml,
    Graph,
    InLlama,
    KnownFaults,
    Lab,
    Number,
    Pool,
    Rewrite,
    Sizes,
    TracedNode,
    fitting,
    floats,
    misreadings,
    require,
    sound_formulas,
    written_out,
    wrong_formulas,
)
from parity.ops.base.faults import mask_faults
from parity.ops.base.op import Op
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.soundness import Arithmetic
from parity.ops.soft_max.arithmetic import estimate, usual_formulas
from parity.ops.soft_max.masks import QUERIES_LAST, first_position, whole_mask, with_mask, without_mask

SCORES = ("heads", "tokens", "k")
CAUSALITIES: dict[Number, str] = {0: "lets a query see later keys", 1: "masks causally"}
ALIGNMENTS: dict[Number, str] = {
    0: "takes the first query's own key to be key 0, whatever comes before it (n_past = 0)",
    QUERIES_LAST: "takes the queries to be the last keys, whatever n_past is",
}


def _slopes(case: Case) -> Doubles:
    """[heads, 1, 1]. Only a misreading has slopes of its own."""
    own = case.doubles("slopes") if "slopes" in case else slopes(case.settings["max_bias"], len(case.x))
    return own[:, None, None]


def slopes_in_float32(max_bias: float, heads: int) -> Floats:
    exponents, powers = ratios_and_powers(max_bias, heads)
    return floats.libm("powf", floats.libm("powf", 2.0, exponents), powers)


def _sinks(case: Case) -> Doubles:
    return case.doubles("sinks", -np.inf).reshape(-1, 1, 1)


def _scores(case: Case) -> Floats:
    slope = slopes_in_float32(case.settings["max_bias"], len(case.x))[:, None, None]
    return np.asarray(case.x * np.float32(case.settings["scale"]) + slope * whole_mask(case))


def _hidden_keys(lab: Lab) -> Diagnosis | None:
    case = lab.case
    is_hidden = np.broadcast_to(whole_mask(case) == -np.inf, case.x.shape).reshape(lab.got.shape)
    require(is_hidden.any() and lab.explains(case, np.where(is_hidden, 0, lab.got)))
    if (lab.got == case.x.reshape(lab.got.shape))[lab.bad].all():
        return Diagnosis("not-written", "leaves the scores of hidden keys as they were, where llama.cpp writes 0")
    gives = f"gives {lab.got[lab.bad][0]:g}, not 0, for a hidden one"
    return Diagnosis("wrong-formula", f"is right for the keys that a query sees, but {gives}")


def _overflows(lab: Lab) -> Diagnosis | None:
    case = lab.case.having(sinks=None)
    require(not np.isfinite(lab.got).all() and not np.isfinite(lab.output(case)).all())
    shift = np.nan_to_num(_scores(case).max(axis=-1, keepdims=True), neginf=0) / np.float32(case.settings["scale"])
    if lab.is_right(case.having(x=case.x - shift)):
        return Diagnosis("not-stabilized", "overflows or underflows in exp: it is right once the row's largest is 0")
    return None


def _with_slopes(wrong: Callable[[Doubles, Mapping[str, Number]], Array], case: Case) -> Case:
    return case.having(slopes=wrong(slopes(case.settings["max_bias"], len(case.x)), case.settings))


def _with_edges_moved(newest: int, oldest: int, case: Case) -> Case:
    return with_mask(case, whole_mask(case, newest, oldest))


def _with_sink_term(term: Callable[[Doubles], Doubles], case: Case) -> Estimate:
    """The softmax whose sum has `term(sink)` in place of exp(sink - largest score)."""
    scores = case.doubles("x") * case.settings["scale"] + _slopes(case) * whole_mask(case)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    values = powers / (powers.sum(axis=-1, keepdims=True) + term(_sinks(case)))
    return Estimate(values, (np.abs(values) + 1e-3) * 2.0**-14)


class ScoresSoftMax(Op):
    name = "soft_max_ext"
    axes = ("heads",)
    sizes: ClassVar = {"tokens": Size("k")}
    operands = (
        Operand("x", SCORES),
        Operand("mask", ("tokens", "k"), optional=True, neutral=0),
        Operand("sinks", ("heads",), optional=True, neutral=-np.inf),
        Operand("slopes", ("heads",), optional=True),
    )
    out = Operand("out", SCORES)
    settings: ClassVar = {
        "scale": Setting(1.0, usual=(1.0,), tried=(0.125, 0.08838834764), nudge=0.05),
        "max_bias": Setting(0.0, usual=(0.0, 8.0), tried=(0.0, 8.0, 5.5), meanings={0: "leaves out ALiBi"}),
        "causal": Setting(0, usual=(0, 1), tried=(1, 1), meanings=CAUSALITIES, is_flag=True),
        "window": Setting(0, usual=(0,), meanings={0: "has no window"}),
        "n_past": Setting(QUERIES_LAST, tuple(ALIGNMENTS), meanings=ALIGNMENTS),
    }

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        return super().resolve({**given, "causal": bool(given.get("causal") or given.get("window"))}, k)

    def is_valid(self, case: Case) -> bool:
        return not case.settings["causal"] or 0 <= first_position(case) <= case.k - case.tokens

    def work(self, sizes: Sizes) -> int:
        return sizes["heads"] * sizes["tokens"] * sizes["k"]

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        settings, slope = case.settings, _slopes(case)
        bias, of_bias = slope * whole_mask(case), np.zeros(1)
        if settings["max_bias"] > 0:
            of_bias = np.abs(bias) * (slope_roundings(settings["max_bias"], len(slope))[:, None, None] + 2)
            # A row may be shifted at will, so some kernels add slope * key, which is large where the distance is small.
            of_bias += 4 * settings["causal"] * slope * (first_position(case) + np.arange(case.tokens))[:, None]
        return estimate(case.doubles("x") * settings["scale"], bias, _sinks(case), of_bias)


class ScoresSoftMaxSignature(CSignature, of=ScoresSoftMax):
    forms: ClassVar = {"slopes": ("max_bias",)}

    def conflict(self, said: Collection[str]) -> str | None:
        is_causal = "causal" in said or "window" in said
        if "tokens" not in said and not is_causal:
            return "args must have 'tokens'. For one query a call, say fixed = { tokens = 1 }."
        if "n_past" in said and not is_causal:
            return "'n_past' places the queries among the keys, so it needs 'causal' or 'window'."
        if "max_bias" in said and "heads" not in said:
            return "ALiBi's slopes depend on the count of heads, so args must have 'heads', or 'slopes'."
        return None

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        alibi = {"slopes": slopes_in_float32(case.settings["max_bias"], len(case.x))} if "slopes" in roles else {}
        return {"n_past": first_position(case), **alibi}

    def recast(self, case: Case, roles: Collection[str]) -> Case:
        return (without_mask(case) if "mask" in case and "mask" not in roles else None) or case


class ScoresSoftMaxCases(CaseMaker, of=ScoresSoftMax):
    largest: ClassVar = {"heads": 128, "tokens": 600, "k": 65_536}
    pool_lines: ClassVar = {"heads": 3}
    pool_axes = ("tokens", "k")
    model_shapes = ((32, 1, 4096), (16, 1, 32768), (12, 70, 256), (4, 256, 256), (71, 9, 777))
    spread = 16

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, heads: int, tokens: int, k: int, **given: Number) -> Case:
            return self.op.case(name, given, x=noise.floats(heads, tokens, k) * 4 / np.float32(given.get("scale", 1)))

        def masked(plain: Case) -> Case:
            mask = noise.floats(plain.tokens, plain.k) * 4
            mask[0, 1::3] = -np.inf
            return plain.having(mask=mask)

        def with_sinks(plain: Case) -> Case:
            return plain.having(sinks=noise.floats(len(plain.x)) * 3 + 3)

        # A kernel may be causal or not, and take square matrices or one query. Each has its own cases here.
        for kind, causal in (("plain", 0), ("causal", 1)):
            real = real_activations(1, 128).reshape(2, 1, 64)
            yield self.op.case(f"{kind}-real", {"causal": causal}, x=real)
            for shape, tokens, k in (("square", 6, 6), ("decode", 1, 37), ("prompt", 3, 16)):
                name, make = f"{kind}-{shape}", partial(case, tokens=tokens, k=k, causal=causal)
                yield replace(make(name, 2), probed=True)
                yield make(f"{name}-scaled", 1, scale=0.125)
                yield with_sinks(make(f"{name}-sinks", 2))
                # Six heads are no power of two, which gives the last two their slopes by another rule.
                alibi = make(f"{name}-alibi", 6, max_bias=8)
                yield alibi if causal else masked(alibi)
                yield make(f"{name}-window", 1, window=4) if causal else masked(make(f"{name}-masked", 2))
            far = case(f"{kind}-far-from-zero", 2, 5, 5, causal=causal)
            yield far.having(x=far.x + floats.both_signs(1000)[:, None, None])
        yield case("causal-long", 1, 19, 19, causal=1)
        for n_past in (0, 5):  # the keys go on after the queries, as in a padded cache
            yield replace(case(f"past-{n_past}", 2, 3, 16, causal=1, n_past=n_past), probed=True)
            yield case(f"past-{n_past}-decode", 2, 1, 16, causal=1, n_past=n_past)
        every = {"scale": 0.08838834764, "max_bias": 5.5}
        yield with_sinks(masked(case("all-with-mask", 3, 2, 16, **every)))
        yield with_sinks(case("all-causal", 3, 4, 16, causal=1, window=5, n_past=7, **every))
        yield case("large-sinks", 4, 1, 16).having(sinks=np.array([-1000, 20, 95, 1000], np.float32))

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return self.op.case("random", x=noise.floats(*(sizes[axis] for axis in SCORES)))

    @property
    def cost(self) -> int:
        return 128  # each count of tokens has a pool of its own

    def fitted(self, sizes: Sizes) -> Sizes:
        return {**sizes, "k": max(sizes["k"], sizes["tokens"])}

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        placed = {"window": (0, 0, 0, k // 3 + 1, 128), "n_past": (QUERIES_LAST, QUERIES_LAST, 0, k // 3)}
        return super().tried_settings(k) | placed

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        heads, tokens, k = ({**self.pool_lines, **sizes}[axis] for axis in SCORES)
        lines = floats.with_hazards(noise.floats(max(heads * tokens, 7), k), noise, 1) * np.float32(self.spread)
        lines[0] -= 2000  # a largest value that starts from 0 is then wrong
        case = self.op.case("", given, x=np.roll(lines, k, axis=0)[: heads * tokens].reshape(heads, tokens, k))
        if "mask" in optional and self.op.is_valid(case):
            # Padding on the left, a stretch in the middle and one at the end. Each query keeps its own key.
            mask, token = noise.floats(tokens, k) * 2, np.arange(tokens)
            for first, place in enumerate(floats.start_middle_and_tail(noise, k)):
                mask[(first + k) % 4 :: 4, place] = -np.inf
            mask[token, (first_position(case) + token) % k] = 0
            case = case.having(mask=mask)
        if "sinks" in optional:  # near the largest scores, or they would take all or nothing
            usual = np.median(case.x.max(axis=-1), axis=1) * np.float32(case.settings["scale"])
            case = case.having(sinks=usual + 3 * noise.floats(heads))
        return case

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        pool = super().enlarge(small, sizes, turn)
        # Under ALiBi, no head is a copy of another.
        return Pool.of(written_out(pool.case), {}) if small.settings["max_bias"] > 0 else pool

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k if "mask" in case else 1  # a part of a row may be all masked

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return "heads", "tokens"


class ScoresSoftMaxInLlama(InLlama, of=ScoresSoftMax):
    nodes = ("SOFT_MAX",)
    libm = ("expf", "powf")

    def libm_of(self, case: Case) -> tuple[str, ...]:
        calls = {"expf": "sinks" in case or "expf" in super().libm_of(case), "powf": case.settings["max_bias"] > 0}
        return tuple(name for name in self.libm if calls[name])

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        return ggml.compute(path, with_mask(case, whole_mask(case)))

    def ggml_graph(self, case: Case) -> Graph:
        graph = Graph("ggml_soft_max_ext", "x", "mask", case.settings["scale"], case.settings["max_bias"])
        return graph.then("ggml_soft_max_add_sinks", "sinks")

    def of_node(self, node: TracedNode) -> list[Case]:
        x, given = node.numbers(0), {"scale": node.float_param(0), "max_bias": node.float_param(1)}
        sinks = {"sinks": node.numbers(2).ravel()} if node.format(2) else {}
        cases = [self.op.case("", given, x=scores, **sinks) for scores in x]
        if not node.format(1):
            return cases
        masks = node.numbers(1, F32, F16)[:, :, : x.shape[2]].astype(np.float32)  # older releases pad its rows
        node.refuse(masks.shape[1] > 1, "with a mask for each head, beside sinks or ALiBi")
        return [case.having(mask=masks[sequence % len(masks), 0]) for sequence, case in enumerate(cases)]


class ScoresSoftMaxFaults(KnownFaults, of=ScoresSoftMax):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        # Each takes the right slopes and the settings.
        other_slopes: dict[str, Callable[[Doubles, Mapping[str, Number]], Array]] = {
            "takes ALiBi's slopes as 2^(-max_bias * (head + 1) / heads), which holds only for a power of two": (
                lambda right, settings: 2 ** (-settings["max_bias"] * np.arange(1, len(right) + 1) / len(right))
            ),
            "counts the heads from 0 in ALiBi's slopes, where the first has the power 1": lambda right, _: np.where(
                np.arange(len(right)) < (1 << (len(right).bit_length() - 1)), right / right[0], right
            ),
            "gives every head the first one's ALiBi slope": lambda right, _: np.full(len(right), right[0]),
            "multiplies the mask or ALiBi's bias by scale too": lambda right, settings: right * settings["scale"],
        }
        edges = {
            "lets each query see one key after its own": (1, 0),
            "hides each query's own key": (-1, 0),
            "has a window that is one key too long": (0, 1),
            "has a window that is one key too short": (0, -1),
        }
        sink_terms: dict[str, Callable[[Doubles], Doubles]] = {
            "adds exp(sink) to the sum, without taking the row's largest score off the sink": np.exp,
            "adds the sink itself to the sum, not its exp": np.positive,
        }
        yield from mask_faults(case)
        yield from misreadings({detail: partial(_with_slopes, wrong) for detail, wrong in other_slopes.items()})
        yield from misreadings(
            {detail: partial(_with_edges_moved, *moved) for detail, moved in edges.items()}, "setting"
        )
        for fault in wrong_formulas({detail: partial(_with_sink_term, term) for detail, term in sink_terms.items()}):
            yield replace(fault, in_audit=False, shows_on=lambda case: "sinks" in case)
        yield from sound_formulas(usual_formulas(_scores))


class ScoresSoftMaxDiagnostics(Diagnostics, of=ScoresSoftMax):
    experiments: ClassVar = {
        **fitting.EXPERIMENTS,
        "the keys that are hidden": _hidden_keys,
        "an exp that overflows": _overflows,
    }
