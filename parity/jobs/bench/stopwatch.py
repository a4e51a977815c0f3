"""Timing inside a worker, and the turns that the sides of a comparison take."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from parity.errors import ParityError
from parity.native.call_table import MOST_ARGUMENTS, Argument
from parity.native.compile import helper_library
from parity.native.process import Worker
from parity.subjects.signature import MOST_FLOATS

MOST_THREADS = 64
SAMPLE_SECONDS = 0.01  # a quick call is repeated for about this long
SAMPLE_TIMEOUT_SECONDS = 120
STEP = np.dtype(
    [
        *((name, "i8") for name in ("function", "thread", "rows", "tokens", "integers")),
        *((name, "i8", MOST_ARGUMENTS) for name in ("first", "by_row", "by_token")),
        ("reals", "f8", MOST_FLOATS),
    ]
)


@dataclass(frozen=True)
class Step:
    """Calls over a grid of [token, row]. Arguments that are arrays change evenly along each axis."""

    function: int
    kinds: str = ""
    arguments: Sequence[Argument] = ()
    thread: int = 0

    def record(self) -> np.ndarray[tuple[()], np.dtype[np.void]]:
        record = np.zeros((), STEP)
        pairs = list(zip(self.kinds, self.arguments, strict=True))
        shape = np.broadcast_shapes((1, 1), *(np.shape(argument) for _, argument in pairs))
        tokens, rows = shape[-2:]
        grids = [np.broadcast_to(value, shape).reshape(tokens, rows) for kind, value in pairs if kind not in "fd"]
        record["function"], record["thread"], record["integers"] = self.function, self.thread, len(grids)
        record["rows"], record["tokens"] = rows, tokens
        for index, grid in enumerate(grids):
            record["first"][index] = grid[0, 0]
            record["by_row"][index] = grid[0, min(1, rows - 1)] - grid[0, 0]
            record["by_token"][index] = grid[min(1, tokens - 1), 0] - grid[0, 0]
        for index, (kind, value) in enumerate(pair for pair in pairs if pair[0] in "fd"):
            record["reals"][index : index + 1].view(kind)[0] = value
        return record


EVERY_THREAD_WAITS = Step(0, thread=-1)


def timing_symbol(worker: Worker, name: str) -> int:
    sources = (Path(__file__).with_name(source) for source in ("limits.c", "stopwatch.c"))
    return worker.symbol(name, worker.open(helper_library(*sources)))


@dataclass
class Timing:
    """The samples of one side. `work` is in operations, weights or bytes; times are for doing it once."""

    name: str
    work: int
    threads: int = 1
    cpu_seconds: list[float] = field(default_factory=list)
    wall_seconds: list[float] = field(default_factory=list)
    pack_seconds: float | None = None

    @property
    def seconds(self) -> list[float]:
        """The samples that count: CPU time on one thread, and elapsed time on several.

        CPU time leaves out what other programs take, but it cannot show what threads gain.
        """
        return self.cpu_seconds if self.threads == 1 else self.wall_seconds

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def wall_median(self) -> float:
        return statistics.median(self.wall_seconds)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.seconds, [25, 75])
        return float(high - low) / self.median

    @property
    def rate(self) -> float:
        """Billions of units of `work` a second."""
        return self.work / self.median / 1e9


class Side:
    """Steps that are ready to run in a worker."""

    def __init__(self, name: str, work: int, worker: Worker, steps: Sequence[Step]) -> None:
        self.worker = worker
        self.timing = Timing(name, work, threads=1 + max(step.thread for step in steps))
        self._steps = np.array([step.record() for step in steps], STEP)
        self._time_steps = timing_symbol(worker, "time_steps")

    def run(self, repeats: int = 1) -> tuple[float, float]:
        """The CPU and the elapsed seconds of one repeat."""
        steps, seconds = self.worker.put("steps", self._steps), self.worker.region("seconds", 16)
        arguments = [steps, len(self._steps), repeats, self.timing.threads, seconds.address]
        if self.worker.call_many(self._time_steps, "iqqqqq", arguments, SAMPLE_TIMEOUT_SECONDS):
            raise ParityError(f"Could not start {self.timing.threads} threads. Lower --threads.")
        cpu, wall = seconds.memory[:16].view(np.float64) / repeats
        return float(cpu), float(wall)


def alternate(sides: Sequence[Side], rounds: int) -> None:
    """Times the sides in turns, and adds the samples to each side's `timing`.

    Each round samples every side once, so that a change in the machine's speed reaches all alike.
    """
    repeats = [math.ceil(SAMPLE_SECONDS / max(side.run()[0], 1e-7)) for side in sides]
    for _ in range(rounds):
        for side, count in zip(sides, repeats, strict=True):
            if count > 1:
                side.run()  # the other sides have displaced its data, which only the first repeat would feel
            cpu, wall = side.run(count)
            side.timing.cpu_seconds.append(cpu)
            side.timing.wall_seconds.append(wall)


def time_alone(side: Side, rounds: int = 3) -> Timing:
    alternate([side], rounds)
    return side.timing
