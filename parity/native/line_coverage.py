"""The source lines that a library's calls never reached, found with breakpoints and without rebuilding it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.native.compile import helper_library
from parity.native.elf import read_elf
from parity.native.line_table import Site, read_sites
from parity.native.process import Crash, LoadError, Worker

BREAKPOINTS = Path(__file__).with_name("line_breakpoints.c")
# A breakpoint kills a thread that blocks SIGTRAP, and goes astray if the library takes the signal for itself.
SIGNAL_FUNCTIONS = frozenset(
    {"pthread_sigmask", "sigprocmask", "pthread_attr_setsigmask_np", "sigaction", "signal", "__sysv_signal"}
)


@dataclass(frozen=True)
class UnrunLines:
    file: str
    function: str  # the symbol that holds the code, which for inlined lines is their caller's
    lines: tuple[range, ...]


def line_ranges(numbers: Iterable[int]) -> tuple[range, ...]:
    ranges: list[range] = []
    for number in sorted(numbers):
        start = ranges.pop().start if ranges and ranges[-1].stop == number else number
        ranges.append(range(start, number + 1))
    return tuple(ranges)


def manages_signals(library: Path) -> bool:
    return not SIGNAL_FUNCTIONS.isdisjoint(read_elf(library).imports)


def site_table(sites: Sequence[Site]) -> Array:
    return np.array([(site.address, site.code) for site in sites], np.uint64)


def attach_breakpoints(worker: Worker, handle: int, table: Array, hits: int) -> Callable[[], bool] | None:
    """Prepares a loaded library for breakpoints at the sites of `table`, each with a byte at the address `hits`.
    Returns a function that arms those whose byte is 0, or None if the library cannot be watched."""
    helper = worker.open(helper_library(BREAKPOINTS, arch=worker.runtime.arch))
    sites = worker.put(f"line sites {hits}", table)
    if not (watch := worker.call(worker.symbol("attach", helper), handle, sites, hits, len(table))):
        return None
    return lambda: bool(worker.call(worker.symbol("arm_unhit", helper), watch, returns="i"))


class LineCoverage:
    """Follows one library through its workers, one at a time. A breakpoint fires once, so loops keep their speed."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._table = site_table(sites)
        self._hits = np.zeros(len(sites), np.uint8)
        self._worker: Worker | None = None
        self._arm: Callable[[], bool] | None = None  # if the library could be watched in that worker
        self._missed_calls = False

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """The coverage recorder for a library. None without a line table that `read_sites` takes, and for a library
        that manages signals."""
        try:
            if manages_signals(path):
                return None
        except ParityError:
            return None
        sites = read_sites(path)
        return cls(sites) if sites else None

    def watch(self, worker: Worker, handle: int) -> None:
        """Arms a freshly loaded library, but for what has been hit in earlier workers."""
        if worker is not self._worker:
            self._worker, self._arm = worker, None
            if worker.runtime.ran == "native":
                with suppress(ParityError, LoadError):  # no compiler, say; the check can go on without this
                    self._arm = self._attach(worker, handle)
        if not self._arm_unhit():
            self._missed_calls = True

    def start(self) -> None:
        """Forgets the calls so far."""
        self._hits[:] = 0
        self._missed_calls = False
        if self._worker and self._worker.alive:
            with suppress(Crash):  # its replacement will be armed afresh
                self._missed_calls = not self._arm_unhit()

    def never_ran(self) -> tuple[UnrunLines, ...] | None:
        """The lines that ran nowhere, within functions that did run. None, if any call went unwatched."""
        if self._missed_calls:
            return None
        hit = [self._sites[index] for index in np.flatnonzero(self._hits).tolist()]
        functions = {site.function for site in hit}
        accounted_for = {line for site in hit for line in site.lines}
        unrun: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for site in self._sites:
            if site.function in functions:
                for line in site.lines - accounted_for:
                    unrun[line.file, site.function.name].append(line.number)
                    accounted_for.add(line)  # a line inlined into several functions is listed once
        found = (UnrunLines(file, function, line_ranges(numbers)) for (file, function), numbers in unrun.items())
        return tuple(sorted(found, key=lambda missed: (missed.file, missed.lines[0].start)))

    def _attach(self, worker: Worker, handle: int) -> Callable[[], bool] | None:
        count = len(self._sites)
        shared = worker.region(f"line hits {id(self)}", count)
        shared.memory[:count] = self._hits
        self._hits = shared.memory[:count]  # our mapping outlives the worker
        return attach_breakpoints(worker, handle, self._table, shared.address)

    def _arm_unhit(self) -> bool:
        return bool(self._arm and self._arm())
