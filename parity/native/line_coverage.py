"""The source lines that a library's calls never reached, found with breakpoints and without rebuilding it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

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


def _ranges(numbers: Iterable[int]) -> tuple[range, ...]:
    ranges: list[range] = []
    for number in sorted(numbers):
        start = ranges.pop().start if ranges and ranges[-1].stop == number else number
        ranges.append(range(start, number + 1))
    return tuple(ranges)


class LineCoverage:
    """Follows one library through its workers, one at a time. A breakpoint fires once, so loops keep their speed."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._table = np.array([(site.address, site.code) for site in sites], np.uint64)
        self._hits = np.zeros(len(sites), np.uint8)
        self._worker: Worker | None = None
        self._arm = 0  # the address of that function in the worker, if the library could be watched there
        self._missed_calls = False

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """The coverage recorder for a library. None without a line table that `read_sites` takes, and for a library
        that manages signals."""
        try:
            if SIGNAL_FUNCTIONS.intersection(read_elf(path).imports):
                return None
        except ParityError:
            return None
        sites = read_sites(path)
        return cls(sites) if sites else None

    def watch(self, worker: Worker, handle: int) -> None:
        """Arms a freshly loaded library, but for what has been hit in earlier workers."""
        if worker is not self._worker:
            self._worker, self._arm = worker, 0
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
        found = (UnrunLines(file, function, _ranges(numbers)) for (file, function), numbers in unrun.items())
        return tuple(sorted(found, key=lambda missed: (missed.file, missed.lines[0].start)))

    def _attach(self, worker: Worker, handle: int) -> int:
        helper = worker.open(helper_library(BREAKPOINTS, arch=worker.runtime.arch))
        count = len(self._sites)
        table = worker.put(f"line sites {id(self)}", self._table)
        shared = worker.region(f"line hits {id(self)}", count)
        shared.memory[:count] = self._hits
        self._hits = shared.memory[:count]  # our mapping outlives the worker
        attached = worker.call(worker.symbol("attach", helper), handle, table, shared.address, count, returns="i")
        return worker.symbol("arm_unhit", helper) if attached else 0

    def _arm_unhit(self) -> bool:
        return bool(self._worker and self._arm and self._worker.call(self._arm, returns="i"))
