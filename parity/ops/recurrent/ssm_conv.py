"""A causal convolution of each channel over its last k inputs. The state is the k - 1 inputs before the first token."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.arrays import Array, Floats
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.numeric.bounded import ULP, UNDERFLOW
from parity.ops.base import (
    Case,
    CaseMaker,
    Estimate,
    Graph,
    KnownFaults,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
    sound_formulas,
)
from parity.ops.base.fma import fma
from parity.ops.base.in_llama import WIDEST_VECTOR
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.recurrent import causes
from parity.ops.recurrent.op import (
    IDS,
    LONG_PROMPT,
    Recurrent,
    RecurrentCases,
    RecurrentDiagnostics,
    RecurrentInLlama,
    RecurrentSignature,
    new_state_of,
    state_operand,
)
from parity.ops.silu import Silu

ACTIVATIONS = {"none": 0, "silu": 1}
STATE = state_operand("channels", "past_tokens")
STEEPEST_SILU = 1.1


def _window(case: Case) -> Floats:
    """[sequences, channels, k - 1 + tokens], as llama.cpp joins them."""
    return np.concatenate([case["state"], case.x.transpose(0, 2, 1)], axis=2)


def _last_inputs(case: Case) -> Floats:
    return _window(case)[..., case.tokens :]


def _taps(case: Case) -> Floats:
    """[sequences, tokens, channels, k]"""
    return sliding_window_view(_window(case), case.k, axis=2).transpose(0, 2, 1, 3)


def _in_float32(case: Case, fused: bool, bias_first: bool) -> Array:
    if case.settings["activation"]:
        return np.full(case.out_shape, np.nan, np.float32)
    taps, bias, zero = _taps(case), case.operands.get("bias", np.float32(0)), np.float32(0)
    total = np.zeros(case.x.shape, np.float32) + (bias if bias_first else zero)
    for tap, weight in enumerate(case["weight"].T):
        total = fma(taps[..., tap], weight, total) if fused else total + taps[..., tap] * weight
    return case.joined([total + (zero if bias_first else bias), _last_inputs(case)])


class SsmConv(Recurrent):
    name = "ssm_conv"
    operands = (
        Operand("x", ("sequences", "tokens", "channels")),
        STATE,
        Operand("weight", ("channels", "k")),
        Operand("bias", ("channels",), optional=True, neutral=0),
        Operand("window", ("sequences", "tokens", "channels", "columns"), optional=True),
        IDS,
    )
    pieces = (Operand("out", operands[0].axes), new_state_of(STATE))
    sizes: ClassVar = {"channels": Size()}
    settings: ClassVar = {
        "activation": Setting(
            0, usual=(0, 1), tried=(1,), names=ACTIVATIONS, meanings={0: "leaves out SiLU", 1: "applies SiLU"}
        )
    }

    def work(self, sizes: Sizes) -> int:
        return sizes["sequences"] * (sizes["tokens"] + 1) * sizes["channels"] * sizes["k"]

    def is_valid(self, case: Case) -> bool:
        return case.sizes["past_tokens"] == case.k - 1

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        terms, bias, state = _taps(case) * case.doubles("weight"), case.doubles("bias", 0), _last_inputs(case)
        exact = terms.sum(axis=-1) + bias
        rounding = (np.abs(terms).sum(axis=-1) + np.abs(bias)) * (case.k + 2) * ULP + UNDERFLOW
        if case.settings["activation"]:
            (silu, *_) = Silu().arithmetic(Silu().case("", x=exact.reshape(len(exact), -1))).bounds
            exact, rounding = silu.exact, STEEPEST_SILU * rounding.reshape(silu.exact.shape) + silu.allowed
        return Estimate(case.joined([exact, state]), case.joined([rounding, np.zeros(state.shape)]))


class SsmConvSignature(RecurrentSignature, of=SsmConv):
    without_out = None
    forms: ClassVar = {**RecurrentSignature.forms, "window": ("x", "state")}

    def in_forms(self, case: Case, roles: Collection[str]) -> dict[str, Array | Number]:
        if "window" not in roles:
            return super().in_forms(case, roles)
        return {"window": _window(case)[:, None] if "tokens" in roles else np.ascontiguousarray(_taps(case))}

    def gathered(self, case: Case, roles: Collection[str], written: Mapping[str, Array]) -> Mapping[str, Array]:
        """Whoever joins the window also keeps its end."""
        return {**written, "state": _last_inputs(case)} if "window" in roles else super().gathered(case, roles, written)


class SsmConvCases(RecurrentCases, of=SsmConv):
    largest: ClassVar = {"sequences": 64, "tokens": 8192, "channels": 16384, "k": 16}
    pool_axes = tuple(largest)
    # Mamba 2.8B, Codestral Mamba, Qwen3.5 and LFM2.
    model_shapes = ((1, 1, 5120, 4), (1, 130, 5120, 4), (4, 1, 10240, 4), (2, 33, 8192, 4), (1, 512, 1024, 3))
    device_shapes = ((2, 1, 256, 4), (1, 5, 128, 3), (2, 67, 256, 4))

    def drawn(self, noise: Noise, sizes: Sizes, given: Mapping[str, Number]) -> Case:
        sequences, tokens, channels, k = (sizes[axis] for axis in self.largest)
        x, state = noise.floats(sequences, tokens, channels) * 4, noise.floats(sequences, channels, k - 1) * 4
        return self.op.case("random", given, x=x, state=state, weight=noise.floats(channels, k))

    def with_hazards(self, case: Case, noise: Noise) -> Case:
        case.x[:, ::7, ::5] *= 40  # past where a SiLU's exp overflows
        case.x[:, 1::7, 1::5] = 0
        return case

    def cases(self, noise: Noise) -> Iterator[Case]:
        for word, activation in ACTIVATIONS.items():
            case = partial(self.named, noise, activation=activation)
            yield case(f"{word}-decode", (1, 1, 48, 4))
            yield case(f"{word}-fewer-tokens-than-taps", (2, 2, 7, 4))
            yield replace(case(f"{word}-sequences", (3, 5, 19, 4)), probed=True)
            yield case(f"{word}-prompt", (1, 70, 3, 4))
            yield case(f"{word}-long-prompt", (1, LONG_PROMPT, 1, 4))
            yield case(f"{word}-bias", (2, 1, 37, 4)).having(bias=noise.floats(37))
            for k in (2, 3, 9):
                yield case(f"{word}-taps-{k}", (1, 4, 16, k))

    def fitted(self, sizes: Sizes) -> Sizes:
        return {**sizes, "k": max(sizes["k"], 2)}

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return *self.op.axes, "channels"


class SsmConvInLlama(RecurrentInLlama, of=SsmConv):
    nodes = ("SSM_CONV",)
    libm = ("expf",)

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return self.libm if case.settings["activation"] and case.sizes["channels"] % WIDEST_VECTOR else ()

    def ggml_graph(self, case: Case) -> Graph:
        """llama.cpp's steps around the node, with the two results in one tensor."""
        sequences, tokens, channels, k = (case.sizes[axis] for axis in CaseMaker.of(self.op).largest)
        window = Graph("ggml_concat", "state", Graph("ggml_transpose", "x"), 0)
        out = Graph("ggml_ssm_conv", window, "weight")
        out = Graph("ggml_add", out, "bias") if "bias" in case else out
        out = Graph("ggml_silu", out) if case.settings["activation"] else out
        row = 4 * (k - 1 + tokens)
        state = Graph("ggml_view_3d", window, k - 1, channels, sequences, row, row * channels, 4 * tokens)
        flat = Graph("ggml_cont_1d", out, case.x.size), Graph("ggml_cont_1d", state, case["state"].size)
        return Graph("ggml_concat", *flat, 0)

    def of_node(self, node: TracedNode) -> list[Case]:
        window, weight = node.numbers(0)[0], node.numbers(1)[0, 0]
        past = weight.shape[1] - 1
        node.refuse(not past, "with one tap")
        x = window[..., past:].transpose(0, 2, 1).copy()
        return [self.op.case("", x=x, state=window[..., :past].copy(), weight=weight)]

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """A trace's node has only `out`: a copy of the window's end follows it."""
        (case,) = cases
        if values.size == case.x.size:
            return [case.joined([values, _last_inputs(case)])]
        return super().node_outputs(cases, values)

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        return cases[0].split(outputs[0])[0].ravel()

    def unusual_size(self, case: Case) -> str | None:
        return None if case.k in (3, 4) else "a kernel size other than 3 and 4"


class SsmConvFaults(KnownFaults, of=SsmConv):
    op: SsmConv

    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def padded(case: Case) -> Estimate:
            """Whatever state it leaves."""
            found = self.op.arithmetic(case.having(state=np.zeros_like(case["state"])))
            is_state = case.joined([np.zeros(case.x.shape, bool), np.ones(case["state"].shape, bool)])
            return replace(found, rounding=np.where(is_state, np.inf, found.bounds[0].allowed))

        yield from causes.wrong_steps({"ignores the inputs before the first token, and pads with zeros": padded})
        yield from causes.stale_states()
        yield from sound_formulas(
            {"fuses each multiply and add (FMA)": partial(_in_float32, fused=True, bias_first=False)},
            "fused-multiply-add",
        )
        yield from sound_formulas({"starts its sum from the bias": partial(_in_float32, fused=False, bias_first=True)})
        yield from sound_formulas(
            {"starts its sum from the bias, and fuses (FMA)": partial(_in_float32, fused=True, bias_first=True)},
            "fused-multiply-add",
        )


class SsmConvDiagnostics(RecurrentDiagnostics, of=SsmConv):
    experiments: ClassVar = {**causes.OF_INPUTS, **causes.OF_BORDERS}
