"""Shows the share of a job that is done and the time left: as a bar on a terminal, and once a minute in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console

from parity.progress import Progress
from parity.report.wording import one_line

SECONDS_BETWEEN_LINES = 60
LEAST_SECONDS_FOR_ESTIMATE = 2


class Pace:
    """Follows a job's progress. A job may have stages, each of which counts from zero."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage_start, self._first_share = clock(), 0.0
        self.share: float | None = None  # none while the total is not known

    def update(self, done: int, total: int) -> None:
        share = min(1.0, done / total) if total else None
        if share is not None and (self.share is None or share < self.share):
            self._stage_start, self._first_share = self._clock(), share
        self.share = share

    @property
    def seconds_left(self) -> float | None:
        """None while too little is done to tell."""
        elapsed = self._clock() - self._stage_start
        if self.share is None or self.share <= self._first_share or elapsed < LEAST_SECONDS_FOR_ESTIMATE:
            return None
        return elapsed * (1 - self.share) / (self.share - self._first_share)

    def __str__(self) -> str:
        text = "working" if self.share is None else f"{int(100 * self.share)}% done"
        if (seconds := self.seconds_left) is None:
            return text
        return f"{text}, about {f'{seconds:.0f} s' if seconds < 90 else f'{seconds / 60:.0f} min'} left"


def _in_lines(pace: Pace) -> Progress:
    last_line = time.monotonic()

    def progress(done: int, total: int, what: str) -> None:
        nonlocal last_line
        pace.update(done, total)
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            with suppress(OSError):
                print(f"parity: {pace}", file=sys.stderr)

    return progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    errors, pace = Console(stderr=True), Pace()
    if not errors.is_terminal:
        yield _in_lines(pace)
        return
    from rich import progress as bars  # slow to import

    parts = bars.BarColumn(bar_width=20), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*parts, console=errors, transient=True) as bar:
        task = bar.add_task("", total=None)

        def progress(done: int, total: int, what: str) -> None:
            pace.update(done, total)
            bar.update(task, completed=done, total=total or None, description=f"{pace}  {one_line(what)}")

        yield progress
