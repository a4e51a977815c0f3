"""Where a kernel's buffers lie, and whether it kept inside them."""

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.native.process import Worker
from parity.ops.base import Fault, Layout

FENCE_BYTES = 4096
LARGEST_COPIED = 1 << 16  # a larger input is remembered by a checksum


class Buffer:
    """Rows in a worker's memory. Fences beside them, and gaps between them, hold poison."""

    def __init__(
        self,
        worker: Worker,
        role: str,
        shape: tuple[int, int],
        layout: Layout,
        alignment: int,
        gap: int = 0,
        will_be_filled: bool = False,
    ) -> None:
        rows, self.row_bytes = shape
        self.role, self.stride = role, self.row_bytes + gap
        self.size = max(0, rows * self.stride - gap)
        region = worker.region(role, self.size + 4 * FENCE_BYTES)
        position = layout.position_of(role)
        if position == "end":
            start = (len(region.memory) - self.size) // alignment * alignment
        else:
            start = {"start": 0, "odd": FENCE_BYTES + alignment, "roomy": FENCE_BYTES}[position]
        self.address = region.address + start
        self._lead = min(start, FENCE_BYTES)
        self._fenced = region.memory[start - self._lead : start + self.size + FENCE_BYTES]
        self._memory, self._first = region.memory, start - self._lead
        self._poison = layout.poison
        if will_be_filled and not gap:
            self._fenced[: self._lead] = self._fenced[self._lead + self.size :] = layout.poison
        else:
            self._fenced[:] = layout.poison
        self.rows: Bytes = np.ndarray(shape, np.uint8, region.memory, start, (self.stride, 1))
        self._before: bytes | None = None
        if layout.cleared == role:
            self.rows[:] = 0

    def fill(self, content: Array, picks: Array | None = None) -> None:
        """With `picks`, each row is a copy of that row of the content."""
        if picks is None:
            self.rows[:] = as_bytes(content).reshape(self.rows.shape)
        else:  # `clip` lets NumPy write in place
            as_bytes(content).reshape(-1, self.row_bytes).take(picks, axis=0, out=self.rows, mode="clip")

    def _snapshot(self) -> bytes:
        if self.size <= LARGEST_COPIED:
            return self._fenced.tobytes()
        words = self._memory.view(np.uint64)[self._first // 8 : -(-(self._first + len(self._fenced)) // 8)]
        return bytes(words.sum().tobytes())

    def freeze(self) -> None:
        """From here on the kernel may only read it."""
        self._before = self._snapshot()

    def trespass(self) -> Fault | None:
        """What the kernel wrote that it should not have."""
        if self._before is not None and self._snapshot() == self._before:
            return None
        lead, tail = self._fenced[: self._lead].tobytes(), self._fenced[self._lead + self.size :].tobytes()
        poison = bytes([self._poison])
        if lead != poison * len(lead):
            return Fault(
                "write-before-start", f"wrote {len(lead.lstrip(poison))} bytes before the start of {self.role}"
            )
        if tail != poison * len(tail):
            return Fault("write-past-end", f"wrote {len(tail.rstrip(poison))} bytes past the end of {self.role}")
        if self._before is not None:
            return Fault("input-changed", f"changed its input {self.role}")
        if self.stride > self.row_bytes and len(self.rows) > 1:
            rows_and_gaps = self._fenced[self._lead :][: (len(self.rows) - 1) * self.stride].reshape(-1, self.stride)
            if (rows_and_gaps[:, self.row_bytes :] != self._poison).any():
                return Fault("stride", f"wrote between the rows of {self.role}")
        return None
