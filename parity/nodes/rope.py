"""Rotary position embeddings. parity/ops has their bounds."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from parity.formats import I32
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, integers, uniform

NORMAL, NEOX, MROPE, VISION, INTERLEAVED_MROPE = 0, 2, 8, 24, 40  # ggml's rope modes
PLAIN: dict[str, Any] = {
    "n_ctx_orig": 4096,
    "freq_base": 10000.0,
    "freq_scale": 1.0,
    "ext_factor": 0.0,
    "attn_factor": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
YARN: dict[str, Any] = PLAIN | {"freq_scale": 0.25, "ext_factor": 0.8, "attn_factor": 1.2}
SECTIONS = tuple(f"section{number}" for number in range(4))
ROPE_PARAMS: dict[str, type] = {
    **dict.fromkeys(("n_past", "dims", "mode", "no_trunc"), int),
    **{name: type(value) for name, value in PLAIN.items()},
    **dict.fromkeys((*SECTIONS, "offset"), int),
}


def _rotation(x: Shape, mode: int, dims: int, has_factors: bool = False, **params: Any) -> Sample:
    """The modes with sections take four positions for each token."""
    count = x[1] * (4 if mode & MROPE else 1)
    positions = Source((1, 1, 1, count), I32, integers(-8, 600), is_dense=True)  # a K shift turns backwards
    factors = Source((1, 1, 1, x[3] // 2), values=uniform(1, 8), is_dense=True) if has_factors else None
    return Sample(x, positions, factors, shape=x, dims=dims, mode=mode, **PLAIN | params)


def _sections(*lengths: int) -> dict[str, Any]:
    return dict(zip(SECTIONS, lengths, strict=True))


def rotations(shape: Shape) -> Iterator[Sample]:
    sequences, tokens, heads, k = shape
    quarter = k // 4 + 3
    x = (sequences, tokens, heads, 4 * quarter)
    yield _rotation(x, NORMAL, dims=4 * quarter)
    yield _rotation(x, NEOX, dims=2 * quarter, has_factors=True, **YARN)
    yield _rotation(x, NORMAL, dims=2 * quarter, offset=4, no_trunc=1, **YARN)
    yield _rotation(x, NEOX, dims=2 * quarter, offset=4, freq_scale=0.5)
    yield _rotation(x, MROPE, dims=4 * quarter - 2, has_factors=True, **_sections(1, 2, 3, 2))
    yield _rotation(x, INTERLEAVED_MROPE, dims=4 * quarter, **_sections(4, 2, 3, 1), **YARN)
    yield _rotation(x, VISION, dims=2 * quarter, **_sections(quarter, quarter, 0, 0))


def _build_rope(suffix: str, ggml: Any, x: int, positions: int, factors: int, **params: Any) -> Any:
    settings = params["mode"], *(params[name] for name in PLAIN)
    if params["mode"] & MROPE:
        sections = ggml.pointer_to(struct.pack("4i", *(params[name] for name in SECTIONS)))
        node = getattr(ggml, f"rope_multi{suffix}")(x, positions, factors, params["dims"], sections, *settings)
    else:
        node = getattr(ggml, f"rope_ext{suffix}")(x, positions, factors, params["dims"], *settings)
    if params.get("offset"):
        ggml.with_setter("rope_set_offset", node, params["offset"])
    if params.get("no_trunc"):
        ggml.with_setter("rope_set_truncate", node, 0)
    return node


PROMPT = _rotation((1, 512, 8, 128), NORMAL, dims=128, has_factors=True, freq_base=500000.0)
ROPE = NodeOp("ROPE", None, ROPE_PARAMS, rotations, partial(_build_rope, ""), real_sizes=[PROMPT])
ROPE_BACK = NodeOp("ROPE_BACK", None, ROPE_PARAMS, rotations, partial(_build_rope, "_back"))  # by the opposite angles
