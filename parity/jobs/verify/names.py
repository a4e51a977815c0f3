"""Pairs a GGUF's tensor names with a checkpoint's, by the gguf package's tables for all architectures at once."""

import re
from collections import defaultdict
from functools import cache

from gguf import TENSOR_NAMES, TensorNameMap

IN_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+)")
EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")
SUFFIX = re.compile(r"(.+?)(\.weight|\.bias)?")


def layer_of(name: str) -> int | None:
    """The first number in a tensor's name."""
    found = IN_LAYER.search(name)
    return int(found[1]) if found else None


@cache
def _tables() -> dict[tuple[bool, str], list[str]]:
    """From whether a name is a layer's, and its end, to the GGUF's names. What comes first differs among the classes
    of one model."""
    names = defaultdict(list)
    for kind, originals in (TensorNameMap.mappings_cfg | TensorNameMap.block_mappings_cfg).items():
        for original in originals:
            _, in_layer, end = original.partition("{bid}.")
            if kind in TENSOR_NAMES:
                if (expert := end.find("experts.")) > 0:  # converters rename the block that holds them
                    names[True, end[expert:]].append(TENSOR_NAMES[kind])
                names[bool(in_layer), end or original.rpartition(".")[2]].append(TENSOR_NAMES[kind])
    return names


def gguf_names(original: str) -> list[str]:
    """The names that a converter may give a tensor of a checkpoint, the usual one first."""
    parts = SUFFIX.fullmatch(original)
    assert parts is not None
    stem, suffix = parts.groups("")
    found = IN_LAYER.search(stem)
    names = _tables().get((True, found[2]) if found else (False, stem.rpartition(".")[2]), [])
    return list(dict.fromkeys(name.replace("{bid}", found[1] if found else "") + suffix for name in names))


def stack_names(original: str) -> list[str]:
    """For one expert's tensor, the names that a converter may give the stack of all the experts'."""
    if not (found := EXPERT.search(original)):
        return []
    return gguf_names(f"{layer_of(original)}.experts{original[found.end() :]}")
