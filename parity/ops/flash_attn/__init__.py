"""Attention, by any method: for each query of x, the values weighted by the softmax of its scores with the keys."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import ClassVar, Self

import numpy as np

from parity.arrays import Array
from parity.formats import BF16, F16, F32, FORMATS, I32, Format
from parity.inputs.noise import Noise
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnostics,
    Extremes,
    Ggml,
    Graph,
    HardInput,
    InLlama,
    KnownFaults,
    Lead,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
    fitting,
)
from parity.ops.base.faults import mask_faults
from parity.ops.base.op import Op
from parity.ops.base.read_back import LINES_READ, OF_OUTPUTS
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.flash_attn import cases, causes, extremes, read_back
from parity.ops.flash_attn.arithmetic import AttentionArithmetic
from parity.ops.flash_attn.scores import whole_mask

USUAL_TYPES = (F16, BF16, FORMATS["Q8_0"], FORMATS["Q4_0"])
BY_KEY, TILED = 0, -1  # values of `order`; a positive one is the number of threads that split the keys
TILED_FROM_TOKENS, SPLIT_FROM_KEYS = 64, 512
THREADS = {"split2": 2, "split4": 4}
HEADS_IN_NODE = "heads_in_node"  # no setting: it marks a case that is one of so many heads of a traced node
HEAD_UNIT = 8  # every real head size is a multiple


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _has_other_paths(op: Op) -> bool:
    """Whether llama.cpp can also tile these types, or split their keys among threads."""
    return op.format in (F16, F32) and not op.second_format


def _head_by_head(case: Case, masks: Array) -> Iterator[Case]:
    """A kernel's heads share one mask, so `masks` [heads, tokens, keys] takes a case for each head."""
    heads, kv_heads = case.sizes["heads"], case.sizes["kv_heads"]
    for head in range(heads):
        alone = case.take(heads=np.array([head]), kv_heads=np.array([head * kv_heads // heads]))
        yield replace(alone.having(mask=masks[head % len(masks)]), given={**case.given, HEADS_IN_NODE: heads})


class FlashAttn(Op):
    name = "flash_attn"
    axes = ("tokens",)
    operands = (
        Operand("x", ("tokens", "heads", "k")),
        Operand("k_cache", ("keys", "kv_heads", "k"), None),
        Operand("v_cache", ("keys", "kv_heads", "v_size"), None, second=True),
        Operand("mask", ("tokens", "keys"), optional=True, neutral=0),
        Operand("sinks", ("heads",), optional=True, neutral=-np.inf),
    )
    out = Operand("out", ("tokens", "heads", "v_size"))
    sizes: ClassVar = {
        # A query's place among the tokens decides what it sees, so a kernel that takes one gets only one.
        "tokens": Size(1),
        "heads": Size(1),
        "kv_heads": Size("heads", shared_by="heads"),
        "keys": Size("tokens"),
        "v_size": Size("k"),
    }
    settings: ClassVar = {
        "scale": Setting(0.0, usual=(0.0, 1.0), tried=(0.0, 0.1), meanings={0: "scales by 1 / sqrt(k)"}, nudge=0.05),
        "causal": Setting(
            0,
            usual=(0, 1),
            tried=(1,),
            is_flag=True,
            meanings={0: "sees every key", 1: "masks causally"},
        ),
        "window": Setting(0, usual=(0,), tried=(0, 0, 0, 3, 32, 100, 1024), meanings={0: "has no window"}),
        "max_bias": Setting(0.0, usual=(0.0,), tried=(0.0, 0.0, 8.0), meanings={0: "leaves out ALiBi"}),
        "softcap": Setting(0.0, usual=(0.0,), tried=(0.0, 0.0, 5.0, 50.0), meanings={0: "leaves out soft-capping"}),
        "order": Setting(BY_KEY, signed=True, is_hint=True),
    }
    formats = (*USUAL_TYPES, F32, *(FORMATS[name] for name in ("Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "F8_E4M3")))

    @classmethod
    def variants(cls) -> list[Self]:
        return [*super().variants(), *(cls(*pair) for pair in permutations(USUAL_TYPES, 2))]

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        scale = given.get("scale") or float(1 / np.sqrt(np.float32(k)))
        return super().resolve({**given, "scale": scale, "causal": bool(given.get("causal") or given.get("window"))}, k)

    def is_valid(self, case: Case) -> bool:
        return case.sizes["keys"] >= case.tokens or not case.settings["causal"]

    def work(self, sizes: Sizes) -> int:
        """An exp for each score, and making each key and value, cost far more than a product."""
        width = sizes["k"] + sizes["v_size"]
        return sizes["keys"] * (sizes["tokens"] * sizes["heads"] * (width + 64) + 8 * sizes["kv_heads"] * width)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return AttentionArithmetic(case)


class FlashAttnSignature(CSignature, of=FlashAttn):
    forms: ClassVar = {"mask": ("causal", "window"), "n_past": ("keys",), "group": ("kv_heads",)}
    format_key = "type"
    second_key = "v_type"
    without_out = None

    def conflict(self, said: Collection[str]) -> str | None:
        if any(role in said for role in ("tokens", "keys", "n_past")):
            return None
        return "args must have 'keys', 'n_past' or 'tokens'. With one key, attention only copies its value."

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        sizes = case.sizes
        numbers = {"n_past": sizes["keys"] - case.tokens, "group": sizes["heads"] // sizes["kv_heads"]}
        mask = whole_mask(case, "causal" not in roles, "window" not in roles) if "mask" in roles else None
        return numbers if mask is None else {**numbers, "mask": mask}

    def recast(self, case: Case, roles: Collection[str]) -> Case:
        """llama.cpp pads its cache with hidden keys. Without them, most masks are what a causal flag stands for."""
        if "mask" in roles or "mask" not in case or np.isinf(case["mask"]).all():
            return case
        is_seen = case["mask"] > -np.inf
        used = slice(is_seen[0].argmax(), np.flatnonzero(is_seen.any(axis=0))[-1] + 1)
        bare = replace(case.take(keys=used).having(mask=None), name=case.name)
        window = int(is_seen.sum(axis=1).max())
        given = {"causal": int("causal" in roles), "window": window if window < bare.sizes["keys"] else 0}
        flagged = replace(bare, given={**case.given, **given})
        mask = whole_mask(flagged)
        return flagged if (case["mask"][:, used] == (0 if mask is None else mask)).all() else case


class FlashAttnCases(CaseMaker, of=FlashAttn):
    largest: ClassVar = dict(zip(cases.AXES, (2048, 128, 64, 32_768, 512, 576), strict=True))
    pool_lines: ClassVar = {"tokens": 1}
    pool_axes = cases.AXES
    # Decoding in Llama 3 8B, and with one of its KV heads at 32K; prompts; DeepSeek's latent attention; Gemma's heads.
    model_shapes = (
        *((1, 32, 8, 1100, 128, 128), (1, 4, 1, 32_768, 128, 128), (512, 2, 1, 512, 64, 64)),
        *((130, 4, 2, 600, 128, 128), (1, 16, 1, 1024, 512, 576), (70, 4, 1, 333, 256, 256)),
    )
    # llama.cpp pads its cache to a multiple of 256 keys, and CUDA's kernels for decoding take nothing else.
    device_shapes = (
        *((1, 4, 1, 512, 128, 128), (2, 2, 2, 256, 64, 64), (1, 8, 1, 256, 256, 256), (5, 4, 2, 256, 64, 64)),
        *((35, 2, 1, 256, 128, 128), (2, 16, 1, 256, 512, 576)),
    )
    cost = 4

    def cases(self, noise: Noise) -> Iterator[Case]:
        return cases.fixed_cases(self.op, noise)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        return cases.random_case(self.op, noise, sizes)

    def fitted(self, sizes: Sizes) -> Sizes:
        v_unit = math.lcm(HEAD_UNIT, (self.op.second_format or self.op.format).block_size)
        return {
            **sizes,
            "heads": _rounded_up(sizes["heads"], sizes["kv_heads"]),
            "keys": max(sizes["keys"], sizes["tokens"]),
            "v_size": _rounded_up(sizes["v_size"], v_unit),
        }

    def k_unit(self, x_format: Format | None) -> int:
        return math.lcm(HEAD_UNIT, self.op.format.block_size)

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = cases.random_case(self.op, noise, sizes, hazards=True)
        makers = {"mask": cases.random_mask, "sinks": cases.random_sinks}
        return case.having(**{role: makers[role](case, noise) for role in optional})

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return "keys", "tokens"

    def has_a_result(self, case: Case) -> bool:
        mask = whole_mask(case)
        return mask is None or bool((mask > -np.inf).any(axis=-1).all())


class FlashAttnExtremes(Extremes, of=FlashAttn):
    def hard_inputs(self) -> Sequence[HardInput]:
        return extremes.HARD_INPUTS

    def leads(self, roles: Collection[str]) -> Iterator[Lead]:
        yield replace(self.lead_on("keys"), counters=("keys", "n_past"))

    def after_zeros(self, case: Case) -> Case:
        return extremes.with_dominant_last_key(case)


class FlashAttnInLlama(InLlama, of=FlashAttn):
    family = "Attention"
    paths = ("vec_dot", "batch", "tiled", *THREADS)
    nodes = ("FLASH_ATTN_EXT",)
    libm = ("expf", "tanhf", "powf")

    @property
    def default_paths(self) -> tuple[str, ...]:
        """llama.cpp takes each of them unasked."""
        return self.paths

    def ggml_graph(self, case: Case) -> Graph:
        def by_head(role: str) -> Graph:
            return Graph("ggml_permute", role, 0, 2, 1, 3)

        mask = Graph("ggml_cast", "mask", F16.id) if "mask" in case else 0
        settings = (case.settings[name] for name in ("scale", "max_bias", "softcap"))
        node = Graph("ggml_flash_attn_ext", *map(by_head, ("x", "k_cache", "v_cache")), mask, *settings)
        return node.then("ggml_flash_attn_ext_add_sinks", "sinks")

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        """llama.cpp chooses its path by the number of queries. They are independent, so any path can be had."""
        mask, tokens = whole_mask(case), np.arange(case.tokens)
        if mask is None and case.settings["max_bias"] > 0:
            mask = np.zeros((case.tokens, case.sizes["keys"]), np.float32)
        has_path = (
            path == "vec_dot" or _has_other_paths(self.op) or not ggml.is_cpu
        )  # a device takes any type in a batch
        if not has_path or (mask is not None and (mask.astype("f2") != mask).any()):
            return None
        masked = replace(case.having(mask=mask), given={**case.given, "causal": 0, "window": 0})
        at_once = {"vec_dot": TILED_FROM_TOKENS - 1, "batch": case.tokens, "tiled": case.tokens}.get(path, 1)
        at_least = {"vec_dot": 2, "tiled": TILED_FROM_TOKENS}.get(path, 1)
        outputs: list[Array] = []
        for some in np.split(tokens, tokens[at_once::at_once]):
            part = masked.take(tokens=np.resize(some, max(len(some), at_least)))
            # Over fewer keys, threads change no bit and only spin at ggml's barriers, so one query shows enough.
            is_threaded = not outputs or case.sizes["keys"] >= SPLIT_FROM_KEYS
            if (output := ggml.compute(path, part, THREADS.get(path, 1) if is_threaded else 1)) is None:
                return None
            outputs.append(output[: len(some) * case.sizes["heads"]])
        return np.concatenate(outputs)

    def of_node(self, node: TracedNode) -> list[Case]:
        k_format, v_format, x = node.format(1), node.format(2), node.numbers(0)
        node.refuse(k_format not in self.op.formats or v_format not in self.op.formats, f"on {k_format} and {v_format}")
        node.ignore(params=(3, 4))  # hints for devices: the precision, and the most keys that the mask leaves visible
        op = FlashAttn(k_format or F32, None if v_format is k_format else v_format)
        operands = {"x": x}
        for source, role in enumerate(("k_cache", "v_cache"), 1):
            operands[role] = (
                node.numbers(source, F32, F16) if node.format(source) in (F32, F16) else node.blocks(source)
            )
        operands = {role: array.swapaxes(1, 2) for role, array in operands.items()}
        node.refuse(operands["k_cache"].shape[2] != operands["v_cache"].shape[2], "with unlike counts of K and V heads")
        if node.format(5):  # each sequence's cells in a unified cache. A negative one is padding, which the mask hides
            cells = np.maximum(node.numbers(5, I32)[0, 0], 0)
            operands |= {role: operands[role][0][cells] for role in ("k_cache", "v_cache")}
        given: dict[str, Number] = dict(
            zip(("scale", "max_bias", "softcap"), map(node.float_param, range(3)), strict=True)
        )
        if _has_other_paths(op) and x.shape[2] >= TILED_FROM_TOKENS:
            given["order"] = TILED
        elif _has_other_paths(op) and x.shape[2] == len(x) == 1 and operands["k_cache"].shape[1] >= SPLIT_FROM_KEYS:
            given["order"] = 1 if node.format(5) else node.threads
        sinks = {"sinks": node.numbers(4).ravel()} if node.format(4) else {}
        sequences = [
            op.case(
                "", given, **sinks, **{role: array[i * len(array) // len(x)].copy() for role, array in operands.items()}
            )
            for i in range(len(x))
        ]
        if not node.format(3):
            return sequences
        masks = node.numbers(3, F16)[:, :, : x.shape[2]]  # older releases pad it with more rows
        masked = zip(sequences, node.repeated(masks, (len(x), *masks.shape[1:])), strict=True)
        if masks.shape[1] == 1:
            return [case.having(mask=mask) for case, (mask,) in masked]
        node.refuse(given["max_bias"], "with ALiBi and a mask for each head")
        return [part for case, by_head in masked for part in _head_by_head(case, by_head)]

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        if heads := int(cases[0].given.get(HEADS_IN_NODE, 0)):
            values = values.reshape(-1, cases[0].tokens, heads, cases[0].sizes["v_size"]).swapaxes(1, 2)
        return super().node_outputs(cases, np.ascontiguousarray(values))

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        values = super().node_data(cases, outputs)
        if heads := int(cases[0].given.get(HEADS_IN_NODE, 0)):
            return values.reshape(-1, heads, cases[0].tokens, cases[0].sizes["v_size"]).swapaxes(1, 2).ravel()
        return values

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return (
            "expf",
            *(["tanhf"] if case.settings["softcap"] else []),
            *(["powf"] if case.settings["max_bias"] else []),
        )


class FlashAttnFaults(KnownFaults, of=FlashAttn):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from mask_faults(case)
        yield from causes.misread_inputs()
        yield from causes.lost_keys()
        yield from causes.wrong_steps()


class FlashAttnDiagnostics(Diagnostics, of=FlashAttn):
    experiments: ClassVar = {
        "unwritten output": fitting.not_written,
        "an exp that overflows": causes.not_finite,
        "its settings and operands": fitting.other_inputs,
        "scores in half precision": read_back.narrow_scores,
        "keys that are left out": fitting.dropped_tail,
        "a constant factor": fitting.constant_factor,
        "common slips in the formula": fitting.wrong_formula,
        "misread settings and operands": fitting.misread_inputs,
        "any one value of a setting": fitting.fitted_setting,
    }
    read_backs: ClassVar = {**LINES_READ, "its keys and their weights": read_back.keys_and_weights, **OF_OUTPUTS}
