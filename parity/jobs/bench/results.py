"""What a benchmark found."""

from dataclasses import dataclass, field

from parity.jobs.bench.limits import Limits
from parity.jobs.bench.stopwatch import Timing
from parity.jobs.bench.workload import Shape
from parity.ops.base import Op
from parity.verdicts import Verdict


@dataclass
class Measurement:
    kernel: str
    build: str
    op: Op
    shape: Shape
    tokens: int
    verdict: Verdict
    detail: str = ""
    quantizer: str | None = None
    ours: Timing | None = None
    peers: list[Timing] = field(default_factory=list)
    memory: Timing | None = None  # reading as many bytes as the weights have, or filling as many as the output
    threaded: Timing | None = None  # present only if its bits equal those of one thread

    @property
    def ok(self) -> bool:
        """False if the kernel was not timed because of its output, which `verdict` and `detail` describe."""
        return self.ours is not None or self.verdict == "skipped"

    @property
    def peer(self) -> Timing | None:
        return max(self.peers, key=lambda timing: timing.rate, default=None)

    @property
    def ratio(self) -> float | None:
        return self.ours.rate / self.peer.rate if self.ours and self.peer else None

    @property
    def memory_share(self) -> float | None:
        return self.memory.median / self.ours.median if self.ours and self.memory else None

    @property
    def thread_speedup(self) -> float | None:
        return self.ours.wall_median / self.threaded.wall_median if self.ours and self.threaded else None


@dataclass
class BuildRun:
    build: str
    not_measured: str | None = None  # why
    peer: str | None = None
    limits: Limits | None = None
    measurements: list[Measurement] = field(default_factory=list)


@dataclass
class Benchmark:
    cpu: str
    cores: int
    rounds: int
    load: tuple[float, float]  # the one-minute load average before and after
    builds: list[BuildRun]

    @property
    def failed(self) -> bool:
        return not all(measurement.ok for build in self.builds for measurement in build.measurements)

    @property
    def unproved(self) -> list[str]:
        """The kernels that were chosen, and timed on no shape."""
        measurements = [measurement for build in self.builds for measurement in build.measurements]
        ran = {measurement.kernel for measurement in measurements if measurement.verdict != "skipped"}
        untimed = {found.kernel: found.detail for found in measurements if found.kernel not in ran}
        return [f"{kernel} was not timed: {why}. Leave it out with -k." for kernel, why in untimed.items()]
