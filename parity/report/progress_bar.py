"""A bar on the terminal, which leaves nothing behind."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from parity.progress import Progress, no_progress
from parity.report.wording import one_line


@contextmanager
def progress_bar() -> Iterator[Progress]:
    errors = Console(stderr=True)
    if not errors.is_terminal:
        yield no_progress
        return
    from rich import progress as bars  # slow to import

    parts = bars.BarColumn(), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*parts, console=errors, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, what: bar.update(
            task, completed=done, total=total or None, description=one_line(what)
        )
