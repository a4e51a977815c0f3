"""Where a kernel's buffers lie, and whether it kept inside them."""

import math

import numpy as np

from parity.arrays import Bytes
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
        shape: tuple[int, ...],
        layout: Layout,
        alignment: int,
        spread: tuple[tuple[int, ...], int] | None = None,
        will_be_filled: bool = False,
        lead: int = 0,
    ) -> None:
        """The last axis counts a row's bytes. `spread` has the strides, and the bytes that it takes with any gaps.
        `lead` is how many bytes of zeros come before the rows."""
        strides, self.size = spread or ((shape[-1], 1), shape[-1])
        self.role, self.stride = role, strides[-2]
        self.has_gaps = self.size > math.prod(shape)
        position = layout.position_of(role)
        if lead and layout.lead:
            region = worker.region_after_zeros(role, self.size + FENCE_BYTES, lead, not layout.lead.indices)
            position = "start"
        else:
            region = worker.region(role, self.size + 4 * FENCE_BYTES)
        if position == "end":
            start = (len(region.memory) - self.size) // alignment * alignment
        else:
            start = {"start": 0, "odd": FENCE_BYTES + alignment, "roomy": FENCE_BYTES}[position]
        self.address = region.address + start
        self._lead = min(start, FENCE_BYTES)
        self._fenced = region.memory[start - self._lead : start + self.size + FENCE_BYTES]
        self._memory, self._first = region.memory, start - self._lead
        self._poison = layout.poison
        if will_be_filled and not self.has_gaps:
            self._fenced[: self._lead] = self._fenced[self._lead + self.size :] = layout.poison
        else:
            self._fenced[:] = layout.poison
        self.rows: Bytes = np.ndarray(shape, np.uint8, region.memory, start, strides)
        self._before: bytes | None = None
        if layout.cleared == role:
            self.rows[:] = 0

    @property
    def body(self) -> Bytes:
        """The rows with their gaps."""
        return self._fenced[self._lead : self._lead + self.size]

    def _snapshot(self) -> bytes:
        if self.size <= LARGEST_COPIED:
            return self._fenced.tobytes()
        words = self._memory.view(np.uint64)[self._first // 8 : -(-(self._first + len(self._fenced)) // 8)]
        return bytes(words.sum().tobytes())

    def freeze(self) -> None:
        """Remembers the buffer's content, since from here on the kernel may only read it."""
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
        if self.has_gaps:
            gaps = self.body.copy()
            np.ndarray(self.rows.shape, np.uint8, gaps, 0, self.rows.strides)[:] = self._poison
            if (gaps != self._poison).any():
                return Fault("stride", f"wrote between the rows of {self.role}")
        return None
