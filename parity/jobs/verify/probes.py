"""The sequences on which the graphs are compared. A short one hides faults of a window, and small ones of rope."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.keys import number

LEAST_POSITIONS = 40
PAST_THE_EDGE = 16  # positions beyond a window or an original context
MOST_POSITIONS = 8192 + PAST_THE_EDGE  # unless the user asks for more
ROPES_THAT_SWITCH = ("longrope", "su")  # to other factors, once a sequence is longer than the original context
SMALLEST_CONTEXT = 256  # llama.cpp rounds its context up to this, and chooses those factors by the context


@dataclass(frozen=True)
class Probe:
    length: int
    stride: int = 1  # rope turns token N as if it were at N times this, so that few tokens reach far positions

    def __str__(self) -> str:
        spread = f" spread over {self.length * self.stride:,} positions" if self.stride > 1 else ""
        return f"{self.length:,} tokens{spread}"


def _switch_at(settings: Mapping[str, Any]) -> int | None:
    is_switching = settings.get("rope_scaling_kind") in ROPES_THAT_SWITCH
    return settings.get("original_max_position_embeddings") if is_switching else None


def shortest_length(settings: Mapping[str, Any]) -> int:
    """The fewest tokens for which both sides choose the same factors of rope."""
    switch = _switch_at(settings)
    return max(LEAST_POSITIONS, switch + PAST_THE_EDGE if switch and switch < SMALLEST_CONTEXT else 0)


def _context(model: GgufFile, settings: Mapping[str, Any]) -> int:
    return int(settings.get("max_position_embeddings") or number(model, "context_length") or MOST_POSITIONS)


def length_needed(model: GgufFile, settings: Mapping[str, Any]) -> int:
    """Enough tokens to pass each side's sliding window, and the length at which rope changes."""
    edges = [number(model, "attention.sliding_window"), settings.get("sliding_window")]
    edges += [settings.get("attention_chunk_size"), _switch_at(settings)]
    context = _context(model, settings)
    reached = [edge + PAST_THE_EDGE for edge in edges if isinstance(edge, int) and 0 < edge < context]
    return min(max([LEAST_POSITIONS, *reached]), context)


def probes(model: GgufFile, settings: Mapping[str, Any], longest: int) -> list[Probe]:
    """The cheapest come first."""
    context = _context(model, settings)
    longest = min(longest, context)
    short = min(shortest_length(settings), longest)
    found = [Probe(short)]
    is_scaled = settings.get("rope_type") or settings.get("rope_scaling_kind") == "llama3"
    reach = min(2 * (settings.get("original_max_position_embeddings") or context), context)
    if is_scaled and reach // short > 1:
        found.append(Probe(short, reach // short))
    return list(dict.fromkeys([*found, Probe(longest)]))
