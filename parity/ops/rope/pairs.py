"""Which elements form each pair, which position turns it, and at which frequency."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, Number

NORMAL, NEOX, SECTIONS, VISION, INTERLEAVED = 0, 2, 8, 24, 40  # ggml's modes
SECTION_NAMES = ("section_t", "section_h", "section_w", "section_e")
Settings = Mapping[str, Number]


class Pairs(NamedTuple):
    """Each has a value for each pair."""

    first: Array  # the places of its two elements in a head
    second: Array
    coordinate: Array  # which of a token's positions turns it
    step: Array  # its frequency is freq_base^(-2 * step / dims)


def pair_count(settings: Settings) -> int:
    """The vision mode rotates the whole head, and its `dims` is half of that."""
    return int(settings["dims"]) // (1 if settings["mode"] == VISION else 2)


def _sections(settings: Settings, pair: Array) -> tuple[Array, Array]:
    """Coordinates and steps. Sections that are fewer than the pairs repeat."""
    lengths = np.array([settings[name] for name in SECTION_NAMES])
    place, starts = pair % lengths.sum(), np.cumsum(lengths) - lengths
    if settings["mode"] == INTERLEAVED:  # the first three take turns, and the fourth has those that any is short of
        return np.where(place < 3 * lengths[place % 3], place % 3, 3), pair
    coordinate = np.searchsorted(starts, place, "right") - 1
    if settings["mode"] != VISION:
        return coordinate, pair
    # Each section starts again from frequency 1. In llama.cpp, one that follows an empty section does not.
    restarts = np.concatenate([[True], lengths[:-1] > 0])
    return coordinate, np.where(restarts[coordinate], place - starts[coordinate], pair)


def pairs_of(settings: Settings) -> Pairs:
    pair, offset = np.arange(pair_count(settings)), int(settings["offset"])
    first, second = (2 * pair, 2 * pair + 1) if settings["mode"] == NORMAL else (pair, pair + len(pair))
    turned_by = (0 * pair, pair) if settings["mode"] in (NORMAL, NEOX) else _sections(settings, pair)
    return Pairs(offset + first, offset + second, *turned_by)


def pair_positions(case: Case) -> Array:
    """The position by which each pair of each token is rotated: [tokens, pairs]."""
    return np.asarray(np.atleast_2d(case["positions"])[pairs_of(case.settings).coordinate].T)


def all_heads(case: Case) -> Array:
    """The queries', then the keys' if the same call rotates them."""
    return np.concatenate([case.x, case["y"]], axis=1) if "y" in case else case.x
