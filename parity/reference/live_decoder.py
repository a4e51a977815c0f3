"""Runs the decoder's ops through a real ggml, each as a graph of one node."""

from collections.abc import Callable

from parity.arrays import Array
from parity.formats import Format
from parity.formats.plain import F32, I32, I64
from parity.inputs.decoder_case import DecoderCase
from parity.reference.ggml import Ggml

NULL = 0
NO_ALIBI = NO_YARN = 0.0
Operands = list[tuple[Format, Array]]
Recipe = tuple[str, Operands, tuple[int | float, ...]]  # ggml's builder, its tensors and its other arguments


def _floats(case: DecoderCase, *roles: str) -> Operands:
    return [(F32, case.operands[role]) for role in roles if role in case.operands]


def _null_without(case: DecoderCase, role: str) -> tuple[int, ...]:
    return () if role in case.others else (NULL,)


def _get_rows(case: DecoderCase) -> Recipe:
    return "ggml_get_rows", [(case.op.format, case.x), (I32, case.others["indices"])], ()


def _set_rows(case: DecoderCase) -> Recipe:
    return "ggml_set_rows", [(case.op.format, case.others["cache"]), (F32, case.x), (I64, case.others["indices"])], ()


def _soft_max(case: DecoderCase) -> Recipe:
    arguments = (*_null_without(case, "mask"), case.settings["scale"], NO_ALIBI)
    return "ggml_soft_max_ext", _floats(case, "x", "mask"), arguments


def _rope(case: DecoderCase) -> Recipe:
    it, operands = case.settings, [(F32, case.x), (I32, case.others["positions"]), *_floats(case, "factors")]
    frequencies = (it["freq_base"], it["freq_scale"], NO_YARN, it["attn_factor"], 32.0, 1.0)
    return "ggml_rope_ext", operands, (*_null_without(case, "factors"), it["dims"], it["mode"], 0, *frequencies)


RECIPES: dict[str, Callable[[DecoderCase], Recipe]] = {
    "get_rows": _get_rows,
    "set_rows": _set_rows,
    "add": lambda case: ("ggml_add", _floats(case, "x", "y"), ()),
    "mul": lambda case: ("ggml_mul", _floats(case, "x", "y"), ()),
    "rms_norm": lambda case: ("ggml_rms_norm", _floats(case, "x"), (case.settings["eps"],)),
    "silu": lambda case: ("ggml_silu", _floats(case, "x"), ()),
    "swiglu": lambda case: ("ggml_swiglu_split", _floats(case, "x", "y"), ()),
    "soft_max": _soft_max,
    "rope": _rope,
}


def run_decoder_case(ggml: Ggml, case: DecoderCase) -> Array:
    def compute(builder: str, operands: Operands, arguments: tuple[int | float, ...]) -> Array:
        with ggml.graph(builder, operands, *arguments) as graph:
            assert graph
            return graph.compute(case.out_shape, case.out_dtype)

    output = compute(*RECIPES[case.op.section](case))
    # llama.cpp applies a norm's weight in a node of its own.
    return compute("ggml_mul", [(F32, output), *_floats(case, "weight")], ()) if "weight" in case.others else output
