"""Which routes each model takes, and how far their logits may lie apart."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from parity.formats import F16, Q8_0, Format, by_name
from parity.inputs.gguf_reader import GgufFile, read_gguf
from parity.inputs.tiny_models import DECODERS, ENCODERS
from parity.inputs.tiny_models.writer import write_in_f16
from parity.numeric.precision import ROUNDOFF
from parity.routes.catalog import (
    IN_PIECES,
    K_SHIFT,
    ONE_BATCH,
    QUANTIZED_K_SHIFT,
    RESTORED,
    ROUTES_BY_KIND,
    TWO_STREAMS,
    UNCOMPARED_K_SHIFT,
    UNIFIED,
    with_and_without_flash_attention,
)
from parity.routes.session import Route

# A block's largest activation is some 3.5 times their root mean square, and becomes 127. Rounding to whole numbers is
# off by 1/sqrt(12) in the mean square.
EIGHT_BIT_ERROR = 3.5 / 127 / math.sqrt(12)
MARGIN = 4  # over the expected error, for two runs that both round, and for the worst of some hundred tokens
MAX_TOLERANCE = 0.2  # unrelated logits are 1.4 apart
PROMPTS_FOR_TIES = 16

_STREAMS_WITHOUT_FLASH = replace(TWO_STREAMS, flash_attention=False, checks_fusions=False)
_NO_ATTENTION = (ONE_BATCH, IN_PIECES, TWO_STREAMS, UNIFIED, RESTORED)
_FIXED_POSITIONS = (
    ONE_BATCH,
    TWO_STREAMS,
    *with_and_without_flash_attention(IN_PIECES, UNIFIED, RESTORED),
    _STREAMS_WITHOUT_FLASH,
)
_ALL = (*_FIXED_POSITIONS, *with_and_without_flash_attention(K_SHIFT))
_FEW = (IN_PIECES, _STREAMS_WITHOUT_FLASH, K_SHIFT)
TINY_ROUTES: dict[str, tuple[Route, ...]] = {
    # b9222 crashes on the shift of a quantized cache unless its heads are a multiple of 64 long, as these are.
    "llama": (*_ALL, replace(ONE_BATCH, flash_attention=False), QUANTIZED_K_SHIFT),
    "gemma3": _ALL,
    "deepseek2": _ALL,
    # llama.cpp's K shift multiplies the keys by YaRN's gain a second time.
    "gpt-oss": (*_FIXED_POSITIONS, UNCOMPARED_K_SHIFT),
    "gpt2": _FIXED_POSITIONS,
    "qwen35": _FIXED_POSITIONS,
    "mamba": _NO_ATTENTION,
    "mamba2": _NO_ATTENTION,
    # These have the attention of one above.
    "mixtral": _FEW,
    "qwen3": _FEW,
    "qwen3moe": _FEW,
    "gemma4": _FEW,
    "bert": ROUTES_BY_KIND["embedding"],
    "t5": ROUTES_BY_KIND["encoder-decoder"],
}
# With 8-bit activations, a last bit that differs grows to some percent. So a plain cache, a sliding window,
# a recurrent state and experts also run with F16 weights, whose routes agree over ten times as closely.
ALSO_IN_F16 = ("llama", "gemma3", "qwen35", "mixtral")


@dataclass(frozen=True)
class Plan:
    """A model's file, and what to do with it."""

    path: Path
    weights: frozenset[str]  # the names of its tensors
    tolerances: dict[str, float]  # by the cache's type: the relative error that a token's logits may have
    # A token that is at a near tie between experts may change them, and with them its logits. So a place in a text is
    # off only if it is so with this many different texts.
    prompts: int
    routes: tuple[Route, ...] | None = None  # none for those of its kind, which is known once it is loaded
    is_judged: bool = True  # whether its nodes are sampled
    variant: str = ""  # how it differs from the model's first file

    def title_of(self, route: Route) -> str:
        return f"{route}, {self.variant}" if self.variant else str(route)


def tolerance(model: GgufFile, cache: Format, on_device: bool) -> float:
    """How far apart a token's logits may be on two sound routes, as a share of their length.

    Each product rounds its operands anew, and a tiny model's layers pass an error on at about its own size. So the
    errors of all the products add up as independent ones do.
    """

    def error_of(format: Format, k: int) -> float:
        half_precision = ROUNDOFF[F16] * (math.sqrt(k) / 2 if on_device else 1)  # a GPU may keep the sums in F16 too
        return max(half_precision, EIGHT_BIT_ERROR if format.block_size > 1 else 0)

    errors = [error_of(tensor.format, tensor.k) for tensor in model.tensors.values() if len(tensor.shape) > 1]
    architecture = model.metadata["general.architecture"]
    errors += [error_of(cache, 64)] * 2 * model.metadata[f"{architecture}.block_count"]  # attention has two products
    return min(MARGIN * math.hypot(*errors), MAX_TOLERANCE)


def _weights_of(model: GgufFile) -> frozenset[str]:
    return frozenset([*model.tensors, *(tensor.name for tensor in model.left_out)])


def _tiny_plan(model: GgufFile, routes: tuple[Route, ...], on_device: bool) -> Plan:
    if on_device:  # it fuses far more than the CPU does
        routes = tuple(replace(route, checks_fusions=True) for route in routes)
    tolerances = {route.cache_type: tolerance(model, by_name(route.cache_type), on_device) for route in routes}
    has_experts = any(key.endswith(".expert_count") for key in model.metadata)
    return Plan(model.path, _weights_of(model), tolerances, PROMPTS_FOR_TIES if has_experts else 1, routes)


def tiny_plans(name: str, folder: Path, on_device: bool) -> list[Plan]:
    """Writes the files of a tiny model into the folder, and returns a plan for each."""
    (DECODERS | ENCODERS)[name](path := folder / f"{name}.gguf")
    model, routes = read_gguf(path), TINY_ROUTES[name]
    plans = [_tiny_plan(model, routes, on_device)]
    if name in ALSO_IN_F16:
        write_in_f16(model, path := folder / f"{name}-f16.gguf")
        routes = tuple(route for route in routes if route.drive != ONE_BATCH.drive and route.cache_type != Q8_0.name)
        plans.append(replace(_tiny_plan(read_gguf(path), routes, on_device), is_judged=False, variant="F16 weights"))
    return plans


def own_plan(model: GgufFile) -> Plan:
    """The plan for a user's model. How its layers magnify an error is unknown, so it gets the widest tolerance."""
    return Plan(model.path, _weights_of(model), {F16.name: MAX_TOLERANCE}, PROMPTS_FOR_TIES)
