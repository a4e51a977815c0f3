"""Where a kernel's buffers lie, and whether it kept inside them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.native.process import Worker

POISON = 0x7B  # as floats 1.3e36: no sum of ours, and it swamps one that a kernel adds to it
FENCE_BYTES = 4096

# end, start: the buffer touches a guard page on that side. odd: as badly aligned as its type allows.
# roomy: aligned to a cache line, with readable poison on both sides.
Position = Literal["end", "start", "odd", "roomy"]


@dataclass(frozen=True)
class Layout:
    """How a case is laid before a kernel. No kernel's result may depend on it."""

    position: Position = "end"
    only: str | None = None  # the one buffer in that position; the others are roomy
    padded: bool = False  # gaps between rows, where the kernel takes a stride
    splits: int = 1  # parts of the rows, where the kernel takes ith and nth or a row range

    def position_of(self, role: str) -> Position:
        return self.position if self.only in (None, role) else "roomy"


class Buffer:
    """Rows in a worker's memory. Fences beside them, and gaps between them, hold poison."""

    def __init__(
        self, worker: Worker, role: str, shape: tuple[int, int], position: Position, alignment: int, gap: int = 0
    ) -> None:
        rows, self.row_bytes = shape
        self.role, self.stride = role, self.row_bytes + gap
        self.size = max(0, rows * self.stride - gap)
        region = worker.region(role, self.size + 4 * FENCE_BYTES)
        start = {
            "end": (len(region.memory) - self.size) // alignment * alignment,
            "start": 0,
            "odd": FENCE_BYTES + alignment,
            "roomy": FENCE_BYTES,
        }[position]
        self.address = region.address + start
        self._lead = min(start, FENCE_BYTES)
        self._fenced = region.memory[start - self._lead : start + self.size + FENCE_BYTES]
        self._fenced[:] = POISON
        self.rows: Bytes = np.ndarray(shape, np.uint8, region.memory, start, (self.stride, 1))
        self._before: bytes | None = None

    def fill(self, content: Array) -> None:
        self.rows[:] = as_bytes(content)
        self.freeze()

    def freeze(self) -> None:
        """From here on the kernel may only read it."""
        self._before = self._fenced.tobytes()

    def trespass(self) -> str | None:
        """What the kernel wrote that it should not have."""
        if self._before is not None and self._fenced.tobytes() == self._before:
            return None
        lead, tail = self._fenced[: self._lead].tobytes(), self._fenced[self._lead + self.size :].tobytes()
        if reach := len(lead.lstrip(bytes([POISON]))):
            return f"wrote {reach} bytes before the start of {self.role}"
        if reach := len(tail.rstrip(bytes([POISON]))):
            return f"wrote {reach} bytes past the end of {self.role}"
        if self._before is not None:
            return f"changed its input {self.role}"
        if self.stride > self.row_bytes and len(self.rows) > 1:
            rows_and_gaps = self._fenced[self._lead :][: (len(self.rows) - 1) * self.stride].reshape(-1, self.stride)
            if (rows_and_gaps[:, self.row_bytes :] != POISON).any():
                return f"wrote between the rows of {self.role}"
        return None
