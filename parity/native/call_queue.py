"""Sends a worker many calls at once. Building a graph takes dozens, and each exchange costs more than its call."""

import struct

from parity.arrays import Array
from parity.native.call_table import HEADER, SINGLE_CALL, SLOT_BYTES, constants_layout
from parity.native.process import Worker

FIRST_TICKET = 1 << 62  # above every address and size


class CallQueue:
    """Each call gets a ticket. Later calls take the ticket in place of the result, and `value` gives the result."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._results: list[int] = []  # of the calls that have run
        self._waiting: list[bytes] = []
        self._staged = 0

    def add(self, address: int, *arguments: int | float, returns: str = "q", kinds: str = "") -> int:
        """Queues a call, and returns its ticket. `kinds` is needed only for a struct."""
        done, values, found_kinds = len(self._results), list(arguments), ""
        for index, argument in enumerate(arguments):
            if isinstance(argument, float):
                found_kinds += "f"
            elif argument < FIRST_TICKET + done:
                values[index] = self.value(argument)
                found_kinds += "q"
            else:
                values[index] = argument - FIRST_TICKET - done
                found_kinds += "r"
        kinds = kinds or found_kinds
        header = HEADER.pack(address, 0, 1, 1, (returns + kinds).encode(), *SINGLE_CALL)
        self._waiting.append(header + constants_layout(kinds).pack(*values))
        return FIRST_TICKET + done + len(self._waiting) - 1

    def stage(self, content: Array | bytes) -> int:
        """The address of a copy that lasts until the waiting calls have run."""
        self._staged += 1
        return self._worker.put(f"staged {self._staged}", content)

    def value(self, ticket: int) -> int:
        """The result for a ticket, which runs the queue if its call still waits. Any other integer is its own value."""
        if ticket < FIRST_TICKET:
            return ticket
        if ticket - FIRST_TICKET >= len(self._results):
            self.run()
        return self._results[ticket - FIRST_TICKET]

    def run(self, seconds: float = 600) -> None:
        """Makes the calls that wait. Raises Crash if the worker does not survive them."""
        waiting, self._waiting, self._staged = self._waiting, [], 0
        if not waiting:
            return
        worker, count = self._worker, len(waiting)
        results = worker.region("queue's results", count * SLOT_BYTES)
        arguments = [worker.put("queue", b"".join(waiting)), count, results.address]
        worker.call_many(worker.call_all, "qqqq", arguments, seconds)
        self._results += struct.unpack_from(f"{count}q", results.memory.data)

    def discard(self) -> None:
        """Drops the calls that wait. Their results count as 0."""
        self._results += [0] * len(self._waiting)
        self._waiting, self._staged = [], 0
