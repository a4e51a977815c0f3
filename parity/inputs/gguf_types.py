"""Which of a file's type ids do not mean what they do in the pinned llama.cpp. Only the tensors' sizes can tell."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from parity.formats import Format, by_id
from parity.inputs.gguf_header import Header, TensorEntry

FORK = "a fork may use this id otherwise"
LAST_SETTLED_ID = 30  # BF16. Forks had begun to number types of their own by the time llama.cpp went past it
BLOCK_SIZES = (16, 32, 64, 128, 256)
REMOVED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


def unreadable_types(header: Header) -> dict[int, str]:
    """The ids of the file's tensor types that cannot be read, each with the reason."""
    filled = sorted((entry for entry in header.entries if math.prod(entry.shape)), key=lambda entry: entry.offset)
    rooms: dict[int, list[tuple[TensorEntry, int]]] = defaultdict(list)
    for entry, following in pairwise(filled):
        rooms[entry.type_id].append((entry, following.offset - entry.offset))
    reasons = {}
    for type_id in {entry.type_id for entry in header.entries}:
        last = filled[-1] if filled and filled[-1].type_id == type_id else None
        if type_id in REMOVED_TYPES:
            reasons[type_id] = f"type {type_id} is unknown: {FORK}, since ggml's ({REMOVED_TYPES[type_id]}) was removed"
        elif (format := by_id(type_id)) is None:
            reasons[type_id] = f"type {type_id} is unknown: a fork's, or a newer llama.cpp's"
        elif type_id > LAST_SETTLED_ID and _has_other_blocks(header, format, rooms[type_id], last):
            reasons[type_id] = f"type {type_id} does not have the size that it has in llama.cpp: {FORK}"
    return reasons


def _fills(header: Header, entry: TensorEntry, room: int, block_size: int, block_bytes: int) -> bool:
    """ggml leaves nothing between two tensors but the padding."""
    size = math.prod(entry.shape) // block_size * block_bytes
    return (entry.shape or (1,))[-1] % block_size == 0 and size <= room <= header.padded(size)


def _has_other_blocks(
    header: Header, format: Format, rooms: Sequence[tuple[TensorEntry, int]], last: TensorEntry | None
) -> bool:
    """`rooms` reach to the next tensor. `last` has only the end of the file, which may have been cut."""
    ours = format.block_size, format.block_bytes
    if rooms or last is None:
        return not all(_fills(header, entry, room, *ours) for entry, room in rooms)
    room, elements = header.data.size - header.data_offset - last.offset, math.prod(last.shape)
    if room <= 0 or _fills(header, last, room, *ours):
        return False
    # A cut seldom leaves a whole number of bytes for each block.
    others = ((size, room * size // elements) for size in BLOCK_SIZES)
    return any(_fills(header, last, room, *other) for other in others)
