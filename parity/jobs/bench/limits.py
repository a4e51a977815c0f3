"""The most that one core can do, to hold the kernels' rates against."""

from dataclasses import dataclass

from parity.jobs.bench.stopwatch import Side, Step, Timing, alternate, timing_symbol
from parity.native.process import Worker
from parity.native.targets import Runtime, isas

BYTES_BEYOND_CACHES = 255 << 20
DOT_ITERATIONS = 100_000


@dataclass(frozen=True)
class Limits:
    isa: str  # whose instructions were used
    dot: Timing
    read: Timing
    fill: Timing


class Machine:
    """The loops of limits.c for a build's own ISA, or else for the host's best that has some."""

    def __init__(self, label: str) -> None:
        self.worker = Worker(Runtime())
        native = [name for name, isa in reversed(isas().items()) if isa.is_native]
        self.isa = next((name for name in (label, *native) if name in native and self._loop("dot", name)), None)

    def _loop(self, kind: str, isa: str | None) -> int:
        return timing_symbol(self.worker, f"{kind}_{isa}".replace("-", "_"))

    def memory(self, kind: str, size: int) -> Side | None:
        """A side that times the loop `read` or `fill` over `size` bytes. None if this host has no such loops."""
        if not self.isa:
            return None
        size = -(-size // 256) * 256
        region = self.worker.region("memory", size)
        region.memory[:size] = 1
        return Side(kind, size, self.worker, [Step(self._loop(kind, self.isa), "qq", [region.address, size])])

    def limits(self, rounds: int) -> Limits | None:
        read, fill = self.memory("read", BYTES_BEYOND_CACHES), self.memory("fill", BYTES_BEYOND_CACHES)
        if not (self.isa and read and fill):
            return None
        loop = self._loop("dot", self.isa)
        dot = Side("dot", 2 * self.worker.call(loop, DOT_ITERATIONS), self.worker, [Step(loop, "q", [DOT_ITERATIONS])])
        alternate([dot, read, fill], rounds)
        return Limits(self.isa, dot.timing, read.timing, fill.timing)
