"""Whether chosen source lines of a library run, in any worker of any process."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from parity.errors import ParityError
from parity.native.line_coverage import attach_breakpoints, site_table
from parity.native.line_table import Site, SourceLine
from parity.native.process import LoadError, Worker

WATCHED, UNWATCHED = 0, 1  # two flags that follow the hits: some worker had the breakpoints, and some worker had not


@dataclass(frozen=True)
class LineWatch:
    """Every worker maps the same file, which has a byte for each site. So the hits of all of them are merged as they
    happen, a crash loses none, and a copy of this value in another process adds to the same result."""

    library: Path
    needed: Path | None  # a library to load first
    sites: tuple[Site, ...]
    hits_file: Path

    @classmethod
    def start(cls, library: Path, needed: Path | None, sites: Sequence[Site], hits_file: Path) -> Self:
        hits_file.write_bytes(bytes(len(sites) + 2))
        return cls(library, needed, tuple(sites), hits_file)

    def arm(self, worker: Worker) -> None:
        """Sets the breakpoints in a worker, and loads the library there if it is not loaded yet."""
        is_armed = False
        if worker.runtime.ran == "native":
            with suppress(ParityError, LoadError):
                is_armed = self._set_breakpoints(worker)
        with self.hits_file.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1", len(self.sites) + (WATCHED if is_armed else UNWATCHED))

    def _set_breakpoints(self, worker: Worker) -> bool:
        descriptor = worker.call(worker.symbol("open"), worker.put_text(self.hits_file), os.O_RDWR, returns="i")
        access = mmap.PROT_READ | mmap.PROT_WRITE
        hits = worker.call(worker.symbol("mmap"), 0, len(self.sites), access, mmap.MAP_SHARED, descriptor, 0)
        if hits == -1:
            return False
        if self.needed:
            worker.open(self.needed)
        arm = attach_breakpoints(worker, worker.open(self.library), site_table(self.sites), hits)
        return bool(arm and arm())

    def lines_run(self) -> set[SourceLine] | None:
        """The lines of which any copy ran. None unless every worker that loaded the library was watched."""
        content = np.fromfile(self.hits_file, np.uint8)
        hits, flags = content[: len(self.sites)], content[len(self.sites) :]
        if flags[UNWATCHED] or not flags[WATCHED]:
            return None
        return {line for index in np.flatnonzero(hits).tolist() for line in self.sites[index].lines}
