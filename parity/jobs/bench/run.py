"""Verifies and times each kernel of each native build, in turns with its peer."""

import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from parity.errors import ParityError
from parity.jobs.bench.limits import Machine
from parity.jobs.bench.options import Options
from parity.jobs.bench.peer import LlamaPeer, Peer, ScalarPeer, peer_build
from parity.jobs.bench.plan import Timed, make_plan
from parity.jobs.bench.results import Benchmark, BuildRun, Measurement
from parity.jobs.bench.stopwatch import Side, alternate
from parity.jobs.bench.timed_kernel import QUANTIZER_ROLES, Quantizer, TimedKernel
from parity.jobs.bench.workload import Workload, why_untimed
from parity.native.compile import kernel_library
from parity.native.process import Crash
from parity.native.targets import best_isa
from parity.ops.base import CSignature
from parity.progress import Progress, no_progress
from parity.reference.llama import find_llama
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library
from parity.subjects.manifest import Manifest, our_manifest
from parity.verdicts import is_fault, worst


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def run_benchmark(options: Options, progress: Progress = no_progress) -> Benchmark:
    llama = find_llama(options.llama) if options.llama else None
    plan, load = make_plan(options), os.getloadavg()[0]
    runs = [BuildRun(label, not_measured=why) for label, why in plan.not_measured.items()]
    for timed in plan.timed:
        label, total = timed.build.label, sum(1 for _ in _workloads(timed.kernels, options))
        peer = LlamaPeer(peer_build(llama, label, options.against)) if llama else ScalarPeer()
        with closing(peer), closing(_Bench(plan.manifest, timed, peer, options)) as bench:
            run = BuildRun(label, peer=peer.description, limits=bench.machine.limits(options.rounds))
            for done, (workload, group) in enumerate(_workloads(timed.kernels, options)):
                progress(done, total, f"{label} {workload.op} {workload.shape}")
                run.measurements += bench.measure(workload, group)
        runs.append(run)
    measurements = [measurement for run in runs for measurement in run.measurements]
    if all(measurement.verdict == "skipped" for measurement in measurements):
        raise ParityError(f"Nothing was timed: {measurements[0].detail}.")
    return Benchmark(cpu_name(), os.cpu_count() or 1, options.rounds, (load, os.getloadavg()[0]), runs)


def _workloads(kernels: Sequence[Kernel], options: Options) -> Iterator[tuple[Workload, list[Kernel]]]:
    for op in dict.fromkeys(kernel.op for kernel in kernels):
        for shape in options.shapes:
            for tokens in options.tokens if "tokens" in op.axes else (1,):
                yield Workload(op, shape, tokens), [kernel for kernel in kernels if kernel.op == op]


def _is_plain(kernel: Kernel) -> bool:
    """Whether the kernel takes any size, and its buffers as the op declares them, in no struct."""
    return not (kernel.fixed or kernel.orders or kernel.types) and kernel.call.leaves == list(kernel.call.parameters)


class _Bench:
    """One build. Kernels that take turns each have a worker, so that their buffers stay in place."""

    def __init__(self, manifest: Manifest, timed: Timed, peer: Peer, options: Options) -> None:
        self.manifest, self.build, self.peer, self.options = manifest, timed.build, peer, options
        self.machine = Machine(self.build.label)
        self._libraries = [Library(self.build, manifest.init) for _ in timed.kernels]  # each starts when first used
        sources = ((timed.exported, self.build.path), (our_manifest().kernels, None))
        plain = ((kernel, path) for kernels, path in sources for kernel in kernels if _is_plain(kernel))
        self._simple = [(kernel, path) for kernel, path in plain if kernel.roles <= QUANTIZER_ROLES]

    def close(self) -> None:
        self.machine.worker.close()
        for library in self._libraries:
            library.close()

    def _quantizer(self, user: Kernel, workload: Workload) -> Quantizer | None:
        """The function that quantizes a kernel's activations: the library's own if it has one, else ours. None if the
        kernel needs none."""
        if not (preparation := CSignature.of(user.op).preparation(workload.pool.small, user.x)):
            return None
        kernel, path = next(pair for pair in self._simple if pair[0].op == preparation.op)
        return Quantizer(kernel, str(path or kernel_library(best_isa().name)))

    def measure(self, workload: Workload, kernels: Sequence[Kernel]) -> list[Measurement]:
        op, shape, tokens = workload.op, workload.shape, workload.tokens
        found = [Measurement(kernel.name, self.build.label, op, shape, tokens, "skipped") for kernel in kernels]
        sides: list[Side] = []
        for result, kernel, library in zip(found, kernels, self._libraries, strict=False):
            result.detail = why_untimed(kernel, shape) or ""
            try:
                if not result.detail:
                    sides += self._verified(result, kernel, library, workload)
            except Crash as crash:
                result.verdict, result.detail, result.ours = "crashed", str(crash), None
        if not sides:
            return found
        with ExitStack() as cleanup:
            try:
                peers, memory = self.peer.paths(workload, cleanup), self._memory(workload)
                sides += peers
                if memory:
                    sides.append(memory)
                alternate(sides, self.options.rounds)
            except Crash as crash:
                raise ParityError(f"While {op} {shape} was timed, a worker {crash}. Run `parity check`.") from crash
        for result in found:
            if result.ours:
                result.peers, result.memory = [peer.timing for peer in peers], memory.timing if memory else None
        return found

    def _memory(self, workload: Workload) -> Side | None:
        """The plain loop that bounds this work, where memory does."""
        case = workload.case
        read = max(array.nbytes for array in case.operands.values())
        written = math.prod(case.out_shape) * case.op.out_dtype.itemsize
        return (
            self.machine.memory("fill" if written > read else "read", max(read, written)) if case.tokens == 1 else None
        )

    def _verified(self, result: Measurement, kernel: Kernel, library: Library, workload: Workload) -> list[Side]:
        """The kernel's sides, or none if its output is not right."""
        quantizer = self._quantizer(kernel, workload)
        timed = TimedKernel(library, kernel, workload, quantizer)
        output = timed.output(timed.side)
        result.verdict = workload.verify(timed.subject, output)
        result.quantizer = quantizer.kernel.name if quantizer else None
        if is_fault(result.verdict) or (self.manifest.strict and result.verdict != "exact"):
            result.detail = "its output is not the reference's; `parity check` says why"
            return []
        sides = [timed.side]
        if kernel.splits and self.options.threads > 1:
            alone, threaded = output.tobytes(), timed.threaded(self.options.threads)
            if (in_threads := timed.output(threaded)).tobytes() != alone:
                result.verdict = worst(["rounding", result.verdict, workload.verify(timed.subject, in_threads)])
                result.detail = f"{threaded.timing.name} give other bits than one"
                return []
            sides.append(threaded)
            result.threaded = threaded.timing
        timed.time_packing()
        result.ours = timed.side.timing
        return sides
